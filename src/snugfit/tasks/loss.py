"""The base class of losses. A step's loss is the sum of its rows' terms, divided by one count."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugfit.data.batch import Batch

if TYPE_CHECKING:
    from torch import Tensor


class Loss(ABC):
    """The host prepares a micro-batch's `targets`, and the device computes its `terms`."""

    couples_rows: ClassVar[bool] = False
    """Whether a row's loss depends on the other rows. It then gets a whole batch's outputs."""
    can_be_replayed: ClassVar[bool] = False
    """Whether a CUDA graph may record it. It must have one term for each output, take nothing from
    a batch but its `targets`, and never read a tensor's values."""
    needs_whole_logits: ClassVar[bool] = False
    """Whether a language model must give a micro-batch's logits, and not LazyLogits."""

    def count(self, batch: Batch) -> float:
        """What the whole batch's summed loss is divided by. A row of weight 2 counts twice."""
        counts, weights = self.row_counts(batch), batch.extras.get("weights")
        return float(counts @ np.concatenate(weights, dtype=float) if weights else counts.sum())

    def row_counts(self, batch: Batch) -> np.ndarray:
        """What each row of weight 1 adds to `count`."""
        return np.array([len(targets) for targets in batch.targets])

    def targets(self, batch: Batch) -> Any:
        """An array, or a tuple of them. `terms` gets them as tensors on the device."""
        return np.concatenate(batch.targets, dtype=np.int64)

    @abstractmethod
    def terms(self, outputs: Any, targets: Any) -> Tensor:
        """Neither summed nor averaged. The targets must not be changed in place."""

    def backward(self, outputs: Any, targets: Any, weights: Tensor) -> Tensor:
        """Backpropagate the weighted sum of the terms, and return that sum.

        `weights` is one number for all of them. With padding or rows' weights, each term has one.
        """
        loss = (self.terms(outputs, targets) * weights).sum()
        loss.backward()
        return loss.detach()

    def user_arguments(self, outputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
        """The outputs and targets for a user's `loss_fn`. Without this method it is refused."""
        raise NotImplementedError

    def device_bytes(self, rows: int) -> int:
        """What a loss that couples so many rows takes, for the planner."""
        return 0
