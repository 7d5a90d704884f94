"""The outputs of a user's function on micro-batches, joined into those of the whole batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from snugfit.engine import mapped
from snugfit.engine.microbatch import MicroBatch
from snugfit.errors import InputError
from snugfit.integrations.model_memory import ModelMemory
from snugfit.system import internals
from snugfit.system.units import MIB

LARGE_BYTES = 16 * MIB
# An output, its copy, its gradient, and what a loss such as cross-entropy makes of it.
_COPIES_IN_A_LOSS = 5


class OutputNeeded(BaseException):
    """A large output was left out, and has now been used."""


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


class JoinedOutputs:
    """The joined tensors are leaves of autograd, so a loss leaves its gradient in them."""

    def __init__(
        self, rows: int, memory: ModelMemory, loss_weights: np.ndarray | None, leave_out_large: bool
    ) -> None:
        self._rows, self._memory, self._training = rows, memory, torch.is_grad_enabled()
        self._loss_weights, self._leave_out_large = loss_weights, leave_out_large
        self._leaves: list[Any] = []

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self._leaves if _is_joined(leaf)]

    def select(self, outputs: Any, rows: int) -> list[torch.Tensor]:
        """The part of each of `tensors` in the outputs for so many rows. The rest can be freed.

        The first outputs must have all of their padding, since they give the joined shapes.
        """
        leaves, self._structure = internals.tree_flatten(outputs)
        if not self._leaves:
            self._leaves = [self._allocate(n, leaf, rows) for n, leaf in enumerate(leaves)]
        return [leaf for leaf, whole in zip(leaves, self._leaves, strict=True) if _is_joined(whole)]

    def _allocate(self, number: int, leaf: Any, rows: int) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if not leaf.ndim and number == 0 and self._loss_weights is not None:
            return torch.zeros((), device=leaf.device)
        if leaf.shape[:1] != (rows,):
            return torch.empty(0).as_subclass(_Unjoinable)
        shape = torch.Size([self._rows, *leaf.shape[1:]])
        if (size := shape.numel() * leaf.itemsize) >= LARGE_BYTES:
            if self._leave_out_large:
                return torch.empty(0).as_subclass(_LeftOut)
            if self._training:
                use = f"a loss over the whole batch's outputs of shape {list(shape)}"
                self._memory.require(_COPIES_IN_A_LOSS * size, use)
            elif self._memory.free_bytes(2 * size) < 2 * size:
                return mapped.mapped_zeros([(shape, leaf.dtype)])[0]
        return leaf.new_zeros(shape)

    def add(self, micro_batch: MicroBatch, parts: list[torch.Tensor]) -> None:
        for whole, part in zip(self.tensors, parts, strict=True):
            if whole.ndim:
                whole[index_of(micro_batch, part)] = part.detach().to(whole.device)
            elif weight := self._loss_weight(micro_batch):
                whole += weight * part.detach()
        mapped.evict()

    def for_a_loss(self) -> Any:
        """In the structure that the function gave them."""
        # Copies, since a loss may change them in place, which autograd forbids for a leaf.
        leaves = [
            leaf.requires_grad_().clone()
            if self._training and _is_joined(leaf) and leaf.is_floating_point()
            else leaf
            for leaf in self._leaves
        ]
        return internals.tree_unflatten(leaves, self._structure)

    def take_gradients(
        self, micro_batch: MicroBatch, parts: list[torch.Tensor], *, recomputed: bool
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each part that the loss depends on, with its gradient, which is zeroed in the whole."""
        for whole, part in zip(self.tensors, parts, strict=True):
            if whole.grad is None:
                continue
            if whole.ndim:
                index = index_of(micro_batch, part)
                if recomputed:
                    _check_repeated(part.detach(), whole.detach()[index])
                if part.requires_grad:
                    yield part, whole.grad[index]
                whole.grad[index] = 0
            elif part.requires_grad and (weight := self._loss_weight(micro_batch)):
                yield part, weight * whole.grad

    def _loss_weight(self, micro_batch: MicroBatch) -> float:
        assert self._loss_weights is not None
        return float(self._loss_weights[micro_batch.rows].sum())


def index_of(micro_batch: MicroBatch, part: torch.Tensor) -> tuple[Any, ...]:
    """Where a micro-batch's output, which may lack some padding, lies in the whole batch's."""
    return torch.as_tensor(micro_batch.rows), *map(slice, part.shape[1:])


def _is_joined(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, _LeftOut | _Unjoinable)


def _check_repeated(again: torch.Tensor, first: torch.Tensor) -> None:
    again, first = (part.float().nan_to_num(0, 0, 0) for part in (again, first))
    if (again - first).norm() > 0.05 * first.norm():
        raise InputError(
            "The model gave other outputs when the same rows were run again, so their gradient "
            "cannot be computed in micro-batches. Use only torch's own random numbers in it, and "
            "do not change the model between its forward pass and the loss."
        )
