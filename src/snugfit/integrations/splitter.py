"""Planning and running a step of someone else's model. Guard and Trainer share it."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from snugfit.engine import mapped, onednn
from snugfit.engine.activation_checkpointing import checkpointed, layers_of
from snugfit.engine.budget import Budget
from snugfit.engine.cost import Cost, fit_cost, probe_lengths
from snugfit.engine.devices import find_device
from snugfit.engine.monitor import MemoryMonitor, between_layers, is_out_of_memory
from snugfit.engine.plan import MemoryNeeds, Plan
from snugfit.engine.planner import Planner
from snugfit.engine.profile import HalfPrecision, RowLayout
from snugfit.engine.runner import Runner
from snugfit.errors import InputError
from snugfit.integrations import user_model
from snugfit.integrations.model_memory import ModelMemory, refusal
from snugfit.integrations.user_batch import UserBatch
from snugfit.models.network import Network
from snugfit.system.units import MIB

T = TypeVar("T")

warn = logging.getLogger("snugfit").warning
_MOST_RESTARTS = 40


class Restart(BaseException):
    """Throws the step's gradients away. It passes through the user's `except Exception`."""


class _HalfPrecisionWatch(TorchDispatchMode):
    """The user's code may enter autocast by itself, and then rounds more than fp32 does."""

    saw_half_precision = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.saw_half_precision |= getattr(result, "dtype", None) in onednn.HALF
        return result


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
    """If it runs through one of our networks, and not the model's own forward."""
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


class Splitter:
    def __init__(
        self, model: torch.nn.Module, ram: str | int | None, vram: str | int | None
    ) -> None:
        self.model = user_model.unwrapped(model)
        devices = {str(parameter.device) for parameter in self.model.parameters()}
        if len(devices) != 1:
            raise InputError(f"snugfit needs a model with weights on one device, not on {devices}.")
        self.budget = Budget(find_device(devices.pop()), ram=ram, vram=vram)
        self.device = self.budget.device.torch
        self.layers = layers_of(self.model)
        self.has_gradients = False
        """Whether the step holds gradients that an error in later work would lose."""
        self._products = onednn.RoundedProducts(self.model)
        self._planned: dict[Hashable, _Planned] = {}
        self._checks_in_half = False
        self._trained: list[torch.Tensor] = []
        self._versions: list[int] = []
        self.memory = ModelMemory(self.model, self.budget)

    # A step's gradients.

    def step(self, compute: Callable[[], tuple[T, float]], *, accumulate: bool = False) -> T:
        """`compute` adds to gradients that start at zero, and returns a result and their factor."""
        self._trained = trained = user_model.trained_parameters(self.model, self.memory.optimizer)
        earlier = [parameter.grad if accumulate else None for parameter in trained]
        user_model.drop_gradients(trained)
        try:
            gradient_bytes = sum(parameter.nbytes for parameter in trained)
            self.memory.offload_state_unless_it_fits(gradient_bytes)
            wanted = gradient_bytes + sum(self.memory.optimizer_needs())
            self.memory.require(wanted, "gradients and the optimizer")
            with torch.enable_grad(), self.running():
                result, factor = self._with_restarts(compute)
        except BaseException:
            for parameter, gradient in zip(trained, earlier, strict=True):
                parameter.grad = gradient
            raise
        for parameter, before, version in zip(trained, earlier, self._versions, strict=True):
            assert parameter.grad is not None
            # As in a plain loop, a weight that the loss does not reach gets no gradient.
            if parameter.grad._version == version:
                parameter.grad = before
                continue
            if factor != 1:
                parameter.grad *= factor
            if before is not None:
                parameter.grad = before.add_(parameter.grad)
        self.memory.free_bytes(wanted=sum(self.memory.optimizer_needs()))
        return result

    def _with_restarts(self, compute: Callable[[], T]) -> T:
        for _ in range(_MOST_RESTARTS):
            self.has_gradients = False
            self.zero_gradients()
            try:
                return compute()
            except Restart:
                continue
        raise refusal(self.budget.compute, "this batch", self.budget.compute.limit + 64 * MIB)

    def zero_gradients(self) -> None:
        """Undo a probe, or a batch that ran out of memory."""
        if self.has_gradients:
            raise Restart
        user_model.drop_gradients(self._trained)
        gradients = [torch.zeros_like(parameter) for parameter in self._trained]
        self._versions = [gradient._version for gradient in gradients]
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            parameter.grad = gradient

    def backward(self, tensors: Any, gradients: Any = None) -> None:
        with torch.autocast(self.device.type, enabled=False):
            torch.autograd.backward(tensors, gradients)

    # Running inside the budget.

    @contextmanager
    def running(self) -> Iterator[None]:
        user_model.refuse_batch_norm(self.model)
        # An enclosing autocast may have cached casts of old weights, or casts without gradients.
        torch.clear_autocast_cache()
        limited = self.budget.device.limited_to(self.budget.compute.limit)
        with limited, onednn.switched(on=False), user_model.without_own_savings(self.model):
            yield
        for warning in self.budget.overruns():
            warn(warning)

    def checkpointed(self, checkpointing: bool) -> AbstractContextManager[None]:
        return checkpointed(self.layers if checkpointing else [])

    @contextmanager
    def _micro_batch_context(
        self, network: Network | None, *, probing: bool = False
    ) -> Iterator[None]:
        with ExitStack() as stack:
            if self.memory.streaming_bytes:
                stack.callback(mapped.evict)
                stack.enter_context(between_layers(self.model, mapped.evict))
            # A model may enter autocast by itself, so only a probe shows whether it needs this.
            rounds = self.device.type == "cpu" and (probing or self._products.saw_half_precision)
            stock = self._products if rounds else nullcontext()
            stack.enter_context(network.running() if network else stock)
            yield

    @contextmanager
    def checking(self) -> Iterator[None]:
        """For a few rows that prove something: no dropout, no gradients, no autocast."""
        watch = _HalfPrecisionWatch()
        with (
            user_model.in_eval_mode(self.model),
            user_model.in_full_precision(self.model, self.device),
            self.budget.device.fork_rng(),
            torch.no_grad(),
            self._micro_batch_context(None, probing=True),
            MemoryMonitor(self.budget).watching(self.model),
            watch,
        ):
            yield
        self._checks_in_half |= watch.saw_half_precision

    def tolerance(self, in_fp32: float) -> float:
        """The relative difference that rounding can explain while `checking`."""
        # TensorFloat-32 rounds a GPU's fp32 products nearly as fp16 does.
        rounds = self.device.type == "cuda" and torch.get_float32_matmul_precision() != "highest"
        return 0.05 if self._checks_in_half else max(in_fp32, 5e-3 * rounds)

    # Planning.

    def runner(self, rows: UserBatch, work: Work) -> Runner:
        training = torch.is_grad_enabled()
        trained = sum(parameter.requires_grad for parameter in self.model.parameters())
        mode = training, torch.is_autocast_enabled(self.device.type), self.model.training
        key = *mode, trained, work.kind, rows.width is None, self.memory.streaming_bytes
        planned = self._planned.setdefault(key, _Planned())
        # Planning takes some milliseconds, so a plan is reused for any batch that is no larger.
        runner, state = planned.runner, self.memory.optimizer_needs()[0] * training
        if (
            runner
            and state == planned.pending_state
            and _covers(runner, planned.numbers_a_row, rows)
        ):
            return runner
        plan = self._plan(rows, work, planned)
        if not plan.fits and (
            (training and self.memory.offload_state("disk")) or self.memory.stream_frozen_weights()
        ):
            return self.runner(rows, work)
        if not plan.fits:
            pool = next(pool for pool, peak in plan.peaks.items() if peak > pool.limit)
            raise refusal(pool, "the longest row", plan.minimums[pool])
        if plan.settings.optimizer_state != "device":
            self.memory.offload_state(plan.settings.optimizer_state)
        planned.numbers_a_row, planned.pending_state = rows.numbers_a_row, state
        network = work.network
        planned.runner = runner or Runner(
            *(self.model, self.budget, plan),
            context=lambda: self._micro_batch_context(network),
            supports_checkpointing=bool(self.layers),
            move_state=self.memory.offload_state,
            warn=warn,
        )
        planned.runner.follow(plan)
        return planned.runner

    def _plan(self, rows: UserBatch, work: Work, planned: _Planned) -> Plan:
        """The weights and gradients are already in the process, so they are not among its needs."""
        training, cost = torch.is_grad_enabled(), self._cost(rows, work, planned, False)
        state, longest = self.memory.optimizer_needs()[0] * training, int(rows.lengths.max())
        half, buffers = self._half_precision_needs(rows, work.network)
        buffers |= {
            "streaming": self.memory.streaming_bytes,
            "optimizer state": state * (not self.memory.can_offload_state),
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
            optimizer_state=state * self.memory.can_offload_state,
            buffers=buffers,
        )
        plan = Planner(needs, self.budget).plan()
        if not plan.fits and training and self.layers:
            needs = replace(needs, checkpointed_cost=self._cost(rows, work, planned, True))
            plan = Planner(needs, self.budget).plan()
        return plan

    def _half_precision_needs(
        self, rows: UserBatch, network: Network | None
    ) -> tuple[HalfPrecision, dict[str, int]]:
        if network:
            return replace(network.weights.half_precision_needs(), copies=0), {}
        if not self._products.saw_half_precision:
            return HalfPrecision(), {}
        shapes, seen = onednn.count_wide_shapes(self.model), len(self._products.shapes_seen)
        if rows.width:
            return HalfPrecision(onednn_shapes=shapes, compiled_kernels=seen), {}
        # Without a mask the planner counts rows and not tokens, so allow for any number.
        tokens = max(rows.numbers_a_row, self.budget.device.max_micro_batch_tokens)
        kernels = onednn.count_kernels(shapes, tokens, training=torch.is_grad_enabled())
        return HalfPrecision(), {"kernels": onednn.KERNEL_BYTES * max(kernels - seen, 0)}

    def _cost(self, rows: UserBatch, work: Work, planned: _Planned, checkpointing: bool) -> Cost:
        """Probe with copies of the longest row: cut short if that is safe, and otherwise whole."""
        cost, valid_up_to = planned.costs.get(checkpointing, (None, 0))
        if cost and rows.numbers_a_row <= valid_up_to:
            return cost

        def probe(lengths: list[int]) -> None:
            with onednn.probing(), self._micro_batch_context(work.network, probing=True):
                work.probe(lengths, checkpointing)

        longest, training = int(rows.lengths.max()), torch.is_grad_enabled()
        choices = [[[longest], [longest] * 2], [[longest]]]
        if shortened := work.can_shorten and longest >= 12:
            choices = [probe_lengths(longest, self.device)]
        monitor, cost = MemoryMonitor(self.budget), None
        if training and not work.network:
            monitor.headroom = max((parameter.nbytes for parameter in self._trained), default=0)
        padded = work.network.layout.padded if work.network else True
        while choices and not cost:
            try:
                with self.budget.device.fork_rng(), monitor.watching(self.model):
                    cost = fit_cost(self.model, probe, choices.pop(0), padded=padded)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        if cost:
            workspace = onednn.WORKSPACE_BYTES * self._products.saw_half_precision
            cost = cost.with_workspace(
                work.network.weights.half_precision_needs().workspace if work.network else workspace
            )
            planned.costs[checkpointing] = cost, np.inf if shortened else rows.numbers_a_row
        if training:
            self.zero_gradients()
        # If not even one row ran, a cost of the whole budget makes the plan try its next remedy.
        whole_budget = np.array([[self.budget.compute.limit, 0, 0, 0]])
        return cost or Cost(whole_budget, 0 * whole_budget, padded=True)


def _covers(runner: Runner, numbers_a_row: int, rows: UserBatch) -> bool:
    planned = runner.needs.longest
    no_longer = rows.lengths.max() <= planned[0] and rows.numbers_a_row <= numbers_a_row
    return bool(no_longer and rows.count <= len(planned))
