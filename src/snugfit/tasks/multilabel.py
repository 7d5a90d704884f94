"""Any number of labels a row: a yes or no for each."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batches import Batch
from snugfit.data.encoders.encoder import Example
from snugfit.results import Prediction
from snugfit.tasks.ranking import Ranking, ranking_bytes
from snugfit.tasks.review import NONE, Verdicts, review_bytes
from snugfit.tasks.task import Spell, Task, joined, sent_back


def _truths(batch: Batch, labels: int) -> np.ndarray:
    truths = np.zeros((len(batch.targets), labels), dtype=bool)
    for row, own in zip(truths, batch.targets, strict=True):
        row[own] = True
    return truths


class MultiLabel(Task):
    metrics = ("micro_f1", "macro_f1", "accuracy", "roc_auc", "loss")
    answer_keys = ("labels", "scores")

    def __init__(self, labels: Sequence[str], weights: np.ndarray | None, smoothing: float) -> None:
        """A label's weight is that of its yes against its no."""
        self.labels, self._weights, self._smoothing = labels, weights, smoothing

    @property
    def row_bytes(self) -> int:
        # An untrained model says yes to half of the labels, and each gets a verdict.
        return super().row_bytes + 160 * len(self.labels)

    def scoring_bytes(self, lengths: np.ndarray) -> int:
        rows, labels = len(lengths), len(self.labels)
        # A label is confused only with having none.
        totals = ranking_bytes(rows, labels) + review_bytes(3 * labels, labels)
        return super().scoring_bytes(lengths) + totals

    def count(self, batch: Batch) -> float:
        return len(batch.ids) * len(self.labels)

    def backward(self, outputs: torch.Tensor, batch: Batch, scale: float) -> torch.Tensor:
        alike = outputs.device, outputs.dtype
        # Widened as a tensor, which the probes see, and not in numpy.
        truths = joined([_truths(batch, len(self.labels))], *alike)
        smoothed = truths.mul_(1 - self._smoothing).add_(self._smoothing / 2)
        loss = F.binary_cross_entropy_with_logits(
            *(outputs, smoothed),
            pos_weight=None if self._weights is None else joined([self._weights], *alike),
            reduction="sum",
        )
        return sent_back(loss, scale)

    def average(self, readings: Sequence[np.ndarray]) -> np.ndarray:
        logits = np.stack(readings, dtype=np.float64)
        yes, no = (np.logaddexp.reduce(-np.logaddexp(0, sign * logits)) for sign in (-1, 1))
        return yes - no

    def verdicts(self, readings: np.ndarray, batch: Batch) -> Verdicts:
        truths, guesses = _truths(batch, len(self.labels)), readings > 0
        named = row, label = np.nonzero(truths | guesses)
        true, guess = (np.where(own[named], label, NONE) for own in (truths, guesses))
        return Verdicts(row, true, guess, 1 / (1 + np.exp(-np.abs(readings[named]))))

    def scorer(self) -> "LabelsScorer":
        return LabelsScorer(len(self.labels))

    def decode(self, readings: np.ndarray, example: Example, spell: Spell) -> Prediction:
        shares = np.exp(-np.logaddexp(0, -readings[0].astype(np.float64))).tolist()
        likeliest = np.argsort(-readings[0], kind="stable")
        return Prediction(
            labels=[self.labels[n] for n in likeliest if readings[0, n] > 0],
            scores=dict(zip(self.labels, shares, strict=True)),
            label=self.labels[likeliest[0]],
            score=shares[likeliest[0]],
        )


class LabelsScorer:
    def __init__(self, labels: int) -> None:
        self._right, self._named = np.zeros((2, labels))
        self._rows = self._exact = 0
        self._loss = 0.0
        self._ranking = Ranking()

    def add(self, readings: np.ndarray, batch: Batch) -> None:
        truths, guesses = _truths(batch, len(self._right)), readings > 0
        self._loss += np.logaddexp(0, np.where(truths, -readings, readings), dtype=float).sum()
        self._right += (truths & guesses).sum(0)
        self._named += truths.sum(0) + guesses.sum(0)
        self._rows += len(truths)
        self._exact += int((truths == guesses).all(1).sum())
        self._ranking.add(readings, truths)

    def scores(self) -> dict[str, float | None]:
        return {
            "loss": float(self._loss / self._rows / len(self._right)),
            "accuracy": self._exact / self._rows,
            "macro_f1": float((2 * self._right / self._named.clip(min=1)).mean()),
            "micro_f1": float(2 * self._right.sum() / max(self._named.sum(), 1)),
            "roc_auc": self._ranking.roc_auc(),
        }
