"""One label a row."""

from collections.abc import Sequence

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.data.encoders.encoder import Example
from snugfit.results import Prediction
from snugfit.tasks.crossentropy import CrossEntropy, log_shares
from snugfit.tasks.ranking import Ranking, ranking_bytes
from snugfit.tasks.review import Verdicts, review_bytes
from snugfit.tasks.task import Spell, Task, sent_back


class Classify(Task):
    metrics = ("macro_f1", "accuracy", "micro_f1", "mcc", "roc_auc", "loss")
    answer_keys = ("label", "score", "scores")

    def __init__(self, labels: Sequence[str], loss: CrossEntropy) -> None:
        self.labels, self._loss = labels, loss

    @property
    def row_bytes(self) -> int:
        # The logits, and four arrays of float64 on the way to their softmax.
        return super().row_bytes + 40 * len(self.labels)

    def scoring_bytes(self, lengths: np.ndarray) -> int:
        sizes = len(lengths), len(self.labels)
        return super().scoring_bytes(lengths) + ranking_bytes(*sizes) + review_bytes(*sizes)

    def count(self, batch: Batch) -> float:
        return self._loss.count(batch)

    def backward(self, outputs: torch.Tensor, batch: Batch, scale: float) -> torch.Tensor:
        return sent_back(self._loss.summed(outputs, batch), scale)

    def average(self, readings: Sequence[np.ndarray]) -> np.ndarray:
        return np.logaddexp.reduce(log_shares(np.stack(readings)))

    def verdicts(self, readings: np.ndarray, batch: Batch) -> Verdicts:
        true, sureness = np.concatenate(batch.targets), np.exp(log_shares(readings).max(1))
        return Verdicts(np.arange(len(true)), true, readings.argmax(1), sureness)

    def scorer(self) -> "ClassScorer":
        return ClassScorer(len(self.labels))

    def decode(self, readings: np.ndarray, example: Example, spell: Spell) -> Prediction:
        shares, best = np.exp(log_shares(readings[0])).tolist(), int(readings[0].argmax())
        scores = dict(zip(self.labels, shares, strict=True))
        return Prediction(label=self.labels[best], score=shares[best], scores=scores)


class ClassScorer:
    """Running counts, which give scikit-learn's scores without holding the rows."""

    def __init__(self, labels: int) -> None:
        self._true, self._guessed, self._right = np.zeros((3, labels))
        self._loss = 0.0
        self._ranking = Ranking()

    def add(self, readings: np.ndarray, batch: Batch) -> None:
        targets = np.concatenate(batch.targets)
        shares, guesses = log_shares(readings), readings.argmax(1)
        self._loss -= shares[np.arange(len(targets)), targets].sum()
        np.add.at(self._true, targets, 1)
        np.add.at(self._guessed, guesses, 1)
        np.add.at(self._right, targets[guesses == targets], 1)
        self._ranking.add(shares, targets[:, None] == np.arange(len(self._true)))

    def scores(self) -> dict[str, float | None]:
        true, guessed, right = self._true, self._guessed, self._right
        rows, seen = true.sum(), true + guessed > 0
        spread = np.sqrt((rows**2 - guessed @ guessed) * (rows**2 - true @ true))
        return {
            "loss": float(self._loss / rows),
            "accuracy": float(right.sum() / rows),
            "macro_f1": float((2 * right[seen] / (true + guessed)[seen]).mean()),
            "micro_f1": float(right.sum() / rows),
            "mcc": float((right.sum() * rows - true @ guessed) / spread) if spread else 0.0,
            "roc_auc": self._ranking.roc_auc(),
        }
