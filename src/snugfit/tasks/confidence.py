"""How far a model's probabilities can be trusted. Rows are counted in bins, and none is kept."""

from collections.abc import Iterable

import numpy as np

Choices = tuple[np.ndarray, np.ndarray]
"""Logits of shape [choices, labels], and each choice's true label."""

_ECE_BINS = 15
# Round numbers, so that one can be typed as --min-score. Scores crowd together just below 1.
_MIN_SCORES = np.concatenate(
    [np.arange(1000) / 1000, np.arange(9991, 10**4) / 10**4, np.arange(99_991, 10**5) / 10**5]
)
_CURVE_POINTS = 50
_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 0.01, 100.0
_BISECTIONS = 20


class CalibrationError:
    """ECE: the mean gap between a probability and how often it comes true, in 15 equal bins."""

    def __init__(self) -> None:
        self._count, self._gaps = 0, np.zeros(_ECE_BINS)

    def add(self, probabilities: np.ndarray, came_true: np.ndarray) -> None:
        bins = (probabilities * _ECE_BINS).astype(np.int64).clip(max=_ECE_BINS - 1)
        self._gaps += np.bincount(bins, probabilities - came_true, _ECE_BINS)
        self._count += len(bins)

    def value(self) -> float:
        return float(np.abs(self._gaps).sum() / self._count)


class CoverageCurve:
    """For each `--min-score`: the share of answers that it keeps, and their accuracy."""

    def __init__(self, min_scores: np.ndarray = _MIN_SCORES) -> None:
        """They rise from 0."""
        self._min_scores, self._counts = min_scores, np.zeros((2, len(min_scores)))

    def add(self, scores: np.ndarray, is_right: np.ndarray) -> None:
        bins = self._min_scores.searchsorted(scores, side="right") - 1
        for counts, counted in zip(self._counts, (bins, bins[is_right]), strict=True):
            counts += np.bincount(counted, minlength=len(counts))

    def _at_each(self) -> np.ndarray:
        kept, right = self._counts[:, ::-1].cumsum(1)[:, ::-1]
        return np.column_stack([self._min_scores, kept / max(kept[0], 1), right / kept.clip(min=1)])

    def at_highest(self) -> dict[str, float | None]:
        _, coverage, accuracy = self._at_each()[-1].tolist()
        return {"coverage": coverage, "covered_accuracy": accuracy if coverage else None}

    def points(self) -> list[list[float]]:
        """Each is a `--min-score`, its coverage and its accuracy. The coverage falls evenly."""
        curve, wanted = self._at_each(), np.arange(_CURVE_POINTS, 0, -1) / _CURVE_POINTS
        chosen = curve[np.unique((-curve[:, 1]).searchsorted(-wanted).clip(max=len(curve) - 1))]
        return chosen[chosen[:, 1] > 0].tolist()


def fit_temperature(parts: Iterable[Choices]) -> float:
    """The divisor of the logits that gives the least cross-entropy. `parts` is read many times."""
    count, mistakes, margins = 0, 0, 0.0
    for logits, targets in parts:
        count, mistakes = count + len(targets), mistakes + (logits.argmax(1) != targets).sum()
        margins += np.diff(np.partition(logits, -2)[:, -2:]).sum(dtype=np.float64)
    # With no mistake, the loss falls for ever as the temperature does. So as in Platt scaling,
    # each target then gives 1 / (count + 2) of its probability to the runner-up.
    doubt = 0.0 if mistakes else margins / (count + 2)
    if not margins:
        return 1.0

    def slope(temperature: float) -> float:
        """Of the loss, by 1 / temperature, in which it is convex."""
        total = doubt
        for logits, targets in parts:
            shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
            odds = np.exp(shifted / temperature)
            expected = np.einsum("ij,ij->i", odds, shifted) / odds.sum(1)
            total += (expected - shifted[np.arange(len(targets)), targets]).sum()
        return total

    low, high = _LEAST_TEMPERATURE, _MOST_TEMPERATURE
    for _ in range(_BISECTIONS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if slope(middle) > 0 else (low, middle)
    return (low * high) ** 0.5


def yes_or_no(logits: np.ndarray, truths: np.ndarray) -> Choices:
    """Sigmoids as choices between two labels. The softmax of (0, x) ends in sigmoid(x)."""
    return np.pad(logits.reshape(-1, 1), ((0, 0), (1, 0))), truths.ravel().astype(np.int64)


def entropy(shares: np.ndarray) -> float:
    """The loss of a model that knows only how common each label is."""
    shares = shares[shares > 0]
    return float(shares @ np.log(1 / shares))
