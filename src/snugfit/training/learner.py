"""One step: the whole batch's gradient from its pieces, then one update."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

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
from snugfit.training.scoring import OVERFLOW_WARNING, readings_of
from snugfit.training.team import Team

FIRST_LOSS_SCALE = 2.0**16
_LEAST_LOSS_SCALE = 2.0**-10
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

        def begin() -> None:
            self._seed(4, step)
            network.begin(batch, turn or Turn())

        network.module.train()
        self.runner.persist(begin)
        with torch.enable_grad():
            if isinstance(network, Coupled):
                losses, pieces = self._coupled(network, batch, step, loss_scale / count)
            else:
                losses, pieces = self._summed(batch, step, loss_scale / count)
        loss = self.runner.persist(lambda: sum(torch.stack(losses).tolist()) if losses else 0.0)
        return loss / count, pieces

    def _open(self, piece: Piece, step: int) -> None:
        self.before_piece()
        self._seed(2, step, piece.number * self.team.size + self.team.rank)

    def _summed(self, batch: Batch, step: int, scale: float) -> tuple[list[torch.Tensor], int]:
        """Each piece has a loss of its own."""
        share = self.team.share(batch.lengths)

        def work(piece: Piece) -> torch.Tensor | None:
            self._open(piece, step)
            rows = batch.take(share[piece.rows])
            if not self.task.output_counts(rows).any():
                return None
            return self.task.backward(self.network(rows, recompute=piece.recompute), rows, scale)

        done = self.runner.run(batch.lengths[share], work, reset=self.optimizer.drop_gradients)
        return [loss for _, loss in done if loss is not None], len(done)

    def _coupled(
        self, network: Coupled, batch: Batch, step: int, scale: float
    ) -> tuple[list[torch.Tensor], int]:
        """The pieces are encoded, and every process runs the head on the whole batch."""
        team, share = self.team, self.team.share(batch.lengths)
        losses: list[torch.Tensor] = []

        def work(piece: Piece) -> torch.Tensor:
            self._open(piece, step)
            encoded = network.encode(batch.take(share[piece.rows]), piece.kept_tokens)
            # The processes divide the head's gradient, but these rows' is this one's alone.
            if encoded.requires_grad:
                encoded.register_hook(lambda gradient: gradient * team.size)
            return encoded

        def finish(done: list[tuple[Piece, torch.Tensor]]) -> None:
            own = [(share[piece.rows], encoded) for piece, encoded in done]
            everyones = team.exchanged([(rows, encoded.detach().cpu()) for rows, encoded in own])
            everyones[team.rank] = own
            rows, parts = zip(*itertools.chain(*everyones), strict=True)
            self._seed(5, step)
            outputs = network.join(torch.cat([part.to(network.device) for part in parts]))
            whole = batch.take(np.concatenate(rows))
            losses[:] = [self.task.backward(outputs, whole, scale / team.size) / team.size]

        def finish_without_rows() -> None:
            self.optimizer.drop_gradients()
            finish([])

        while True:
            drop = self.optimizer.drop_gradients
            pieces = len(self.runner.run(batch.lengths[share], work, reset=drop, then=finish))
            if not pieces:
                self.runner.persist(finish_without_rows)
            if team.exchange_stands():
                return losses, pieces
            self.runner.persist(drop)

    def read(self, batch: Batch) -> np.ndarray:
        posed = self.task.pose(batch, None)
        return readings_of(
            self.network, self.runner, self.task, posed, self.before_piece, self.team
        )

    def _seed(self, *occasion: int) -> None:
        seed = np.random.SeedSequence([self.recipe.seed, *occasion])
        self.runner.watch.budget.device.seed(int(seed.generate_state(1)[0]))

    def _gradient(self, batch: Batch, progress: Progress, turn: Turn) -> Outcome:
        """Leave the whole batch's gradient, times the loss scale, in the optimizer."""
        loss, pieces = self.accumulate(batch, progress.step, progress.loss_scale, turn)
        loss = self.team.meet(loss)
        self.team.add_up([*self.optimizer.gradient_slices(), *self.network.carried_on()])
        # The leader's alone, since a sum that rounds otherwise would set the weights apart.
        norm = self.runner.persist(self.optimizer.gradient_norm) if self.team.leads else 0.0
        return Outcome(loss, self.team.meet(norm) / progress.loss_scale, pieces)

    def _gradient_in_fp16(self, batch: Batch, progress: Progress, turn: Turn) -> Outcome:
        """A batch that overflows is done again, where torch's GradScaler would skip it."""
        scale, steps_at_scale = progress.loss_scale, progress.steps_at_scale
        while True:
            outcome = self._gradient(batch, progress, turn)
            if math.isfinite(outcome.loss + outcome.grad_norm):
                return outcome
            self.runner.persist(self.optimizer.drop_gradients)
            if not math.isfinite(outcome.loss) or progress.loss_scale < _LEAST_LOSS_SCALE:
                break
            progress.loss_scale, progress.steps_at_scale = progress.loss_scale / 2, 0
        # The model's own numbers are out of range, so the scale was not at fault.
        progress.loss_scale, progress.steps_at_scale = scale, steps_at_scale
        with self.network.in_fp32():
            outcome = self._gradient(batch, progress, turn)
        if math.isfinite(outcome.loss + outcome.grad_norm):
            self.runner.warn_once(OVERFLOW_WARNING)
        return outcome

    def step(self, batch: Batch, lr: float, progress: Progress, turn: Turn) -> Outcome:
        self.optimizer.thaw(progress.step)
        gradient = self._gradient_in_fp16 if self.scales_loss else self._gradient
        loss, norm, pieces = gradient(batch, progress, turn)
        if not math.isfinite(loss + norm):
            raise DivergedError("gradient" if math.isfinite(loss) else "loss", progress.step + 1)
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
