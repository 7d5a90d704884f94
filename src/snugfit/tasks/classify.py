"""One label a row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from snugfit.data.batch import Batch
from snugfit.data.encoders.encoder import Example
from snugfit.data.schema import LABELLED_TEXTS
from snugfit.data.splits import Split
from snugfit.models.head import BINARY, SINGLE_LABEL
from snugfit.records.results import Prediction
from snugfit.tasks.confidence import CalibrationError, Choices, entropy, yes_or_no
from snugfit.tasks.crossentropy import (
    CrossEntropy,
    OneLogitCrossEntropy,
    as_two_logits,
    log_probabilities,
)
from snugfit.tasks.ranking import Ranking, ranking_bytes
from snugfit.tasks.review import Outcomes, review_bytes
from snugfit.tasks.scoring_memory import ScoringMemory
from snugfit.tasks.task import Decode, LabelCounts, Scorer, Task, TaskContext

if TYPE_CHECKING:
    from torch import Tensor


class Classify(Task):
    name = kind = "classify"
    schema, head, title = LABELLED_TEXTS, SINGLE_LABEL, "classifier"
    options = ("class_weights", "label_smoothing", "weight", "calibrate", "min_score")
    can_fit_head = True
    metrics = ("macro_f1", "accuracy", "micro_f1", "weighted_f1", "mcc", "roc_auc", "ece", "loss")
    error_metrics = ("ece",)
    prediction_keys = ("label", "score", "scores")

    def __init__(self, labels: Sequence[str], loss: CrossEntropy) -> None:
        self.labels, self.loss = labels, loss

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        return cls(context.labels, CrossEntropy.create(context))

    @property
    def memory(self) -> ScoringMemory:
        def scorer_bytes(lengths: np.ndarray) -> int:
            sizes = len(lengths), len(self.labels)
            return ranking_bytes(*sizes) + review_bytes(*sizes)

        # The logits, and four arrays of float64 on the way to their softmax.
        return ScoringMemory(output_bytes=40 * len(self.labels), scorer_bytes=scorer_bytes)

    def metric_arguments(
        self, predictions: np.ndarray, batch: Batch
    ) -> tuple[np.ndarray, np.ndarray]:
        return predictions.argmax(1), np.concatenate(batch.targets)

    def average(self, predictions: Sequence[np.ndarray]) -> np.ndarray:
        return np.logaddexp.reduce(log_probabilities(np.stack(predictions)))

    def outcomes(self, predictions: np.ndarray, batch: Batch) -> Outcomes:
        true, confidence = (
            np.concatenate(batch.targets),
            np.exp(log_probabilities(predictions).max(1)),
        )
        return Outcomes(np.arange(len(true)), true, predictions.argmax(1), confidence)

    def choices(self, outputs: np.ndarray, batch: Batch) -> Choices:
        targets = np.concatenate(batch.targets)
        return yes_or_no(outputs, targets) if self.head.is_binary else (outputs, targets)

    def withheld(self, answer: Prediction, predictions: np.ndarray, min_score: float) -> Prediction:
        return replace(answer, label=None) if (answer.score or 0) < min_score else answer

    def baseline(self, split: Split) -> dict[str, float | None]:
        counts = split.label_counts(len(self.labels))
        shares = counts / counts.sum()
        most = float(shares.max())
        f1 = 2 * most / (1 + most)
        return {
            "loss": entropy(shares),
            "accuracy": most,
            "macro_f1": f1 / int(np.count_nonzero(counts)),
            "micro_f1": most,
            "weighted_f1": f1 * most,
            "mcc": 0.0,
            "roc_auc": 0.5,
        }

    def scorer(self) -> ClassScorer:
        return ClassScorer(self.labels)

    def decode(self, predictions: np.ndarray, example: Example, decode: Decode) -> Prediction:
        probabilities, best = (
            np.exp(log_probabilities(predictions[0])).tolist(),
            int(predictions[0].argmax()),
        )
        scores = dict(zip(self.labels, probabilities, strict=True))
        return Prediction(label=self.labels[best], score=probabilities[best], scores=scores)


class BinaryClassify(Classify):
    """Two labels on a trained head with one output, such as a reranker's."""

    kind, head = "binary", BINARY

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        return cls(context.labels, OneLogitCrossEntropy.create(context))

    def predict(self, outputs: Tensor, targets: Any) -> Tensor:
        return as_two_logits(outputs)


class ClassScorer(Scorer):
    """Running counts, which give scikit-learn's scores without holding the rows."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self._true, self._guessed, self._right = np.zeros((3, len(labels)))
        self._loss = 0.0
        self._ranking, self._ece = Ranking(), CalibrationError()

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        targets = np.concatenate(batch.targets)
        log_probs, guesses = log_probabilities(predictions), predictions.argmax(1)
        self._loss -= log_probs[np.arange(len(targets)), targets].sum()
        np.add.at(self._true, targets, 1)
        np.add.at(self._guessed, guesses, 1)
        np.add.at(self._right, targets[guesses == targets], 1)
        self._ece.add(np.exp(log_probs.max(1)), guesses == targets)
        self._ranking.add(log_probs, targets[:, None] == np.arange(len(self._true)))

    def scores(self) -> dict[str, float | None]:
        true, guessed, right = self._true, self._guessed, self._right
        rows, seen = true.sum(), true + guessed > 0
        spread = np.sqrt((rows**2 - guessed @ guessed) * (rows**2 - true @ true))
        return {
            "loss": float(self._loss / rows),
            "accuracy": float(right.sum() / rows),
            "macro_f1": float((2 * right[seen] / (true + guessed)[seen]).mean()),
            "micro_f1": float(right.sum() / rows),
            "weighted_f1": float(true[seen] @ (2 * right[seen] / (true + guessed)[seen]) / rows),
            "mcc": float((right.sum() * rows - true @ guessed) / spread) if spread else 0.0,
            "roc_auc": self._ranking.roc_auc(),
            "ece": self._ece.value(),
        }

    def label_counts(self) -> LabelCounts:
        counts = np.column_stack([self._true, self._guessed, self._right]).tolist()
        return dict(zip(self._labels, counts, strict=True))
