"""Gradient accumulation, for a loss that is a sum over rows, and the three losses that use it."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.engine.microbatch import MicroBatch
from snugfit.errors import InputError
from snugfit.integrations import user_model
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.model_call import ModelCall, loss_of, required
from snugfit.integrations.user_batch import IGNORED, UserBatch
from snugfit.integrations.work_planner import Work

if TYPE_CHECKING:
    from snugfit.integrations.stock_network import StockNetwork

Sum = tuple[torch.Tensor, float]
"""A summed loss without its graph, and how many losses are in it."""


class SummedLoss(Protocol):
    rows: UserBatch

    def work(self) -> Work: ...

    def backward(self, micro_batch: MicroBatch, scale: float) -> Sum | None:
        """Backpropagate `scale` times the rows' summed loss. None if they have no target."""


def accumulate(guarded: GuardedModel, loss: SummedLoss, scale: float) -> Sum:
    """Add the gradient of `scale` times the batch's summed loss to the step's gradients."""
    runner = guarded.planner.runner(loss.rows, loss.work())
    for attempt in runner.attempts(loss.rows.lengths):
        with attempt:
            if attempt.is_retry:
                guarded.gradients.zero()
            parts = [loss.backward(micro_batch, scale) for micro_batch in attempt]
    sums, zero = [part for part in parts if part], torch.zeros((), device=guarded.device)
    return sum((summed for summed, _ in sums), zero), sum(count for _, count in sums)


class UserLoss:
    """Guard's `loss_fn(model, micro_batch)`, which gives a summed loss and its count."""

    def __init__(
        self, guarded: GuardedModel, rows: UserBatch, loss_fn: Callable[..., Any], kind: Hashable
    ) -> None:
        self._guarded, self.rows, self._loss_fn, self._kind = guarded, rows, loss_fn, kind

    def forward(self, tensors: Any, checkpointing: bool = False) -> tuple[torch.Tensor, Any]:
        with self._guarded.contexts.checkpointed(checkpointing):
            result = self._loss_fn(self._guarded.model, tensors)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and user_model.is_number(result[0])):
            raise InputError(
                "loss_fn(model, micro_batch) must return two things: the sum of the "
                "micro-batch's losses, and how many there are. A mean alone cannot be "
                'weighted. For example: F.cross_entropy(..., reduction="sum"), len(labels).'
            )
        return result[0], result[1]

    def work(self) -> Work:
        return Work(self._kind, self.rows.probing(self._probe), can_shorten=False)

    def _probe(self, tensors: Any, checkpointing: bool) -> None:
        self._guarded.gradients.backward(self.forward(tensors, checkpointing)[0])

    def backward(self, micro_batch: MicroBatch, scale: float) -> Sum | None:
        loss, count = self.forward(self.rows.trimmed(micro_batch), micro_batch.checkpointing)
        if not count:
            return None
        self._guarded.gradients.backward(loss * scale)
        return loss.detach(), float(count)


class ForwardLoss:
    """The loss that the model's forward returns. Its micro-batches' parts add up to the mean."""

    divisor = 1.0

    def __init__(self, guarded: GuardedModel, call: ModelCall) -> None:
        self._guarded, self._call, self.rows = guarded, call, call.rows

    def work(self) -> Work:
        return Work("forward loss", self.rows.probing(self._probe), can_shorten=True)

    def _probe(self, tensors: Any, checkpointing: bool) -> None:
        with self._guarded.contexts.checkpointed(checkpointing):
            loss = required(loss_of(self._call.unsplit(tensors)))
        self._guarded.gradients.backward(loss)

    def backward(self, micro_batch: MicroBatch, scale: float) -> Sum | None:
        if not (count := int(self._call.counts[micro_batch.rows].sum())):
            return None
        with self._guarded.contexts.checkpointed(micro_batch.checkpointing):
            loss = required(self._call(self.rows.trimmed(micro_batch)).sums.get("loss"))
        self._guarded.gradients.backward(loss * scale)
        return loss.detach(), count


class NetworkLoss:
    """The same loss of a stock model, computed by our network on rows without padding."""

    def __init__(self, stock: "StockNetwork", rows: UserBatch, unpadded: Batch) -> None:
        self._stock, self._unpadded = stock, unpadded
        self.rows = rows.with_lengths(unpadded.lengths)
        self.counts = np.array([np.count_nonzero(row != IGNORED) for row in unpadded.targets])
        self.items: float | None = None

    @property
    def divisor(self) -> float:
        """Of the summed loss, as the model's own forward would divide it."""
        if self.items and self._stock.divides_by_items:
            return self.items
        return float(self.counts.sum()) or 1.0

    def work(self) -> Work:
        return Work("network loss", self._probe, can_shorten=True, network=self._stock.network)

    def _probe(self, lengths: list[int], checkpointing: bool) -> None:
        self._stock.backward(self._stock.dummy_batch(self._unpadded, lengths), checkpointing, 0.0)

    def backward(self, micro_batch: MicroBatch, scale: float) -> Sum | None:
        if not (count := int(self.counts[micro_batch.rows].sum())):
            return None
        rows = self._unpadded.take(micro_batch.rows)
        return self._stock.backward(rows, micro_batch.checkpointing, scale), count
