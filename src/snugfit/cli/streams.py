"""The command's standard streams: input as a file, and output that may be closed or full."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from snugfit.errors import DiskError, InputError
from snugfit.system.disk import build_once, new_draft, stores_folder, writing_to

_INPUT_NAME = "standard input"


def discard(stream: IO[str]) -> None:
    """Send the rest nowhere. Python would otherwise complain again as it exits."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class ProgressStream:
    """A stream for progress and warnings, whose failure must not end the work."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            discard(self._stream)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            discard(self._stream)


class ResultStream(ProgressStream):
    """Standard output where it is the command's product, so that a failure must be reported."""

    def write(self, text: str) -> int:
        with self._explaining():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._explaining():
            self._stream.flush()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            discard(self._stream)
            if isinstance(error, BrokenPipeError):
                raise
            raise DiskError(
                f"Cannot write to standard output: {error.strerror}. What it got is incomplete."
            ) from error


def saved_input() -> Path:
    """Standard input as a file in the cache, since a format is found by reading it twice.

    Its folder is named for its content, so that a run or a prediction on it can be resumed.
    """
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("- reads standard input, but nothing is piped to it.")
    draft = new_draft()
    try:
        with writing_to(draft.parent), (draft / _INPUT_NAME).open("w+b") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        folder = stores_folder() / f"input-{digest}"
        build_once(folder, lambda target: (draft / _INPUT_NAME).rename(target / _INPUT_NAME))
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder / _INPUT_NAME
