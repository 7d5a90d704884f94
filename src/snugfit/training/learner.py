"""One training step: the whole batch's gradient from its micro-batches, and then one update."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.engine.microbatch import MicroBatch
from snugfit.engine.optimizer import Optimizer
from snugfit.engine.parameters import ParameterStore
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.runner import Runner
from snugfit.engine.strategies import (
    Accumulation,
    BatchContext,
    Encoded,
    GradientCaching,
    Replaying,
    StepStrategy,
)
from snugfit.errors import DivergedError
from snugfit.inference.forward import OVERFLOW_WARNING, predict_batch
from snugfit.inference.generation import Generator
from snugfit.models.network import CoupledNetwork, EpochPosition, Network
from snugfit.models.sampling import Decoding
from snugfit.training import schedule
from snugfit.training.job import Job
from snugfit.training.progress import Progress

_FIRST_LOSS_SCALE, _LEAST_LOSS_SCALE = 2.0**16, 2.0**-10
_STEPS_TO_DOUBLE_SCALE = 2000
# Each use of randomness has its own seed, made of the run's seed, one of these and the step. So a
# step that is redone or resumed draws the same dropout masks.
_MICRO_BATCH_SEED, _BATCH_SEED, _LOSS_SEED = 2, 4, 5


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    micro_batches: int

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss + self.grad_norm)


class Learner:
    def __init__(
        self,
        job: Job,
        network: Network,
        store: ParameterStore,
        runner: Runner,
        generator: Generator,
        before_micro_batch: Callable[[], None],
    ) -> None:
        """`before_micro_batch` may raise, to abandon the step."""
        self.job, self.network, self.store, self.runner = job, network, store, runner
        self.group, self._before_micro_batch = ProcessGroup(), before_micro_batch
        self._optimizer, self._generator = Optimizer(store), generator
        self._unfreezing_steps = schedule.unfreezing_steps(
            job.recipe, job.steps, network.weights.trained
        )
        # In fp16 the loss is multiplied by a large scale, so that small gradients do not vanish.
        self._scales_loss = network.weights.dtype == torch.float16

    def new_progress(self) -> Progress:
        return Progress(loss_scale=_FIRST_LOSS_SCALE if self._scales_loss else 1)

    def step(
        self, batch: Batch, lr: float, progress: Progress, position: EpochPosition
    ) -> StepResult:
        """Train on one batch, and advance `progress`."""
        # Under gradual unfreezing, each depth starts to train at a step of its own.
        for weight in self.network.weights.trained:
            weight.parameter.requires_grad_(progress.step >= self._unfreezing_steps[weight.depth])
        gradient = self._gradient_in_fp16 if self._scales_loss else self._gradient
        result = gradient(batch, progress, position)
        if not result.is_finite:
            what = "gradient" if math.isfinite(result.loss) else "loss"
            raise DivergedError(what, progress.step + 1)
        max_norm = self.job.recipe.clip
        clipping = min(1.0, max_norm / (result.grad_norm + 1e-6)) if max_norm else 1.0
        self.update(progress.step, lr, clipping / progress.loss_scale)
        self.runner.retry_on_oom(self.network.commit)
        progress.step += 1
        progress.steps_at_scale += 1
        if self._scales_loss and progress.steps_at_scale == _STEPS_TO_DOUBLE_SCALE:
            progress.loss_scale, progress.steps_at_scale = progress.loss_scale * 2, 0
        return result

    def _gradient(self, batch: Batch, progress: Progress, position: EpochPosition) -> StepResult:
        """Leave the whole batch's gradient, times the loss scale, in the parameter store."""
        loss, micro_batches = self.backward(batch, progress.step, progress.loss_scale, position)
        loss = self.group.sum(loss)
        self.group.all_reduce(
            itertools.chain(self.store.gradients.buckets(), self.network.carried_state())
        )
        # Use rank 0's norm everywhere: ranks that round differently would clip differently.
        norm = self.runner.retry_on_oom(self.store.gradients.norm) if self.group.is_main else 0.0
        return StepResult(loss, self.group.sum(norm) / progress.loss_scale, micro_batches)

    def _gradient_in_fp16(
        self, batch: Batch, progress: Progress, position: EpochPosition
    ) -> StepResult:
        """A batch that overflows is redone at a lower scale, where GradScaler would skip it."""
        before = progress.loss_scale, progress.steps_at_scale
        while not (result := self._gradient(batch, progress, position)).is_finite:
            self.runner.retry_on_oom(self.store.gradients.zero)
            if not math.isfinite(result.loss) or progress.loss_scale < _LEAST_LOSS_SCALE:
                # The forward pass overflows, so the scale was not at fault.
                progress.loss_scale, progress.steps_at_scale = before
                with self.network.weights.in_fp32():
                    result = self._gradient(batch, progress, position)
                if result.is_finite:
                    self.runner.warn_once(OVERFLOW_WARNING)
                break
            progress.loss_scale, progress.steps_at_scale = progress.loss_scale / 2, 0
        return result

    def backward(
        self,
        batch: Batch,
        step: int,
        loss_scale: float = 1.0,
        position: EpochPosition | None = None,
    ) -> tuple[float, int]:
        """Add this process's share of the gradient of the batch's mean loss to the store.

        Returns its share of that loss, and how many micro-batches it ran.
        """
        batch = self.job.task.with_targets(batch, step)
        # Every micro-batch is divided by the whole batch's count. With no targets, the loss is 0.
        count = self.job.task.count(batch) or 1.0

        def begin() -> None:
            self._seed(_BATCH_SEED, step)
            self.network.begin_batch(batch, position or EpochPosition())

        def seed(micro_batch: int | None) -> None:
            if micro_batch is None:
                self._seed(_LOSS_SEED, step)
            else:
                self._seed(_MICRO_BATCH_SEED, step, micro_batch)

        self.network.module.train()
        self.runner.retry_on_oom(begin)
        with torch.enable_grad():
            losses, micro_batches = self._strategy(batch, loss_scale / count).backward(
                BatchContext(
                    self.runner, batch.lengths, self.store.gradients.zero, seed, self.group
                )
            )
        loss = self.runner.retry_on_oom(
            lambda: sum(torch.stack(losses).tolist()) if losses else 0.0
        )
        return loss / count, micro_batches

    def _strategy(self, batch: Batch, scale: float) -> StepStrategy:
        network, task = self.network, self.job.task

        def forward_backward(indices: np.ndarray, micro_batch: MicroBatch) -> torch.Tensor | None:
            self._before_micro_batch()
            rows = batch.take(indices)
            if not task.output_counts(rows).any():
                return None
            return task.backward(
                network(rows, checkpointing=micro_batch.checkpointing), rows, scale
            )

        def forward(indices: np.ndarray, micro_batch: MicroBatch) -> torch.Tensor:
            self._before_micro_batch()
            return network(batch.take(indices), checkpointing=micro_batch.checkpointing)

        def loss_backward(
            vectors: torch.Tensor, indices: np.ndarray, factor: float
        ) -> torch.Tensor:
            outputs = network.head(vectors) if isinstance(network, CoupledNetwork) else vectors
            return task.backward(outputs, batch.take(indices), scale * factor)

        if isinstance(network, CoupledNetwork):

            def encode(indices: np.ndarray, micro_batch: MicroBatch) -> Encoded:
                self._before_micro_batch()
                return network.encode(batch.take(indices), micro_batch.retained_tokens)

            return GradientCaching(encode, loss_backward)
        if task.couples_rows:
            return GradientCaching(Replaying(forward), loss_backward)
        return Accumulation(forward_backward)

    def update(self, step: int, lr: float, scale: float) -> None:
        """Update the weights from `scale` times their gradients. `step` counts from 0."""
        recipe = self.job.recipe
        rule = schedule.update_rule(recipe, step, self.job.steps)
        by_depth = schedule.layer_steps(recipe, step, lr, self._unfreezing_steps)
        for action in self._optimizer.update_actions(rule, by_depth, scale):
            self.runner.retry_on_oom(action)
        self.runner.retry_on_oom(self.network.weights.refresh_half_copies)

    def predict(self, batch: Batch) -> np.ndarray:
        task, check = self.job.task, self._before_micro_batch
        batch = task.with_targets(batch, None)
        return predict_batch(self.network, self.runner, task, batch, check, self.group)

    def with_generated(self, batch: Batch, max_tokens: int | None = None) -> Batch:
        """For a task whose scores need the text that the model writes."""
        if not (prompts := self.job.task.prompts_to_score(batch)):
            return batch
        recipe = self.job.recipe
        decoding = Decoding(max_tokens or recipe.max_target_length or 1, beams=recipe.beams or 1)
        how = {"before_micro_batch": self._before_micro_batch, "group": self.group}
        return batch.with_extras(generated=self._generator.each_once(prompts, decoding, **how))

    def check_weights(self, step: int) -> None:
        if not self.runner.retry_on_oom(self.store.values_are_finite):
            raise DivergedError("sum of a layer's weights", step)

    def _seed(self, *purpose: int) -> None:
        seed = np.random.SeedSequence([self.job.recipe.seed, *purpose])
        self.runner.budget.device.seed(int(seed.generate_state(1)[0]))
