"""What every kind of table has in common."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from snugfit.data import columns, content, suspects
from snugfit.data.annotations import rejection_reason
from snugfit.data.cells import LeftOut, Unusable, as_group, as_held_out, as_text, is_missing
from snugfit.data.formats.grid import is_blank
from snugfit.data.row import Row
from snugfit.data.schema import Schema
from snugfit.data.suspects import Suspect
from snugfit.data.table import Cells, Table, extra_keys
from snugfit.data.unused import Unused
from snugfit.data.weights import WeightColumn
from snugfit.errors import InputError, listing

Purpose = Literal["learn", "check", "predict"]
_OPTIONS = ("text", "text-pair", "label", "negative")


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user and the trained model ask of a table."""

    schema: Schema
    named: Mapping[str, Any]
    """The columns that were given, by their options' names. The other roles are inferred."""
    purpose: Purpose = "learn"
    task_named: bool = False
    resuming: bool = False
    """A run that has started is only warned of what would have refused it."""
    paired: bool = False
    """Whether the trained model reads pairs of texts."""
    separator: str | None = None
    one_label: bool = False
    keep: Sequence[str] = ()
    passage_of: Callable[[str], str] | None = None
    """Finds the text of an id in `--corpus`."""
    teacher_labels: Collection[str] | None = None
    """None without a teacher. With one, a row needs no label, and a table no column of them."""

    @property
    def predicting(self) -> bool:
        return self.purpose == "predict"

    @property
    def has_teacher(self) -> bool:
        return self.teacher_labels is not None


class Roles(ABC):
    names: dict[str, Any]
    """Each role's column or columns."""
    has_answers = False
    """Whether the rows go through a chat template, with a loss on the answers alone."""
    takes_weights = True

    def __init__(self, table: Table, sample: Sequence[Cells], request: Request) -> None:
        self.prompt_names: dict[str, str] = {}
        self._table, self._sample, self._request = table, sample, request
        self._kept = {name: columns.named_column(table, name, "--keep") for name in request.keep}
        self._found: dict[str, int] = {}
        self._several: dict[str, list[int]] = {}
        self._notes: list[str] = []
        """For every row."""
        self._weights = WeightColumn(sample, table.weight)

    def for_prediction(self, source: int, number: int, cells: Cells) -> list[Row]:
        """Never skips an empty row, since every input needs a prediction."""
        row = Row(source, number, kept={name: cells[n] for name, n in self._kept.items()})
        self._read_input(row, cells)
        self._account_for_unused(row, cells)
        return [row]

    def for_training(self, source: int, number: int, cells: Cells) -> list[Row]:
        """Most records give one row, and a blank one gives none. Raises Unusable to skip it."""
        table = self._table
        if is_blank(cells) and not extra_keys(cells):
            return []
        if table.verdict is not None and (reason := rejection_reason(cells[table.verdict])):
            raise LeftOut(reason)
        # Validation counts every row once, so a row that is marked for it needs no --weight.
        counts_once = table.weight is not None and self._is_held_out(cells)
        weight = 1.0 if counts_once else self._weights.read(cells)
        rows = self._examples(Row(source, number), cells)
        self._account_for_unused(rows[0], cells)
        for row in rows:
            if table.group is not None:
                row.group = as_group(cells[table.group])
            row.held_out, row.weight = self._is_held_out(cells), weight
        return rows

    def _is_left_to_teacher(self, cells: Cells, role: str = "label") -> bool:
        if not self._request.has_teacher:
            return False
        return role not in self._found or is_missing(cells[self._found[role]])

    def _is_held_out(self, cells: Cells) -> bool:
        return "valid-column" in self._found and as_held_out(cells[self._found["valid-column"]])

    @abstractmethod
    def _read_input(self, row: Row, cells: Cells) -> None: ...

    @abstractmethod
    def _examples(self, row: Row, cells: Cells) -> list[Row]:
        """The empty `row` with its input and target, or a copy for each of several targets."""

    # Checking what the columns hold.

    @abstractmethod
    def check_content(self) -> None:
        """Raise if a column holds something other than what its role needs."""

    def _check_texts(self, *roles: str, only_numbers: bool = False) -> None:
        """A column that the user named gets only a warning, since that settles the refusal."""
        for role in (role for role in roles if role in self._found):
            name, values = self._column(role)
            called_text = columns.plain_name(name) in set().union(*columns.TEXT_NAMES)
            kind = content.not_texts(values, called_text=called_text)
            if not kind or self._table.format == "text" or (only_numbers and kind != "numbers"):
                continue
            if not self._is_named(role):
                raise InputError(
                    f"The column {name!r} would be read as text, but it holds {kind}: "
                    f"{listing(values[:2])}.\nName the column of texts with --{role}. The columns "
                    f"are {listing(self._table.all_names)}."
                )
            self._notes.append(f"{name!r} holds {kind}, which the model reads as text")

    def _column(self, role: str) -> tuple[str, list[Any]]:
        """Its name, and its values in the first rows."""
        column = self._found[role]
        return self._table.columns[column], columns.values_of(self._sample, column)

    def _is_named(self, role: str) -> bool:
        return self._request.named.get(role) is not None

    # Accounting for the other columns.

    @abstractmethod
    def _suspects(self) -> list[Suspect]:
        """What an unread column must not look like."""

    def _keys_read(self) -> Collection[str]:
        """The plain names that are read wherever a row has them."""
        return ()

    @functools.cached_property
    def unused(self) -> Unused:
        table, keys = self._table, self._keys_read()
        read = {*self._found.values(), *self._kept.values(), table.group, table.verdict}
        read |= {table.roles.get("place"), table.weight}
        read |= {column for several in self._several.values() for column in several}
        read |= {n for n, name in enumerate(columns.visible_names(table)) if name in keys}
        if self._request.predicting:
            looked_for = [s for s in self._suspects() if s is suspects.PROMPT]
        else:
            can_read = self.takes_weights and table.weight is None
            weight = suspects.WEIGHT if can_read else suspects.WEIGHT._replace(read_with="")
            looked_for = [s for s in (weight, *self._suspects()) if not self._settles(s)]
        chat = self._found["text" if "text" in self._found else "label"]
        return Unused(
            table, {n for n in read if n is not None}, keys, looked_for, table.columns[chat]
        )

    def _settles(self, suspect: Suspect) -> bool:
        roles = [role for role in suspect.settled_by if role in self.names]
        return bool(roles) and all(map(self._is_named, roles))

    def _account_for_unused(self, row: Row, cells: Cells) -> None:
        notes = list(self._notes)
        for name, suspect, value in self.unused.bearing(cells, row):
            finding = f"{name!r} looks like {suspect.what}, but is not used"
            if not self._request.predicting and not self._request.resuming:
                raise InputError(f"{finding}.\n{self._remedy(name, suspect, value)}")
            notes.append(finding)
        if notes:
            row.notes = [*row.notes, *notes]

    def _remedy(self, name: str, suspect: Suspect, value: Any) -> str:
        ways = [f"To leave it out, give --ignore {columns.quoted(name)}"]
        roles = [role for role in _OPTIONS if isinstance(self.names.get(role), str)]
        if set(roles) & set(suspect.settled_by):
            named = " ".join(f"--{role} {columns.quoted(self.names[role])}" for role in roles)
            ways[0] += f", or name the columns to read: {named}"
        # SQuAD's nested keys are no columns, but --weight can name one.
        can_be_named = name in (*self._table.columns, *self._table.nested)
        can_be_named |= suspect is suspects.WEIGHT and self._table.unit == "question"
        if isinstance(value, list) and suspect.read_with.startswith("--text-pair"):
            ways.insert(0, "To read it, join each list into one text")
        elif suspect.read_with and can_be_named:
            ways.insert(0, f"To read it, give {suspect.read_with.format(columns.quoted(name))}")
        elif suspect.read_with and "." not in name:
            ways.insert(0, "The first rows lack this key. To read it, give the first row one too")
        return ". ".join(ways) + "."

    # Finding and reading the columns.

    def _given_columns(
        self, *roles: str, for_training: Sequence[str], several: str = ""
    ) -> dict[str, int]:
        """The column that each of these options names. Any other option is refused.

        The role `several` may have more than one. It gets its first here, and all in `_several`.
        """
        request, found = self._request, {}
        if request.separator:
            raise InputError("This task takes no --label-separator.")
        for role, given in request.named.items():
            if given is None or (request.predicting and role not in roles):
                continue
            if role not in (*roles, *for_training, "valid-column"):
                raise InputError(f"This task takes no --{role}.")
            names = [given] if isinstance(given, str) else given
            found[role] = [columns.named_column(self._table, name, f"--{role}") for name in names]
            if len(names) > 1 and role != several:
                raise InputError(f"This task takes one --{role} column.")
        every = [column for of_role in found.values() for column in set(of_role)]
        if len(set(every)) < len(every):
            raise InputError(f"{' and '.join('--' + role for role in found)} name the same column.")
        self._several = {role: of_role for role, of_role in found.items() if len(of_role) > 1}
        return {role: of_role[0] for role, of_role in found.items()}

    def _free(self, found: dict[str, int]) -> list[int]:
        several = (column for of_role in self._several.values() for column in of_role)
        return columns.free_columns(self._table, {*found.values(), *several})

    def _use(self, found: dict[str, int]) -> None:
        self._found, names = found, self._table.columns
        self.names = {role: names[n] for role, n in found.items()}
        self.names |= {role: [names[n] for n in many] for role, many in self._several.items()}
        others = {"group": self._table.group, "weight": self._table.weight}
        self.names |= {role: names[n] for role, n in others.items() if n is not None}

    def _cells(self, cells: Cells, role: str) -> list[Any]:
        """Those of a role that may have several columns."""
        return [cells[column] for column in self._several.get(role) or [self._found[role]]]

    def _text(self, cells: Cells, role: str, what: str | None = None) -> str:
        """If `what` says what the text is, a row without one is skipped."""
        text = as_text(cells[self._found[role]])
        if what and not text.strip():
            raise Unusable(f"has no {what}")
        return text
