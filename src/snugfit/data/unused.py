"""Accounting for every column and nested key that nothing reads."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from snugfit.data.columns import is_bookkeeping, plain_name
from snugfit.data.messages import KNOWN_FIELDS
from snugfit.data.nested import as_object, leaves
from snugfit.data.row import Row
from snugfit.data.suspects import Suspect
from snugfit.data.table import Cells, Table, extra_keys

# An object whose keys are ids has new ones in every row.
_MOST_NAMES = 1000


def is_within(name: str, outer_names: Collection[str]) -> bool:
    """Whether it is one of these plain names, or a key inside one."""
    name = plain_name(name)
    return any(name == outer or name.startswith(f"{outer}.") for outer in outer_names)


def snake_case(name: str) -> str:
    return plain_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


class Unused:
    def __init__(
        self,
        table: Table,
        read: Collection[int],
        read_keys: Collection[str],
        suspects: Sequence[Suspect],
        chat_name: str,
    ) -> None:
        """`read_keys` are read even if they first appear after the columns were sampled.

        `chat_name` goes in front of the keys of a chat's turns.
        """
        self.names: list[str] = []
        """Those that a row has had so far."""
        self._table, self._suspects, self._chat_name = table, suspects, chat_name
        self._read = {plain_name(table.columns[n]) for n in read}
        self._read_keys = set(read_keys) - table.ignored
        self._watched = [n for n in range(len(table.columns)) if n not in read]
        self._partly_read = {n for n in self._watched if self._has_read_key(table.columns[n])}
        self._matches: dict[str, list[Suspect]] = {}
        self._first_values: dict[str, Any] = {}

    def _has_read_key(self, column: str) -> bool:
        return any(name.startswith(f"{plain_name(column)}.") for name in self._read)

    def bearing(self, cells: Cells, row: Row) -> list[tuple[str, Suspect, Any]]:
        """Record a row's unread names. Return those that seem to bear on the task, with values."""
        found: list[tuple[str, Suspect, Any]] = []
        if not (self._watched or row.messages or extra_keys(cells)):
            return found
        for name, value in self._values(cells, row):
            suspects = self._matches[name] if name in self._matches else self._record(name)
            if suspects and not (isinstance(value, str) and not value.strip()):
                is_kept = name in self._matches
                first = self._first_values.setdefault(name, value) if is_kept else value
                for suspect in suspects:
                    if suspect.bears(value, first, row):
                        found.append((name, suspect, value))
                        break
        return found

    def _values(self, cells: Cells, row: Row) -> Iterator[tuple[str, Any]]:
        finished = set()
        for column in self._watched:
            name, cell = self._table.columns[column], cells[column]
            if column in self._partly_read:
                cell = as_object(cell) or cell
            # A spreadsheet's empty columns at the end have no names either.
            if cell is None or (not name and not str(cell)):
                continue
            if isinstance(cell, Mapping):
                yield from _filled(name or str(column), cell)
                continue
            yield (name := name or str(column)), cell
            if self._matches.get(name) == []:
                finished.add(column)
        if finished:
            self._watched = [column for column in self._watched if column not in finished]
        for key, cell in extra_keys(cells).items():
            if plain_name(key) not in self._read_keys:
                yield from _filled(str(key), cell)
        for turn in (*(row.messages or ()), *(row.rejected_messages or ())):
            for key in turn:
                if key not in KNOWN_FIELDS:
                    yield from _filled(f"{self._chat_name}.{key}", turn[key])

    def _record(self, name: str) -> list[Suspect]:
        """Returns the suspects that have such a name."""
        in_a_turn = name.startswith(f"{self._chat_name}.")
        is_read = not in_a_turn and is_within(name, self._read)
        parts = snake_case(name.removeprefix(f"{self._chat_name}.")).split(".")
        if in_a_turn:
            # ShareGPT's `markdown.answer` is a turn's own text in another form.
            parts = parts[:1]
        elif self._has_read_key(name.partition(".")[0]):
            # Of a column that is read in part, such as `input`, only the innermost key counts.
            parts = parts[-1:]
        exempt = is_read or is_bookkeeping(parts[-1]) or is_within(name, self._table.ignored)
        suspects = [s for s in self._suspects if not exempt and any(map(s.names.fullmatch, parts))]
        if len(self._matches) < _MOST_NAMES + len(self._table.columns):
            self._matches[name] = suspects
            self.names += [] if is_read else [name]
        return suspects


def _filled(name: str, cell: Any) -> Iterator[tuple[str, Any]]:
    return ((key, value) for key, value in leaves(name, cell) if value is not None)
