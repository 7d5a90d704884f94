"""Tables for an embedding model: pairs, triplets, scored pairs, or texts with labels."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from snugfit.data import columns, content, limits, suspects
from snugfit.data.cells import LeftOut, ScoreReader, Unusable, as_label, as_list, as_number
from snugfit.data.passages import PassageColumn
from snugfit.data.roles.base import Request, Roles
from snugfit.data.row import Row
from snugfit.data.schema import (
    ANCHOR_AND_POSITIVE_NAMES,
    LABELLED_TEXTS,
    QUERY_AND_PASSAGE_NAMES,
    SCORED_TEXTS,
    SOURCE_AND_TARGET_NAMES,
)
from snugfit.data.suspects import Suspect
from snugfit.data.table import SAMPLE_RECORDS, Cells, Table
from snugfit.data.unused import snake_case
from snugfit.errors import InputError, listing

_PAIR_NAMES = (
    *ANCHOR_AND_POSITIVE_NAMES,
    *columns.PAIR_NAMES,
    *(("query", other) for other in ("passage", "document", "answer")),
    *(("question", other) for other in ("answer", "context", "passage")),
    *SOURCE_AND_TARGET_NAMES,
    *QUERY_AND_PASSAGE_NAMES,
)
_NEGATIVE_NAME = re.compile(r"(hard_)?(neg|negatives?)(_?\d+|_passages|_ctxs)?")
_NEGATIVE_IDS_NAME = re.compile(r"(hard_)?(neg|negative)(_document)?_ids")
# In each of these, a higher value means more alike.
_GRADE_NAMES = {*SCORED_TEXTS.label_names, "similarity_score"}
_MARK_NAMES = {"relevance", "relevance_score", "relatedness", "relatedness_score"} | {
    prefix + name
    for prefix in ("", "is_")
    for name in ("duplicate", "paraphrase", "similar", "match", "relevant")
}
_SCORE_NAMES = (_GRADE_NAMES, columns.LABEL_NAMES[0], _MARK_NAMES)
_CLASS_NUMBERS = {-1, 0, 1, 2, 3}


class MatchRoles(Roles):
    takes_weights = False

    def __init__(self, table: Table, sample: Sequence[Cells], request: Request) -> None:
        super().__init__(table, sample, request)
        for_training = ["text-pair", "label", "negative"]
        found = self._given_columns("text", for_training=for_training, several="negative")
        if "negative" in found:
            self._several = {"negative": [found.pop("negative")]} | self._several
        else:
            names, free = columns.visible_names(table), self._free(found)
            negatives = [n for n in free if _NEGATIVE_NAME.fullmatch(names[n])]
            # Beside the texts, their ids only repeat them.
            negatives = negatives or [n for n in free if _NEGATIVE_IDS_NAME.fullmatch(names[n])]
            if negatives:
                self._several["negative"] = negatives
        if self._several and "label" in found:
            raise InputError("Hard negatives go with plain pairs. Leave --label out.")
        found = self._for_prediction(found) if request.predicting else self._inferred(found)
        self._several = {} if request.predicting else self._several
        self._use(found)
        with_passages = [found.get("text-pair"), *self._several.get("negative", ())]
        self._passages = {
            n: PassageColumn(table.columns[n], request.passage_of)
            for n in with_passages
            if n is not None
        }
        self._scored = {"label", "text-pair"} <= found.keys()
        self._scores = ScoreReader(self._column("label")[1] if self._scored else (), flags=True)
        self._classes: set[float | None] | None = None
        """The scores so far, for as long as they could be the numbers of classes."""

    def _find(self, role: str, found: dict[str, int]) -> dict[str, int]:
        if role in found:
            return found
        taken = {*found.values(), *self._several.get("negative", ())}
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
            if self._several:
                raise InputError("The rows have negatives. Name their positives with --text-pair.")
            if "label" in found or not self._request.has_teacher:
                return self._find("label", found)
            taken, schema = set(found.values()), self._request.schema
            return found | columns.optional_label(table, sample, schema, taken, ())
        free = self._free(found)
        scores = columns.by_name(table, [n for n in free if not self._all_match(n)], _SCORE_NAMES)
        if not table.named and not texts_given:
            scores = [n for n in free if columns.are_scores(columns.values_of(sample, n))]
        if scores and "label" not in found and not self._several:
            found["label"] = columns.only_match(table, sample, scores, "label")
        return found

    def _all_match(self, column: int) -> bool:
        """Equal scores teach nothing, so pairs that are all marked 1 are plain pairs."""
        values = columns.values_of(self._sample, column)
        if self._request.has_teacher and len(values) < len(self._sample):
            # The pairs without a mark are not known to match.
            return False
        # A large file may be sorted by its score.
        may_be_sorted = len(values) > 0.9 * SAMPLE_RECORDS
        is_mark = columns.plain_name(self._table.columns[column]) in _MARK_NAMES
        all_one = len(values) >= 8 and set(map(as_number, values)) == {1}
        return all_one and (is_mark or not may_be_sorted)

    def _with_second_text(self, found: dict[str, int]) -> dict[str, int]:
        """Unless the rows are single texts with labels."""
        table, sample, first = self._table, self._sample, found.get("text")
        others = {*found.values(), *self._several.get("negative", ())} - {first}
        pair = columns.named_pair(table, _PAIR_NAMES, others)
        if pair and first in (None, pair[0]):
            return found | {"text": pair[0], "text-pair": pair[1]}
        free = self._free(found)
        labels = [found["label"]] if "label" in found else []
        labels = labels or columns.by_name(table, free, columns.LABEL_NAMES)
        if labels and (first is not None or table.named):
            return found
        texts = ([] if first is None else [first]) + columns.prose_columns(sample, free)
        if len(texts) == 3 and not self._several and not table.named:
            self._several["negative"] = [texts.pop()]
        return found | {"text": texts[0], "text-pair": texts[1]} if len(texts) == 2 else found

    def _column(self, role: str) -> tuple[str, list[Any]]:
        name, values = super()._column(role)
        if role != "text-pair":
            return name, values
        texts = []
        for cell in values:
            # A bad cell is reported later, with its row.
            with suppress(Unusable, InputError):
                texts += self._passages[self._found[role]].texts(cell)
        return name, texts

    def check_content(self) -> None:
        self._check_texts("text", "text-pair")
        if self._notes and "text-pair" in self._found:
            name, values = self._column("text-pair")
            if content.not_texts(values, called_text=True) == "numbers":
                raise InputError(
                    f"The column {name!r} holds numbers, such as {listing(values[:2])}. An "
                    "embedding model needs the texts themselves, so put them in place of their ids."
                )
        if not self._scored:
            return
        name, values = self._column("label")
        numbers = set(map(as_number, values))
        if numbers <= _CLASS_NUMBERS and columns.plain_name(name) not in _GRADE_NAMES | _MARK_NAMES:
            # In natural language inference, 0 is entailment.
            is_inference = columns.plain_name(self.names["text"]) == "premise"
            if is_inference and (len(numbers) > 2 or not self._is_named("label")):
                raise self._classes_are_no_scores(numbers, "")
            self._classes = None if self._is_named("label") else numbers

    def _classes_are_no_scores(self, numbers: set[Any], remedy: str) -> InputError:
        shown = ", ".join(f"{number:g}" for number in sorted(numbers))
        return InputError(
            f"The column {self.names['label']!r} holds only {shown}. These look like classes, such "
            "as entailment, neutral and contradiction, and not like similarity scores. As scores, "
            "they would pull the pairs of the highest class closest.\nTo learn the classes, give "
            "--task classify. For --task embed, give each pair a `score` that is higher the more "
            f"alike its texts are.{remedy}"
        )

    def _suspects(self) -> list[Suspect]:
        if "text-pair" not in self._found:
            return [suspects.SECOND_TEXT, suspects.NEGATIVE]
        if self._scored:
            return []
        values = {n: columns.values_of(self._sample, n) for n in self._free(self._found)}
        like = [n for n, v in values.items() if content.are_flags(v) or content.are_similarities(v)]
        names = [snake_case(self._table.columns[n]) for n in like]
        score = suspects.PAIR_SCORE
        scores = [score, suspects.PAIR_TARGET, suspects.by_content(score, names)]
        if self._several:
            # A score cannot be read beside negatives.
            scores = [suspect._replace(read_with="") for suspect in scores]
        return [suspects.NEGATIVE, suspects.PAIR_DISTANCE, *scores]

    def _read_input(self, row: Row, cells: Cells) -> None:
        row.text = self._text(cells, "text")

    def _examples(self, row: Row, cells: Cells) -> list[Row]:
        """A row for each positive."""
        row.text = self._text(cells, "text", "text")
        if "text-pair" not in self._found:
            if self._is_left_to_teacher(cells):
                return [row]
            if as_list(label := cells[self._found["label"]]) is not None:
                raise Unusable("has a list where one label is expected")
            row.label = as_label(label)
            return [row]
        if not (positives := self._texts(row, cells, [self._found["text-pair"]])):
            if self._is_single_text(row, cells):
                return [row]
            if as_list(cells[self._found["text-pair"]]) == []:
                # DPR's files keep the questions for which no positive was found.
                raise LeftOut("has an empty list of positives")
            raise Unusable("has no second text")
        limits.check_pairs(len(positives))
        if not self._scored and (marks := self._marks(cells)):
            raise InputError(
                f"The passages have their own marks in {marks[0]!r}, but all would be read as "
                "positives. Put them in lists of `positives` and `negatives`, or give --ignore "
                f"{marks[0]} if all are relevant. --task rerank reads a `label` as their grade."
            )
        if self._scored and not self._is_left_to_teacher(cells):
            row.value = self._score(cells[self._found["label"]])
        elif self._several:
            row.negatives = self._texts(row, cells, self._several["negative"])
        return [replace(row, pair=positive) for positive in positives]

    def _is_single_text(self, row: Row, cells: Cells) -> bool:
        """Whether a row without a second text is one for the teacher, with nothing to lose."""
        has_negatives = self._texts(row, cells, self._several.get("negative", ()))
        return self._is_left_to_teacher(cells) and not has_negatives

    def _marks(self, cells: Cells) -> tuple[str, list[Any]] | None:
        column = self._found["text-pair"]
        return self._passages[column].marks(cells[column], self._table.ignored)

    def _texts(self, row: Row, cells: Cells, among: Sequence[int]) -> list[str]:
        texts = [text for n in among for text in self._passages[n].texts(cells[n])]
        for n in among:
            self.unused.names += [k for k in self._passages[n].unused if k not in self.unused.names]
        kept = [text for text in texts if text.strip()]
        if len(kept) < len(texts):
            row.notes = ["empty passages are left out"]
        return kept

    def _score(self, cell: Any) -> float:
        score = self._scores.read(cell)
        if self._classes is not None:
            self._classes = self._classes | {score} if score in _CLASS_NUMBERS else None
        if self._classes and len(self._classes) > 2:
            remedy = f" If that is so already, give --label {columns.quoted(self.names['label'])}."
            raise self._classes_are_no_scores(self._classes, remedy)
        return score
