"""Copies between a GPU and pinned RAM that run beside the GPU's computing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from snugfit.engine.devices import device_of


class CopyStream:
    """On a device without memory of its own, each copy simply happens at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device_of(device).separate_memory else None
        self._in_use: list[torch.Tensor] = []

    @property
    def overlaps(self) -> bool:
        return self._stream is not None

    @contextmanager
    def copying(self, *tensors: torch.Tensor, after: "CopyStream | None" = None) -> Iterator[None]:
        """Copies in this context follow all the work queued so far, and overlap with later work.

        `tensors` are kept until `wait`, or else the allocator could hand out their memory again.
        """
        if not self._stream:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        if after and after._stream:
            self._stream.wait_stream(after._stream)
        self._in_use += tensors
        with torch.cuda.stream(self._stream):
            yield

    def wait(self) -> None:
        """Work that is queued from now on follows the copies. The host does not wait."""
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
            self._in_use.clear()
