"""Runs of bytes on the device, in pinned RAM or in a file, behind one interface.

Stored weights, their gradients and the optimizer's state are all regions.
"""

import itertools
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import torch

from snugfit.engine.tensors import PinnedMemory, allocate
from snugfit.errors import DiskError
from snugfit.system.disk import cache_folder, writing_to

_ALIGNMENT = 4096


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def offsets_of(sizes: Iterable[int], alignment: int) -> list[int]:
    """Where each of these starts when they are laid end to end, and then their total size."""
    padded = (-(-size // alignment) * alignment for size in sizes)
    return list(itertools.accumulate(padded, initial=0))


def page_offsets(sizes: Iterable[int]) -> list[int]:
    return offsets_of(sizes, _ALIGNMENT)


class File(Protocol):
    def read(self, offset: int, out: torch.Tensor) -> None: ...

    def write(self, offset: int, values: torch.Tensor) -> None: ...


class OpenFile:
    """Read and written at any offset, from any thread. Unlike a map's pages, that takes no RAM."""

    def __init__(
        self, path: Path | None = None, *, create: bool = False, opened: BinaryIO | None = None
    ) -> None:
        """Without a path it is a nameless file in the cache, so a killed run leaves nothing behind.

        That is a new one, unless it is `opened` already.
        """
        self._path, self._lock = path or cache_folder(), threading.Lock()
        self._version: tuple[int, int] | None = None
        if opened:
            self._file: Any = opened
        elif path and not create:
            self._file = path.open("rb")
            self._version = self._read_version()
        else:
            with writing_to(self._path):
                self._file = path.open("wb") if path else tempfile.TemporaryFile(dir=self._path)  # noqa: SIM115
        self.close = weakref.finalize(self, _close, self._file)

    def _read_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, out: torch.Tensor) -> None:
        try:
            with self._lock:
                self._file.seek(offset)
                count = self._file.readinto(as_bytes(out).numpy())
            if count != out.nbytes or self._version not in (None, self._read_version()):
                raise OSError("the file was changed while it was in use")
        except OSError as error:
            raise DiskError(f"Cannot read from {self._path}: {error.strerror or error}.") from error

    def write(self, offset: int, values: torch.Tensor) -> None:
        with writing_to(self._path), self._lock:
            self._file.seek(offset)
            self._file.write(as_bytes(values).numpy().data)
            self._file.flush()

    def mapped(self, nbytes: int) -> mmap.mmap:
        """Fill a new file with zeros, and map it. The map stays valid when the file is closed."""
        with writing_to(self._path):
            self._file.truncate(nbytes)
            if hasattr(os, "posix_fallocate"):
                # Or a full disk would kill the process at some later write.
                os.posix_fallocate(self._file.fileno(), 0, nbytes)
            return mmap.mmap(self._file.fileno(), nbytes)


def _close(file: Any) -> None:
    # Every write was flushed, so a failure here only repeats one that was reported.
    with suppress(OSError):
        file.close()


@dataclass(frozen=True, eq=False)
class FileRegion:
    file: File
    offset: int

    def read(self, start: int, out: torch.Tensor) -> None:
        in_ram = out if out.is_cpu else torch.empty_like(out, device="cpu")
        self.file.read(self.offset + start, in_ram)
        if not out.is_cpu:
            out.copy_(in_ram)

    def write(self, start: int, values: torch.Tensor) -> None:
        self.file.write(self.offset + start, values.cpu())


@dataclass(frozen=True, eq=False)
class MemoryRegion:
    """If it is pinned, copies to and from the GPU only join the current stream's queue."""

    data: torch.Tensor
    pinned: PinnedMemory | None = None

    def read(self, start: int, out: torch.Tensor) -> None:
        as_bytes(out).copy_(self.data[start : start + out.nbytes], non_blocking=bool(self.pinned))

    def write(self, start: int, values: torch.Tensor) -> None:
        target = self.data[start : start + values.nbytes]
        target.copy_(as_bytes(values), non_blocking=bool(self.pinned))


Region = FileRegion | MemoryRegion


def new_regions(place: str, sizes: list[int], device: torch.device) -> list[Region]:
    """Regions in RAM share one pinned block, and those on disk one temporary file."""
    if place == "device" or not sizes:
        return [MemoryRegion(allocate([size], device, torch.uint8)) for size in sizes]
    if place == "disk":
        return regions_in(OpenFile(), sizes)
    return regions_in(PinnedMemory(page_offsets(sizes)[-1], device), sizes)


def regions_in(block: OpenFile | PinnedMemory, sizes: list[int]) -> list[Region]:
    return [
        FileRegion(block, start)
        if isinstance(block, OpenFile)
        else MemoryRegion(block.data[start : start + size], block)
        for start, size in zip(page_offsets(sizes), sizes, strict=False)
    ]
