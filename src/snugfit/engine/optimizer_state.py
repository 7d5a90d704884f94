"""This process's shard of the optimizer's state, and the file of all of it in a checkpoint."""

from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from snugfit.engine.regions import FileRegion, MemoryRegion, OpenFile, Region, new_regions
from snugfit.engine.shards import Shard, chunks, length, shifted
from snugfit.engine.slices import SliceLayout


class _Arrays:
    """[arrays, size] in a region, one array after another. AdamW's state is two arrays."""

    def __init__(self, region: Region, size: int, staging: torch.Tensor) -> None:
        """Slices pass through `staging`, which is [arrays, longest slice] on the device."""
        self._region, self._size, self._staging = region, size, staging

    def _start(self, array: int, span: slice) -> int:
        return (array * self._size + span.start) * self._staging.itemsize

    def read(self, span: slice) -> torch.Tensor:
        staged = self._staging[:, : length(span)]
        for array, out in enumerate(staged):
            self._region.read(self._start(array, span), out)
        return staged

    def write(self, span: slice, values: torch.Tensor) -> None:
        for array, new in enumerate(values):
            self._region.write(self._start(array, span), new)


class _DeviceArrays(_Arrays):
    """A slice is a view, which the update changes in place."""

    def __init__(self, region: Region, size: int, staging: torch.Tensor) -> None:
        super().__init__(region, size, staging)
        assert isinstance(region, MemoryRegion)
        self._values = region.data.view(staging.dtype).view(len(staging), size).zero_()

    def read(self, span: slice) -> torch.Tensor:
        return self._values[:, span]

    def write(self, span: slice, values: torch.Tensor) -> None:
        if values.data_ptr() != self.read(span).data_ptr():
            super().write(span, values)


class _PinnedArrays(_Arrays):
    """One slice is copied out on a side stream while the next is updated."""

    def __init__(self, region: Region, size: int, staging: torch.Tensor) -> None:
        super().__init__(region, size, staging)
        self._outgoing, self._outgoing_span = torch.empty_like(staging), slice(0, 0)
        self._side_stream = torch.cuda.Stream(staging.device)

    def read(self, span: slice) -> torch.Tensor:
        if span.start < self._outgoing_span.stop and self._outgoing_span.start < span.stop:
            torch.cuda.current_stream(self._staging.device).wait_stream(self._side_stream)
        return super().read(span)

    def write(self, span: slice, values: torch.Tensor) -> None:
        main_stream = torch.cuda.current_stream(self._staging.device)
        main_stream.wait_stream(self._side_stream)
        outgoing = self._outgoing[:, : values.shape[1]].copy_(values)
        self._side_stream.wait_stream(main_stream)
        self._outgoing_span = span
        with torch.cuda.stream(self._side_stream):
            super().write(span, outgoing)


_ARRAYS_IN = {"device": _DeviceArrays, "ram": _PinnedArrays, "disk": _Arrays}


class OptimizerState:
    def __init__(self, layout: SliceLayout, staging: torch.Tensor, place: str) -> None:
        self._layout, self._staging, self.arrays = layout, staging, len(staging)
        self._arrays = self._zeros_in(place)

    def read(self, span: slice) -> torch.Tensor:
        """[arrays, slice] on the device. It is valid until the next read."""
        return self._arrays.read(span)

    def write(self, span: slice, values: torch.Tensor) -> None:
        self._arrays.write(span, values)

    def _spans(self) -> Iterator[slice]:
        return chunks(slice(0, self._layout.shard.size), self._layout.slice_numel)

    def _zeros_in(self, place: str) -> _Arrays:
        size, staging = self._layout.shard.size, self._staging
        (region,) = new_regions(place, [self.arrays * size * staging.itemsize], staging.device)
        arrays = _ARRAYS_IN[place](region, size, staging)
        if place == "disk":
            # Written in full, so that a full disk shows now and not in the middle of an update.
            zeros = staging.zero_()
            for span in self._spans():
                arrays.write(span, zeros[:, : length(span)])
        return arrays

    def move(self, place: str) -> None:
        """If this fails, the state is still whole where it was."""
        moved = self._zeros_in(place)
        for span in self._spans():
            moved.write(span, self.read(span))
        self._arrays = moved

    def _parts(self, shard: Shard, span: slice) -> Iterator[tuple[slice, slice]]:
        """As `shard.within`, and none is too long to be staged."""
        for chunk in chunks(span, self._layout.slice_numel):
            yield from shard.within(chunk)

    def save(self, path: Path) -> dict[str, Any]:
        """Rank 0 writes every process's shard. Returns the index that `load` needs.

        In the file, array `a` of a weight starts at element `a * size + offsets[name]`. So any
        number of processes can read it.
        """
        layout, staging = self._layout, self._staging
        with closing(OpenFile(path, create=True)) as file:
            saved = _Arrays(FileRegion(file, 0), layout.size, staging)
            for rank, shard in enumerate(layout.shards):
                for span, stored in self._parts(shard, slice(0, layout.size)):
                    if rank == layout.group.rank:
                        saved.write(span, self.read(stored))
                    else:
                        layout.group.fetch(rank, stored, out := staging[:, : length(span)])
                        saved.write(span, out)
        return {"size": layout.size, "offsets": layout.offsets}

    def load(self, path: Path, index: dict[str, Any], *, skip: Collection[str] = ()) -> None:
        """The weights named in `skip` keep the state that they have."""
        layout = self._layout
        with closing(OpenFile(path)) as file:
            saved = _Arrays(FileRegion(file, 0), index["size"], self._staging)
            for weight in (weight for weight in layout.weights if weight.name not in skip):
                start = layout.offsets[weight.name]
                shift = index["offsets"][weight.name] - start
                for span, stored in self._parts(layout.shard, slice(start, start + weight.size)):
                    self.write(stored, saved.read(shifted(span, shift)))

    def close(self) -> None:
        """Free its memory, or its file."""
        del self._arrays
