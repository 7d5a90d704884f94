"""The optimizer's moments, wherever they live. They are used a slice at a time."""

from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, Protocol

import torch

from snugfit.memory.devices import lasting


class Moments(Protocol):
    def fetch(self, span: slice) -> torch.Tensor:
        """[moments, numbers] on the device, valid until the next fetch."""

    def keep(self, span: slice, values: torch.Tensor) -> None: ...

    def close(self) -> None: ...


class MomentsOnDevice:
    def __init__(self, size: int, scratch: torch.Tensor) -> None:
        self._values = lasting([len(scratch), size], scratch.device, scratch.dtype).zero_()

    def fetch(self, span: slice) -> torch.Tensor:
        return self._values[:, span]

    def keep(self, span: slice, values: torch.Tensor) -> None:
        for moment, new in zip(self._values[:, span], values, strict=True):
            if moment.data_ptr() != new.data_ptr():
                moment.copy_(new)

    def close(self) -> None:
        del self._values


class MomentsBesideCard:
    """In pinned RAM. The host waits for no copy, and a slice leaves while the next is updated."""

    def __init__(self, size: int, scratch: torch.Tensor) -> None:
        self._values = torch.zeros(len(scratch), size, dtype=scratch.dtype)
        self._scratch, self._leaving = scratch, torch.empty_like(scratch)
        self._side, self._on_its_way = torch.cuda.Stream(scratch.device), slice(0)
        # Not pin_memory(), which rounds its size up to a power of two.
        self._cuda: Any = torch.cuda.cudart()
        address, size = self._values.data_ptr(), self._values.nbytes
        self._pinned = size > 0 and not int(self._cuda.cudaHostRegister(address, size, 0))
        if size and not self._pinned:
            # The failure stays pending until a kernel launch reports it, and torch has no other way
            # to clear it. Copies from memory that is not pinned still work, only slower.
            with suppress(RuntimeError):
                self._leaving.fill_(1)

    def fetch(self, span: slice) -> torch.Tensor:
        if span == self._on_its_way:
            torch.cuda.current_stream(self._scratch.device).wait_stream(self._side)
        for staged, moment in zip(self._scratch, self._values[:, span], strict=True):
            staged[: len(moment)].copy_(moment, non_blocking=True)
        return self._scratch[:, : span.stop - span.start]

    def keep(self, span: slice, values: torch.Tensor) -> None:
        main = torch.cuda.current_stream(self._scratch.device)
        main.wait_stream(self._side)
        leaving = self._leaving[:, : values.shape[1]].copy_(values)
        self._side.wait_stream(main)
        self._on_its_way = span
        with torch.cuda.stream(self._side):
            for moment, new in zip(self._values[:, span], leaving, strict=True):
                moment.copy_(new, non_blocking=True)

    def close(self) -> None:
        torch.cuda.synchronize(self._scratch.device)
        if self._pinned:
            self._cuda.cudaHostUnregister(self._values.data_ptr())
        del self._values


class MomentsOnDisk:
    """Every first moment, then every second. Not mapped, since mapped pages are resident."""

    def __init__(self, size: int, file: IO[bytes], scratch: torch.Tensor) -> None:
        self._size, self._file, self._scratch = size, file, scratch
        self._in_ram = scratch if scratch.is_cpu else torch.empty_like(scratch, device="cpu")

    def _parts(self, span: slice) -> Iterator[torch.Tensor]:
        """Each moment's buffer in RAM, with the file at its place."""
        for number, moment in enumerate(self._in_ram):
            self._file.seek((number * self._size + span.start) * moment.itemsize)
            yield moment[: span.stop - span.start]

    def fetch(self, span: slice) -> torch.Tensor:
        file: Any = self._file
        for part, staged in zip(self._parts(span), self._scratch, strict=True):
            if file.readinto(part.numpy()) != part.nbytes:
                raise EOFError("The file of moments is cut short.")
            if not staged.is_cpu:
                staged[: len(part)].copy_(part)
        return self._scratch[:, : span.stop - span.start]

    def keep(self, span: slice, values: torch.Tensor) -> None:
        for part, new in zip(self._parts(span), values, strict=True):
            self._file.write((new if new.is_cpu else part.copy_(new)).numpy().data)
        self._file.flush()

    def close(self) -> None:
        # Every write was flushed, so a failure here only repeats one that was reported.
        with suppress(OSError):
            self._file.close()
