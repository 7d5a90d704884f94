"""The forward pass over a batch, in micro-batches. Validation, `evaluate` and `predict` use it."""

import itertools
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.engine.microbatch import MicroBatch
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.runner import Runner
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

    def work(micro_batch: MicroBatch) -> list[np.ndarray]:
        before_micro_batch()
        indices = shard[micro_batch.rows]
        if not counts[indices].any():
            return []
        rows = batch.take(indices)

        def predict() -> np.ndarray:
            predictions = predict_rows(network, task, rows).cpu().numpy()
            if not np.isfinite(predictions).all():
                raise FloatingPointError
            return predictions

        return np.split(retry_in_fp32(network, runner, predict), counts[indices].cumsum()[:-1])

    network.module.eval()
    runner.retry_on_oom(lambda: network.begin_batch(batch, EpochPosition()))
    with torch.no_grad():
        for attempt in runner.attempts(batch.lengths[shard]):
            with attempt:
                done = [(micro_batch, work(micro_batch)) for micro_batch in attempt]
    local = [pair for m, parts in done for pair in zip(shard[m.rows], parts, strict=False)]
    by_row = dict(itertools.chain(*group.all_gather(local)))
    group.all_reduce(network.carried_state())
    return np.concatenate([by_row[row] for row in sorted(by_row)] or [np.empty((0, 0))])
