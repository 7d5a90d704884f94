"""What every kind of table has in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from snugfit.data import columns
from snugfit.data.cells import Unusable, as_group, as_held_out, as_text
from snugfit.data.formats.grid import is_blank
from snugfit.data.row import Row
from snugfit.data.schema import Schema
from snugfit.data.table import Cells, Table
from snugfit.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user and the trained model ask of a table."""

    schema: Schema
    named: Mapping[str, Any]
    """The columns that were given, by their options' names. The other roles are inferred."""
    predicting: bool = False
    paired: bool = False
    """Whether the trained model reads pairs of texts."""
    separator: str | None = None
    one_label: bool = False
    keep: Sequence[str] = ()


class Roles(ABC):
    names: dict[str, Any]
    """Each role's column or columns."""
    has_answers = False
    """Whether the rows go through a chat template, with a loss on the answers alone."""

    def __init__(self, table: Table, request: Request) -> None:
        self.prompt_names: dict[str, str] = {}
        self._table, self._request = table, request
        self._kept = {name: columns.named_column(table, name, "--keep") for name in request.keep}
        self._found: dict[str, int] = {}

    def for_prediction(self, source: int, number: int, cells: Cells) -> Row:
        """Never skips an empty row, since every input needs a prediction."""
        row = Row(source, number, kept={name: cells[n] for name, n in self._kept.items()})
        self._read_input(row, cells)
        return row

    def for_training(self, source: int, number: int, cells: Cells) -> Row | None:
        """Return None for a blank row, and raise Unusable for a row to skip."""
        if is_blank(cells):
            return None
        row = Row(source, number)
        self._read_example(row, cells)
        if self._table.group is not None:
            row.group = as_group(cells[self._table.group])
        if "valid-column" in self._found:
            row.held_out = as_held_out(cells[self._found["valid-column"]])
        return row

    @abstractmethod
    def _read_input(self, row: Row, cells: Cells) -> None: ...

    @abstractmethod
    def _read_example(self, row: Row, cells: Cells) -> None:
        """The input and its target."""

    def _given_columns(self, *roles: str, for_training: Sequence[str]) -> dict[str, int]:
        """The one column that each of these options names. Any other option is refused."""
        request, found = self._request, {}
        if request.separator:
            raise InputError("This task takes no --label-separator.")
        for role, given in request.named.items():
            if given is None or (request.predicting and role not in roles):
                continue
            if role not in (*roles, *for_training, "valid-column"):
                raise InputError(f"This task takes no --{role}.")
            name, *more = [given] if isinstance(given, str) else given
            if more:
                raise InputError(f"This task takes one --{role} column.")
            found[role] = columns.named_column(self._table, name, f"--{role}")
        if len(set(found.values())) < len(found):
            raise InputError(f"{' and '.join('--' + role for role in found)} name the same column.")
        return found

    def _use(self, found: dict[str, int]) -> None:
        self._found = found
        self.names = {role: self._table.columns[n] for role, n in found.items()}
        if self._table.group is not None:
            self.names["group"] = self._table.columns[self._table.group]

    def _text(self, cells: Cells, role: str, what: str | None = None) -> str:
        """If `what` says what the text is, a row without one is skipped."""
        text = as_text(cells[self._found[role]])
        if what and not text.strip():
            raise Unusable(f"has no {what}")
        return text
