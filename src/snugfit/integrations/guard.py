"""`snugfit.Guard`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from snugfit.engine import onednn
from snugfit.engine.activation_checkpointing import checkpointed, layers_of
from snugfit.engine.budget import Budget, MemoryPool
from snugfit.engine.cost import Cost, fit_cost, probe_lengths
from snugfit.engine.devices import find_device
from snugfit.engine.microbatch import MicroBatch
from snugfit.engine.monitor import MemoryMonitor, is_out_of_memory
from snugfit.engine.plan import MemoryNeeds, Plan
from snugfit.engine.planner import Planner, library_bytes
from snugfit.engine.profile import HalfPrecision, RowLayout
from snugfit.engine.runner import Runner
from snugfit.engine.strategies import Accumulation, BatchContext
from snugfit.errors import BudgetError, InputError
from snugfit.integrations import user_model
from snugfit.integrations.user_batch import UserBatch
from snugfit.units import MIB, show_size

LossFunction = Callable[[Any, Any], tuple[torch.Tensor, Any]]
Work = Callable[[Any, bool], Any]
"""Runs a micro-batch's tensors, with activation checkpointing or without."""

_warn = logging.getLogger("snugfit").warning


@dataclass
class _Probed:
    cost: Cost
    valid_up_to: float
    """The most numbers in a row for which the cost is known."""


class Guard:
    """Runs each batch of your own loop in as many micro-batches as `ram` and `vram` require."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        ram: str | int | None = None,
        vram: str | int | None = None,
    ) -> None:
        self._model, self._optimizer = user_model.unwrapped(model), optimizer
        devices = {str(parameter.device) for parameter in self._model.parameters()}
        if len(devices) != 1:
            raise InputError(f"Guard needs a model with weights on one device, not on {devices}.")
        # Weights that are still mapped from their file take no RAM until they are read.
        for parameter in self._model.parameters():
            parameter.detach().sum()
        self._budget = Budget(find_device(devices.pop()), ram=ram, vram=vram)
        self._layers = layers_of(self._model)
        self._products = onednn.RoundedProducts(self._model)
        self._probed: dict[tuple[object, ...], _Probed] = {}
        self._plans: dict[tuple[object, ...], tuple[Plan, int]] = {}
        self._runners: dict[bool, Runner] = {}

    def backward(
        self,
        batch: Any,
        *,
        loss_fn: LossFunction | None = None,
        accumulate: bool = False,
        scaler: Any = None,
    ) -> torch.Tensor:
        """Leave the gradient of the batch's mean loss in `.grad`, and return that loss.

        `loss_fn(model, micro_batch)` returns a summed loss and its count. It may be called more
        than once for a row. `accumulate` adds to the gradients that are there.
        """
        rows = self._rows(batch)
        trained = user_model.trained_parameters(self._model, self._optimizer)
        earlier = [parameter.grad if accumulate else None for parameter in trained]
        user_model.drop_gradients(trained)
        state, borrowed = user_model.optimizer_needs(self._optimizer)
        versions: list[int] = []
        counts: list[float] = []

        def zero_gradients() -> None:
            user_model.drop_gradients(trained)
            gradients = [torch.zeros_like(parameter) for parameter in trained]
            versions[:], counts[:] = [gradient._version for gradient in gradients], []
            for parameter, gradient in zip(trained, gradients, strict=True):
                parameter.grad = gradient

        def work(tensors: Any, checkpointing: bool, probing: bool = True) -> torch.Tensor:
            with checkpointed(self._layers if checkpointing else []):
                loss, count = (loss_fn or user_model.stock_loss)(self._model, tensors)
            if not count and not probing:
                return loss.new_zeros(())
            # The batch's count is not known yet. Dividing by its rows keeps fp16 in range.
            scaled = loss / rows.count
            with torch.autocast(self._budget.device.torch.type, enabled=False):
                (scaler.scale(scaled) if scaler else scaled).backward()
            counts.append(float(count))
            return loss.detach()

        def forward_backward(indices: np.ndarray, micro_batch: MicroBatch) -> torch.Tensor:
            tensors = rows.micro_batch(indices, int(micro_batch.lengths[0]))
            return work(tensors, micro_batch.checkpointing, probing=False)

        try:
            gradient_bytes = sum(parameter.nbytes for parameter in trained)
            self._require(gradient_bytes + state + borrowed, "gradients and the optimizer")
            zero_gradients()
            with torch.enable_grad(), self._running():
                runner = self._runner(rows, work, state, can_shorten=loss_fn is None)
                zero_gradients()
                step = BatchContext(runner, rows.lengths, zero_gradients)
                losses, _ = Accumulation(forward_backward).backward(step)
        except BaseException:
            for parameter, gradient in zip(trained, earlier, strict=True):
                parameter.grad = gradient
            raise
        count = sum(counts) or 1
        for parameter, before, version in zip(trained, earlier, versions, strict=True):
            assert parameter.grad is not None
            # As in a plain loop, a weight that the loss does not reach gets no gradient.
            if parameter.grad._version == version:
                parameter.grad = before
                continue
            if count != rows.count:
                parameter.grad *= rows.count / count
            if before is not None:
                parameter.grad = before.add_(parameter.grad)
        self._free_bytes(wanted=state + borrowed)
        return torch.stack(losses).sum() / count

    def forward(self, batch: Any) -> torch.Tensor:
        """The model's logits for the batch, without gradients, on the batch's device.

        Where a mask let padding be trimmed, a token's logits there are zero.
        """
        rows, model = self._rows(batch), self._model
        whole: list[torch.Tensor] = []

        def work(micro_batch: MicroBatch) -> None:
            width = int(micro_batch.lengths[0])
            logits = user_model.logits_of(model, rows.micro_batch(micro_batch.rows, width))
            logits, shape = logits.to(rows.home), [rows.count, *logits.shape[1:]]
            if rows.width and logits.ndim > 2 and logits.shape[1] == width:
                shape[1] = rows.width
            if not whole:
                if rows.home.type == self._budget.device.torch.type:
                    self._require(int(np.prod(shape)) * logits.itemsize, "the batch's logits")
                whole.append(logits.new_zeros(shape))
            index: list[Any] = [torch.as_tensor(micro_batch.rows), *map(slice, logits.shape[1:])]
            whole[0][tuple(index)] = logits

        with torch.no_grad(), self._running():
            runner = self._runner(
                rows, lambda tensors, _: user_model.logits_of(model, tensors), 0, can_shorten=True
            )
            runner.run(rows.lengths, work)
        return whole[0]

    def _rows(self, batch: Any) -> UserBatch:
        user_model.refuse_batch_norm(self._model)
        may_trim = not user_model.is_encoder_decoder(self._model)
        return UserBatch(batch, self._budget.device.torch, may_trim=may_trim)

    @contextmanager
    def _running(self) -> Iterator[None]:
        # An enclosing autocast may have cached casts of old weights, or casts without gradients.
        torch.clear_autocast_cache()
        limited = self._budget.device.limited_to(self._budget.compute.limit)
        with limited, onednn.switched(on=False), user_model.without_cache(self._model):
            yield
        for warning in self._budget.overruns():
            _warn(warning)

    def _rounding_products(self, *, probing: bool = False) -> AbstractContextManager[Any]:
        """A model may enter autocast by itself, so only a probe shows whether it needs this."""
        wanted = probing or self._products.saw_half_precision
        return (
            self._products if wanted and self._budget.device.torch.type == "cpu" else nullcontext()
        )

    def _free_bytes(self, wanted: int) -> int:
        """If fewer than `wanted` bytes are free, freed blocks are first returned to the system."""
        pool = self._budget.compute
        if pool.limit - pool.used() - library_bytes() < wanted:
            pool.device.release()
        return pool.limit - pool.used() - library_bytes()

    def _require(self, wanted: int, use: str) -> None:
        if (free := self._free_bytes(wanted)) < wanted:
            pool = self._budget.compute
            raise _refusal(pool, use, pool.limit + wanted - free)

    def _runner(self, rows: UserBatch, work: Work, state: int, *, can_shorten: bool) -> Runner:
        """`state` is the optimizer state that has yet to be allocated."""
        training, device = torch.is_grad_enabled(), self._budget.device
        trained = sum(parameter.requires_grad for parameter in self._model.parameters())
        mode = (training, torch.is_autocast_enabled(device.torch.type), self._model.training)
        key = (*mode, trained, can_shorten, rows.width is None)
        # Planning takes some milliseconds, so a plan is reused for any batch that is no larger.
        plan, numbers_a_row = self._plans.get((*key, state), (None, 0))
        if not plan or not _covers(plan.needs.longest, numbers_a_row, rows):
            plan = self._plan(rows, work, state, key, can_shorten)
            self._plans[*key, state] = plan, rows.numbers_a_row
        if training not in self._runners:
            self._runners[training] = Runner(
                *(self._model, self._budget, plan),
                context=self._rounding_products,
                supports_checkpointing=bool(self._layers),
                warn=_warn,
            )
        elif self._runners[training].needs is not plan.needs:
            self._runners[training].follow(plan)
        return self._runners[training]

    def _plan(
        self, rows: UserBatch, work: Work, state: int, key: tuple[object, ...], can_shorten: bool
    ) -> Plan:
        """The weights and gradients are already in the process, so they are not among its needs."""
        training, cost = torch.is_grad_enabled(), self._cost(rows, work, key, False, can_shorten)
        half, buffers = HalfPrecision(), {"optimizer state": state}
        if self._products.saw_half_precision:
            shapes, seen = onednn.count_wide_shapes(self._model), len(self._products.shapes_seen)
            half = HalfPrecision(onednn_shapes=shapes, compiled_kernels=seen)
            if not rows.width:
                # Without a mask the planner counts rows and not tokens, so allow for any number.
                tokens = max(rows.numbers_a_row, self._budget.device.max_micro_batch_tokens)
                kernels = max(onednn.count_kernels(shapes, tokens, training=training) - seen, 0)
                half, buffers["kernels"] = HalfPrecision(), onednn.KERNEL_BYTES * kernels
        needs = MemoryNeeds(
            layout=RowLayout(padded=True, min_tokens=1),
            training=training,
            batches=[rows.lengths],
            longest=np.full(rows.count, rows.lengths.max()),
            cost=cost,
            half=half,
            buffers=buffers,
        )
        plan = Planner(needs, self._budget).plan()
        if not plan.fits and training and self._layers:
            needs = replace(needs, checkpointed_cost=self._cost(rows, work, key, True, can_shorten))
            plan = Planner(needs, self._budget).plan()
        if not plan.fits:
            pool = next(pool for pool, peak in plan.peaks.items() if peak > pool.limit)
            raise _refusal(pool, "the longest row", plan.minimums[pool])
        return plan

    def _cost(
        self,
        rows: UserBatch,
        work: Work,
        key: tuple[object, ...],
        checkpointing: bool,
        can_shorten: bool,
    ) -> Cost:
        """Probe with copies of the longest row: cut short if that is safe, and otherwise whole."""
        device, key = self._budget.device, (*key, checkpointing)
        longest, row = int(rows.lengths.max()), int(rows.lengths.argmax())
        if key in self._probed and rows.numbers_a_row <= self._probed[key].valid_up_to:
            return self._probed[key].cost

        def probe(lengths: list[int]) -> None:
            with onednn.probing(), self._rounding_products(probing=True):
                work(rows.micro_batch(np.full(len(lengths), row), max(lengths)), checkpointing)

        choices = [[[longest], [longest] * 2], [[longest]]]
        if shortened := can_shorten and longest >= 12:
            choices = [probe_lengths(longest, device.torch)]
        monitor = MemoryMonitor(self._budget)
        largest_gradient = max(parameter.nbytes for parameter in self._model.parameters())
        monitor.headroom = largest_gradient * torch.is_grad_enabled()
        for probes in choices:
            try:
                with device.fork_rng(), monitor.watching(self._model):
                    cost = fit_cost(self._model, probe, probes, padded=True)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                continue
            cost = cost.with_workspace(onednn.WORKSPACE_BYTES * self._products.saw_half_precision)
            self._probed[key] = _Probed(cost, np.inf if shortened else rows.numbers_a_row)
            return cost
        # Not even one row ran. A cost of the whole budget makes the plan try its next remedy.
        whole_budget = np.array([[self._budget.compute.limit, 0, 0, 0]])
        return Cost(whole_budget, 0 * whole_budget, padded=True)


def _covers(planned: np.ndarray, numbers_a_row: int, rows: UserBatch) -> bool:
    no_longer = rows.lengths.max() <= planned[0] and rows.numbers_a_row <= numbers_a_row
    return bool(no_longer and rows.count <= len(planned))


def _refusal(pool: MemoryPool, use: str, least: int) -> BudgetError:
    name = pool.device.option.removeprefix("--")
    return BudgetError(
        f"The process holds {show_size(pool.used())}, which leaves too little for {use}. "
        f'That takes at least {name}="{least // MIB + 1}MiB".',
        **{f"min_{name}_bytes": least},
    )
