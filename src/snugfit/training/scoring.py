"""Running a network without gradients, on the same runner as training."""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.memory.pieces import Piece
from snugfit.memory.runner import Runner
from snugfit.models.network import Network
from snugfit.tasks.task import Task


def outputs_of(
    network: Network, runner: Runner, batch: Batch, before_piece: Callable[[], None] = lambda: None
) -> list[np.ndarray]:
    """An output for each row, in the batch's order."""

    def work(piece: Piece) -> np.ndarray:
        before_piece()
        return network(batch.take(piece.rows).ids).cpu().numpy()

    network.module.eval()
    with torch.no_grad():
        done = runner.run(batch.lengths, work)
    by_row = {row: output for p, outs in done for row, output in zip(p.rows, outs, strict=True)}
    return [by_row[row] for row in range(len(by_row))]


def score(
    network: Network,
    runner: Runner,
    task: Task,
    batches: Iterable[Batch],
    before_piece: Callable[[], None] = lambda: None,
) -> dict[str, float | None]:
    scorer = task.scorer()
    for batch in batches:
        scorer.add(np.stack(outputs_of(network, runner, batch, before_piece)), batch.targets)
    return scorer.scores()
