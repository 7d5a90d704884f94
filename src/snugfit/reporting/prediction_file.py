"""`predict --out`: a file that appears only when complete, and can resume after a stop."""

import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from snugfit.errors import InputError
from snugfit.records.results import Prediction
from snugfit.reporting.predictions import (
    Columns,
    open_text,
    separator_of,
    write_json_lines,
    write_table,
)
from snugfit.reporting.workbook import checked_row, is_workbook, write_workbook
from snugfit.system.disk import real_path, rename, replacing, write_json
from snugfit.system.locks import locked_file

T = TypeVar("T")

# Version 2 added `model`.
FORMAT_VERSION = 2
_SECONDS_BETWEEN_SAVES = 2.0
# Unknown suffixes get JSON Lines, but these would promise a format that snugfit does not write.
_UNSUPPORTED = {
    *(".xls", ".xlsm", ".xlsb", ".ods", ".parquet", ".arrow", ".feather", ".pkl", ".npy"),
    *(".gz", ".zip", ".bz2", ".xz", ".zst", ".html", ".xml", ".pdf", ".docx", ".yaml", ".yml"),
    *(".conll", ".conllu", ".db", ".sqlite", ".safetensors", ".bin", ".pt", ".pth", ".onnx"),
}


def check_name(path: Path, option: str = "--out") -> None:
    if path.suffix.lower() in _UNSUPPORTED:
        raise InputError(
            f"{option} {path}: snugfit does not write {path.suffix} files. "
            "End the name in .jsonl, .csv, .tsv or .xlsx."
        )


class Identity(NamedTuple):
    """Digests of everything that affects the predictions."""

    job: str
    """The rows and the options."""
    model: str
    """The files of the models and of their runs."""


def partial_of(path: Path) -> Path:
    target = real_path(path)
    return target.with_name(f"{target.name}.partial")


class PredictionFile:
    """Writes to NAME.partial. A hidden progress file records how much of it is complete.

    A workbook's rows wait there as lists of cells in JSON.
    """

    def __init__(self, path: Path, identity: Identity, columns: Columns) -> None:
        """The caller holds the lock on `path`."""
        self._named, self._identity, self._columns = path, identity, columns
        self._path, self.partial = real_path(path), partial_of(path)
        self._progress_file = self._path.with_name(f".{self._path.name}.progress")
        self.rows = self._bytes = 0
        self.restarted = False
        if not self.partial.exists():
            return
        try:
            saved = json.loads(self._progress_file.read_text(encoding="utf-8"))
            found = Identity(saved["job"], saved.get("model", identity.model))
            same = found == identity and saved["format_version"] <= FORMAT_VERSION
            if same and saved["bytes"] <= self.partial.stat().st_size:
                self.rows, self._bytes = saved["rows"], saved["bytes"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.partial} is in the way, and snugfit has no record of writing it. "
                "Move it, or name another --out."
            ) from None
        self.restarted = not same

    def take_over_workbook(self) -> None:
        """A table goes on from the answers that a workbook of the same name could not hold."""
        path = self._named.with_suffix(".xlsx")
        if self.rows or not separator_of(self._named) or not partial_of(path).exists():
            return
        with suppress(InputError), locked_file(path):
            if (book := PredictionFile(path, self._identity, self._columns)).rows:
                with self._appending() as file:
                    self._write_table(book._waiting_rows(), file)
                book._remove_leftovers()

    def write(self, predictions: Iterable[Prediction]) -> None:
        """`predictions` must skip the first `self.rows` rows, which are already written."""
        columns, names = self._columns, self._columns.names()
        with self._appending() as file:
            if separator_of(self._named):
                self._write_table(map(columns.cells, predictions), file)
            elif is_workbook(self._named):
                for cells in self._with_progress(self._checked(predictions), file):
                    file.write(json.dumps(cells, default=str) + "\n")
            else:
                write_json_lines(self._with_progress(predictions, file), file, columns.keys)
        if is_workbook(self._named):
            with replacing(self._path) as draft:
                write_workbook(self._waiting_rows(), draft, names)
        else:
            rename(self.partial, self._path)
        self._remove_leftovers()

    @contextmanager
    def _appending(self) -> Iterator[IO[str]]:
        self._write_progress(self.rows, self._bytes)
        self.partial.touch()
        os.truncate(self.partial, self._bytes)
        try:
            with open_text(self.partial, "a", self._named) as file:
                yield file
        except BaseException:
            if not self.rows:
                self._remove_leftovers()
            raise

    def _write_table(self, rows: Iterable[list[Any]], file: IO[str]) -> None:
        header = [] if self.rows else [self._columns.names()]
        lines = itertools.chain(header, self._with_progress(rows, file))
        write_table(lines, file, separator_of(self._named) or "")

    def _checked(self, predictions: Iterable[Prediction]) -> Iterator[list[Any]]:
        names = self._columns.names()
        for number, cells in enumerate(map(self._columns.cells, predictions), self.rows + 1):
            checked_row(cells, names, number)
            yield cells

    def _waiting_rows(self) -> Iterator[list[Any]]:
        with self.partial.open(encoding="utf-8") as lines:
            yield from map(json.loads, itertools.islice(lines, self.rows))

    def _with_progress(self, predictions: Iterable[T], file: IO[str]) -> Iterator[T]:
        """Yield predictions and save progress. A row is written once the next one is requested."""
        rows, saved_at, remaining = self.rows, time.monotonic(), iter(predictions)

        def save_progress() -> None:
            file.flush()
            os.fsync(file.fileno())
            self._write_progress(rows, os.fstat(file.fileno()).st_size if rows else 0)

        while True:
            try:
                prediction = next(remaining)
            except StopIteration:
                save_progress()
                return
            except BaseException:
                with suppress(OSError):
                    save_progress()
                raise
            yield prediction
            rows += 1
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                save_progress()
                saved_at = time.monotonic()

    def _write_progress(self, rows: int, size: int) -> None:
        saved = {"format_version": FORMAT_VERSION, "rows": rows, "bytes": size}
        write_json(self._progress_file, saved | self._identity._asdict())
        self.rows, self._bytes = rows, size

    def _remove_leftovers(self) -> None:
        self.partial.unlink(missing_ok=True)
        self._progress_file.unlink(missing_ok=True)
