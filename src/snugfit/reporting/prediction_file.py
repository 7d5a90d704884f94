"""`predict --out`: a file that appears only when complete, and can resume after a stop."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from snugfit.errors import InputError
from snugfit.records.results import Prediction
from snugfit.reporting.predictions import (
    SEPARATORS,
    WORKBOOK,
    Columns,
    write_json_lines,
    write_table,
    write_workbook,
)
from snugfit.system.disk import rename, replacing, write_json

FORMAT_VERSION = 1
_SECONDS_BETWEEN_SAVES = 2.0
# Unknown suffixes get JSON Lines, but these would promise a format that snugfit does not write.
_UNSUPPORTED = {
    *(".xls", ".xlsm", ".xlsb", ".ods", ".parquet", ".arrow", ".feather", ".pkl", ".npy"),
    *(".gz", ".zip", ".bz2", ".xz", ".zst", ".html", ".xml", ".pdf", ".docx", ".yaml", ".yml"),
    *(".conll", ".conllu", ".db", ".sqlite"),
}


def check_name(path: Path, option: str = "--out") -> None:
    if path.suffix.lower() in _UNSUPPORTED:
        raise InputError(
            f"{option} {path}: snugfit does not write {path.suffix} files. "
            "End the name in .jsonl, .csv, .tsv or .xlsx."
        )


class PredictionFile:
    """Writes to NAME.partial. A hidden progress file records how much of it is complete."""

    def __init__(self, path: Path, job: str) -> None:
        """`job` is a fingerprint of everything that affects the predictions."""
        self.path, self._job = path, job
        self.partial = path.with_name(f"{path.name}.partial")
        self._progress_file = path.with_name(f".{path.name}.progress")
        self.rows = self._bytes = 0
        self.restarted = False
        if not self.partial.exists():
            return
        try:
            saved = json.loads(self._progress_file.read_text(encoding="utf-8"))
            same = (saved["format_version"], saved["job"]) == (FORMAT_VERSION, job)
            if same and saved["bytes"] <= self.partial.stat().st_size:
                self.rows, self._bytes = saved["rows"], saved["bytes"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.partial} is in the way, and snugfit has no record of writing it. "
                "Move it, or name another --out."
            ) from None
        self.restarted = not same

    def write(self, predictions: Iterable[Prediction], columns: Columns) -> None:
        """`predictions` must skip the first `self.rows` rows, which are already written."""
        suffix = self.path.suffix.lower()
        self._write_progress(self.rows, self._bytes)
        self.partial.touch()
        os.truncate(self.partial, self._bytes)
        # Excel reads a table as UTF-8 only if it starts with a byte-order mark.
        encoding = "utf-8-sig" if suffix in SEPARATORS else "utf-8"
        try:
            with self.partial.open("a", encoding=encoding, newline="") as file:
                counted = self._with_progress(predictions, file)
                if suffix in SEPARATORS:
                    write_table(counted, file, columns, SEPARATORS[suffix], header=not self.rows)
                elif suffix == WORKBOOK:
                    for cells in map(columns.cells, counted):
                        file.write(json.dumps(cells, default=str) + "\n")
                else:
                    write_json_lines(counted, file, columns.keys)
        except BaseException:
            if not self.rows:
                self._remove_leftovers()
            raise
        if suffix == WORKBOOK:
            with self.partial.open(encoding="utf-8") as lines, replacing(self.path) as path:
                write_workbook(map(json.loads, lines), path, columns.names())
        else:
            rename(self.partial, self.path)
        self._remove_leftovers()

    def _with_progress(
        self, predictions: Iterable[Prediction], file: IO[str]
    ) -> Iterator[Prediction]:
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
        saved = {"format_version": FORMAT_VERSION, "job": self._job, "rows": rows, "bytes": size}
        write_json(self._progress_file, saved)
        self.rows, self._bytes = rows, size

    def _remove_leftovers(self) -> None:
        self.partial.unlink(missing_ok=True)
        self._progress_file.unlink(missing_ok=True)
