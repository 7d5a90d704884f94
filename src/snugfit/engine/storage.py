"""Large arrays that are read and written a slice at a time: on the device, in RAM or on disk.

A storage has the shape [arrays, size]. AdamW's state, for example, is two arrays. Slices pass
through a `staging` tensor on the device, of the shape [arrays, longest slice].
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, Protocol

import torch

from snugfit.engine.tensors import PinnedMemory, allocate


class Storage(Protocol):
    def read(self, span: slice) -> torch.Tensor:
        """The slice on the device. It is valid until the next read."""

    def write(self, span: slice, values: torch.Tensor) -> None: ...

    def close(self) -> None: ...


class DeviceStorage:
    def __init__(self, size: int, staging: torch.Tensor) -> None:
        self._values = allocate([len(staging), size], staging.device, staging.dtype).zero_()

    def read(self, span: slice) -> torch.Tensor:
        return self._values[:, span]

    def write(self, span: slice, values: torch.Tensor) -> None:
        for array, new in zip(self._values[:, span], values, strict=True):
            if array.data_ptr() != new.data_ptr():
                array.copy_(new)

    def close(self) -> None:
        del self._values


class PinnedStorage:
    """In RAM, for a GPU. One slice is copied out on a side stream while the next is updated."""

    def __init__(self, size: int, staging: torch.Tensor) -> None:
        self._pinned = PinnedMemory(len(staging) * size * staging.itemsize, staging.device)
        self._values = self._pinned.data.view(staging.dtype).view(len(staging), size)
        self._staging, self._outgoing = staging, torch.empty_like(staging)
        self._side_stream, self._outgoing_span = torch.cuda.Stream(staging.device), slice(0, 0)

    def read(self, span: slice) -> torch.Tensor:
        if span.start < self._outgoing_span.stop and self._outgoing_span.start < span.stop:
            torch.cuda.current_stream(self._staging.device).wait_stream(self._side_stream)
        for staged, array in zip(self._staging, self._values[:, span], strict=True):
            staged[: len(array)].copy_(array, non_blocking=True)
        return self._staging[:, : span.stop - span.start]

    def write(self, span: slice, values: torch.Tensor) -> None:
        main_stream = torch.cuda.current_stream(self._staging.device)
        main_stream.wait_stream(self._side_stream)
        outgoing = self._outgoing[:, : values.shape[1]].copy_(values)
        self._side_stream.wait_stream(main_stream)
        self._outgoing_span = span
        with torch.cuda.stream(self._side_stream):
            for array, new in zip(self._values[:, span], outgoing, strict=True):
                array.copy_(new, non_blocking=True)

    def close(self) -> None:
        del self._pinned, self._values


class FileStorage:
    """The arrays one after another. They are read and not mapped: mapped pages count as RAM."""

    def __init__(self, size: int, file: IO[bytes], staging: torch.Tensor) -> None:
        self._size, self._file, self._staging = size, file, staging
        self._in_ram = staging if staging.is_cpu else torch.empty_like(staging, device="cpu")

    def _seek_each(self, span: slice) -> Iterator[torch.Tensor]:
        """For each array, seek to the slice and yield a buffer for it in RAM."""
        for number, buffer in enumerate(self._in_ram):
            self._file.seek((number * self._size + span.start) * buffer.itemsize)
            yield buffer[: span.stop - span.start]

    def read(self, span: slice) -> torch.Tensor:
        file: Any = self._file
        for buffer, staged in zip(self._seek_each(span), self._staging, strict=True):
            if file.readinto(buffer.numpy()) != buffer.nbytes:
                raise EOFError("The file of optimizer state is cut short.")
            if not staged.is_cpu:
                staged[: len(buffer)].copy_(buffer)
        return self._staging[:, : span.stop - span.start]

    def write(self, span: slice, values: torch.Tensor) -> None:
        for buffer, new in zip(self._seek_each(span), values, strict=True):
            self._file.write((new if new.is_cpu else buffer.copy_(new)).numpy().data)
        self._file.flush()

    def close(self) -> None:
        # Every write was flushed, so a failure here only repeats one that was reported.
        with suppress(OSError):
            self._file.close()
