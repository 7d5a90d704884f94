"""What the loop asks of any task."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.results import Prediction


class Scorer(Protocol):
    def add(self, outputs: np.ndarray, targets: np.ndarray) -> None: ...

    def scores(self) -> dict[str, float | None]: ...


class Task(Protocol):
    name: str
    metrics: Sequence[str]
    """The first is the default."""

    def count(self, batch: Batch) -> float:
        """What the batch's summed loss is divided by."""

    def summed_loss(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor: ...

    def scorer(self) -> Scorer: ...

    def decode(self, output: np.ndarray) -> Prediction: ...
