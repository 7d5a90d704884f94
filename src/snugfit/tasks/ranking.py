"""Scores that need every row at once. Past a size they are left out, to keep memory flat."""

import numpy as np

MOST_SCORES = 4_000_000


def ranking_bytes(rows: int, columns: int) -> int:
    """The most that a Ranking holds: its scores and truths, and the work of sorting a column."""
    if rows * columns > MOST_SCORES:
        return 5 * MOST_SCORES
    return 8 * rows * columns + 64 * rows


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
        present = sum(truths.any(0) for _, truths in self._parts)
        for number in np.flatnonzero(present).tolist():
            scores, truths = self._column(number)
            positives, others = scores[truths], np.sort(scores[~truths])
            if len(positives) and len(others):
                below = sum(
                    np.searchsorted(others, positives, side).sum() for side in ("left", "right")
                )
                areas.append(below / 2 / len(positives) / len(others))
        return float(np.mean(areas)) if areas else None

    def spearman(self) -> float | None:
        ranks = [_ranks(values) for values in self._column(0)] if self._parts else []
        return float(np.corrcoef(ranks)[0, 1]) if ranks and all(map(np.ptp, ranks)) else None


def _ranks(values: np.ndarray) -> np.ndarray:
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[kinds]
