"""A run's folder: who may write to it, its record and its log."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from snugfit.errors import InputError, listing
from snugfit.records.run_files import (
    ADAPTER_FOLDER,
    CARDS,
    CHECKPOINT_FOLDER,
    LOG,
    RECORD,
    RECORD_VERSION,
    REPORT,
    SENTENCE_FILES,
    holds_a_run,
    read_record,
)
from snugfit.reporting.card import model_card
from snugfit.system.disk import flush, replacing, write_json, writing_to
from snugfit.tasks.registry import task_of_kind
from snugfit.training import checkpoints, ownership

_LOCK = ".snugfit.lock"
_NOT_CONTENT = {_LOCK, ".run.json.draft", ".DS_Store", ".ipynb_checkpoints", "Thumbs.db"}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = checkpoints.Checkpoints(path)
        self._log = path / LOG

    @contextmanager
    def locked(self, *, overwrite: bool) -> Iterator[dict[str, Any] | None]:
        """Hold the folder, and give the record of the run to resume, if there is one."""
        existed = self.path.exists()
        if self.path.is_file():
            raise InputError(f"--out {self.path} is a file. Name a folder.")
        if existed and overwrite:
            self._refuse_files_in_the_way(ownership.RESERVED)
        elif existed:
            self._refuse_foreign()
        lock = filelock.FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or name another --out."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot write to --out {self.path}: {error.strerror}.") from error
        try:
            yield None if overwrite else read_record(self.path)
        finally:
            unused = not existed and not self._content()
            lock.release()
            if unused:
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    self.path.rmdir()

    def _content(self) -> list[str]:
        return sorted({file.name for file in self.path.iterdir()} - _NOT_CONTENT)

    def _refuse_foreign(self) -> None:
        if not (content := self._content()) or read_record(self.path):
            return
        if holds_a_run(self.path):
            raise InputError(
                f"{self.path / RECORD} is damaged or missing, so its run cannot be resumed. "
                "Nothing has been changed.\nPut that file back from a copy, or train on from the "
                f"saved weights: --model {self.path} with another --out."
            )
        raise InputError(
            f"{self.path} holds something else: {listing(content, 4)}.\n"
            "Name another --out, or add --overwrite to write the model beside those files, "
            "in place of any model there."
        )

    def _refuse_files_in_the_way(self, names: Iterable[str]) -> None:
        earlier = ownership.earlier_files(self.path)
        present = (name for name in dict.fromkeys(names) if os.path.lexists(self.path / name))
        if found := [name for name in present if self.path / name not in earlier]:
            raise InputError(
                f"{self.path} holds files that are not an earlier run's or model's, under names "
                f"that the new model needs: {listing(found)}.\n"
                "Move them, or name another --out. Nothing has been changed."
            )

    def clear(self, model_files: Iterable[str] = ()) -> None:
        """Remove an earlier run or model, and nothing else.

        `model_files` are what this model will write beyond the usual. A card is the earlier run's
        only while it is as that run wrote it.
        """
        self._refuse_files_in_the_way([*ownership.RESERVED, *model_files])
        cards = [self.path / name for name in CARDS if self._says(name, self._earlier_card())]
        with writing_to(self.path):
            for path in (*ownership.earlier_files(self.path), *cards):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            for emptied in (ADAPTER_FOLDER, Path(SENTENCE_FILES[-1]).parent):
                with suppress(OSError):
                    (self.path / emptied).rmdir()

    def _earlier_card(self) -> str | None:
        """The model card as an earlier run here wrote it. If the user has edited it, it stays."""
        with suppress(InputError):
            if (record := read_record(self.path)) and record["finished"]:
                recipe = {
                    k: tuple(v) if isinstance(v, list) else v for k, v in record["recipe"].items()
                }
                return model_card(record | {"recipe": recipe}, task_of_kind(record["kind"]))
        return None

    def _says(self, name: str, text: str | None) -> bool:
        path = self.path / name
        return path.is_file() and path.read_text(encoding="utf-8", errors="replace") == text

    def write_record(self, record: dict[str, Any]) -> None:
        record = {"made_by": "snugfit", "format_version": RECORD_VERSION} | record
        with writing_to(self.path):
            if self.checkpoints.latest():
                write_json(self.path / CHECKPOINT_FOLDER / RECORD, record)
            write_json(self.path / RECORD, record)

    def write_card(self, card: str) -> bool:
        """Under the first name that is free. Says whether there was one."""
        for name in CARDS:
            if not os.path.lexists(self.path / name) or self._says(name, card):
                with writing_to(self.path), replacing(self.path / name) as draft:
                    draft.write_text(card, encoding="utf-8")
                return True
        return False

    def write_report(self, page: str) -> bool:
        """Says whether its name was free."""
        path = self.path / REPORT
        if os.path.lexists(path) and not ownership.is_report(path):
            return False
        with writing_to(self.path), replacing(path) as draft:
            draft.write_text(page, encoding="utf-8")
        return True

    def logged(self) -> Iterator[dict[str, Any]]:
        """A power cut can leave lines of zeros, which are passed over."""
        with self._log.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    if isinstance(entry := json.loads(line), dict) and "step" in entry:
                        yield entry

    def rewind_log(self, size: int) -> bool:
        """Drop the lines of steps that will be done again. Says whether all the rest were there."""
        with writing_to(self.path):
            self._log.touch()
            whole = 0
            with self._log.open("rb") as lines:
                for line in lines:
                    if whole + len(line) > size or not line.endswith(b"\n"):
                        break
                    whole += len(line)
            os.truncate(self._log, whole)
        return whole == size

    def log(self, line: dict[str, Any]) -> None:
        with writing_to(self.path), self._log.open("a", encoding="utf-8") as log:
            log.write(json.dumps(line) + "\n")

    def flushed_log_bytes(self) -> int:
        with writing_to(self.path):
            flush(self._log)
            return self._log.stat().st_size
