"""The outputs of a user's function on micro-batches, joined into those of the whole batch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from snugfit.engine import mapped
from snugfit.engine.microbatch import MicroBatch
from snugfit.errors import InputError
from snugfit.integrations.model_memory import ModelMemory
from snugfit.integrations.user_batch import UserBatch
from snugfit.system import internals
from snugfit.system.units import MIB

LARGE_BYTES = 16 * MIB
# An output, its copy, its gradient, and what a loss such as cross-entropy makes of it.
COPIES_IN_A_LOSS = 5


class WithSums(NamedTuple):
    sums: dict[str, torch.Tensor]
    """These are added up over the micro-batches, and not joined by rows."""
    outputs: Any


class OutputNeeded(BaseException):
    """A large output was left out, and has now been used."""


class WholeBatchNeeded(BaseException):
    """An output has been used that has no entry for each row, such as a mean over the batch."""


class _LeftOut(torch.Tensor):
    """Stands for a large output, such as a language model's logits, that most losses never read."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise OutputNeeded


class _Unjoinable(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise WholeBatchNeeded


class JoinedOutputs:
    """The joined tensors are leaves of autograd, so a loss leaves its gradient in them."""

    def __init__(self, rows: UserBatch, memory: ModelMemory, leave_out_large: bool) -> None:
        self._rows, self._memory, self._training = rows, memory, torch.is_grad_enabled()
        self._leave_out_large = leave_out_large
        self._leaves: list[Any] = []
        self.sums = 0
        """How many of `tensors`, from the first, are sums."""

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self._leaves if _is_joined(leaf)]

    def select(self, outputs: Any, rows: int) -> list[torch.Tensor]:
        """The part of each of `tensors` in the outputs for so many rows. The rest can be freed.

        The first outputs must have all of their padding, since they give the joined shapes.
        """
        leaves, self._structure = internals.tree_flatten(outputs)
        if not self._leaves:
            self.sums = len(outputs.sums) if isinstance(outputs, WithSums) else 0
            self._leaves = [self._allocate(n, leaf, rows) for n, leaf in enumerate(leaves)]
        return [leaf for leaf, whole in zip(leaves, self._leaves, strict=True) if _is_joined(whole)]

    def _allocate(self, number: int, leaf: Any, rows: int) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if number < self.sums:
            return torch.zeros_like(leaf)
        if leaf.shape[:1] != (rows,):
            return torch.empty(0).as_subclass(_Unjoinable)
        shape = self._rows.joined_shape(leaf)
        if (size := shape.numel() * leaf.itemsize) >= LARGE_BYTES:
            if self._leave_out_large:
                return torch.empty(0).as_subclass(_LeftOut)
            if self._training:
                use = f"a loss over the whole batch's outputs of shape {list(shape)}"
                self._memory.require(COPIES_IN_A_LOSS * size, use)
            elif self._memory.free_bytes(2 * size) < 2 * size:
                return mapped.mapped_zeros([(shape, leaf.dtype)])[0]
        return leaf.new_zeros(shape)

    def add(self, micro_batch: MicroBatch, parts: list[torch.Tensor]) -> None:
        for number, (whole, part) in enumerate(zip(self.tensors, parts, strict=True)):
            if number < self.sums:
                whole += part.detach()
            else:
                in_whole, in_part = self._rows.place(micro_batch.rows, part, whole)
                whole[in_whole] = part.detach()[in_part].to(whole.device)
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
        for number, (whole, part) in enumerate(zip(self.tensors, parts, strict=True)):
            if whole.grad is None:
                continue
            if number < self.sums:
                yield from [(part, whole.grad)] if part.requires_grad else []
                continue
            in_whole, in_part = self._rows.place(micro_batch.rows, part, whole)
            part = part[in_part]
            if recomputed:
                _check_repeated(part.detach(), whole.detach()[in_whole])
            if part.requires_grad:
                yield part, whole.grad[in_whole]
            whole.grad[in_whole] = 0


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
