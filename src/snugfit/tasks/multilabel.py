"""Any number of labels a row: a yes or no for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from snugfit.data.batch import Batch
from snugfit.data.encoders.encoder import Example
from snugfit.data.schema import LABELLED_TEXTS
from snugfit.models.head import MULTI_LABEL
from snugfit.results import Prediction
from snugfit.tasks.crossentropy import class_weights
from snugfit.tasks.ranking import Ranking, ranking_bytes
from snugfit.tasks.review import NONE, Outcomes, review_bytes
from snugfit.tasks.task import Decode, Task, TaskContext, as_tensor

if TYPE_CHECKING:
    from torch import Tensor


def _truths(batch: Batch, labels: int) -> np.ndarray:
    truths = np.zeros((len(batch.targets), labels), dtype=bool)
    for row, own in zip(truths, batch.targets, strict=True):
        row[own] = True
    return truths


class MultiLabel(Task):
    name, kind, several_labels = "classify", "multi-label", True
    schema, head = LABELLED_TEXTS, MULTI_LABEL
    options = ("class_weights", "label_smoothing")
    title, pipeline_arguments = "multi-label classifier", '"some text", top_k=None'
    metrics = ("micro_f1", "macro_f1", "accuracy", "roc_auc", "loss")
    prediction_keys = ("labels", "scores")

    def __init__(self, labels: Sequence[str], weights: np.ndarray | None, smoothing: float) -> None:
        """`weights` are the `pos_weight` of BCEWithLogitsLoss."""
        self.labels, self._weights, self._smoothing = labels, weights, smoothing

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        rows = len(context.train or ())
        weights = class_weights(context, lambda counts: (rows - counts).clip(min=1) / counts)
        return cls(context.labels, weights, context.recipe.label_smoothing)

    @property
    def row_bytes(self) -> int:
        # An untrained model says yes to half of the labels, and each of those gets an outcome.
        return super().row_bytes + 160 * len(self.labels)

    def scoring_bytes(self, lengths: np.ndarray) -> int:
        rows, labels = len(lengths), len(self.labels)
        # A label is confused only with having none.
        totals = ranking_bytes(rows, labels) + review_bytes(3 * labels, labels)
        return super().scoring_bytes(lengths) + totals

    def count(self, batch: Batch) -> float:
        return len(batch.ids) * len(self.labels)

    def summed_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        # The booleans become floats in torch and not in numpy, so that the memory probes see them.
        truths = as_tensor([_truths(batch, len(self.labels))], outputs, floating=True)
        smoothed = truths.mul_(1 - self._smoothing).add_(self._smoothing / 2)
        weights = (
            None if self._weights is None else as_tensor([self._weights], outputs, floating=True)
        )
        return binary_cross_entropy_with_logits(
            outputs, smoothed, pos_weight=weights, reduction="sum"
        )

    def average(self, predictions: Sequence[np.ndarray]) -> np.ndarray:
        logits = np.stack(predictions, dtype=np.float64)
        yes, no = (np.logaddexp.reduce(-np.logaddexp(0, sign * logits)) for sign in (-1, 1))
        return yes - no

    def outcomes(self, predictions: np.ndarray, batch: Batch) -> Outcomes:
        truths, guesses = _truths(batch, len(self.labels)), predictions > 0
        named = row, label = np.nonzero(truths | guesses)
        true, guess = (np.where(own[named], label, NONE) for own in (truths, guesses))
        return Outcomes(row, true, guess, 1 / (1 + np.exp(-np.abs(predictions[named]))))

    def scorer(self) -> LabelsScorer:
        return LabelsScorer(len(self.labels))

    def decode(self, predictions: np.ndarray, example: Example, decode: Decode) -> Prediction:
        probabilities = np.exp(-np.logaddexp(0, -predictions[0].astype(np.float64))).tolist()
        likeliest = np.argsort(-predictions[0], kind="stable")
        return Prediction(
            labels=[self.labels[n] for n in likeliest if predictions[0, n] > 0],
            scores=dict(zip(self.labels, probabilities, strict=True)),
            label=self.labels[likeliest[0]],
            score=probabilities[likeliest[0]],
        )


class LabelsScorer:
    def __init__(self, labels: int) -> None:
        self._right, self._named = np.zeros((2, labels))
        self._rows = self._exact = 0
        self._loss = 0.0
        self._ranking = Ranking()

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        truths, guesses = _truths(batch, len(self._right)), predictions > 0
        self._loss += np.logaddexp(
            0, np.where(truths, -predictions, predictions), dtype=float
        ).sum()
        self._right += (truths & guesses).sum(0)
        self._named += truths.sum(0) + guesses.sum(0)
        self._rows += len(truths)
        self._exact += int((truths == guesses).all(1).sum())
        self._ranking.add(predictions, truths)

    def scores(self) -> dict[str, float | None]:
        return {
            "loss": float(self._loss / self._rows / len(self._right)),
            "accuracy": self._exact / self._rows,
            "macro_f1": float((2 * self._right / self._named.clip(min=1)).mean()),
            "micro_f1": float(2 * self._right.sum() / max(self._named.sum(), 1)),
            "roc_auc": self._ranking.roc_auc(),
        }
