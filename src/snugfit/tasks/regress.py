"""A number for each row, learnt by its squared error."""

from collections.abc import Sequence

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.data.encoders.encoder import Example
from snugfit.results import Prediction
from snugfit.tasks.ranking import Ranking, ranking_bytes
from snugfit.tasks.review import Verdicts
from snugfit.tasks.task import Spell, Task, joined, sent_back


class Regress(Task):
    metrics = ("pearson", "spearman", "mae", "loss")
    answer_keys = ("value",)

    def scoring_bytes(self, lengths: np.ndarray) -> int:
        return super().scoring_bytes(lengths) + ranking_bytes(len(lengths), 1)

    def backward(self, outputs: torch.Tensor, batch: Batch, scale: float) -> torch.Tensor:
        errors = outputs[:, 0] - joined(batch.targets, outputs.device, outputs.dtype)
        return sent_back(errors.square().sum(), scale)

    def average(self, readings: Sequence[np.ndarray]) -> np.ndarray:
        return np.mean(readings, axis=0)

    def verdicts(self, readings: np.ndarray, batch: Batch) -> Verdicts:
        true, guess = np.concatenate(batch.targets), readings[:, 0]
        return Verdicts(np.arange(len(true)), true, guess, np.abs(true - guess))

    def scorer(self) -> "ValueScorer":
        return ValueScorer()

    def decode(self, readings: np.ndarray, example: Example, spell: Spell) -> Prediction:
        return Prediction(value=float(readings[0, 0]))


class ValueScorer:
    def __init__(self) -> None:
        self._origin: np.ndarray | None = None
        self._products = np.zeros((3, 3))
        self._squared = self._absolute = 0.0
        self._ranking = Ranking()

    def add(self, readings: np.ndarray, batch: Batch) -> None:
        targets = np.concatenate(batch.targets)[:, None]
        pairs = np.hstack([readings, targets]).astype(np.float64)
        # Measured from the first row, sums of squares do not cancel however large the mean is.
        self._origin = pairs[0] if self._origin is None else self._origin
        terms = np.column_stack([pairs - self._origin, np.ones(len(pairs))])
        self._products += terms.T @ terms
        errors = pairs[:, 0] - pairs[:, 1]
        self._squared += float(errors @ errors)
        self._absolute += np.abs(errors).sum()
        self._ranking.add(readings, targets)

    def scores(self) -> dict[str, float | None]:
        sums, rows = self._products[2, :2], self._products[2, 2]
        (guessed, shared), (_, true) = self._products[:2, :2] - np.outer(sums, sums) / rows
        return {
            "loss": float(self._squared / rows),
            "pearson": float(shared / (guessed * true) ** 0.5) if min(guessed, true) > 0 else None,
            "spearman": self._ranking.spearman(),
            "mae": float(self._absolute / rows),
        }
