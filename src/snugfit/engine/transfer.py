"""Taking what the host has prepared to the device, in one copy.

Prepared inputs are tuples and dicts, nested to any depth. Their NumPy arrays become tensors.
Everything else in them, such as a size or a dtype, stays a Python value.
"""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import torch

from snugfit.engine.devices import device_of

T = TypeVar("T")
Array: TypeAlias = Any
"""A NumPy array on the host, and a tensor once it has been moved."""

# Kernels are fastest, and Triton compiles fewest variants, if every tensor starts at a multiple.
_ALIGNMENT = 16


def _map_arrays(inputs: Any, change: Callable[[np.ndarray], Any]) -> Any:
    if isinstance(inputs, np.ndarray):
        return change(inputs)
    if isinstance(inputs, dict):
        return {key: _map_arrays(value, change) for key, value in inputs.items()}
    if isinstance(inputs, tuple):
        values = (_map_arrays(value, change) for value in inputs)
        return getattr(inputs, "_make", tuple)(values)
    return inputs


def signature(inputs: Any) -> Hashable:
    """Equal for inputs that differ only in their arrays' values."""
    if isinstance(inputs, np.ndarray):
        return inputs.shape, inputs.dtype
    if isinstance(inputs, dict):
        return signature(tuple(inputs.items()))
    return tuple(map(signature, inputs)) if isinstance(inputs, tuple) else inputs


def move(inputs: T, device: torch.device) -> T:
    if device_of(device).is_host:
        return _map_arrays(inputs, torch.from_numpy)
    return DeviceInputs(inputs, device).tensors


def _joined_bytes(inputs: Any) -> torch.Tensor:
    parts = []

    def add(array: np.ndarray) -> None:
        parts.append(array.tobytes() + bytes(-array.nbytes % _ALIGNMENT))

    _map_arrays(inputs, add)
    return torch.from_numpy(np.frombuffer(bytearray().join(parts), dtype=np.uint8))


class DeviceInputs(Generic[T]):
    """Tensors that stay at one address while their values change, as a graph's inputs must."""

    def __init__(self, inputs: T, device: torch.device) -> None:
        data, start = _joined_bytes(inputs), 0
        self._buffer = torch.empty_like(data, device=device)

        def view(array: np.ndarray) -> torch.Tensor:
            nonlocal start
            dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
            part = self._buffer[start : start + array.nbytes]
            start += array.nbytes + -array.nbytes % _ALIGNMENT
            return part.view(dtype).view(array.shape)

        self.tensors: T = _map_arrays(inputs, view)
        self._copy(data)

    def load(self, inputs: T) -> None:
        """They must have the `signature` of the first ones."""
        self._copy(_joined_bytes(inputs))

    def _copy(self, data: torch.Tensor) -> None:
        # A copy from memory that is not pinned would wait for all the work that a GPU has queued.
        pins = device_of(self._buffer.device).separate_memory and len(data) > 0
        self._buffer.copy_(data.pin_memory() if pins else data, non_blocking=pins)
