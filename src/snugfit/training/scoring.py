"""Running a network without gradients, on the same runner as training."""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.memory.pieces import Piece
from snugfit.memory.runner import Runner
from snugfit.models.network import Network, Turn
from snugfit.tasks.task import Task


def readings_of(
    network: Network,
    runner: Runner,
    task: Task,
    batch: Batch,
    before_piece: Callable[[], None] = lambda: None,
) -> np.ndarray:
    """What the task reads from each output of a posed batch, in the batch's order."""
    counts = task.output_counts(batch)

    def work(piece: Piece) -> list[np.ndarray]:
        before_piece()
        if not counts[piece.rows].any():
            return []
        rows = batch.take(piece.rows)
        readings = task.read(network(rows), rows).cpu().numpy()
        return np.split(readings, counts[piece.rows].cumsum()[:-1])

    network.module.eval()
    runner.persist(lambda: network.begin(batch, Turn()))
    with torch.no_grad():
        done = runner.run(batch.lengths, work)
    by_row = {row: own for p, parts in done for row, own in zip(p.rows, parts, strict=False)}
    return np.concatenate([by_row[row] for row in sorted(by_row)] or [np.empty((0, 0))])


def score(
    network: Network,
    runner: Runner,
    task: Task,
    batches: Iterable[Batch],
    before_piece: Callable[[], None] = lambda: None,
) -> dict[str, float | None]:
    scorer = task.scorer()
    for batch in batches:
        posed = task.pose(batch, None)
        scorer.add(readings_of(network, runner, task, posed, before_piece), batch)
    return scorer.scores()
