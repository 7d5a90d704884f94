"""Bringing tiles of weights to the device through a few reused buffers, while it computes."""

from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import torch

from snugfit.engine.devices import device_of
from snugfit.engine.regions import FileRegion, Region
from snugfit.engine.tensors import PinnedMemory, allocate
from snugfit.errors import DiskError

# NF4's blocks of 64 numbers then never straddle two tiles, and matrix kernels like the size too.
_ROW_MULTIPLE = 64
_PASSES = 3


def row_tiles(shape: torch.Size, device: torch.device) -> list[slice]:
    """Split a matrix's rows into tiles of about equal size.

    Experts' [experts, rows, width] count as one matrix, and no tile has rows of two of them.
    """
    rows, width = shape[-2:]
    most = max(1, device_of(device).tile_numel // width // _ROW_MULTIPLE) * _ROW_MULTIPLE
    count = -(-rows // most)
    step = -(-rows // (count * _ROW_MULTIPLE)) * _ROW_MULTIPLE
    return [
        slice(first + start, first + min(start + step, rows))
        for first in range(0, shape[:-1].numel(), rows)
        for start in range(0, rows, step)
    ]


class Extent(NamedTuple):
    region: Region
    start: int
    nbytes: int


class Streamer:
    """One for a model. What a method returns is valid until that method is next called."""

    def __init__(self, device: torch.device, tile_numel: int, itemsize: int) -> None:
        """`itemsize` is the most bytes for each number in any matrix that may be offloaded."""
        self.device, self._tile_numel, self._tile_bytes = device, tile_numel, tile_numel * itemsize
        self._buffers: dict[str, torch.Tensor] = {}
        self._read_ahead: _ReadAhead | None = None
        self._copy_stream = torch.cuda.Stream(device) if device_of(device).separate_memory else None
        self._uploads, self._values_changed = 0, True

    def buffer(self, use: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Room on the device for one tile. Each use has its own."""
        if use not in self._buffers:
            size = self._tile_bytes if use.startswith("upload") else 4 * self._tile_numel
            self._buffers[use] = allocate([size], self.device, torch.uint8)
        return (
            self._buffers[use][: torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)
        )

    def fetch(self, extent: Extent) -> torch.Tensor:
        """Those bytes, on the device."""
        region, start, nbytes = extent
        if not isinstance(region, FileRegion):
            data = region.data[start : start + nbytes]
            return self._upload(data) if region.pinned else data
        if self._copy_stream:
            # The buffer in RAM that is filled next may still be on its way to the GPU.
            self._copy_stream.synchronize()
        self._read_ahead = self._read_ahead or _ReadAhead(self._tile_bytes, self.device)
        data = self._read_ahead.read(extent)
        return data if device_of(self.device).is_host else self._upload(data)

    def _upload(self, data: torch.Tensor) -> torch.Tensor:
        """The host runs ahead of the GPU, so this copy overlaps the products of the tile before."""
        self._uploads += 1
        fresh = len(self._buffers)
        target = self.buffer(f"upload {self._uploads % 2}", (len(data),), torch.uint8)
        if not (copy_stream := self._copy_stream):
            return target.copy_(data)
        main_stream = torch.cuda.current_stream(self.device)
        # The main stream may still be writing these values, or using a new buffer's memory.
        if self._values_changed or len(self._buffers) > fresh:
            copy_stream.wait_stream(main_stream)
            self._values_changed = False
        with torch.cuda.stream(copy_stream):
            target.copy_(data, non_blocking=True)
        main_stream.wait_stream(copy_stream)
        # The next copy reuses the other buffer, so it must wait for the products queued so far.
        copy_stream.wait_stream(main_stream)
        return target

    def begin_pass(self) -> None:
        """Call this before each forward pass, so that the order of reads can be learnt."""
        if self._read_ahead:
            self._read_ahead.restart()

    def values_changed(self) -> None:
        self._values_changed = True
        self.begin_pass()


class _ReadAhead:
    """While one tile is used, a thread reads the tile that followed it in the last micro-batch.

    That needs no knowledge of the model. A wrong guess only costs a wasted read.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        if not device_of(device).separate_memory:
            both = allocate([2 * nbytes], torch.device("cpu"), torch.uint8)
        else:
            self._pinned = PinnedMemory(2 * nbytes, device)
            both = self._pinned.data
        self._in_use, self._spare = both[:nbytes], both[nbytes:]
        self._thread = ThreadPoolExecutor(1, "snugfit-read-ahead")
        self._pending: tuple[Extent, Future[None]] | None = None
        # A tile has different successors in the forward pass, its recomputation and the backward
        # pass. So the key includes how often the tile has been read in this micro-batch.
        self._successors: dict[tuple[Extent, int], Extent] = {}
        self._reads: Counter[Extent] = Counter()
        self._previous: tuple[Extent, int] | None = None

    def restart(self) -> None:
        self._finish_pending()
        self._reads.clear()
        self._previous = None

    def _finish_pending(self) -> Extent | None:
        """Returns what the spare buffer now holds. A read that failed is left to be repeated."""
        extent = None
        if self._pending:
            with suppress(DiskError):
                self._pending[1].result()
                extent = self._pending[0]
            self._pending = None
        return extent

    def read(self, extent: Extent) -> torch.Tensor:
        if self._finish_pending() != extent:
            extent.region.read(extent.start, self._spare[: extent.nbytes])
        self._in_use, self._spare = self._spare, self._in_use
        if self._previous:
            self._successors[self._previous] = extent
        self._previous = extent, min(self._reads[extent], _PASSES)
        self._reads[extent] += 1
        if upcoming := self._successors.get(self._previous):
            buffer = self._spare[: upcoming.nbytes]
            self._pending = (
                upcoming,
                self._thread.submit(upcoming.region.read, upcoming.start, buffer),
            )
        return self._in_use[: extent.nbytes]
