"""Matrices that are not plain fp32 tensors on the device, and reach it a tile of rows at a time.

Such a matrix is offloaded to RAM or disk, or is frozen and kept in a smaller format, or both. Its
`Parameter` stays in the model for its shape and for autograd, but holds only NaN. So code that
bypasses the layers in `models/layers.py` fails visibly, and cannot compute with wrong numbers.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from snugfit.engine.regions import MemoryRegion, Region, as_bytes
from snugfit.engine.streamer import Extent, Streamer, row_tiles
from snugfit.engine.weight import ALL_ROWS, ResidentWeight, Tiles, Weight

# An offloaded embedding table is looked up in RAM, for this many tokens at a time.
_ROWS_IN_RAM = 512


class StoredWeight(Weight):
    """Rows in `dtype`. Another format overrides `size`, `_encode`, `_decode` and `view`."""

    is_resident = False

    def __init__(
        self, shape: torch.Size, dtype: torch.dtype, region: Region, place: str, streamer: Streamer
    ) -> None:
        self.shape = torch.Size([shape[:-1].numel(), shape[-1]])
        self._own_shape, self.dtype, self.streamer = shape, dtype, streamer
        self.region, self.place = region, place
        self.spans = row_tiles(shape, streamer.device)
        self._first_expert = row_tiles(shape[-2:], streamer.device)
        self.half_copy = None
        self.gradient: StoredGradient | None = None
        self._held_gradient: torch.Tensor | None = None

    def size(self, shape: torch.Size, dtype: torch.dtype) -> int:
        """The bytes that a matrix of this shape takes."""
        return shape.numel() * dtype.itemsize

    def attach(self, parameter: torch.nn.Parameter, filler: float = torch.nan) -> None:
        """Take the place of the parameter's own values."""
        resident = ResidentWeight(parameter)
        resident.gradient = resident.half_copy = None
        parameter.data = torch.full((), filler, device=self.streamer.device).expand(self._own_shape)
        vars(parameter)["stored"] = self

    def _extent(self, rows: slice) -> Extent:
        start, stop = (
            self.size(torch.Size([count, self.shape[1]]), self.dtype)
            for count in (rows.start, rows.stop)
        )
        return Extent(self.region, start, stop - start)

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        return as_bytes(values.to(self.dtype).contiguous())

    def _decode(self, data: torch.Tensor, rows: int, dtype: torch.dtype) -> torch.Tensor:
        tile = data.view(self.dtype).view(rows, self.shape[1])
        if dtype == self.dtype:
            return tile
        return self.streamer.buffer("values", tile.shape, dtype).copy_(tile)

    def view(self) -> torch.Tensor | None:
        if self.place != "device":
            return None
        assert isinstance(self.region, MemoryRegion)
        return self.region.data.view(self.dtype).view(self.shape)

    def tiles(self, dtype: torch.dtype) -> Tiles:
        whole = self.whole(dtype)
        return self.small_tiles(dtype) if whole is None else [(ALL_ROWS, whole)]

    def small_tiles(self, dtype: torch.dtype, buffer: torch.Tensor | None = None) -> Tiles:
        return ((rows, self._tile(rows, dtype)) for rows in self.spans)

    def of_expert(self, expert: int, dtype: torch.dtype) -> Tiles:
        height = self._own_shape[1]
        for rows in [slice(0, height)] if self.whole(dtype) is not None else self._first_expert:
            yield (
                rows,
                self._tile(slice(*(expert * height + n for n in (rows.start, rows.stop))), dtype),
            )

    def _tile(self, rows: slice, dtype: torch.dtype) -> torch.Tensor:
        if (whole := self.whole(dtype)) is not None:
            return whole[rows]
        return self._decode(self.streamer.fetch(self._extent(rows)), rows.stop - rows.start, dtype)

    def parts(self, numel: int) -> Iterable[torch.Tensor]:
        return (tile for _, tile in self.small_tiles(torch.float32))

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        """In fp32. Only these rows are read."""
        if (table := self.view()) is not None:
            return table[ids].float()
        rows = torch.empty(*ids.shape, self.shape[1], device=ids.device)
        outs = rows.view(-1, self.shape[1]).split(_ROWS_IN_RAM)
        for part, out in zip(ids.cpu().reshape(-1).split(_ROWS_IN_RAM), outs, strict=True):
            distinct, positions = part.unique(return_inverse=True)
            out.copy_(_read_rows(self.region, distinct, self.shape[1], self.dtype)[positions])
        return rows

    def gradient_spans(self) -> Iterable[slice]:
        return self.spans if self._held_gradient is None else [ALL_ROWS]

    def expert_gradient_spans(self) -> Iterable[slice]:
        return self._first_expert

    @contextmanager
    def adding_to_gradient(self, rows: slice) -> Iterator[torch.Tensor]:
        if self._held_gradient is not None:
            yield self._held_gradient[rows]
            return
        assert self.gradient
        yield (tile := self.gradient.read(rows))
        self.gradient.write(rows, tile)

    def index_add_to_gradient(self, rows: torch.Tensor, values: torch.Tensor) -> None:
        if self.gradient:
            self.gradient.index_add(rows, values)

    def fill(self, read: Callable[[int, int], torch.Tensor]) -> None:
        """`read(start, stop)` gives those elements of the flattened matrix."""
        for rows in self.spans:
            values = read(rows.start * self.shape[1], rows.stop * self.shape[1])
            self.region.write(self._extent(rows).start, self._encode(values).cpu())

    def move_to(self, region: Region, place: str) -> None:
        """From the device."""
        for extent in map(self._extent, self.spans):
            region.write(extent.start, self.streamer.fetch(extent))
        self.region, self.place = region, place
        self.streamer.values_changed()

    # The block buffer's side.

    def read_bytes(self, out: torch.Tensor) -> None:
        """All of them, a tile at a time."""
        for _, start, nbytes in map(self._extent, self.spans):
            self.region.read(start, out[start : start + nbytes])

    @contextmanager
    def held_in(self, values: torch.Tensor, gradient: torch.Tensor | None) -> Iterator[None]:
        """Use this copy of the bytes, and add to this gradient in place of the stored one."""
        before = self.region, self.place
        self.region, self.place, self._held_gradient = MemoryRegion(values), "device", gradient
        try:
            yield
        finally:
            (self.region, self.place), self._held_gradient = before, None

    # The optimizer's side. A matrix that trains is stored in fp32.

    def read(self, rows: slice) -> torch.Tensor:
        tile = self.streamer.buffer("values", (rows.stop - rows.start, self.shape[1]), self.dtype)
        self.region.read(self._extent(rows).start, tile)
        return tile

    def write(self, rows: slice, tile: torch.Tensor) -> None:
        self.streamer.values_changed()
        self.region.write(self._extent(rows).start, tile)


class StoredGradient:
    """An offloaded matrix's gradient. Zeroing it only sets flags, so it costs no write."""

    def __init__(self, shape: tuple[int, ...], region: Region, streamer: Streamer) -> None:
        self._region, self._streamer, self._width = region, streamer, shape[-1]
        self._is_zero = np.ones(shape[:-1], dtype=bool).ravel()

    def zero(self, rows: slice = ALL_ROWS) -> None:
        self._is_zero[rows] = True

    def read(self, rows: slice) -> torch.Tensor:
        tile = self._streamer.buffer(
            "gradient", (rows.stop - rows.start, self._width), torch.float32
        )
        # A pass covers all the rows of a matrix or an expert, so a span is all zero or all written.
        if self._is_zero[rows].all():
            return tile.zero_()
        self._region.read(4 * self._width * rows.start, tile)
        return tile

    def write(self, rows: slice, tile: torch.Tensor) -> None:
        self._region.write(4 * self._width * rows.start, tile)
        self._is_zero[rows] = False

    def index_add(self, ids: torch.Tensor, values: torch.Tensor) -> None:
        """In RAM, so that only these rows are read and written."""
        parts = ids.cpu().split(_ROWS_IN_RAM)
        for start in range(0, count := len(self._is_zero), _ROWS_IN_RAM):
            if self._is_zero[rows := slice(start, min(start + _ROWS_IN_RAM, count))].all():
                self.write(rows, torch.zeros(rows.stop - start, self._width))
        for part, addends in zip(parts, values.split(_ROWS_IN_RAM), strict=True):
            distinct, positions = part.unique(return_inverse=True)
            sums = _read_rows(self._region, distinct, self._width, torch.float32)
            sums.index_add_(0, positions, addends.cpu())
            for row, new in zip(distinct.tolist(), sums, strict=True):
                self._region.write(row * new.nbytes, new)


def _read_rows(region: Region, ids: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    """Into RAM. On a GPU, copying the ids has just waited for any queued write to the region."""
    if isinstance(region, MemoryRegion):
        return region.data.view(dtype).view(-1, width)[ids]
    rows = torch.empty(len(ids), width, dtype=dtype)
    for row, out in zip(ids.tolist(), rows, strict=True):
        region.read(row * out.nbytes, out)
    return rows
