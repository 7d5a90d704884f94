"""The optimizer's moments, wherever they live. They are used a slice at a time."""

from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, Protocol

import torch


class Moments(Protocol):
    def fetch(self, span: slice) -> torch.Tensor:
        """[moments, numbers] on the device, valid until the next fetch."""

    def keep(self, span: slice, values: torch.Tensor) -> None: ...

    def close(self) -> None: ...


class MomentsInMemory:
    def __init__(self, size: int, home: torch.device, scratch: torch.Tensor) -> None:
        self._values = torch.zeros(len(scratch), size, dtype=scratch.dtype, device=home)
        self._scratch = None if home.type == scratch.device.type else scratch

    def fetch(self, span: slice) -> torch.Tensor:
        values = self._values[:, span]
        if self._scratch is None:
            return values
        for staged, moment in zip(self._scratch, values, strict=True):
            staged[: len(moment)].copy_(moment)
        return self._scratch[:, : values.shape[1]]

    def keep(self, span: slice, values: torch.Tensor) -> None:
        for moment, new in zip(self._values[:, span], values, strict=True):
            if moment.data_ptr() != new.data_ptr():
                moment.copy_(new)

    def close(self) -> None:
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
