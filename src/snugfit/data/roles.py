"""Turning a record's cells into a row, by the roles that its columns play."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from snugfit.data import columns
from snugfit.data.cells import Unusable, as_held_out, as_label, as_text, as_words
from snugfit.data.formats.grid import filled
from snugfit.data.table import Cells, Table
from snugfit.errors import InputError


@dataclass(slots=True)
class Row:
    source: int
    number: int
    """With `source`, where the row is: see `Reader.place`."""
    text: str = ""
    label: str | None = None
    words: list[str] | None = None
    tags: list[str] | None = None
    held_out: bool = False
    kept: dict[str, Any] | None = None
    skipped: str | None = None


class Roles:
    def __init__(
        self,
        table: Table,
        sample: Sequence[Cells],
        task: str,
        wanted: dict[str, str | None],
        keep: Sequence[str],
    ) -> None:
        """`wanted` has each role that is needed, with the column's name if one was given."""
        found = {
            role: columns.named_column(table, name, f"--{role}")
            for role, name in wanted.items()
            if name is not None
        }
        if len(set(found.values())) < len(found):
            raise InputError(f"{' and '.join('--' + role for role in found)} name the same column.")
        for role in ("text", "label"):
            if role in wanted and role not in found:
                found[role] = columns.find_column(role, table, sample, task, set(found.values()))
        self.names = {role: table.columns[number] for role, number in found.items()}
        self._text, self._label = found["text"], found.get("label")
        self._valid = found.get("valid-column")
        self._kept = {name: columns.named_column(table, name, "--keep") for name in keep}
        self._tagged = task == "tag"

    def to_answer(self, source: int, number: int, cells: Cells) -> Row:
        """Even an empty row gets an answer."""
        kept = {name: cells[column] for name, column in self._kept.items()}
        return Row(source, number, as_text(cells[self._text]), kept=kept)

    def to_learn(self, source: int, number: int, cells: Cells) -> Row | None:
        """None for a row with nothing in it."""
        words = as_words(cells[self._text]) if self._tagged else None
        text = as_text(cells[self._text]) if words is None else " ".join(words)
        if not text or text.isspace():
            if not filled(cells):
                return None
            raise Unusable("has no text")
        row = Row(source, number, text, words=words)
        if self._valid is not None:
            row.held_out = as_held_out(cells[self._valid])
        if self._label is None:
            return row
        if words is None:
            row.label = as_label(cells[self._label])
        else:
            row.tags = [as_label(tag) for tag in as_words(cells[self._label])]
            if len(row.tags) != len(words):
                raise Unusable("has more or fewer tags than words")
        return row
