"""Tables of a question, a context, and the answers that the context holds."""

from collections.abc import Sequence

from snugfit.data import columns
from snugfit.data.cells import as_flag
from snugfit.data.roles.base import Request, Roles
from snugfit.data.row import Row
from snugfit.data.squad import as_answers, locate
from snugfit.data.table import Cells, Table
from snugfit.errors import InputError, listing

_NAMES = {
    "text": ("question", [{"question"}, {"query"}]),
    "text-pair": ("context", [{"context"}, {"passage", "paragraph", "document", "text"}]),
    "label": ("answers", [{"answers"}, {"answer", "answer_text", "answers.text"}]),
}
_OPTIONAL = {
    "answer start": [{"answer_start", "answer_starts", "answers.answer_start"}, {"start"}],
    "impossible": [{"is_impossible"}],
}


def has_offsets(table: Table) -> bool:
    return bool(columns.by_name(table, list(range(len(table.columns))), _OPTIONAL["answer start"]))


def answer_columns(table: Table) -> list[int]:
    return columns.by_name(table, list(range(len(table.columns))), _NAMES["label"][1])


class QuestionRoles(Roles):
    def __init__(self, table: Table, sample: Sequence[Cells], request: Request) -> None:
        super().__init__(table, request)
        found = self._given_columns("text", "text-pair", for_training=["label"])

        def named(names: Sequence[set[str]]) -> list[int]:
            return columns.by_name(table, columns.free_columns(table, {*found.values()}), names)

        for number, (role, (what, names)) in enumerate(_NAMES.items()):
            if role in found or (role == "label" and request.predicting):
                continue
            # In Python, rows may be (question, context) or (question, context, answer).
            in_order = table.format == "records" and not table.named and len(table.columns) > number
            if not (matches := [number] if in_order else named(names)):
                raise InputError(
                    f"Cannot find a column for the {what}. Name one with --{role}. "
                    f"The columns are {listing(table.all_names)}."
                )
            found[role] = columns.only_match(table, sample, matches, role)
        for role, names in () if request.predicting else _OPTIONAL.items():
            found |= dict.fromkeys([role], *matches) if len(matches := named(names)) == 1 else {}
        self._use(found)

    def _read_input(self, row: Row, cells: Cells) -> None:
        row.text, row.pair = self._text(cells, "text"), self._text(cells, "text-pair")

    def _read_example(self, row: Row, cells: Cells) -> None:
        row.text = self._text(cells, "text", "question")
        row.pair = self._text(cells, "text-pair", "context")
        cell, start, flag = (
            cells[self._found[role]] if role in self._found else None
            for role in ("label", *_OPTIONAL)
        )
        impossible = as_flag(flag)
        row.answers, row.notes = locate([] if impossible else as_answers(cell, start), row.pair)
        # An empty list says that there is no answer. An empty cell may just be unfinished.
        if not impossible and (cell is None or not str(cell).strip()):
            row.notes = ["answer is empty, so the question counts as having none"]
