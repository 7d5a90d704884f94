"""Holding a block's offloaded matrices on the device while all of a step's tokens pass through it.

So a matrix crosses once in the forward pass and once in the backward pass, however many chunks
there are. Its gradient is summed on the device, and leaves once.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from snugfit.engine.activation_store import aligned
from snugfit.engine.copy_stream import CopyStream
from snugfit.engine.stored import StoredWeight
from snugfit.engine.tensors import allocate
from snugfit.engine.weight import weight_of


class _Held(NamedTuple):
    weight: StoredWeight
    values: torch.Tensor
    gradient: torch.Tensor | None


class BlockBuffer:
    def __init__(self, device: torch.device) -> None:
        self._device, self._copies = device, CopyStream(device)
        self._rooms: list[torch.Tensor] = []
        self._upcoming: tuple[torch.nn.Module, bool, list[_Held]] | None = None

    @contextmanager
    def opened(self, block_bytes: int, *, prefetches: bool) -> Iterator[None]:
        """For one pass. A GPU that `prefetches` has room for two blocks, and uses them in turn."""
        count = 2 if prefetches and self._copies.overlaps else 1
        self._rooms = [allocate([block_bytes], self._device, torch.uint8) for _ in range(count)]
        try:
            yield
        finally:
            self._copies.wait()
            self._rooms, self._upcoming = [], None

    @contextmanager
    def holding(
        self, block: torch.nn.Module, upcoming: Sequence[torch.nn.Module], *, gradients: bool
    ) -> Iterator[None]:
        """Those of its matrices that fit. With `gradients`, theirs must be zero so far."""
        if self._upcoming and self._upcoming[:2] == (block, gradients):
            held = self._upcoming[2]
        else:
            held = self._fetch(block, gradients)
        self._copies.wait()
        self._upcoming = None
        if upcoming and len(self._rooms) > 1:
            self._upcoming = upcoming[0], gradients, self._fetch(upcoming[0], gradients)
        with ExitStack() as stack:
            for weight, values, gradient in held:
                stack.enter_context(
                    weight.held_in(values, gradient if gradient is None else gradient.zero_())
                )
            yield
        with self._copies.copying():
            for weight, _, gradient in held:
                if weight.gradient and gradient is not None:
                    for rows in weight.spans:
                        weight.gradient.write(rows, gradient[rows])

    def _fetch(self, block: torch.nn.Module, gradients: bool) -> list[_Held]:
        self._rooms.reverse()
        held = list(_laid_out(block.parameters(), self._rooms[0], gradients))
        with self._copies.copying():
            for weight, values, _ in held:
                weight.read_bytes(values)
        return held


def _laid_out(
    parameters: Iterable[torch.Tensor], room: torch.Tensor, gradients: bool
) -> Iterator[_Held]:
    for parameter in parameters:
        weight = weight_of(parameter)
        if not isinstance(weight, StoredWeight) or weight.place not in ("ram", "disk"):
            continue
        size = weight.size(weight.shape, weight.dtype)
        gradient_size = 4 * parameter.numel() * (gradients and parameter.requires_grad)
        if (total := aligned(size) + aligned(gradient_size)) > len(room):
            continue
        gradient = room[aligned(size) :][:gradient_size].view(torch.float32)
        yield _Held(weight, room[:size], gradient.view(weight.shape) if gradient_size else None)
        room = room[total:]
