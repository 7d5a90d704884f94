"""Scores that need every row at once. Past a size they are left out, to keep memory flat."""

import numpy as np

MOST_SCORES = 4_000_000


class Ranking:
    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []
        self._size = 0

    def add(self, scores: np.ndarray, truths: np.ndarray) -> None:
        """Both are [rows, columns]."""
        self._size += scores.size
        self._parts.append((scores.astype(np.float32), truths))
        if self._size > MOST_SCORES:
            self._parts.clear()

    def _column(self, number: int) -> tuple[np.ndarray, ...]:
        sides = zip(*self._parts, strict=True)
        return tuple(np.concatenate([part[:, number] for part in side]) for side in sides)

    def roc_auc(self) -> float | None:
        """The mean over the columns that have rows of both kinds."""
        areas = []
        for number in range(self._parts[0][0].shape[1] if self._parts else 0):
            scores, truths = self._column(number)
            own, others = scores[truths], np.sort(scores[~truths])
            if len(own) and len(others):
                below = sum(np.searchsorted(others, own, side).sum() for side in ("left", "right"))
                areas.append(below / 2 / len(own) / len(others))
        return float(np.mean(areas)) if areas else None

    def spearman(self) -> float | None:
        ranks = [_ranks(values) for values in self._column(0)] if self._parts else []
        return float(np.corrcoef(ranks)[0, 1]) if ranks and all(map(np.ptp, ranks)) else None


def _ranks(values: np.ndarray) -> np.ndarray:
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[kinds]
