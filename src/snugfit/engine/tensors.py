"""Allocating tensors on a device, and copying arrays to it."""

import math
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from snugfit.engine.devices import device_of
from snugfit.system.units import MIB


def to_device(
    device: torch.device, values: np.ndarray, dtype: torch.dtype = torch.int64
) -> torch.Tensor:
    tensor = torch.tensor(values, dtype=dtype)
    if not device_of(device).separate_memory:
        return tensor.to(device)
    # A copy from memory that is not pinned would wait for all the work that the GPU has queued.
    return tensor.pin_memory().to(device, non_blocking=True)


def allocate(shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """As `torch.empty`, for a tensor that lives as long as the run."""
    size = math.prod(shape) * dtype.itemsize
    if not device_of(device).is_host or size < 2 * MIB:
        return torch.empty(shape, dtype=dtype, device=device)
    # numpy asks Linux for huge pages, which are faster to fill.
    block = np.empty(size + 64, dtype=np.uint8)
    # Align to 64 bytes as torch does, since alignment can change how a product is rounded.
    return torch.from_numpy(block[-block.ctypes.data % 64 :][:size]).view(dtype).view(shape)


def reserve(device: torch.device, sizes: Iterable[int]) -> None:
    """Have a GPU's allocator lay the next tensors, of these sizes in bytes, end to end.

    It gives a tensor of 1 to 10 MiB part of a 20 MiB segment, and rounds a larger one up to a
    multiple of 2 MiB. On a model's weights that wastes hundreds of MiB. But it splits a free block
    before it asks for a new segment, so one block of the total size is allocated and freed.
    """
    if device_of(device).separate_memory:
        device_of(device).release()
        # Tensors of up to 1 MiB come from another pool.
        total = sum(-(-size // 512) * 512 for size in sizes if size > MIB)
        torch.empty(total, dtype=torch.uint8, device=device)


class PinnedMemory:
    """Bytes in RAM that a GPU can copy without blocking, for as long as this object lives.

    `pin_memory()` would round the size up to a power of two.
    """

    def __init__(self, data: torch.Tensor | int, device: torch.device) -> None:
        """`data` is the bytes, or a number of zeros."""
        self.data = torch.zeros(data, dtype=torch.uint8) if isinstance(data, int) else data
        cudart: Any = torch.cuda.cudart()
        marker, nbytes = torch.empty(1, device=device), len(self.data)
        with torch.cuda.device(device):
            pinned = nbytes > 0 and not int(
                cudart.cudaHostRegister(self.data.data_ptr(), nbytes, 0)
            )
        if nbytes and not pinned:
            # The failure stays pending until a kernel launch reports it, and torch has no other way
            # to clear it. Copies from memory that is not pinned still work, only slower.
            with suppress(RuntimeError):
                marker.fill_(1)
        finalizer = weakref.finalize(self, _unpin, self.data, device, pinned)
        finalizer.atexit = False


def _unpin(data: torch.Tensor, device: torch.device, pinned: bool) -> None:
    torch.cuda.synchronize(device)
    if pinned:
        cudart: Any = torch.cuda.cudart()
        # A finalizer may run in any thread, and a thread's current GPU is at first cuda:0.
        with torch.cuda.device(device):
            cudart.cudaHostUnregister(data.data_ptr())
