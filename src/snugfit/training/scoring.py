"""Running a network without gradients, on the same runner as training."""

import itertools
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.memory.pieces import Piece
from snugfit.memory.runner import Runner
from snugfit.models.network import Network, Turn
from snugfit.tasks.task import Task
from snugfit.training.team import Team

T = TypeVar("T")

OVERFLOW_WARNING = (
    "This model overflows in fp16, whose largest number is 65,504. Where it does, the work is "
    "done again in fp32. If that is often, --precision fp32 is quicker."
)


def redone_if_overflowing(network: Network, runner: Runner, work: Callable[[], T]) -> T:
    """`work` raises FloatingPointError if its result is not finite, and then so may this."""
    try:
        return work()
    except FloatingPointError:
        if network.dtype != torch.float16:
            raise
    # Outside the except block, whose traceback holds the first try's tensors.
    with network.in_fp32():
        result = work()
    runner.warn_once(OVERFLOW_WARNING)
    return result


def readings_of(
    network: Network,
    runner: Runner,
    task: Task,
    batch: Batch,
    before_piece: Callable[[], None] = lambda: None,
    team: Team | None = None,
) -> np.ndarray:
    """What the task reads from each output of a posed batch, in the batch's order.

    Raises FloatingPointError if any of it is not finite.
    """
    team = team or Team()
    counts, share = task.output_counts(batch), team.share(batch.lengths)

    def work(piece: Piece) -> list[np.ndarray]:
        before_piece()
        if not counts[share[piece.rows]].any():
            return []
        rows = batch.take(share[piece.rows])

        def read() -> np.ndarray:
            readings = task.read(network(rows), rows).cpu().numpy()
            if not np.isfinite(readings).all():
                raise FloatingPointError
            return readings

        readings = redone_if_overflowing(network, runner, read)
        return np.split(readings, counts[share[piece.rows]].cumsum()[:-1])

    network.module.eval()
    runner.persist(lambda: network.begin(batch, Turn()))
    with torch.no_grad():
        done = runner.run(batch.lengths[share], work)
    found = [pair for p, parts in done for pair in zip(share[p.rows], parts, strict=False)]
    by_row = dict(itertools.chain(*team.gathered(found)))
    team.add_up(network.carried_on())
    return np.concatenate([by_row[row] for row in sorted(by_row)] or [np.empty((0, 0))])
