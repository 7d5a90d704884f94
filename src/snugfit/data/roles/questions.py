"""Tables of a question, a context, and the answers that the context holds."""

from collections.abc import Sequence

from snugfit.data import columns, suspects
from snugfit.data.annotations import as_spans, holds_spans
from snugfit.data.cells import Unusable, as_flag
from snugfit.data.roles.base import Request, Roles
from snugfit.data.row import Answer, Row
from snugfit.data.squad import as_answers, locate
from snugfit.data.suspects import Suspect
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


def has_marked_answers(table: Table, sample: Sequence[Cells]) -> bool:
    """Whether an annotation tool's spans answer questions. Entities would be of several kinds."""
    every = list(range(len(table.columns)))
    if not all(columns.by_name(table, every, _NAMES[role][1]) for role in ("text", "text-pair")):
        return False
    spans = columns.span_column(table, sample)
    cells = () if spans is None else filter(holds_spans, columns.values_of(sample, spans))
    return len({span.label for cell in cells for span in as_spans(cell)}) == 1


class QuestionRoles(Roles):
    def __init__(self, table: Table, sample: Sequence[Cells], request: Request) -> None:
        super().__init__(table, sample, request)
        found = self._given_columns("text", "text-pair", for_training=["label"])

        def named(names: Sequence[set[str]]) -> list[int]:
            return columns.by_name(table, self._free(found), names)

        spans = None if request.predicting else columns.span_column(table, sample)
        if spans is not None and not named(_NAMES["label"][1]):
            found.setdefault("label", spans)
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
        self._has_spans = spans is not None and found["label"] == spans

    def check_content(self) -> None:
        self._check_texts("text", "text-pair")

    def _suspects(self) -> list[Suspect]:
        return [suspects.OTHER_ANSWER, suspects.UNANSWERABLE]

    def _read_input(self, row: Row, cells: Cells) -> None:
        row.text, row.pair = self._text(cells, "text"), self._text(cells, "text-pair")

    def _examples(self, row: Row, cells: Cells) -> list[Row]:
        row.text = self._text(cells, "text", "question")
        row.pair = self._text(cells, "text-pair", "context")
        cell, start, flag = (
            cells[self._found[role]] if role in self._found else None
            for role in ("label", *_OPTIONAL)
        )
        impossible = as_flag(flag)
        if impossible:
            answers = []
        elif self._has_spans and holds_spans(cell):
            answers = [Answer(s.text or row.pair[s.start : s.end], s.start) for s in as_spans(cell)]
            if not all(answer.text.strip() for answer in answers):
                raise Unusable("has an answer that is not in its context")
        else:
            answers = as_answers(cell, start)
        row.answers, row.notes = locate(answers, row.pair)
        # An empty list says that there is no answer. An empty cell may just be unfinished.
        if not impossible and (cell is None or not str(cell).strip()):
            row.notes = ["answer is empty, so the question counts as having none"]
        return [row]
