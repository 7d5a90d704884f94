"""The loss of choosing one label, for a row or for a word, and how much each label counts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batches import Batch
from snugfit.errors import InputError, did_you_mean, listing
from snugfit.tasks.task import joined

_WEIGHT = re.compile(r"(.+?)\s*=\s*(\d*\.?\d+(?:[eE][-+]?\d\d?)?)\s*(?:,\s*|$)")


@dataclass(frozen=True)
class CrossEntropy:
    weights: np.ndarray | None = None
    smoothing: float = 0.0

    def count(self, batch: Batch) -> float:
        targets = np.concatenate(batch.targets)
        return len(targets) if self.weights is None else float(self.weights[targets].sum())

    def summed(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return F.cross_entropy(
            *(logits, joined(batch.targets, logits.device)),
            weight=None
            if self.weights is None
            else joined([self.weights], logits.device, logits.dtype),
            label_smoothing=self.smoothing,
            reduction="sum",
        )


def log_shares(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def class_weights(
    given: str | None, labels: Sequence[str], balanced: Callable[[], np.ndarray]
) -> np.ndarray | None:
    """From `--class-weights`. A label that is not named counts once."""
    if given is None:
        return None
    if given == "balanced":
        return balanced()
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
