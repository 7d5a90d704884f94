"""The forward pass over a batch, in micro-batches. Validation, `evaluate` and `predict` use it."""

import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.runner import Attempt, Runner
from snugfit.engine.transfer import move
from snugfit.models.network import EpochPosition, Network
from snugfit.tasks.task import Task

T = TypeVar("T")

OVERFLOW_WARNING = (
    "This model overflows in fp16, whose largest number is 65,504. Where it does, the work is "
    "done again in fp32. If that is often, --precision fp32 is quicker."
)


def retry_in_fp32(network: Network, runner: Runner, work: Callable[[], T]) -> T:
    """`work` raises FloatingPointError if its result is not finite, and then so may this."""
    try:
        return work()
    except FloatingPointError:
        if network.weights.dtype != torch.float16:
            raise
    # Retry outside the except block, whose traceback still holds the first try's tensors.
    with network.weights.in_fp32():
        result = work()
    runner.warn_once(OVERFLOW_WARNING)
    return result


def predict_rows(network: Network, task: Task, rows: Batch) -> torch.Tensor:
    """One micro-batch."""
    inputs, targets = move((network.prepare(rows), task.prediction_targets(rows)), network.device)
    return task.predict(network.forward(inputs), targets)


def predict_batch(
    network: Network,
    runner: Runner,
    task: Task,
    batch: Batch,
    before_micro_batch: Callable[[], None] = lambda: None,
    group: ProcessGroup | None = None,
) -> np.ndarray:
    """`task.predict` for every output, in the batch's order.

    Raises FloatingPointError if any of it is not finite.
    """
    group = group or ProcessGroup()
    counts, shard = task.output_counts(batch), group.shard(batch.lengths)

    def by_row(indices: np.ndarray, predictions: torch.Tensor) -> list[tuple[int, np.ndarray]]:
        if not np.isfinite(values := predictions.cpu().numpy()).all():
            raise FloatingPointError
        return list(zip(indices, np.split(values, counts[indices].cumsum()[:-1]), strict=True))

    def one_micro_batch(indices: np.ndarray) -> list[tuple[int, np.ndarray]]:
        before_micro_batch()
        if not counts[indices].any():
            return []
        rows = batch.take(indices)
        return retry_in_fp32(
            network, runner, lambda: by_row(indices, predict_rows(network, task, rows))
        )

    def by_blocks(attempt: Attempt) -> list[tuple[int, np.ndarray]]:
        rows = [shard[m.rows] for m in attempt.all_together() if counts[shard[m.rows]].any()]
        if not rows:
            return []
        assert network.block_major
        done, micro_batches = [], [batch.take(indices) for indices in rows]
        with network.block_major.open(
            micro_batches, attempt.settings, before_chunk=before_micro_batch
        ) as blocks:
            blocks.forward()
            for part, outputs in blocks.outputs():
                indices = np.concatenate(rows[part])
                targets = move(task.prediction_targets(batch.take(indices)), network.device)
                done += by_row(indices, task.predict(outputs, targets))
        return done

    network.module.eval()
    runner.retry_on_oom(lambda: network.begin_batch(batch, EpochPosition()))
    with torch.no_grad(), group.raising_together(FloatingPointError):
        for attempt in runner.attempts(batch.lengths[shard]):
            with attempt:
                if attempt.settings.block_major:
                    local = retry_in_fp32(network, runner, functools.partial(by_blocks, attempt))
                else:
                    local = [pair for m in attempt for pair in one_micro_batch(shard[m.rows])]
    found = dict(itertools.chain(*group.all_gather(local)))
    group.all_reduce(network.carried_state())
    return np.concatenate([found[row] for row in sorted(found)] or [np.empty((0, 0))])
