"""Tables for a reranker. Whatever their layout, a row is a query, one passage and its grade."""

import functools
from dataclasses import replace
from typing import Any

from snugfit.data import columns, limits
from snugfit.data.cells import Malformed, Unusable, as_list
from snugfit.data.roles.matches import MatchRoles
from snugfit.data.row import Row
from snugfit.data.table import Cells
from snugfit.errors import InputError, listing

_PASSAGE_NAMES = ("passages", "documents", "doc", "docs", "candidate", "candidates", "text")
_MORE_PAIR_NAMES = (
    *((query, passage) for query in ("query", "question") for passage in _PASSAGE_NAMES),
    ("text", "text_pair"),
)


class RelevanceRoles(MatchRoles):
    takes_weights = True

    def _with_second_text(self, found: dict[str, int]) -> dict[str, int]:
        table = self._table
        if "text-pair" in (usual := super()._with_second_text(found)):
            return usual
        first = found.get("text")
        pair = columns.named_pair(table, _MORE_PAIR_NAMES, set(found.values()) - {first})
        if not table.named and len(table.columns) == 2:
            pair = 0, 1
        if pair is None or first not in (None, pair[0]):
            raise InputError(
                "A reranker reads a query and a passage. Name their columns with --text and "
                f"--text-pair. The columns are {listing(table.all_names)}."
            )
        return found | {"text": pair[0], "text-pair": pair[1]}

    def _inferred(self, found: dict[str, int]) -> dict[str, int]:
        found = super()._inferred(found)
        if "label" not in found and not self._several:
            lists = columns.by_name(self._table, self._free(found), [{"scores", "grades", "grade"}])
            found |= {"label": lists[0]} if len(lists) == 1 else {}
        return found

    def _for_prediction(self, found: dict[str, int]) -> dict[str, int]:
        if name := self._request.named.get("text-pair"):
            found["text-pair"] = columns.named_column(self._table, name, "--text-pair")
            return self._find("text", found)
        return self._with_second_text(found)

    def check_content(self) -> None:
        super().check_content()
        # Grades such as 0, 1 and 2 are usual here, and are not the numbers of classes.
        self._classes = None

    def _read_input(self, row: Row, cells: Cells) -> None:
        row.text, column = self._text(cells, "text"), self._found["text-pair"]
        if len(passages := self._passages[column].texts(cells[column])) > 1:
            raise Unusable("has several passages, but each needs a row of its own for its score")
        row.pair = "".join(passages)

    def _examples(self, row: Row, cells: Cells) -> list[Row]:
        if self._scored and (grades := as_list(cells[self._found["label"]])) is not None:
            return self._graded_list(row, cells, grades)
        marks = None if self._scored or self._several else self._marks(cells)
        # A `score` is more often a retriever's than a grade.
        if marks and not marks[0].endswith(".score"):
            return self._graded_list(row, cells, marks[1])
        positives = super()._examples(row, cells)
        if self._scored or not self._has_positives:
            return positives
        known = {positive.pair for positive in positives}
        negatives = [text for text in dict.fromkeys(positives[0].negatives) if text not in known]
        limits.check_pairs(len(positives) + len(negatives))
        return [replace(positive, value=1.0, negatives=()) for positive in positives] + [
            replace(row, pair=text, value=0.0, negatives=()) for text in negatives
        ]

    @functools.cached_property
    def _has_positives(self) -> bool:
        """Whether a passage without a grade is relevant. With a teacher, the table must say so."""
        is_called_so = columns.plain_name(self.names["text-pair"]).startswith("pos")
        return is_called_so or bool(self._several) or not self._request.has_teacher

    def _is_single_text(self, row: Row, cells: Cells) -> bool:
        return False

    def _all_match(self, column: int) -> bool:
        return not self._request.has_teacher and super()._all_match(column)

    def _graded_list(self, row: Row, cells: Cells, grades: list[Any]) -> list[Row]:
        row.text, column = self._text(cells, "text", "text"), self._found["text-pair"]
        passages = self._passages[column].texts(cells[column])
        if len(passages) != len(grades):
            found = f"{len(passages)} passages, {len(grades)} grades"
            raise Malformed("does not have one grade for each passage", found)
        limits.check_pairs(len(passages))
        pairs = [pair for pair in zip(passages, grades, strict=True) if pair[0].strip()]
        if not pairs:
            raise Unusable("has no second text")
        if len(pairs) < len(passages):
            row.notes = ["empty passages are left out"]
        return [replace(row, pair=text, value=self._score(grade)) for text, grade in pairs]

    def _score(self, cell: Any) -> float:
        """TREC marks junk with -1 or -2. Any other negative number may be a model's logit."""
        if (grade := super()._score(cell)) < 0 and grade not in (-1, -2):
            raise Malformed("has a grade below 0, which already means not relevant", f"{grade:g}")
        return max(grade, 0.0)
