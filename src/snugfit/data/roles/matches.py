"""Tables for an embedding model: pairs, triplets, scored pairs, or texts with labels."""

import re
from collections.abc import Sequence
from dataclasses import replace

from snugfit.data import columns
from snugfit.data.cells import Unusable, as_label, as_list, as_score, as_text
from snugfit.data.roles.base import Request, Roles
from snugfit.data.row import Row
from snugfit.data.schema import (
    ANCHOR_AND_POSITIVE_NAMES,
    LABELLED_TEXTS,
    SCORED_TEXTS,
    SOURCE_AND_TARGET_NAMES,
)
from snugfit.data.table import Cells, Table
from snugfit.errors import InputError

_PAIR_NAMES = (
    *ANCHOR_AND_POSITIVE_NAMES,
    *columns.PAIR_NAMES,
    *(("query", other) for other in ("passage", "document", "answer")),
    *(("question", other) for other in ("answer", "context", "passage")),
    *SOURCE_AND_TARGET_NAMES,
)
_NEGATIVE_NAME = re.compile(r"(hard_)?(neg|negatives?)(_?\d+)?")
_SCORE_NAMES = ({*SCORED_TEXTS.label_names, "similarity_score"}, columns.LABEL_NAMES[0])


class MatchRoles(Roles):
    def __init__(self, table: Table, sample: Sequence[Cells], request: Request) -> None:
        named = request.named["negative"] if not request.predicting else None
        super().__init__(table, replace(request, named={**request.named, "negative": None}))
        self._sample = sample
        self._negatives: list[int] = []
        found = self._given_columns("text", for_training=["text-pair", "label"])
        self._negatives = [columns.named_column(table, name, "--negative") for name in named or ()]
        if not named:
            names = ((n, columns.plain_name(table.columns[n])) for n in self._free(found))
            self._negatives = [n for n, name in names if _NEGATIVE_NAME.fullmatch(name)]
        if self._negatives and "label" in found:
            raise InputError("Hard negatives go with plain pairs. Leave --label out.")
        self._use(self._for_prediction(found) if request.predicting else self._inferred(found))
        if self._negatives and not request.predicting:
            self.names["negative"] = [table.columns[n] for n in self._negatives]

    def _free(self, found: dict[str, int]) -> list[int]:
        return columns.free_columns(self._table, {*found.values(), *self._negatives})

    def _find(self, role: str, found: dict[str, int]) -> dict[str, int]:
        if role in found:
            return found
        taken = {*found.values(), *self._negatives}
        column = columns.find_column(role, self._table, self._sample, LABELLED_TEXTS, taken)
        return found | {role: column}

    def _for_prediction(self, found: dict[str, int]) -> dict[str, int]:
        if pair := columns.named_pair(self._table, ANCHOR_AND_POSITIVE_NAMES):
            found = {"text": pair[0]} | found
        return self._find("text", found)

    def _inferred(self, found: dict[str, int]) -> dict[str, int]:
        table, sample, texts_given = self._table, self._sample, "text-pair" in found
        if not texts_given:
            found = self._with_second_text(found)
        found = self._find("text", found)
        if "text-pair" not in found:
            if self._negatives:
                raise InputError("The rows have negatives. Name their positives with --text-pair.")
            return self._find("label", found)
        free = self._free(found)
        scores = columns.by_name(table, free, _SCORE_NAMES)
        if not table.named and not texts_given:
            scores = [n for n in free if columns.are_scores(columns.values_of(sample, n))]
        if scores and "label" not in found and not self._negatives:
            found["label"] = columns.only_match(table, sample, scores, "label")
        return found

    def _with_second_text(self, found: dict[str, int]) -> dict[str, int]:
        """Unless the rows are single texts with labels."""
        table, sample, first = self._table, self._sample, found.get("text")
        others = {*found.values(), *self._negatives} - {first}
        pair = columns.named_pair(table, _PAIR_NAMES, others)
        if pair and first in (None, pair[0]):
            return found | {"text": pair[0], "text-pair": pair[1]}
        free = self._free(found)
        labels = [found["label"]] if "label" in found else []
        labels = labels or columns.by_name(table, free, columns.LABEL_NAMES)
        if labels and (first is not None or table.named):
            return found
        texts = ([] if first is None else [first]) + columns.prose_columns(sample, free)
        if len(texts) == 3 and not self._negatives and not table.named:
            self._negatives = [texts.pop()]
        return found | {"text": texts[0], "text-pair": texts[1]} if len(texts) == 2 else found

    def _read_input(self, row: Row, cells: Cells) -> None:
        row.text = self._text(cells, "text")

    def _read_example(self, row: Row, cells: Cells) -> None:
        row.text = self._text(cells, "text", "text")
        if "text-pair" not in self._found:
            if as_list(label := cells[self._found["label"]]) is not None:
                raise Unusable("has a list where one label is expected")
            row.label = as_label(label)
            return
        if not (positives := _texts(cells[self._found["text-pair"]])):
            raise Unusable("has no second text")
        row.pair = positives[0]
        if len(positives) > 1:
            row.notes = ["positives are several, of which only the first is used"]
        if "label" in self._found:
            row.value = as_score(cells[self._found["label"]])
        else:
            row.negatives = [text for n in self._negatives for text in _texts(cells[n])]


def _texts(cell: object) -> list[str]:
    """A cell holds one text, or a list of them."""
    items = as_list(cell)
    if items is None or (isinstance(cell, str) and not re.match(r"""\s*\[\s*['"\]]""", cell)):
        items = [cell]
    return [text for text in map(as_text, items) if text.strip()]
