"""One training step: the whole batch's gradient from its micro-batches, and then one update."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.engine.graphs import BucketGraphs, Recorder
from snugfit.engine.optimizer import Optimizer
from snugfit.engine.parameters import ParameterStore
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.runner import Runner
from snugfit.errors import DivergedError
from snugfit.inference.forward import OVERFLOW_WARNING, predict_batch
from snugfit.inference.generation import Generator
from snugfit.models.network import CoupledNetwork, EpochPosition, Network
from snugfit.models.sampling import Decoding
from snugfit.tasks.task import Task
from snugfit.training import schedule
from snugfit.training.job import Job
from snugfit.training.objective import Objective
from snugfit.training.progress import Progress
from snugfit.training.strategies import Accumulation, GradientCaching, Losses, Step, Strategy

_FIRST_LOSS_SCALE, _LEAST_LOSS_SCALE = 2.0**16, 2.0**-10
_STEPS_TO_DOUBLE_SCALE = 2000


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
        self.group, self.before_micro_batch = ProcessGroup(), before_micro_batch
        self._generator, trained = generator, network.weights.trained
        self._optimizer = Optimizer(store, after_update=network.weights.after_update)
        self._unfreezing_steps = schedule.unfreezing_steps(job.recipe, job.steps, trained)
        self._training_depths = set(self._unfreezing_steps)
        # In fp16 the loss is multiplied by a large scale, so that small gradients do not vanish.
        self._scales_loss = network.weights.dtype == torch.float16

        objective = Objective(network, job.task, int(runner.needs.longest[0]))
        self.graphs: BucketGraphs | None = None
        if graph_tokens := runner.settings.graph_tokens:
            self.graphs = BucketGraphs(
                Recorder(runner.budget, runner.warn_once),
                *(objective.forward_backward, objective.dtype, trained),
                pool_bytes=runner.needs.graph_pool_bytes(graph_tokens, runner.budget.device),
            )
            runner.drop_graphs = self.drop_graphs
        shared = objective, runner, store.gradients, before_micro_batch
        couples_rows = job.task.loss.couples_rows or isinstance(network, CoupledNetwork)
        self._strategy: Strategy = (
            GradientCaching(*shared) if couples_rows else Accumulation(*shared, self.graphs)
        )

    def new_progress(self) -> Progress:
        return Progress(
            loss_scale=_FIRST_LOSS_SCALE if self._scales_loss else 1,
            keeps_best=self.job.keeps_best,
            scores_before={} if self.job.valid and self.network.knows_task else None,
        )

    def step(
        self, batch: Batch, lr: float, progress: Progress, position: EpochPosition
    ) -> StepResult:
        """Train on one batch, and advance `progress`."""
        self._unfreeze(progress.step)
        gradient = self._gradient_in_fp16 if self._scales_loss else self._gradient
        result = gradient(batch, progress, position)
        if not result.is_finite:
            what = "gradient" if math.isfinite(result.loss) else "loss"
            raise DivergedError(what, progress.step + 1)
        max_norm = self.job.recipe.clip
        clipping = min(1.0, max_norm / (result.grad_norm + 1e-6)) if max_norm else 1.0
        # On a GPU this only queues the update, which runs while the host prepares the next batch.
        self.update(progress.step, lr, clipping / progress.loss_scale)
        self.runner.retry_on_oom(self.network.commit)
        progress.step += 1
        progress.steps_at_scale += 1
        if self._scales_loss and progress.steps_at_scale == _STEPS_TO_DOUBLE_SCALE:
            progress.loss_scale, progress.steps_at_scale = progress.loss_scale * 2, 0
        return result

    def _unfreeze(self, step: int) -> None:
        """Under gradual unfreezing, each depth starts to train at a step of its own."""
        depths = {depth for depth, first in self._unfreezing_steps.items() if step >= first}
        if depths != self._training_depths:
            self._training_depths = depths
            for weight in self.network.weights.trained:
                weight.parameter.requires_grad_(weight.depth in depths)
            if self.graphs:
                self.graphs.clear()

    def _gradient(self, batch: Batch, progress: Progress, position: EpochPosition) -> StepResult:
        """Leave the whole batch's gradient, times the loss scale, in the parameter store."""
        group, scale = self.group, progress.loss_scale
        batch = self.job.task.with_targets(batch, progress.step)
        losses, micro_batches = self.backward(batch, progress.step, scale, position)
        self.store.reduce_scatter_gradients()
        group.all_reduce(self.network.carried_state())
        # The step's one wait for the device.
        numbers = self.runner.retry_on_oom(
            lambda: torch.hstack([*losses, self._optimizer.gradient_squares()]).tolist()
        )
        loss = group.sum(sum(numbers[: len(losses)]))
        norm = math.sqrt(group.sum(sum(numbers[len(losses) :])))
        return StepResult(loss / scale, norm / scale, micro_batches)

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
        number: int,
        loss_scale: float = 1.0,
        position: EpochPosition | None = None,
    ) -> Losses:
        """Add this process's share of the gradient of the batch's mean loss to the store.

        The batch must have its targets.
        """
        # Every micro-batch is divided by the whole batch's count. With no targets, the loss is 0.
        weight = loss_scale / (self.job.task.loss.count(batch) or 1.0)
        step = Step(batch, weight, number, self.job.recipe.seed, self.group)

        def begin() -> None:
            self.runner.budget.device.seed(step.batch_seed)
            self.network.begin_batch(batch, position or EpochPosition())

        # Setting the mode visits every module, which takes as long as a replayed step.
        if not self.network.module.training:
            self.network.module.train()
        self.runner.retry_on_oom(begin)
        with torch.enable_grad():
            return self._strategy.backward(step)

    def update(self, step: int, lr: float, scale: float, *, decays: bool = True) -> None:
        """Update the weights from `scale` times their gradients. `step` counts from 0."""
        recipe = self.job.recipe
        rule = schedule.update_rule(recipe, step, self.job.steps)
        rule = rule if decays else replace(rule, weight_decay=0.0)
        by_depth = schedule.layer_steps(recipe, step, lr, self._unfreezing_steps)
        self._optimizer.update(rule, by_depth, scale, self.runner.retry_on_oom)

    def capture_update(self) -> None:
        """Before any optimizer state is restored, since checking the graph needs it to be zero."""
        settings, alone = self.runner.settings, self.store.layout.group.size == 1
        if self.graphs and settings.graph_tokens and settings.optimizer_state == "device" and alone:
            rule = schedule.update_rule(self.job.recipe)
            self._optimizer.capture(self.graphs.recorder, rule, self._unfreezing_steps)

    def drop_graphs(self) -> bool:
        """Free their memory, and let the weights move. Says whether any held activations."""
        held_activations = bool(self.graphs and self.graphs.holds_memory)
        if self.graphs:
            self.graphs.clear()
        self._optimizer.drop_graph()
        return held_activations

    def dummy_batch(self, tokens: int) -> Batch:
        """With its targets. It has two rows, since a contrastive loss needs a pair."""
        return self.job.task.dummy_batches()[0](self.network.dummy_rows([tokens // 2] * 2))

    def predict(self, batch: Batch, task: Task | None = None) -> np.ndarray:
        task, check = task or self.job.task, self.before_micro_batch
        batch = task.with_targets(batch, None)
        return predict_batch(self.network, self.runner, task, batch, check, self.group)

    def with_generated(self, batch: Batch, max_tokens: int | None = None) -> Batch:
        """For a task whose scores need the text that the model writes."""
        if not (prompts := self.job.task.prompts_to_score(batch)):
            return batch
        recipe = self.job.recipe
        decoding = Decoding(max_tokens or recipe.max_target_length or 1, beams=recipe.beams or 1)
        how = {"before_micro_batch": self.before_micro_batch, "group": self.group}
        return batch.with_extras(generated=self._generator.each_once(prompts, decoding, **how))

    def check_weights(self, step: int) -> None:
        if not self.runner.retry_on_oom(self.store.values_are_finite):
            raise DivergedError("sum of a layer's weights", step)
