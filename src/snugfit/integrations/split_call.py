"""Calling a function on micro-batches, and joining its outputs into those of the whole batch.

The joined tensors are leaves of autograd. Once a loss has given them gradients, `replay` carries
those on into the model. That is gradient caching, which is exact for any loss.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree

from snugfit.engine import mapped
from snugfit.engine.microbatch import MicroBatch
from snugfit.errors import InputError
from snugfit.integrations.splitter import Restart, Splitter, Work
from snugfit.integrations.user_batch import UserBatch
from snugfit.system.units import MIB

LARGE_BYTES = 16 * MIB
# An output, its copy, its gradient, and what a loss such as cross-entropy makes of it.
_COPIES_IN_A_LOSS = 5


class OutputNeeded(BaseException):
    """A large output was left out, and has now been used."""


class PaddingUsed(BaseException):
    """The loss depends on outputs for padding that was trimmed."""


class _LeftOut(torch.Tensor):
    """Stands for a large output, such as a language model's logits, that most losses never read."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise OutputNeeded


class _Unjoinable(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise InputError(
            "The loss reads an output that has no entry for each row, such as a mean over the "
            "batch, so splitting would change it. Return a tensor with a row for each row."
        )


class _Part(NamedTuple):
    seed: int
    kept: list[Any] | None
    """Its outputs with their graph, if it needs no second pass."""


class SplitCall:
    def __init__(
        self,
        splitter: Splitter,
        rows: UserBatch,
        function: Callable[[Any], Any],
        kind: Hashable,
        *,
        can_shorten: bool = False,
        loss_weights: np.ndarray | None = None,
        leave_out_large: bool = False,
    ) -> None:
        """With `loss_weights`, the first output is a mean loss, of which each row has this part."""
        self._splitter, self._rows, self._function = splitter, rows, function
        self._loss_weights, self._leave_out_large = loss_weights, leave_out_large
        self._training, device = torch.is_grad_enabled(), splitter.device.type
        self._autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        if self._training and any(getattr(v, "requires_grad", False) for v in rows.values.values()):
            raise InputError(
                "An input that requires a gradient cannot be split into micro-batches."
            )
        self._joined: list[Any] = []
        self._allowance = 0
        work = Work(kind, rows.probing(self._probe), can_shorten, retains=self._training)
        self._runner = splitter.runner(rows, work)
        self._done = self._runner.run(rows.lengths, self._forward)
        # Copies, since a loss may change them in place, which autograd forbids for a leaf.
        outputs = [
            leaf.requires_grad_().clone()
            if self._training and _is_joined(leaf) and leaf.is_floating_point()
            else leaf
            for leaf in self._joined
        ]
        self.outputs = _pytree.tree_unflatten(outputs, self._structure)

    def _call(self, tensors: Any, checkpointing: bool) -> list[Any]:
        autocast = torch.autocast(self._splitter.device.type, *self._autocast, cache_enabled=False)
        with (
            autocast if self._autocast[1] else nullcontext(),
            self._splitter.checkpointed(checkpointing),
        ):
            leaves, self._structure = _pytree.tree_flatten(self._function(tensors))
        return leaves

    def _probe(self, tensors: Any, checkpointing: bool) -> None:
        leaves = [
            own
            for own in self._call(tensors, checkpointing)
            if getattr(own, "requires_grad", False)
        ]
        if leaves:
            self._splitter.backward(leaves, [torch.zeros_like(leaf) for leaf in leaves])

    def _run(self, micro_batch: MicroBatch, seed: int) -> list[Any]:
        # The first micro-batch keeps all of its padding, and so shows the joined tensors' shapes.
        width = int(micro_batch.lengths[0]) if micro_batch.number else self._rows.width or 1
        tensors, device = (
            self._rows.micro_batch(micro_batch.rows, width),
            self._splitter.budget.device,
        )
        with device.fork_rng():
            device.seed(seed)
            return self._call(tensors, micro_batch.checkpointing)

    def _forward(self, micro_batch: MicroBatch) -> _Part:
        # As in `Replaying`, the micro-batches' shares of the retained tokens add up to whole ones.
        self._allowance = micro_batch.retained_tokens + self._allowance * bool(micro_batch.number)
        keeps = self._training and self._allowance >= (tokens := int(micro_batch.lengths.sum()))
        self._allowance -= tokens if keeps else 0
        seed = int(torch.randint(2**62, ())) if self._splitter.model.training else 0
        with torch.set_grad_enabled(keeps):
            leaves = self._run(micro_batch, seed)
        if not micro_batch.number:
            self._joined.clear()
            self._joined += [self._allocate(n, leaf, micro_batch) for n, leaf in enumerate(leaves)]
        for whole, leaf, index in self._pairs(leaves, micro_batch):
            if index:
                whole[index] = leaf.detach().to(whole.device)
            elif weight := self._weight(micro_batch):
                whole += weight * leaf.detach()
        mapped.evict()
        wanted = (
            leaf if _is_joined(whole) else None
            for whole, leaf in zip(self._joined, leaves, strict=True)
        )
        return _Part(seed, list(wanted) if keeps else None)

    def _allocate(self, number: int, leaf: Any, micro_batch: MicroBatch) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if not leaf.ndim and number == 0 and self._loss_weights is not None:
            return torch.zeros((), device=leaf.device)
        if leaf.shape[:1] != (len(micro_batch.rows),):
            return torch.empty(0).as_subclass(_Unjoinable)
        shape = torch.Size([self._rows.count, *leaf.shape[1:]])
        if (size := shape.numel() * leaf.itemsize) >= LARGE_BYTES:
            if self._leave_out_large:
                return torch.empty(0).as_subclass(_LeftOut)
            if self._training:
                use = f"a loss over the whole batch's outputs of shape {list(shape)}"
                self._splitter.memory.require(_COPIES_IN_A_LOSS * size, use)
            elif self._splitter.memory.free_bytes(2 * size) < 2 * size:
                return mapped.mapped_zeros([(shape, leaf.dtype)])[0]
        return leaf.new_zeros(shape)

    def _pairs(self, leaves: list[Any], micro_batch: MicroBatch) -> Iterator[tuple[Any, Any, Any]]:
        """Each joined tensor, the micro-batch's own, and where that lies in it. The loss has ()."""
        for whole, leaf in zip(self._joined, leaves, strict=True):
            if _is_joined(whole):
                index = (torch.as_tensor(micro_batch.rows), *map(slice, leaf.shape[1:]))
                yield whole, leaf, index if whole.ndim else ()

    def _weight(self, micro_batch: MicroBatch) -> float:
        assert self._loss_weights is not None
        return float(self._loss_weights[micro_batch.rows].sum())

    def replay(self) -> None:
        """Backpropagate the outputs' gradients into the model."""
        if all(leaf.grad is None for leaf in self._joined if _is_joined(leaf)):
            return
        if not self._runner.replay([micro_batch for micro_batch, _ in self._done], self._backward):
            raise Restart
        # Each micro-batch has taken its own part. What remains belongs to trimmed padding.
        gradients = (
            leaf.grad if _is_joined(leaf) and leaf.ndim > 1 else None for leaf in self._joined
        )
        reached = [n for n, own in enumerate(gradients) if own is not None and own.any()]
        if reached and not self._is_zero_on_padding(reached):
            raise PaddingUsed

    @torch.no_grad()
    def _is_zero_on_padding(self, numbers: list[int]) -> bool:
        """Such as TRL's log-probabilities. The zeros that stood for them were then right."""
        row, width = self._rows.lengths.argmin(0, keepdims=True), self._rows.width or 1
        lengths = int(self._rows.lengths[row[0]]), width
        trimmed, padded = (self._call(self._rows.micro_batch(row, n), False) for n in lengths)
        for number in numbers:
            padded[number][tuple(map(slice, trimmed[number].shape))] = 0
        return not any(padded[number].any() for number in numbers)

    def _backward(self, position: int) -> None:
        micro_batch, (seed, kept) = self._done[position]
        self._done[position] = micro_batch, _Part(seed, None)
        tensors, gradients = [], []
        for whole, leaf, index in self._pairs(kept or self._run(micro_batch, seed), micro_batch):
            if whole.grad is None:
                continue
            if index and not kept:
                _check_repeated(leaf.detach(), whole.detach()[index])
            if leaf.requires_grad and (index or self._weight(micro_batch)):
                tensors.append(leaf)
                gradients.append(
                    whole.grad[index] if index else self._weight(micro_batch) * whole.grad
                )
            if index:
                whole.grad[index] = 0
        if tensors:
            self._splitter.backward(tensors, gradients)


def _is_joined(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, _LeftOut | _Unjoinable)


def _check_repeated(again: torch.Tensor, first: torch.Tensor) -> None:
    again, first = (own.float().nan_to_num(0, 0, 0) for own in (again, first))
    if (again - first).norm() > 0.05 * first.norm():
        raise InputError(
            "The model gave other outputs when the same rows were run again, so their gradient "
            "cannot be computed in micro-batches. Use only torch's own random numbers in it, and "
            "do not change the model between its forward pass and the loss."
        )
