"""Streaming a user's data as rows, with every line accounted for."""

import gzip
import pickle
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.data import columns
from snugfit.data.account import Account
from snugfit.data.cells import Unusable, as_held_out, as_label, as_text
from snugfit.data.formats.grid import filled
from snugfit.data.formats.objects import read_objects
from snugfit.data.sources import Opened, open_file, paths_in
from snugfit.data.table import Cells, Table, Unreadable, peek
from snugfit.disk import cache_folder, writing_to
from snugfit.errors import InputError
from snugfit.options import ReadOptions


@dataclass(slots=True)
class Row:
    place: str
    """Such as "line 7", with the file's name if there are several."""
    text: str = ""
    label: str | None = None
    held_out: bool = False
    kept: dict[str, Any] | None = None
    skipped: str | None = None


class Reader:
    """Labelled rows leave out what is unusable. Unlabelled ones never do: each needs an answer."""

    def __init__(
        self,
        data: Any,
        options: ReadOptions,
        *,
        labelled: bool = True,
        valid_column: str | None = None,
        keep: Sequence[str] = (),
        trained_on: dict[str, str] | None = None,
    ) -> None:
        """`trained_on` names the columns that a model was trained on, to use if they are here."""
        self.options, self.valid_column = options, valid_column
        self.paths = paths_in(data, strings_are_texts=not labelled)
        self.name = "The data" if self.paths is None else str(self.paths[0])
        self.account = Account()
        self._data, self._labelled, self._keep = data, labelled, keep
        self._trained_on = trained_on or {}
        self._bytes_done = 0
        self._opened: Opened | None = None

    def __iter__(self) -> Iterator[Row]:
        rows = self._all_rows()
        if self.options.max_rows:
            return _sample(rows, self.options.max_rows, self.options.seed or 0)
        return rows

    def fraction(self) -> float | None:
        """How much has been read, where that is known."""
        if not self.paths or not self._opened or not self._opened.file:
            return None
        total = sum(path.stat().st_size for path in self.paths)
        return min(1, (self._bytes_done + self._opened.file.bytes_read) / total)

    def _all_rows(self) -> Iterator[Row]:
        named = [self.options.text, self.options.label, self.valid_column, *self._keep]
        named += self._trained_on.values()
        expected = {columns.plain_name(name) for name in named if name and not name.isdecimal()}
        if self.paths is None:
            yield from self._rows(read_objects(self._data), None)
        for path in self.paths or []:
            with _reading(path):
                self._opened = open_file(path, self.options, expected)
                yield from self._rows(self._opened.table, path)
            self._bytes_done += path.stat().st_size
        if self._labelled:
            self.account.check(self.name, self.options.max_skipped)

    def _rows(self, table: Table, path: Path | None) -> Iterator[Row]:
        first, records = peek(table.records)
        sample = [cells for _, cells in first if cells and not isinstance(cells, Unreadable)]
        source = {"file": path and str(path), "format": table.format, **table.details}
        self.account.sources.append(source)
        build = self._builder(table, sample, source) if sample else None
        prefix = f"{path.name} " if path and len(self.paths or ()) > 1 else ""
        for number, cells in records:
            place = f"{prefix}{table.unit} {number}"
            try:
                if isinstance(cells, Unreadable):
                    raise Unusable(cells.reason)
                row = build(place, cells) if cells and build else None
                if cells and not build:
                    raise Unusable("comes after a thousand lines that could not be read")
            except Unusable as reason:
                self.account.skip(str(reason), place)
                if not self._labelled:
                    yield Row(place, kept=dict.fromkeys(self._keep), skipped=f"{place} {reason}")
                continue
            except InputError as error:
                raise InputError(f"{place.capitalize()}: {error}") from error
            if row is None:
                self.account.blank += 1
            else:
                self.account.kept += 1
                yield row

    def _builder(
        self, table: Table, sample: list[Cells], source: dict[str, Any]
    ) -> Callable[[str, Cells], Row | None]:
        found = self._find_columns(table, sample)
        source["columns"] = {role: table.columns[number] for role, number in found.items()}
        text, label, valid = found["text"], found.get("label"), found.get("valid-column")
        kept = {name: columns.named_column(table, name, "--keep") for name in self._keep}

        def unlabelled(place: str, cells: Cells) -> Row:
            return Row(place, as_text(cells[text]), kept={k: cells[n] for k, n in kept.items()})

        def labelled(place: str, cells: Cells) -> Row | None:
            assert label is not None
            content = as_text(cells[text])
            if not content or content.isspace():
                if not filled(cells):
                    return None
                raise Unusable("has no text")
            held_out = valid is not None and as_held_out(cells[valid])
            return Row(place, content, as_label(cells[label]), held_out)

        return labelled if self._labelled else unlabelled

    def _find_columns(self, table: Table, sample: list[Cells]) -> dict[str, int]:
        wanted = {"text": self.options.text}
        if self._labelled:
            wanted["label"] = self.options.label
        if self.valid_column:
            wanted["valid-column"] = self.valid_column
        found = {}
        for role, name in wanted.items():
            if name is None and self._trained_on.get(role) in table.columns:
                name = self._trained_on[role]
            if name is not None:
                found[role] = columns.named_column(table, name, f"--{role}")
        if len(set(found.values())) < len(found):
            raise InputError(f"{' and '.join('--' + role for role in found)} name the same column.")
        for role, find in (("text", columns.find_text), ("label", columns.find_label)):
            if role in wanted and role not in found:
                found[role] = find(table, sample, set(found.values()))
        return found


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
