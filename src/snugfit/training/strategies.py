"""The orders of work that turn a batch into its gradient. Each gives that of the unsplit batch."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from snugfit.data.batch import Batch, Rows
from snugfit.engine.gradient_cache import GradientCache
from snugfit.engine.gradients import Gradients
from snugfit.engine.graphs import BucketGraphs
from snugfit.engine.microbatch import MicroBatch
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.runner import Attempt, Runner
from snugfit.engine.transfer import move
from snugfit.models.network import BlockPass, CoupledNetwork
from snugfit.models.router_loss import Routers
from snugfit.training.objective import Objective

# Each use of randomness has a seed of its own, made of the run's seed, one of these and the step.
# So a step that is redone or resumed draws the same dropout masks.
_MICRO_BATCH_SEED, _BATCH_SEED, _LOSS_SEED = 2, 4, 5


@dataclass(frozen=True)
class Step:
    """One batch, as this process sees it."""

    batch: Batch
    weight: float
    """Of each term of the loss: the loss scale, divided by the whole batch's count."""
    number: int
    run_seed: int
    group: ProcessGroup

    def seed_of(self, micro_batch: MicroBatch) -> int:
        return self._seed(_MICRO_BATCH_SEED, micro_batch.number * self.group.size + self.group.rank)

    @property
    def batch_seed(self) -> int:
        return self._seed(_BATCH_SEED)

    @property
    def loss_seed(self) -> int:
        return self._seed(_LOSS_SEED)

    def _seed(self, purpose: int, *more: int) -> int:
        sequence = np.random.SeedSequence([self.run_seed, purpose, self.number, *more])
        return int(sequence.generate_state(1)[0])


class Losses(NamedTuple):
    parts: list[torch.Tensor]
    """On the device. They add up to this process's share of the batch's weighted loss."""
    micro_batches: int


@dataclass
class Strategy(ABC):
    objective: Objective
    runner: Runner
    gradients: Gradients
    before_micro_batch: Callable[[], None]
    """It may raise, to abandon the step."""

    @abstractmethod
    def backward(self, step: Step) -> Losses:
        """Add this process's share of the batch's gradient to the gradients, which are zero."""


@dataclass
class Accumulation(Strategy):
    """For a loss that is a sum over rows.

    Either each micro-batch has its own forward and backward pass, or they all go through one block
    at a time. The runner's settings choose, and recovery may change that in the middle of a step.
    """

    graphs: BucketGraphs | None

    def backward(self, step: Step) -> Losses:
        shard = step.group.shard(step.batch.lengths)
        if not (routers := self.objective.network.routers):
            return self._backward(step, shard)
        loss_scale = step.weight * (self.objective.task.loss.count(step.batch) or 1.0)
        with routers.backpropagating(self._count_routes(step, shard, routers), loss_scale) as loss:
            parts, micro_batches = self._backward(step, shard)
        return Losses([*parts, loss / step.group.size], micro_batches)

    def _count_routes(self, step: Step, shard: np.ndarray, routers: Routers) -> torch.Tensor:
        """A forward pass over the whole batch, with the dropout that the next one will have."""
        network = self.objective.network
        for attempt in self.runner.attempts(step.batch.lengths[shard]):
            # Gradients are off only inside, so that the runner splits the batch as for training.
            with attempt, torch.no_grad(), routers.counting(network.device) as sums:
                if not attempt.settings.block_major:
                    for micro_batch in attempt:
                        self.before_micro_batch()
                        self.runner.budget.device.seed(step.seed_of(micro_batch))
                        network(step.batch.take(shard[micro_batch.rows]))
                elif rows := self._rows_with_outputs(step, shard, attempt):
                    with self._open_blocks(step, rows, attempt) as blocks:
                        blocks.forward()
        step.group.all_reduce([sums])
        return sums

    def _backward(self, step: Step, shard: np.ndarray) -> Losses:
        if self.graphs and self.graphs.can_run(self.objective.dtype):
            self.graphs.capture_recurring()
        for attempt in self.runner.attempts(step.batch.lengths[shard]):
            with attempt:
                if attempt.is_retry:
                    self.gradients.zero()
                if attempt.settings.block_major:
                    losses = self._by_blocks(step, shard, attempt)
                else:
                    losses = [self._run(step, step.batch.take(shard[m.rows]), m) for m in attempt]
        return Losses([loss for loss in losses if loss is not None], len(attempt.micro_batches))

    def _rows_with_outputs(self, step: Step, shard: np.ndarray, attempt: Attempt) -> Rows:
        counts = self.objective.task.output_counts(step.batch)
        return [shard[m.rows] for m in attempt.all_together() if counts[shard[m.rows]].any()]

    def _open_blocks(
        self, step: Step, rows: Rows, attempt: Attempt
    ) -> AbstractContextManager[BlockPass]:
        block_major = self.objective.network.block_major
        assert block_major
        return block_major.open(
            [step.batch.take(indices) for indices in rows],
            attempt.settings,
            seed=step.seed_of(attempt.micro_batches[0]),
            before_chunk=self.before_micro_batch,
        )

    def _by_blocks(
        self, step: Step, shard: np.ndarray, attempt: Attempt
    ) -> list[torch.Tensor | None]:
        objective, batch = self.objective, step.batch
        if not (rows := self._rows_with_outputs(step, shard, attempt)):
            return []
        with self._open_blocks(step, rows, attempt) as blocks:
            blocks.forward()
            losses: list[torch.Tensor | None] = [
                objective.loss_backward(
                    outputs, batch.take(np.concatenate(rows[part])), step.weight
                )
                for part, outputs in blocks.outputs()
            ]
            blocks.backward()
        return losses

    def _run(self, step: Step, rows: Batch, micro_batch: MicroBatch) -> torch.Tensor | None:
        objective, graphs, device = self.objective, self.graphs, self.runner.budget.device
        self.before_micro_batch()
        if not objective.task.output_counts(rows).any():
            return None
        device.seed(step.seed_of(micro_batch))
        may_replay = micro_batch.replayable and graphs and graphs.can_run(objective.dtype)
        if graphs and may_replay and (bucket := objective.bucket_of(rows)):
            return graphs.run(objective.prepare_bucket(rows, step.weight, bucket))
        inputs = objective.prepare(rows, step.weight, checkpointing=micro_batch.checkpointing)
        return objective.forward_backward(move(inputs, device.torch))


class GradientCaching(Strategy):
    """For a loss that couples rows, as BatchNorm or a contrastive loss does."""

    def backward(self, step: Step) -> Losses:
        shard = step.group.shard(step.batch.lengths)
        while True:
            for attempt in self.runner.attempts(step.batch.lengths[shard]):
                with attempt:
                    if attempt.is_retry:
                        self.gradients.zero()
                    loss = self._two_passes(step, shard, attempt)
            if step.group.all_finished():
                return Losses([loss], len(attempt.micro_batches))
            # Another process ran out of memory and encoded its rows again, with other dropout.
            self.runner.retry_on_oom(self.gradients.zero)

    def _two_passes(self, step: Step, shard: np.ndarray, attempt: Attempt) -> torch.Tensor:
        network, group, device = self.objective.network, step.group, self.runner.budget.device

        def encode(micro_batch: MicroBatch) -> torch.Tensor:
            self.before_micro_batch()
            rows = step.batch.take(shard[micro_batch.rows])
            if isinstance(network, CoupledNetwork):
                return network.encode(rows, micro_batch.retained_tokens)
            return network(rows, checkpointing=micro_batch.checkpointing)

        cache = GradientCache(encode, device, retains_all=isinstance(network, CoupledNetwork))
        vectors = [cache.first_pass(m, step.seed_of(m)).detach().requires_grad_() for m in attempt]

        local = [(shard[m.rows], v) for m, v in zip(attempt.micro_batches, vectors, strict=True)]
        sent = [(rows, part.detach().cpu()) for rows, part in local if group.size > 1]
        gathered = group.gather_until_agreed(sent)
        gathered[group.rank] = local
        indices, parts = zip(*itertools.chain(*gathered), strict=True)
        outputs = torch.cat([part.to(device.torch) for part in parts])
        device.seed(step.loss_seed)
        outputs = network.head(outputs) if isinstance(network, CoupledNetwork) else outputs
        # Every process runs the whole loss, so each takes an equal part of it.
        rows, weight = step.batch.take(np.concatenate(indices)), step.weight / group.size
        loss = self.objective.loss_backward(outputs, rows, weight)

        for micro_batch in attempt:
            gradient = vectors[micro_batch.number].grad
            if gradient is not None and (again := cache.second_pass(micro_batch)).requires_grad:
                # The loss was divided by the number of processes, but only this one
                # backpropagates these rows. Undo that division.
                again.backward(gradient * group.size)
        return loss
