"""What a validation got right and wrong, kept small enough for a checkpoint."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.splits import Split
from snugfit.tasks.confidence import CoverageCurve

NONE = -1
"""The label of a guess that was not made, or of one that nothing called for."""
_MISTAKES = 30
_PAIRS = 20_000


class Outcomes(NamedTuple):
    """Each has an entry for every guess."""

    row: np.ndarray
    true: np.ndarray
    guess: np.ndarray
    confidence: np.ndarray
    """The guess's probability, or whatever else the task's `mistake_measure` names."""

    def mistakes(self, first_row: int, most: int | None = None) -> list[dict[str, Any]]:
        """In the rows' order, or with `most` only so many of the most confident."""
        row, wrong = self.row, np.flatnonzero(self.true != self.guess)
        if most:
            wrong = wrong[np.argsort(-self.confidence[wrong], kind="stable")[:most]]
        columns = {
            "row": first_row + row[wrong],
            "place": wrong - np.searchsorted(row, row[wrong]),
            "true": self.true[wrong],
            "guess": self.guess[wrong],
            "sureness": self.confidence[wrong],
        }
        lines = zip(*(values.tolist() for values in columns.values()), strict=True)
        return [dict(zip(columns, line, strict=True)) for line in lines]


def as_texts(texts: Iterable[str]) -> np.ndarray:
    """An array of numpy's own strings would pad every one to the longest."""
    return np.array(list(texts), dtype=object)


def review_bytes(guesses: int, labels: int) -> int:
    """The most that a Review holds, with a count for each label and each pair that is confused."""
    return 300 * min(guesses, labels**2) + 400 * labels


class Review:
    def __init__(self) -> None:
        self._rows = 0
        self._pairs: Counter[tuple[int, int]] = Counter()
        self._mistakes: list[dict[str, Any]] = []
        self._coverage = CoverageCurve()

    def add(self, outcomes: Outcomes | None, rows: int) -> None:
        if outcomes is None:
            return
        if outcomes.true.dtype.kind == "i":
            self._pairs.update(zip(outcomes.true.tolist(), outcomes.guess.tolist(), strict=True))
        self._coverage.add(outcomes.confidence, outcomes.true == outcomes.guess)
        self._mistakes += outcomes.mistakes(self._rows, _MISTAKES)
        self._mistakes = sorted(self._mistakes, key=lambda mistake: -mistake["sureness"])[
            :_MISTAKES
        ]
        self._rows += rows

    def summary(self) -> dict[str, Any]:
        """`labels` has each one's number and its true, guessed and right counts."""
        labels: dict[int, list[int]] = {}
        for (true, guess), count in self._pairs.items():
            for column, label in enumerate((true, guess, true if true == guess else NONE)):
                labels.setdefault(label, [0, 0, 0])[column] += count
        return {
            "labels": [[label, *labels[label]] for label in sorted(labels.keys() - {NONE})],
            "pairs": [[*pair, count] for pair, count in self._pairs.most_common(_PAIRS)],
            "mistakes": self._mistakes,
            "coverage": self._coverage.points(),
        }


def with_texts(summary: dict[str, Any], split: Split) -> dict[str, Any]:
    """A Review's summary, whose mistakes quote their rows."""
    mistakes = summary.get("mistakes", [])
    rows = split.rows[[mistake["row"] for mistake in mistakes]].tolist()
    texts = split.store.excerpts(rows)
    quoted = [mistake | {"text": texts[row]} for mistake, row in zip(mistakes, rows, strict=True)]
    return summary | {"mistakes": quoted}
