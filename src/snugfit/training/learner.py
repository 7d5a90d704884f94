"""One step: the whole batch's gradient from its pieces, then one update."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.errors import DivergedError
from snugfit.memory.pieces import Piece
from snugfit.memory.runner import Runner
from snugfit.models.network import Coupled, Network, Turn
from snugfit.recipe import Recipe
from snugfit.tasks.task import Task
from snugfit.training.optimizer import Optimizer
from snugfit.training.progress import Progress
from snugfit.training.scoring import readings_of
from snugfit.training.team import Team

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
    team: Team = field(default_factory=Team)

    def accumulate(
        self, batch: Batch, step: int, loss_scale: float = 1.0, turn: Turn | None = None
    ) -> tuple[float, int]:
        """Leave this process's part of the gradient in the optimizer.

        Returns its part of the mean loss, and its pieces.
        """
        network, batch = self.network, self.task.pose(batch, step)
        # With no targets, the loss and the gradient are zero.
        count = self.task.count(batch) or 1.0
        own = batch.take(self.team.share(batch.lengths))
        losses: list[torch.Tensor] = []

        def begin() -> None:
            self._seed(4, step)
            network.begin(batch, turn or Turn())

        def work(piece: Piece) -> torch.Tensor | None:
            self.before_piece()
            self._seed(2, step, piece.number * self.team.size + self.team.rank)
            rows = own.take(piece.rows)
            if isinstance(network, Coupled):
                return network.encode(rows, piece.kept_tokens)
            if self.task.output_counts(rows).any():
                outputs = network(rows, recompute=piece.recompute)
                losses.append(self.task.backward(outputs, rows, loss_scale / count))
            return None

        def finish(done: list[tuple[Piece, Any]]) -> None:
            if isinstance(network, Coupled):
                self._seed(5, step)
                rows = own.take(np.concatenate([piece.rows for piece, _ in done]))
                outputs = network.join(torch.cat([encoded for _, encoded in done]))
                losses.append(self.task.backward(outputs, rows, loss_scale / count))

        def reset() -> None:
            losses.clear()
            self.optimizer.drop_gradients()

        network.module.train()
        self.runner.persist(begin)
        with torch.enable_grad():
            done = self.runner.run(own.lengths, work, reset=reset, then=finish)
        loss = self.runner.persist(lambda: sum(torch.stack(losses).tolist()) if losses else 0.0)
        return loss / count, len(done)

    def read(self, batch: Batch) -> np.ndarray:
        posed = self.task.pose(batch, None)
        return readings_of(
            self.network, self.runner, self.task, posed, self.before_piece, self.team
        )

    def _seed(self, *occasion: int) -> None:
        seed = np.random.SeedSequence([self.recipe.seed, *occasion])
        self.runner.watch.budget.device.seed(int(seed.generate_state(1)[0]))

    def step(self, batch: Batch, lr: float, progress: Progress, turn: Turn) -> Outcome:
        self.optimizer.thaw(progress.step)
        while True:
            loss, pieces = self.accumulate(batch, progress.step, progress.loss_scale, turn)
            loss = self.team.meet(loss)
            self.team.add_up([*self.optimizer.gradient_slices(), *self.network.carried_on()])
            # The leader's alone, since a sum that rounds otherwise would set the weights apart.
            norm = self.runner.persist(self.optimizer.gradient_norm) if self.team.leads else 0.0
            norm = self.team.meet(norm) / progress.loss_scale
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
        self.runner.persist(self.network.commit)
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
