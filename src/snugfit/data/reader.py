"""Streaming a user's data as rows, with every line accounted for."""

import gzip
import pickle
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np

from snugfit.data.account import Account
from snugfit.data.cells import Unusable
from snugfit.data.columns import plain_name
from snugfit.data.formats.objects import read_objects
from snugfit.data.roles import Roles, Row
from snugfit.data.sources import open_table, paths_in
from snugfit.data.table import Cells, Table, Unreadable, peek
from snugfit.disk import cache_folder, writing_to
from snugfit.errors import InputError
from snugfit.options import ReadOptions


class Reader:
    def __init__(
        self,
        data: Any,
        options: ReadOptions,
        *,
        purpose: Literal["classify", "check", "predict"] = "classify",
        valid_column: str | None = None,
        keep: Sequence[str] = (),
        trained_on: dict[str, Any] | None = None,
    ) -> None:
        """Only `predict` gets unusable rows too, since each needs an answer.

        `trained_on` is how a model's training file was read. Its columns are used if they are here.
        """
        self.options, self.valid_column = options, valid_column
        self.paths = paths_in(data, strings_are_texts=purpose == "predict")
        self.name = "The data" if self.paths is None else str(self.paths[0])
        self.task: str | None = options.task
        """If it was not given, the first table settles it."""
        self.account = Account()
        self._data, self._purpose, self._keep = data, purpose, keep
        self._trained_on: dict[str, Any] = {"columns": {}} | (trained_on or {})
        self._tables: list[Table] = []
        self._sizes = [path.stat().st_size for path in self.paths or []]

    def __iter__(self) -> Iterator[Row]:
        rows = self._all_rows()
        if self.options.max_rows:
            return _sample(rows, self.options.max_rows, self.options.seed or 0)
        return rows

    def place(self, source: int, number: int) -> str:
        """Such as "line 7", with the file's name if there are several."""
        table = self._tables[source]
        file = f"{self.paths[source].name} " if self.paths and len(self.paths) > 1 else ""
        return f"{file}{table.unit} {table.names[number] if table.names else number}"

    def fraction(self) -> float | None:
        """How much has been read, where that is known."""
        if not self._tables or not (bytes_read := self._tables[-1].bytes_read):
            return None
        done = sum(self._sizes[: len(self._tables) - 1]) + bytes_read()
        return min(1, done / max(sum(self._sizes), 1))

    def _all_rows(self) -> Iterator[Row]:
        named = [self.options.text, self.options.label, self.valid_column, *self._keep]
        named += self._trained_on["columns"].values()
        expected = {plain_name(name) for name in named if name and not name.isdecimal()}
        if self.paths is None:
            yield from self._rows(read_objects(self._data), None)
        for path in self.paths or []:
            with _reading(path):
                yield from self._rows(open_table(path, self.options, expected), path)
        if self._purpose != "predict":
            self.account.check(self.name, self.options.max_skipped)

    def _rows(self, table: Table, path: Path | None) -> Iterator[Row]:
        source, account, answering = len(self._tables), self.account, self._purpose == "predict"
        self._tables.append(table)
        about = {"file": path and str(path), "format": table.format, "width": len(table.columns)}
        account.sources.append(about | table.details)
        first, records = peek(table.records)
        sample = [cells for _, cells in first if cells and not isinstance(cells, Unreadable)]
        build = None
        for number, cells in records:
            try:
                if isinstance(cells, Unreadable):
                    raise Unusable(cells.reason)
                if cells and not build:
                    roles = self._roles(table, sample or [cells])
                    account.sources[-1]["columns"] = roles.names
                    build = roles.to_answer if answering else roles.to_learn
                row = self._built(build, source, number, cells) if cells else None
            except Unusable as reason:
                account.skip(str(reason), place := self.place(source, number))
                if answering:
                    kept = dict.fromkeys(self._keep)
                    yield Row(source, number, kept=kept, skipped=f"{place} {reason}")
                continue
            if row is None:
                account.blank += 1
            else:
                account.kept += 1
                yield row

    def _built(self, build: Any, source: int, number: int, cells: Cells) -> Row | None:
        try:
            return build(source, number, cells)
        except InputError as error:
            raise InputError(f"On {self.place(source, number)}: {error}") from error

    def _roles(self, table: Table, sample: list[Cells]) -> Roles:
        self.task = self.task or table.task
        if self._purpose == "classify" and self.task != "classify":
            raise InputError(
                f"Read as {table.format} for --task {self.task}, it has no label for each text, "
                "and only classifiers can be trained and scored. If it is a table, give --format."
            )
        wanted = {"text": self.options.text}
        if self._purpose != "predict" and self.task != "lm":
            wanted["label"] = self.options.label
        if self.valid_column:
            wanted["valid-column"] = self.valid_column
        # A number means the same column only in a file of the same shape.
        if table.named or len(table.columns) == self._trained_on.get("width"):
            for role, name in self._trained_on["columns"].items():
                if role in wanted and wanted[role] is None and name in table.columns:
                    wanted[role] = name
        return Roles(table, sample, self.task, wanted, self._keep)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Name the file in every error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged or cut short: {error}.") from error
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}.") from error


def _sample(rows: Iterator[Row], size: int, seed: int) -> Iterator[Row]:
    """A uniform sample in the input's order. Rows wait on disk until their number is known."""
    folder = cache_folder()
    with writing_to(folder), tempfile.TemporaryFile(dir=folder) as spool:
        total = 0
        for row in rows:
            pickle.dump(row, spool)
            total += 1
        chosen = np.arange(total) < size
        np.random.default_rng(seed).shuffle(chosen)
        spool.seek(0)
        for wanted in chosen:
            row = pickle.load(spool)
            if wanted:
                yield row
