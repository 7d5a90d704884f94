"""`predict --out`: a file that appears whole, and whose answers outlast a stop on the way."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from snugfit.disk import rename, replacing, write_json
from snugfit.errors import InputError
from snugfit.reporting.predictions import Columns, write_json_lines, write_table, write_workbook
from snugfit.results import Prediction

FORMAT_VERSION = 1
_SECONDS_BETWEEN_MARKS = 2.0
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_WORKBOOK = ".xlsx"
# Any other name gets JSON Lines. These would mislead whoever opens the file.
_NOT_WRITTEN = {
    *(".xls", ".xlsm", ".xlsb", ".ods", ".parquet", ".arrow", ".feather", ".pkl", ".npy"),
    *(".gz", ".zip", ".bz2", ".xz", ".zst", ".html", ".xml", ".pdf", ".docx", ".yaml", ".yml"),
    *(".conll", ".conllu", ".db", ".sqlite"),
}


def check_name(path: Path) -> None:
    if path.suffix.lower() in _NOT_WRITTEN:
        raise InputError(
            f"--out {path}: snugfit does not write {path.suffix} files. "
            "End the name in .jsonl, .csv, .tsv or .xlsx."
        )


class PredictionFile:
    """Answers go to NAME.partial, and a hidden file beside it says how much of that is whole."""

    def __init__(self, path: Path, job: str) -> None:
        """`job` differs between any two commands that could give other answers."""
        self.path, self._job = path, job
        self.partial = path.with_name(f"{path.name}.partial")
        self._mark = path.with_name(f".{path.name}.progress")
        self.rows = self._bytes = 0
        self.starts_again = False
        if not self.partial.exists():
            return
        try:
            mark = json.loads(self._mark.read_text(encoding="utf-8"))
            same = (mark["format_version"], mark["job"]) == (FORMAT_VERSION, job)
            if same and mark["bytes"] <= self.partial.stat().st_size:
                self.rows, self._bytes = mark["rows"], mark["bytes"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.partial} is in the way, and is not known to be snugfit's. "
                "Move it, or name another --out."
            ) from None
        self.starts_again = not same

    def write(self, predictions: Iterable[Prediction], columns: Columns) -> None:
        """`predictions` are those after the first `rows`."""
        suffix = self.path.suffix.lower()
        self._write_mark(self.rows, self._bytes)
        self.partial.touch()
        os.truncate(self.partial, self._bytes)
        # Excel reads a table as UTF-8 only if it starts with a byte-order mark.
        encoding = "utf-8-sig" if suffix in _SEPARATORS else "utf-8"
        try:
            with self.partial.open("a", encoding=encoding, newline="") as file:
                counted = self._counted(predictions, file)
                if suffix in _SEPARATORS:
                    write_table(counted, file, columns, _SEPARATORS[suffix], header=not self.rows)
                elif suffix == _WORKBOOK:
                    for cells in map(columns.cells, counted):
                        file.write(json.dumps(cells, default=str) + "\n")
                else:
                    write_json_lines(counted, file, columns.keys)
        except BaseException:
            if not self.rows:
                self._remove_leftovers()
            raise
        if suffix == _WORKBOOK:
            with self.partial.open(encoding="utf-8") as lines, replacing(self.path) as draft:
                write_workbook(map(json.loads, lines), draft, columns.names())
        else:
            rename(self.partial, self.path)
        self._remove_leftovers()

    def _counted(self, predictions: Iterable[Prediction], file: IO[str]) -> Iterator[Prediction]:
        """When the writer asks for a prediction, it has written the one before."""
        rows, marked, remaining = self.rows, time.monotonic(), iter(predictions)

        def mark() -> None:
            file.flush()
            os.fsync(file.fileno())
            self._write_mark(rows, os.fstat(file.fileno()).st_size if rows else 0)

        while True:
            try:
                prediction = next(remaining)
            except StopIteration:
                mark()
                return
            except BaseException:
                with suppress(OSError):
                    mark()
                raise
            yield prediction
            rows += 1
            if time.monotonic() - marked > _SECONDS_BETWEEN_MARKS:
                mark()
                marked = time.monotonic()

    def _write_mark(self, rows: int, size: int) -> None:
        mark = {"format_version": FORMAT_VERSION, "job": self._job, "rows": rows, "bytes": size}
        write_json(self._mark, mark)
        self.rows, self._bytes = rows, size

    def _remove_leftovers(self) -> None:
        self.partial.unlink(missing_ok=True)
        self._mark.unlink(missing_ok=True)
