"""A number for each row, learnt by its squared error."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from snugfit.data.batch import Batch
from snugfit.data.encoders.encoder import Example
from snugfit.data.schema import SCORED_TEXTS
from snugfit.data.splits import Split
from snugfit.models.head import REGRESSION
from snugfit.records.results import Prediction
from snugfit.tasks.loss import Loss
from snugfit.tasks.ranking import Ranking, ranking_bytes
from snugfit.tasks.review import Outcomes
from snugfit.tasks.scoring_memory import ScoringMemory
from snugfit.tasks.task import Decode, Scorer, Task

if TYPE_CHECKING:
    from torch import Tensor


class SquaredError(Loss):
    can_be_replayed = True

    def targets(self, batch: Batch) -> np.ndarray:
        return np.concatenate(batch.targets, dtype=np.float32)

    def terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs[:, 0] - targets).square()

    def user_arguments(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[:, 0], targets


class Regress(Task):
    name = kind = "regress"
    loss, options = SquaredError(), ("weight",)
    schema, head, title = SCORED_TEXTS, REGRESSION, "regression model"
    error_metrics, mistake_measure = ("mae",), "error"
    metrics = ("pearson", "spearman", "mae", "loss")
    prediction_keys = ("value",)
    can_fit_head = True

    @property
    def memory(self) -> ScoringMemory:
        return ScoringMemory(scorer_bytes=lambda lengths: ranking_bytes(len(lengths), 1))

    def metric_arguments(
        self, predictions: np.ndarray, batch: Batch
    ) -> tuple[np.ndarray, np.ndarray]:
        return predictions[:, 0], np.concatenate(batch.targets)

    def outcomes(self, predictions: np.ndarray, batch: Batch) -> Outcomes:
        true, guess = np.concatenate(batch.targets), predictions[:, 0]
        return Outcomes(np.arange(len(true)), true, guess, np.abs(true - guess))

    def baseline(self, split: Split) -> dict[str, float | None]:
        """Every row gets the mean."""
        values = (np.concatenate(batch.targets, dtype=np.float64) for batch in split.in_order())
        mean, sums = sum(part.sum() for part in values) / len(split), np.zeros(2)
        for batch in split.in_order():
            errors = np.concatenate(batch.targets, dtype=np.float64) - mean
            sums += errors @ errors, np.abs(errors).sum()
        loss, mae = (sums / len(split)).tolist()
        return {"loss": loss, "pearson": 0.0, "spearman": 0.0, "mae": mae}

    def scorer(self) -> ValueScorer:
        return ValueScorer()

    def decode(self, predictions: np.ndarray, example: Example, decode: Decode) -> Prediction:
        return Prediction(value=float(predictions[0, 0]))


class Correlation:
    def __init__(self) -> None:
        self._origin: np.ndarray | None = None
        self._products = np.zeros((3, 3))

    def add(self, pairs: np.ndarray) -> None:
        """[pairs, 2]."""
        if len(pairs):
            # Measured from the first pair, sums of squares do not cancel however large the mean is.
            self._origin = pairs[0].astype(float) if self._origin is None else self._origin
            terms = np.column_stack([pairs - self._origin, np.ones(len(pairs))])
            self._products += terms.T @ terms

    def pearson(self) -> float | None:
        sums, pairs = self._products[2, :2], max(self._products[2, 2], 1)
        (first, shared), (_, second) = self._products[:2, :2] - np.outer(sums, sums) / pairs
        return float(shared / (first * second) ** 0.5) if min(first, second) > 0 else None


class ValueScorer(Scorer):
    def __init__(self) -> None:
        self._correlation, self._rows = Correlation(), 0
        self._squared = self._absolute = 0.0
        self._ranking = Ranking()

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        targets = np.concatenate(batch.targets)[:, None]
        pairs = np.hstack([predictions, targets]).astype(np.float64)
        self._correlation.add(pairs)
        self._rows += len(pairs)
        errors = pairs[:, 0] - pairs[:, 1]
        self._squared += float(errors @ errors)
        self._absolute += np.abs(errors).sum()
        self._ranking.add(predictions, targets)

    def scores(self) -> dict[str, float | None]:
        return {
            "loss": float(self._squared / self._rows),
            "pearson": self._correlation.pearson(),
            "spearman": self._ranking.spearman(),
            "mae": float(self._absolute / self._rows),
        }
