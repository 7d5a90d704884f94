"""Running a network without gradients, on the same runner as training."""

import itertools
from collections.abc import Callable

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.memory.pieces import Piece
from snugfit.memory.runner import Runner
from snugfit.models.network import Network, Turn
from snugfit.tasks.task import Task
from snugfit.training.team import Team


def readings_of(
    network: Network,
    runner: Runner,
    task: Task,
    batch: Batch,
    before_piece: Callable[[], None] = lambda: None,
    team: Team | None = None,
) -> np.ndarray:
    """What the task reads from each output of a posed batch, in the batch's order."""
    team = team or Team()
    counts, share = task.output_counts(batch), team.share(batch.lengths)

    def work(piece: Piece) -> list[np.ndarray]:
        before_piece()
        if not counts[share[piece.rows]].any():
            return []
        rows = batch.take(share[piece.rows])
        readings = task.read(network(rows), rows).cpu().numpy()
        return np.split(readings, counts[share[piece.rows]].cumsum()[:-1])

    network.module.eval()
    runner.persist(lambda: network.begin(batch, Turn()))
    with torch.no_grad():
        done = runner.run(batch.lengths[share], work)
    found = [pair for p, parts in done for pair in zip(share[p.rows], parts, strict=False)]
    by_row = dict(itertools.chain(*team.gathered(found)))
    team.add_up(network.carried_on())
    return np.concatenate([by_row[row] for row in sorted(by_row)] or [np.empty((0, 0))])
