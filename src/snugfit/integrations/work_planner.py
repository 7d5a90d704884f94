"""Probing and planning each kind of work on a user's model, as its batches come."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from snugfit.engine.budget import Budget
from snugfit.engine.cost import Cost, fit_cost, probe_lengths
from snugfit.engine.monitor import MemoryMonitor, is_out_of_memory
from snugfit.engine.plan import MemoryNeeds, Plan
from snugfit.engine.planner import Planner
from snugfit.engine.profile import RowLayout
from snugfit.engine.runner import Runner
from snugfit.integrations import user_model
from snugfit.integrations.model_contexts import ModelContexts, warn
from snugfit.integrations.model_memory import ModelMemory, refusal
from snugfit.integrations.step_gradients import StepGradients
from snugfit.integrations.user_batch import UserBatch
from snugfit.models.network import Network


@dataclass(frozen=True)
class Work:
    """What will run on each micro-batch, for the planner."""

    kind: Hashable
    """Work of one kind shares its probes."""
    probe: Callable[[list[int], bool], object]
    """Runs rows of these lengths, with activation checkpointing or without."""
    can_shorten: bool
    """Whether a probe may cut a row short."""
    network: Network | None = None
    """If it runs through one of our networks, and not the model's forward."""
    retains: bool = False
    """Whether it gains from keeping some micro-batches' activations."""


@dataclass
class _Planned:
    """What is known about one kind of work."""

    costs: dict[bool, tuple[Cost, float]] = field(default_factory=dict)
    """With checkpointing and without: the cost, and the most numbers in a row that it holds for."""
    runner: Runner | None = None
    numbers_a_row: int = 0
    pending_state: int = 0


class WorkPlanner:
    def __init__(
        self,
        model: torch.nn.Module,
        budget: Budget,
        memory: ModelMemory,
        contexts: ModelContexts,
        gradients: StepGradients,
    ) -> None:
        self._model, self._budget, self._memory = model, budget, memory
        self._contexts, self._gradients, self._device = contexts, gradients, budget.device.torch
        self._planned: dict[Hashable, _Planned] = {}

    def runner(self, rows: UserBatch, work: Work) -> Runner:
        training = torch.is_grad_enabled()
        trained = sum(parameter.requires_grad for parameter in self._model.parameters())
        mode = training, torch.is_autocast_enabled(self._device.type), self._model.training
        form = rows.least_part, rows.width is None, work.retains
        key = *mode, trained, work.kind, *form, self._memory.streaming_bytes
        planned = self._planned.setdefault(key, _Planned())
        # Planning takes some milliseconds, so a plan is reused for any batch that is no larger.
        runner, state = planned.runner, self._memory.optimizer_needs()[0] * training
        if (
            runner
            and state == planned.pending_state
            and _covers(runner, planned.numbers_a_row, rows)
        ):
            return runner
        plan = self._plan(rows, work, planned)
        if not plan.fits and (
            (training and self._memory.offload_state("disk"))
            or self._memory.stream_frozen_weights()
        ):
            return self.runner(rows, work)
        if not plan.fits:
            pool = next(pool for pool, peak in plan.peaks.items() if peak > pool.limit)
            raise refusal(pool, rows.least_part, plan.minimums[pool])
        if plan.settings.optimizer_state != "device":
            self._memory.offload_state(plan.settings.optimizer_state)
        planned.numbers_a_row, planned.pending_state = rows.numbers_a_row, state
        planned.runner = runner or Runner(
            *(self._model, self._budget, plan),
            context=partial(self._contexts.micro_batches, work.network),
            supports_checkpointing=bool(self._contexts.layers),
            move_state=self._memory.offload_state,
            warn=warn,
        )
        planned.runner.follow(plan)
        return planned.runner

    def _plan(self, rows: UserBatch, work: Work, planned: _Planned) -> Plan:
        """The weights and gradients are already in the process, so they are not among its needs."""
        training, cost = torch.is_grad_enabled(), self._cost(rows, work, planned, False)
        state, longest = self._memory.optimizer_needs()[0] * training, int(rows.lengths.max())
        buffers: dict[str, int]
        if work.network:
            half, buffers = replace(work.network.weights.half_precision_needs(), copies=0), {}
        else:
            half, buffers = self._contexts.products.needs(rows)
        buffers |= {
            "streaming": self._memory.streaming_bytes,
            "optimizer state": state * (not self._memory.can_offload_state),
        }
        if work.network and work.network.lm_head:
            buffers["logits"] = work.network.lm_head.nbytes
        needs = MemoryNeeds(
            layout=replace(work.network.layout if work.network else RowLayout(True), min_tokens=1),
            training=training,
            batches=[rows.lengths],
            longest=np.full(rows.count, longest),
            cost=cost,
            bytes_per_retained_token=cost.retained([longest]) // longest * work.retains,
            half=half,
            optimizer_state=state * self._memory.can_offload_state,
            buffers=buffers,
        )
        plan = Planner(needs, self._budget).plan()
        if not plan.fits and training and self._contexts.layers:
            needs = replace(needs, checkpointed_cost=self._cost(rows, work, planned, True))
            plan = Planner(needs, self._budget).plan()
        return plan

    def _cost(self, rows: UserBatch, work: Work, planned: _Planned, checkpointing: bool) -> Cost:
        """Probe with copies of the longest row: cut short if that is safe, and otherwise whole."""
        cost, valid_up_to = planned.costs.get(checkpointing, (None, 0))
        if cost and rows.numbers_a_row <= valid_up_to:
            return cost
        contexts = self._contexts

        def probe(lengths: list[int]) -> None:
            with self._budget.device.probing(), contexts.micro_batches(work.network, probing=True):
                work.probe(lengths, checkpointing)

        longest, training = int(rows.lengths.max()), torch.is_grad_enabled()
        choices = rows.probe_choices()
        if shortened := work.can_shorten and rows.width and longest >= 12:
            choices = [probe_lengths(longest, self._device)]
        monitor, cost = MemoryMonitor(self._budget), None
        if training and not work.network:
            monitor.headroom = max((p.nbytes for p in self._gradients.trained), default=0)
        padded = work.network.layout.padded if work.network else True
        while choices and not cost:
            try:
                with (
                    self._budget.device.fork_rng(),
                    monitor.watching(self._model),
                    user_model.refusing_running_statistics(self._model),
                ):
                    cost = fit_cost(self._model, probe, choices.pop(0), padded=padded)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        if cost:
            workspace = contexts.products.workspace
            cost = cost.with_workspace(
                work.network.weights.half_precision_needs().workspace if work.network else workspace
            )
            planned.costs[checkpointing] = cost, np.inf if shortened else rows.numbers_a_row
        if training:
            self._gradients.zero()
        # If not even one row ran, a cost of the whole budget makes the plan try its next remedy.
        whole_budget = np.array([[self._budget.compute.limit, 0, 0, 0]])
        return cost or Cost(whole_budget, 0 * whole_budget, padded=True)


def _covers(runner: Runner, numbers_a_row: int, rows: UserBatch) -> bool:
    planned = runner.needs.longest
    no_longer = rows.lengths.max() <= planned[0] and rows.numbers_a_row <= numbers_a_row
    return bool(no_longer and rows.count <= len(planned))
