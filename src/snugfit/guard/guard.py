"""`snugfit.Guard`."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from snugfit.errors import BudgetError, InputError
from snugfit.guard import models
from snugfit.guard.rows import Rows
from snugfit.memory import onednn
from snugfit.memory.budget import Budget
from snugfit.memory.cost import Cost, fit_cost, tiny_probes
from snugfit.memory.devices import find_device
from snugfit.memory.pieces import Layout, Piece, Rung
from snugfit.memory.plan import SLACK, library_bytes
from snugfit.memory.recompute import blocks_of, recomputing
from snugfit.memory.runner import Runner
from snugfit.memory.watch import Watch, is_out_of_memory
from snugfit.units import MIB, show_size

LossFunction = Callable[[Any, Any], tuple[torch.Tensor, Any]]
Work = Callable[[Any, bool], Any]
"""Runs a piece's tensors, recomputing or not."""


@dataclass
class _Probed:
    cost: Cost
    holds_to: float
    """The most numbers a row for which the cost is known."""


class Guard:
    """Runs each batch of your own loop in as many pieces as `ram` and `vram` require."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        ram: str | int | None = None,
        vram: str | int | None = None,
    ) -> None:
        self._model, self._optimizer = models.unwrapped(model), optimizer
        places = {str(parameter.device) for parameter in self._model.parameters()}
        if len(places) != 1:
            raise InputError(f"Guard needs a model with weights on one device, not on {places}.")
        device = find_device(places.pop())
        # Weights that are still mapped from their file are not resident until they are read.
        for parameter in self._model.parameters():
            parameter.detach().sum()
        self._budget = Budget(device, ram=ram, vram=vram)
        self._watch = Watch(self._budget)
        self._blocks = blocks_of(self._model)
        self._products = onednn.RoundedProducts(self._model)
        self._probed: dict[tuple[object, ...], _Probed] = {}
        self._runners: dict[bool, Runner] = {}
        self._leap: Callable[[Piece], int] = lambda piece: 0

    def backward(
        self,
        batch: Any,
        *,
        loss_fn: LossFunction | None = None,
        accumulate: bool = False,
        scaler: Any = None,
    ) -> torch.Tensor:
        """Leave the gradient of the batch's mean loss in `.grad`, and return that loss.

        `loss_fn(model, piece)` returns a piece's summed loss and its count. It may be called more
        than once for a row. `accumulate` adds to the gradients that are there.
        """
        rows = self._rows(batch)
        trained = models.trained_parameters(self._model, self._optimizer)
        earlier = [parameter.grad if accumulate else None for parameter in trained]
        models.drop_gradients(trained)
        state, borrowed = models.optimizer_needs(self._optimizer)
        gradient_bytes = sum(parameter.nbytes for parameter in trained)
        versions: list[int] = []

        def reset() -> None:
            models.drop_gradients(trained)
            gradients = [torch.zeros_like(parameter) for parameter in trained]
            versions[:] = [gradient._version for gradient in gradients]
            for parameter, gradient in zip(trained, gradients, strict=True):
                parameter.grad = gradient

        def work(piece: Any, recompute: bool, probing: bool = False) -> tuple[torch.Tensor, float]:
            with recomputing(self._blocks if recompute else []):
                loss, count = (loss_fn or models.stock_loss)(self._model, piece)
            if not count and not probing:
                return loss.new_zeros(()), 0.0
            # The batch's count is not known yet. Its rows stand in, to keep fp16 in range.
            share = loss / rows.count
            with torch.autocast(self._budget.device.torch.type, enabled=False):
                (scaler.scale(share) if scaler else share).backward()
            return loss.detach(), float(count)

        try:
            self._make_room(gradient_bytes + state + borrowed, "gradients and the optimizer")
            reset()
            with torch.enable_grad(), self._running():
                runner = self._plan(
                    rows, functools.partial(work, probing=True), state, loss_fn is None
                )
                reset()
                done = self._run(
                    runner, rows, lambda piece, tensors: work(tensors, piece.recompute), reset
                )
        except BaseException:
            for parameter, gradient in zip(trained, earlier, strict=True):
                parameter.grad = gradient
            raise
        count = sum(count for _, count in done) or 1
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
        self._room(wanted=state + borrowed)
        return torch.stack([loss for loss, _ in done]).sum() / count

    def forward(self, batch: Any) -> torch.Tensor:
        """The model's logits for the batch, without gradients, on the batch's device.

        Where a mask let padding be trimmed, a token's logits there are zero.
        """
        rows = self._rows(batch)
        whole: list[torch.Tensor] = []

        def keep(piece: Piece, tensors: Any) -> None:
            logits = models.logits_of(self._model, tensors).to(rows.home)
            shape = [rows.count, *logits.shape[1:]]
            if rows.width and logits.ndim > 2 and logits.shape[1] == piece.lengths[0]:
                shape[1] = rows.width
            if not whole:
                if rows.home.type == self._budget.device.torch.type:
                    self._make_room(int(np.prod(shape)) * logits.itemsize, "the batch's logits")
                whole.append(logits.new_zeros(shape))
            place: list[Any] = [
                torch.as_tensor(piece.rows),
                *(slice(size) for size in logits.shape[1:]),
            ]
            whole[0][tuple(place)] = logits

        with torch.no_grad(), self._running():
            runner = self._plan(rows, lambda t, _: models.logits_of(self._model, t), 0, True)
            self._run(runner, rows, keep, lambda: None)
        return whole[0]

    def _rows(self, batch: Any) -> Rows:
        models.refuse_batch_norm(self._model)
        may_trim = not models.is_encoder_decoder(self._model)
        return Rows(batch, self._budget.device.torch, may_trim=may_trim)

    def _run(
        self,
        runner: Runner,
        rows: Rows,
        work: Callable[[Piece, Any], Any],
        reset: Callable[[], None],
    ) -> list[Any]:
        def run_piece(piece: Piece) -> Any:
            return work(piece, rows.piece(piece.rows, int(piece.lengths[0])))

        return [result for _, result in runner.run(rows.lengths, run_piece, reset=reset)]

    @contextmanager
    def _running(self) -> Iterator[None]:
        # Casts that an enclosing autocast kept may be of old weights, or carry no gradient.
        torch.clear_autocast_cache()
        device, limit = self._budget.device, self._budget.working.limit
        with device.held_to(limit), onednn.switched(on=False), models.without_cache(self._model):
            yield
        for warning in self._budget.overruns():
            logging.getLogger("snugfit").warning(warning)

    def _rounding_products(self, *, probing: bool = False) -> AbstractContextManager[Any]:
        """A model may enter autocast by itself, so only a probe shows whether it needs this."""
        wanted = probing or self._products.saw_half_precision
        return (
            self._products if wanted and self._budget.device.torch.type == "cpu" else nullcontext()
        )

    def _kernel_bytes(self, rows: Rows, count: int) -> int:
        """What oneDNN may yet take for pieces of `count` rows."""
        if not self._products.saw_half_precision:
            return 0
        # Without a mask, the tokens are unknown, and at most all the numbers in a row.
        row = int(rows.lengths.max()) if rows.width else rows.numbers_a_row
        tokens = min(count * row, max(row, self._budget.device.most_piece_tokens))
        shapes = onednn.count_wide_shapes(self._model)
        kernels = onednn.count_kernels(shapes, tokens, training=torch.is_grad_enabled())
        return onednn.KERNEL_BYTES * max(kernels - len(self._products.shapes_seen), 0)

    def _room(self, wanted: int) -> int:
        """The bytes that are free, after giving freed blocks back if fewer than `wanted` were."""
        pool = self._budget.working
        if pool.limit - pool.used() - library_bytes() < wanted:
            pool.meter.release()
        return pool.limit - pool.used() - library_bytes()

    def _make_room(self, wanted: int, use: str) -> None:
        pool = self._budget.working
        if (room := self._room(wanted)) < wanted:
            least = pool.limit + wanted - room
            name = pool.meter.option.removeprefix("--")
            raise BudgetError(
                f"The process holds {show_size(pool.used())}, and needs {show_size(wanted)} more "
                f'for {use}. That takes at least {name}="{least // MIB + 1}MiB".',
                **{f"min_{name}_bytes": least},
            )

    def _plan(self, rows: Rows, work: Work, reserved: int, may_shorten: bool) -> Runner:
        """The largest pieces that fit beside `reserved` bytes, by halving."""
        training, longest = torch.is_grad_enabled(), int(rows.lengths.max())
        count = rows.count
        if rows.width:
            count = min(count, max(1, self._budget.device.most_piece_tokens // longest))
        costs = {False: self._cost(rows, work, False, may_shorten)}

        def needs(recompute: bool, count: int, slack: float) -> int:
            activations = int(slack * costs[recompute].peak([longest] * count))
            return activations + self._kernel_bytes(rows, count)

        room = self._room(reserved + needs(False, count, SLACK)) - reserved
        if training and self._blocks and needs(False, 1, 1) > room:
            costs[True] = self._cost(rows, work, True, may_shorten)
        recompute = True in costs
        self._make_room(reserved + needs(recompute, 1, 1), "the longest row")
        while count > 1 and needs(recompute, count, SLACK) > room:
            count = (count + 1) // 2
        self._leap = lambda piece: costs.get(piece.recompute, costs[False]).leap(piece.lengths)
        pool = self._budget.working
        self._watch.lasting = pool.used()
        self._watch.forecast = min(pool.limit, pool.used() + needs(recompute, count, SLACK))
        rung = Rung(count * longest, 0 if recompute else None)
        if training not in self._runners:
            self._runners[training] = Runner(
                *(self._model, self._watch, rung),
                layout=Layout(padded=True),
                leap=lambda piece: self._leap(piece),
                context=self._rounding_products,
                can_recompute=bool(self._blocks),
                notify=logging.getLogger("snugfit").warning,
            )
        self._runners[training].replan(rung)
        return self._runners[training]

    def _cost(self, rows: Rows, work: Work, recompute: bool, may_shorten: bool) -> Cost:
        """Probe with copies of the longest row: cut short if that is safe, and else whole."""
        device = self._budget.device
        longest, row = int(rows.lengths.max()), int(rows.lengths.argmax())
        modes = (torch.is_grad_enabled(), torch.is_autocast_enabled(device.torch.type), recompute)
        trained = sum(parameter.requires_grad for parameter in self._model.parameters())
        key = (*modes, trained, self._model.training, may_shorten, rows.width is None)
        if key in self._probed and rows.numbers_a_row <= self._probed[key].holds_to:
            return self._probed[key].cost

        def probe(lengths: list[int]) -> None:
            with onednn.probing(), self._rounding_products(probing=True):
                work(rows.piece(np.full(len(lengths), row), max(lengths)), recompute)

        choices = [[[longest], [longest] * 2], [[longest]]]
        if shortened := may_shorten and longest >= 12:
            choices = [tiny_probes(longest, device.torch)]
        largest = max(parameter.nbytes for parameter in self._model.parameters())
        self._watch.leap = largest * torch.is_grad_enabled()
        for probes in choices:
            try:
                with device.keeping_randomness(), self._watch.over(self._model):
                    cost = fit_cost(self._model, probe, probes, padded=True)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                continue
            cost = cost.with_workspace(onednn.WORKSPACE_BYTES * self._products.saw_half_precision)
            self._probed[key] = _Probed(cost, np.inf if shortened else rows.numbers_a_row)
            return cost
        # Not even a row ran. This cost asks for all the budget, and so for the next remedy.
        whole_budget = np.array([[self._budget.working.limit, 0, 0, 0]])
        return Cost(whole_budget, 0 * whole_budget, padded=True)
