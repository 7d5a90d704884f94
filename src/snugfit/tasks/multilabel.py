"""Any number of labels a row: a yes or no for each."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch
from snugfit.data.encoders.encoder import Example
from snugfit.data.schema import LABELLED_TEXTS
from snugfit.data.splits import Split
from snugfit.models.head import MULTI_LABEL
from snugfit.records.results import Prediction
from snugfit.tasks.confidence import CalibrationError, Choices, entropy, yes_or_no
from snugfit.tasks.crossentropy import class_weights
from snugfit.tasks.loss import Loss
from snugfit.tasks.ranking import Ranking, ranking_bytes
from snugfit.tasks.review import NONE, Outcomes, review_bytes
from snugfit.tasks.scoring_memory import ScoringMemory
from snugfit.tasks.task import Decode, LabelCounts, Scorer, Task, TaskContext

if TYPE_CHECKING:
    from torch import Tensor

_THRESHOLDS = np.arange(1, 1000) / 1000
_MOST_POSITIVE_WEIGHT = 10.0


def _logit(probability: Any) -> Any:
    return np.log(probability / (1 - probability))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits, dtype=np.float64))


def _truths(batch: Batch, labels: int) -> np.ndarray:
    truths = np.zeros((len(batch.targets), labels), dtype=bool)
    for row, targets in zip(truths, batch.targets, strict=True):
        row[targets] = True
    return truths


@dataclass(frozen=True)
class BinaryCrossEntropy(Loss):
    can_be_replayed = True

    labels: int
    pos_weight: np.ndarray | None
    smoothing: float

    def row_counts(self, batch: Batch) -> np.ndarray:
        return np.full(len(batch.ids), self.labels)

    def targets(self, batch: Batch) -> tuple[np.ndarray, np.ndarray | None]:
        weights = None if self.pos_weight is None else self.pos_weight.astype(np.float32)
        # The booleans become floats in torch and not in numpy, so that the memory probes see them.
        return _truths(batch, self.labels), weights

    def terms(self, outputs: Tensor, targets: Any) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        truths, pos_weight = targets
        smoothed = truths.to(outputs.dtype).mul_(1 - self.smoothing).add_(self.smoothing / 2)
        return binary_cross_entropy_with_logits(
            outputs, smoothed, pos_weight=pos_weight, reduction="none"
        ).sum(1)

    def user_arguments(self, outputs: Tensor, targets: Any) -> tuple[Tensor, Tensor]:
        return outputs, targets[0].to(outputs.dtype)


class MultiLabel(Task):
    name, kind, several_labels = "classify", "multi-label", True
    schema, head = LABELLED_TEXTS, MULTI_LABEL
    options = ("class_weights", "label_smoothing", "threshold", "weight", "calibrate")
    can_fit_head = True
    title, pipeline_arguments = "multi-label classifier", '"some text", top_k=None'
    metrics = ("micro_f1", "macro_f1", "weighted_f1", "accuracy", "roc_auc", "ece", "loss")
    error_metrics = ("ece",)
    prediction_keys = ("labels", "scores")

    def __init__(self, labels: Sequence[str], weights: np.ndarray | None, recipe: Recipe) -> None:
        self.labels = labels
        self.loss = BinaryCrossEntropy(len(labels), weights, recipe.label_smoothing)
        self._is_auto = recipe.threshold == "auto"
        self.threshold = None if self._is_auto or not recipe.threshold else float(recipe.threshold)

    def chosen(self, logits: np.ndarray) -> np.ndarray:
        return logits > _logit(self.threshold or 0.5)

    @property
    def fits_to_validation(self) -> bool:
        return self._is_auto

    def fitted(self, predicted: Iterable[tuple[np.ndarray, Batch]]) -> Self:
        """The threshold with the best micro-F1. One for each label would overfit the rare ones."""
        above = np.zeros((2, len(_THRESHOLDS) + 1))
        for logits, batch in predicted:
            bins = _logit(_THRESHOLDS).searchsorted(logits)
            for counts, cell_bins in zip(
                above, (bins.ravel(), bins[_truths(batch, len(self.labels))]), strict=True
            ):
                counts += np.bincount(cell_bins, minlength=len(counts))
        guessed, right = above[:, ::-1].cumsum(1)[:, ::-1]
        f1 = 2 * right[1:] / (guessed[1:] + right[0]).clip(min=1)
        # Of equally good thresholds, the middle one is the furthest from any row.
        best, task = np.flatnonzero(f1 == f1.max()), copy.copy(self)
        task.threshold = float(_THRESHOLDS[best[len(best) // 2]])
        return task

    @classmethod
    def recipe_for_rows(cls, recipe: Recipe, train: Split) -> Recipe:
        """Few rows seldom make a label likelier than not, so the model would name almost none."""
        if not recipe.fit_head or recipe.class_weights or recipe.threshold or recipe.calibrate:
            return recipe
        positives = sum(len(row) for batch in train.in_order() for row in batch.targets)
        odds = len(train) * len(train.store.label_places) / max(positives, 1) - 1
        weight = min(round(odds**0.5, 1), _MOST_POSITIVE_WEIGHT) if odds > 1 else None
        return replace(recipe, positive_weight=weight)

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        rows = len(context.train or ())
        weights = class_weights(context, lambda counts: (rows - counts).clip(min=1) / counts)
        if weight := context.recipe.positive_weight:
            weights = np.full(len(context.labels), weight)
        return cls(context.labels, weights, context.recipe)

    @property
    def memory(self) -> ScoringMemory:
        labels = len(self.labels)

        def scorer_bytes(lengths: np.ndarray) -> int:
            # A label is confused only with having none.
            return ranking_bytes(len(lengths), labels) + review_bytes(3 * labels, labels)

        # An untrained model says yes to half of the labels, and each of those gets an outcome.
        return ScoringMemory(output_bytes=160 * labels, scorer_bytes=scorer_bytes)

    def metric_arguments(
        self, predictions: np.ndarray, batch: Batch
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.chosen(predictions).astype(int), _truths(batch, len(self.labels)).astype(int)

    def average(self, predictions: Sequence[np.ndarray]) -> np.ndarray:
        logits = np.stack(predictions, dtype=np.float64)
        yes, no = (np.logaddexp.reduce(-np.logaddexp(0, sign * logits)) for sign in (-1, 1))
        return yes - no

    def outcomes(self, predictions: np.ndarray, batch: Batch) -> Outcomes:
        truths, guesses = _truths(batch, len(self.labels)), self.chosen(predictions)
        named = row, label = np.nonzero(truths | guesses)
        true, guess = (np.where(marked[named], label, NONE) for marked in (truths, guesses))
        towards_guess = np.where(guesses[named], predictions[named], -predictions[named])
        return Outcomes(row, true, guess, _sigmoid(towards_guess))

    def choices(self, outputs: np.ndarray, batch: Batch) -> Choices:
        return yes_or_no(outputs, _truths(batch, len(self.labels)))

    def baseline(self, split: Split) -> dict[str, float | None]:
        """It names the most common label, and any other that most rows have."""
        labels, shares = len(self.labels), split.label_counts(len(self.labels)) / len(split)
        named = (shares > 0.5) | (np.arange(labels) == shares.argmax())
        f1 = named * 2 * shares / (1 + shares)
        batches = split.in_order(self.memory.rows_at_once)
        exact = sum(int((_truths(batch, labels) == named).all(1).sum()) for batch in batches)
        return {
            "loss": (entropy(shares) + entropy(1 - shares)) / labels,
            "accuracy": exact / len(split),
            "macro_f1": float(f1.mean()),
            "micro_f1": float(2 * shares[named].sum() / (shares.sum() + named.sum())),
            "weighted_f1": float(f1 @ shares / (shares.sum() or 1)),
            "roc_auc": 0.5,
        }

    def scorer(self) -> LabelsScorer:
        return LabelsScorer(self)

    def decode(self, predictions: np.ndarray, example: Example, decode: Decode) -> Prediction:
        probabilities = _sigmoid(predictions[0]).tolist()
        likeliest = np.argsort(-predictions[0], kind="stable")
        return Prediction(
            labels=[self.labels[n] for n in likeliest[self.chosen(predictions[0, likeliest])]],
            scores=dict(zip(self.labels, probabilities, strict=True)),
            label=self.labels[likeliest[0]],
            score=probabilities[likeliest[0]],
        )


class LabelsScorer(Scorer):
    def __init__(self, task: MultiLabel) -> None:
        self._task = task
        self._true, self._guessed, self._right = np.zeros((3, len(task.labels)))
        self._rows = self._exact = 0
        self._loss = 0.0
        self._ranking, self._ece = Ranking(), CalibrationError()

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        truths, guesses = _truths(batch, len(self._right)), self._task.chosen(predictions)
        self._loss += np.logaddexp(
            0, np.where(truths, -predictions, predictions), dtype=float
        ).sum()
        self._right += (truths & guesses).sum(0)
        self._true += truths.sum(0)
        self._guessed += guesses.sum(0)
        self._rows += len(truths)
        self._exact += int((truths == guesses).all(1).sum())
        self._ece.add(_sigmoid(predictions).ravel(), truths.ravel())
        self._ranking.add(predictions, truths)

    def scores(self) -> dict[str, float | None]:
        named, threshold = self._true + self._guessed, self._task.threshold
        f1 = 2 * self._right / named.clip(min=1)
        return {
            "loss": float(self._loss / self._rows / len(self._right)),
            "accuracy": self._exact / self._rows,
            "macro_f1": float(f1.mean()),
            "micro_f1": float(2 * self._right.sum() / max(named.sum(), 1)),
            "weighted_f1": float(f1 @ self._true / max(self._true.sum(), 1)),
            "roc_auc": self._ranking.roc_auc(),
            "ece": self._ece.value(),
            **({"threshold": threshold} if threshold else {}),
        }

    def label_counts(self) -> LabelCounts:
        counts = np.column_stack([self._true, self._guessed, self._right]).tolist()
        return dict(zip(self._task.labels, counts, strict=True))
