"""Where a block-major pass keeps its tensors between two uses: the device, pinned RAM or disk.

Slots are dealt out in that order until each place is full. So the pass asks first for the slots
that it reads most often.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from snugfit.engine.copy_stream import CopyStream
from snugfit.engine.regions import FileRegion, MemoryRegion, OpenFile, Region
from snugfit.engine.tensors import PinnedMemory, allocate
from snugfit.system.disk import cache_folder, require_space

_ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


@dataclass(slots=True)
class Slot:
    """Room for one tensor."""

    store: "ActivationStore"
    region: Region
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_written: bool = False

    def first(self, rows: int) -> "Slot":
        return self.shaped((rows, *self.shape[1:]))

    def shaped(self, shape: tuple[int, ...]) -> "Slot":
        """The start of the same room, as a slot that has not been written."""
        return replace(self, shape=shape, is_written=False)

    @property
    def view(self) -> torch.Tensor | None:
        """The room itself, if it is on the device."""
        if not isinstance(self.region, MemoryRegion) or self.region.pinned:
            return None
        room = self.region.data[self.start :][: math.prod(self.shape) * self.dtype.itemsize]
        # With `data`, autograd does not take a write to another slot for a change to this one.
        return room.view(self.dtype).view(self.shape).data

    def read(self) -> torch.Tensor:
        """It must not be changed, and may itself change when the slot is next written."""
        (values,) = self.store.read_each([self])
        return values

    def write(self, values: torch.Tensor) -> None:
        if (view := self.view) is not None:
            view.copy_(values.detach())
        else:
            self.store.download(self, values.detach().to(self.dtype).contiguous())
        self.is_written = True

    def add(self, values: torch.Tensor) -> None:
        """A slot that has not been written counts as zero."""
        if not self.is_written:
            self.write(values)
        elif (view := self.view) is not None:
            view.add_(values)
        else:
            self.write(self.read().add_(values))


class ActivationStore:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._uploads, self._downloads = CopyStream(device), CopyStream(device)
        # These two last from one pass to the next, since pinning memory is slow.
        self._pinned: PinnedMemory | None = None
        self._file: OpenFile | None = None
        self._free: dict[MemoryRegion, int] = {}
        """Where the free part of each region starts."""
        self._on_disk = self._most_on_disk = 0

    @contextmanager
    def opened(self, on_device: int, in_ram: int) -> Iterator[None]:
        """For one pass, with so many bytes in each place. The disk takes the rest."""
        if in_ram and (self._pinned is None or len(self._pinned.data) < in_ram):
            self._pinned = None
            self._pinned = PinnedMemory(in_ram, self.device)
        self._free = {MemoryRegion(allocate([on_device], self.device, torch.uint8)): 0}
        if in_ram and self._pinned:
            self._free[MemoryRegion(self._pinned.data[:in_ram], self._pinned)] = 0
        self._on_disk = 0
        try:
            yield
        finally:
            self._uploads.wait()
            self._downloads.wait()
            self._free = {}

    def slot(self, shape: tuple[int, ...], dtype: torch.dtype) -> Slot:
        size = aligned(math.prod(shape) * dtype.itemsize)
        for region, start in self._free.items():
            if start + size <= len(region.data):
                self._free[region] += size
                return Slot(self, region, start, shape, dtype)
        self._file = self._file or OpenFile()
        self._on_disk += size
        return Slot(self, FileRegion(self._file, 0), self._on_disk - size, shape, dtype)

    def require_disk_space(self) -> None:
        """For the slots so far. A plan cannot know the rows that will be scored or continued."""
        if self._on_disk > self._most_on_disk:
            require_space({cache_folder(): self._on_disk - self._most_on_disk})
            self._most_on_disk = self._on_disk

    def download(self, slot: Slot, values: torch.Tensor) -> None:
        # The device then holds only one tensor that is on its way out.
        self._downloads.wait()
        with self._downloads.copying(values):
            slot.region.write(slot.start, values)

    def _upload(self, slot: Slot) -> torch.Tensor:
        assert slot.is_written
        if (view := slot.view) is not None:
            return view
        values = torch.empty(slot.shape, dtype=slot.dtype, device=self.device)
        with self._uploads.copying(values, after=self._downloads):
            slot.region.read(slot.start, values)
        return values

    def read_each(self, slots: Sequence[Slot]) -> Iterator[torch.Tensor]:
        """A GPU fetches each while the one before is used, so write no later one meanwhile."""
        fetched = None
        for number, slot in enumerate(slots, start=1):
            values = self._upload(slot) if fetched is None else fetched
            if slot.view is None:
                self._uploads.wait()
            is_ahead = self._uploads.overlaps and number < len(slots)
            fetched = self._upload(slots[number]) if is_ahead else None
            yield values
