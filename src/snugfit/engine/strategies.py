"""The two ways to turn a batch into its gradient. Both give the gradient of the unsplit batch.

A strategy sees rows only as indices and lengths. Its caller supplies the functions that run them.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch

from snugfit.engine.microbatch import MicroBatch
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.runner import Runner


@dataclass(frozen=True)
class BatchContext:
    """What a strategy needs to know about one batch."""

    runner: Runner
    lengths: np.ndarray
    zero_gradients: Callable[[], None]
    seed: Callable[[int | None], None] = lambda number: None
    """Seeds the random state for the micro-batch of this number, or with None for the loss."""
    group: ProcessGroup = field(default_factory=ProcessGroup)

    def seed_for(self, micro_batch: MicroBatch) -> None:
        self.seed(micro_batch.number * self.group.size + self.group.rank)


class Losses(NamedTuple):
    parts: list[torch.Tensor]
    """They add up to this process's share of the batch's summed loss."""
    micro_batches: int


class StepStrategy(Protocol):
    def backward(self, context: BatchContext) -> Losses:
        """Add this process's share of the batch's gradient to the gradients."""


@dataclass(frozen=True)
class Accumulation:
    """For a loss that is a sum over rows: each micro-batch has its own forward and backward."""

    forward_backward: Callable[[np.ndarray, MicroBatch], torch.Tensor | None]
    """Runs these rows of the batch, and returns their summed loss or None if they have none."""

    def backward(self, context: BatchContext) -> Losses:
        shard = context.group.shard(context.lengths)

        def work(micro_batch: MicroBatch) -> torch.Tensor | None:
            context.seed_for(micro_batch)
            return self.forward_backward(shard[micro_batch.rows], micro_batch)

        done = context.runner.run(context.lengths[shard], work, reset=context.zero_gradients)
        return Losses([loss for _, loss in done if loss is not None], len(done))


class Encoded(NamedTuple):
    vectors: torch.Tensor
    """One for each row, computed without gradients."""
    backward: Callable[[torch.Tensor], None] | None
    """Runs the encoder again, and backpropagates the vectors' gradient. None if it is frozen."""


class Replaying:
    """`GradientCaching.encode` for any forward function, which must give a vector for each row."""

    def __init__(self, forward: Callable[[np.ndarray, MicroBatch], torch.Tensor]) -> None:
        self._forward, self._allowance = forward, 0

    def __call__(self, rows: np.ndarray, micro_batch: MicroBatch) -> Encoded:
        def backward(vectors: torch.Tensor, gradient: torch.Tensor) -> None:
            if vectors.requires_grad:
                vectors.backward(gradient)

        # Each micro-batch brings its share of the retained tokens. Once the shares add up to a
        # whole micro-batch, that one keeps its activations and needs no second pass.
        self._allowance = micro_batch.retained_tokens + self._allowance * bool(micro_batch.number)
        if self._allowance >= (tokens := int(micro_batch.lengths.sum())):
            self._allowance -= tokens
            kept = self._forward(rows, micro_batch)
            return Encoded(kept.detach(), functools.partial(backward, kept))
        with torch.no_grad():
            vectors = self._forward(rows, micro_batch)
        return Encoded(vectors, lambda grad: backward(self._forward(rows, micro_batch), grad))


@dataclass(frozen=True)
class GradientCaching:
    """For a loss that couples rows, as BatchNorm or a contrastive loss does (Gao et al. 2021).

    Every micro-batch is encoded without gradients, and the loss runs on all the vectors at once.
    Then each micro-batch is replayed with the same random state, to backpropagate its part.
    """

    encode: Callable[[np.ndarray, MicroBatch], Encoded]
    loss_backward: Callable[[torch.Tensor, np.ndarray, float], torch.Tensor]
    """Takes the vectors, their rows and a factor. It backpropagates the summed loss times that
    factor, and returns the summed loss."""

    def backward(self, context: BatchContext) -> Losses:
        group, runner, shard = context.group, context.runner, context.group.shard(context.lengths)
        losses: list[torch.Tensor] = []

        def encode(micro_batch: MicroBatch) -> Encoded:
            context.seed_for(micro_batch)
            return self.encode(shard[micro_batch.rows], micro_batch)

        def finish(done: list[tuple[MicroBatch, Encoded]]) -> None:
            local = [
                (shard[micro_batch.rows], encoded.vectors.requires_grad_(bool(encoded.backward)))
                for micro_batch, encoded in done
            ]
            sent = [(rows, v.detach().cpu()) for rows, v in local if group.size > 1]
            gathered = group.gather_until_agreed(sent)
            gathered[group.rank] = local
            rows, parts = zip(*itertools.chain(*gathered), strict=True)
            vectors = torch.cat([part.to(runner.budget.device.torch) for part in parts])
            context.seed(None)
            # Every process runs the whole loss, so each takes an equal part of it.
            loss = self.loss_backward(vectors, np.concatenate(rows), 1 / group.size)
            losses[:] = [loss / group.size]
            for micro_batch, (encodings, backward) in done:
                if backward and encodings.grad is not None:
                    context.seed_for(micro_batch)
                    # Only this process runs the encoder on these rows, so it takes all of that.
                    backward(encodings.grad * group.size)

        def finish_without_rows() -> None:
            context.zero_gradients()
            finish([])

        while True:
            done = runner.run(
                context.lengths[shard], encode, reset=context.zero_gradients, finish=finish
            )
            if not done:
                runner.retry_on_oom(finish_without_rows)
            if group.all_finished():
                return Losses(losses, len(done))
            # Another process ran out of memory and encoded its rows again, with other dropout.
            runner.retry_on_oom(context.zero_gradients)
