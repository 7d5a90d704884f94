"""One step: the whole batch's gradient from its pieces, then one update."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.errors import DivergedError
from snugfit.memory.pieces import Piece
from snugfit.memory.runner import Runner
from snugfit.models.network import Network
from snugfit.recipe import Recipe
from snugfit.tasks.task import Task
from snugfit.training.optimizer import Optimizer
from snugfit.training.progress import Progress

FIRST_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 2000


class Outcome(NamedTuple):
    loss: float
    grad_norm: float
    pieces: int


@dataclass
class Learner:
    network: Network
    task: Task
    optimizer: Optimizer
    runner: Runner
    recipe: Recipe
    scales_loss: bool
    """fp16 needs its small gradients lifted into range."""
    before_piece: Callable[[], None] = lambda: None

    def accumulate(self, batch: Batch, step: int, loss_scale: float = 1.0) -> tuple[float, int]:
        """Leave the batch's gradient in the optimizer. Returns its mean loss and its pieces."""
        batch = self.task.pose(batch, step)
        # With no targets, the loss and the gradient are zero.
        count = self.task.count(batch) or 1.0

        def work(piece: Piece) -> torch.Tensor | float:
            self.before_piece()
            seed = np.random.SeedSequence([self.recipe.seed, 2, step, piece.number])
            self.runner.watch.budget.device.seed(int(seed.generate_state(1)[0]))
            rows = batch.take(piece.rows)
            if not self.task.output_counts(rows).any():
                return 0.0
            outputs = self.network(rows, recompute=piece.recompute)
            return self.task.backward(outputs, rows, loss_scale / count)

        self.network.module.train()
        with torch.enable_grad():
            done = self.runner.run(batch.lengths, work, reset=self.optimizer.drop_gradients)
        return self.runner.persist(lambda: sum(float(loss) for _, loss in done)) / count, len(done)

    def step(self, batch: Batch, lr: float, progress: Progress) -> Outcome:
        self.optimizer.thaw(progress.step)
        while True:
            loss, pieces = self.accumulate(batch, progress.step, progress.loss_scale)
            norm = self.runner.persist(self.optimizer.gradient_norm) / progress.loss_scale
            if not math.isfinite(loss):
                raise DivergedError("loss", progress.step + 1)
            if math.isfinite(norm):
                break
            if not self.scales_loss or progress.loss_scale < 2**-10:
                raise DivergedError("gradient", progress.step + 1)
            # Redone at a lower scale, where torch's scaler would skip the batch.
            self.runner.persist(self.optimizer.drop_gradients)
            progress.loss_scale, progress.steps_at_scale = progress.loss_scale / 2, 0
        clipping = min(1.0, self.recipe.clip / (norm + 1e-6)) if self.recipe.clip else 1.0
        self.update(progress.step, lr, clipping / progress.loss_scale)
        progress.step += 1
        progress.steps_at_scale += 1
        if self.scales_loss and progress.steps_at_scale == _STEPS_TO_DOUBLE_SCALE:
            progress.loss_scale, progress.steps_at_scale = progress.loss_scale * 2, 0
        return Outcome(loss, norm, pieces)

    def update(self, step: int, lr: float, scale: float) -> None:
        for action in self.optimizer.update(step, lr, scale):
            self.runner.persist(action)
        self.runner.persist(self.network.weights_changed)

    def check_weights(self, step: int) -> None:
        def finite() -> bool:
            sums = [weight.parameter.detach().sum() for weight in self.network.weights]
            return bool(torch.stack(sums).isfinite().all())

        if not self.runner.persist(finite):
            raise DivergedError("sum of a layer's weights", step)
