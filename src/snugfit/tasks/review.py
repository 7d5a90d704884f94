"""What a validation got right and wrong, kept small enough for a checkpoint."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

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
    """The guess's probability, or for a number how far off it is."""


def review_bytes(guesses: int, labels: int) -> int:
    """The most that a Review holds, with a count for each label and each pair that is confused."""
    return 300 * min(guesses, labels**2) + 400 * labels


class Review:
    def __init__(self) -> None:
        self._rows = 0
        self._pairs: Counter[tuple[int, int]] = Counter()
        self._mistakes: list[dict[str, Any]] = []

    def add(self, outcomes: Outcomes | None, rows: int) -> None:
        if outcomes is None:
            return
        row, true, guess, confidence = outcomes
        if true.dtype.kind == "i":
            self._pairs.update(zip(true.tolist(), guess.tolist(), strict=True))
        wrong = np.flatnonzero(true != guess)
        self._mistakes += [
            {"row": self._rows + int(row[n]), "place": int(n - np.searchsorted(row, row[n]))}
            | {"true": true[n].item(), "guess": guess[n].item(), "sureness": float(confidence[n])}
            for n in wrong[np.argsort(-confidence[wrong], kind="stable")[:_MISTAKES]]
        ]
        self._mistakes = sorted(self._mistakes, key=lambda own: -own["sureness"])[:_MISTAKES]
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
        }
