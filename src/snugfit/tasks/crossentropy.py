"""The loss of choosing one label, for a row or for a word, and how much each label counts."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from snugfit.data.batch import Batch
from snugfit.errors import InputError, did_you_mean, listing
from snugfit.tasks.loss import Loss
from snugfit.tasks.task import TaskContext

if TYPE_CHECKING:
    from torch import Tensor

_WEIGHT = re.compile(r"(.+?)\s*=\s*(\d*\.?\d+(?:[eE][-+]?\d\d?)?)\s*(?:,\s*|$)")


@dataclass(frozen=True)
class CrossEntropy(Loss):
    can_be_replayed = True

    class_weights: np.ndarray | None = None
    smoothing: float = 0.0

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        weights = class_weights(context, lambda counts: counts.sum() / len(counts) / counts)
        return cls(weights, context.recipe.label_smoothing)

    def row_counts(self, batch: Batch) -> np.ndarray:
        if self.class_weights is None:
            return super().row_counts(batch)
        return np.array([self.class_weights[targets].sum() for targets in batch.targets])

    def targets(self, batch: Batch) -> tuple[np.ndarray, np.ndarray | None]:
        weights = self.class_weights
        return super().targets(batch), None if weights is None else weights.astype(np.float32)

    def terms(self, outputs: Tensor, targets: Any) -> Tensor:
        from torch.nn.functional import cross_entropy

        labels, weights = targets
        weights = None if weights is None else weights.to(outputs.dtype)
        return cross_entropy(
            outputs, labels, weights, reduction="none", label_smoothing=self.smoothing
        )

    def user_arguments(self, outputs: Tensor, targets: Any) -> tuple[Tensor, Tensor]:
        return outputs, targets[0]


class OneLogitCrossEntropy(CrossEntropy):
    """Binary cross-entropy, with class weights and smoothing as for any two labels."""

    def terms(self, outputs: Tensor, targets: Any) -> Tensor:
        return super().terms(as_two_logits(outputs), targets)

    def user_arguments(self, outputs: Tensor, targets: Any) -> tuple[Tensor, Tensor]:
        return super().user_arguments(as_two_logits(outputs), targets)


def as_two_logits(outputs: Tensor) -> Tensor:
    """The softmax of (0, x) is (1 - sigmoid(x), sigmoid(x))."""
    from torch.nn.functional import pad

    return pad(outputs, (1, 0))


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def class_weights(
    context: TaskContext, balanced: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray | None:
    """From `--class-weights`. `balanced` turns the labels' counts into weights."""
    given, labels = context.recipe.class_weights, context.labels
    if given is None or context.train is None:
        return None
    if given == "balanced":
        counts = context.train.label_counts(len(labels))
        # Label smoothing would draw every row towards a label that has no rows and a huge weight.
        return np.where(counts > 0, balanced(counts.clip(min=1)), 1.0)
    if _WEIGHT.sub("", given) or not given:
        raise InputError(f"--class-weights takes balanced, or such as spam=3,ham=1; not {given!r}.")
    named = {label.strip(): float(weight) for label, weight in _WEIGHT.findall(given)}
    for label in named.keys() - set(labels):
        raise InputError(
            f"--class-weights names {label!r}, but the labels are {listing(labels)}."
            + did_you_mean(label, labels)
        )
    weights = np.array([named.get(label, 1.0) for label in labels])
    if not weights.any():
        raise InputError("--class-weights gives every label a weight of 0.")
    return weights
