"""A model's quantised weight: where its tiles lie in a checkpoint, and how they are kept."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from snugfit.engine.devices import device_of
from snugfit.engine.regions import FileRegion, Region, as_bytes
from snugfit.engine.stored import StoredWeight
from snugfit.engine.streamer import Streamer, row_tiles
from snugfit.models.huggingface.assembled import AssembledTensor, RowRun
from snugfit.models.huggingface.quantized.encoding import Encoding, QuantizedTensor
from snugfit.models.huggingface.weight_files import SavedTensor

_STRIP_NUMEL, _STRIP_MULTIPLE = 2**18, 64


def _rows_at_once(encoding: Encoding, tile: torch.Size, device: torch.device) -> int:
    """glibc seldom reuses the large tensors that a library makes on the way, so they pile up."""
    rows = max(1, _STRIP_NUMEL // tile[1] // _STRIP_MULTIPLE) * _STRIP_MULTIPLE
    return (
        min(rows, tile[0]) if device_of(device).is_host and not encoding.is_one_kernel else tile[0]
    )


def decoding_bytes(encoding: Encoding, shape: torch.Size, device: torch.device) -> int:
    tile = torch.Size([row_tiles(shape[-2:], device)[0].stop, shape[-1]])
    return encoding.working_bytes * _rows_at_once(encoding, tile, device) * shape[-1]


@dataclass(frozen=True)
class EncodedRows:
    """A weight whose rows are those of quantised tensors, as stacked experts' are."""

    shape: torch.Size
    tensors: Sequence[QuantizedTensor]
    runs: Sequence[RowRun]

    @classmethod
    def of(cls, saved: SavedTensor) -> Self | None:
        """None if it is plain, or can only be read decoded, as when transformers transposes it."""
        whole = [RowRun(saved, 0, 0, saved.shape[:-1].numel())]
        runs = saved.row_runs() if isinstance(saved, AssembledTensor) else whole
        tensors = [run.saved for run in runs if isinstance(run.saved, QuantizedTensor)]
        if not runs or len(tensors) < len(runs) or len({t.encoding for t in tensors}) > 1:
            return None
        starts = (start for run in runs for start in (run.start, run.source_start))
        is_aligned = not any(start % tensors[0].row_multiple for start in starts)
        return cls(saved.shape, tensors, runs) if is_aligned else None

    @property
    def encoding(self) -> Encoding:
        return self.tensors[0].encoding

    def tile(self, rows: slice) -> torch.Tensor:
        """Its bytes."""
        pieces, row = [], rows.start
        while row < rows.stop:
            number = bisect.bisect_right(self.runs, row, key=lambda run: run.start) - 1
            run, tensor = self.runs[number], self.tensors[number]
            expert, first = divmod(run.source_start + row - run.start, height := tensor.shape[-2])
            count = min(rows.stop - row, run.start + run.height - row, height - first)
            assert first % tensor.row_multiple == 0
            pieces.append(tensor.parts(expert, slice(first, first + count)))
            row += count
        return torch.cat([as_bytes(part) for same in zip(*pieces, strict=True) for part in same])

    def region(self, device: torch.device) -> FileRegion:
        """The checkpoint's own files, read as if they held the tiles end to end."""
        spans, width = row_tiles(self.shape, device), self.shape[-1]
        starts = {self.encoding.size(torch.Size([rows.start, width])): rows for rows in spans}
        return FileRegion(_TileFile(self, starts), 0)


@dataclass(frozen=True)
class _TileFile:
    source: EncodedRows
    rows_at: dict[int, slice]

    def read(self, offset: int, out: torch.Tensor) -> None:
        out.copy_(self.source.tile(self.rows_at[offset]))

    def write(self, offset: int, values: torch.Tensor) -> None:
        raise TypeError("A checkpoint's own files are only read.")


class QuantizedWeight(StoredWeight):
    def __init__(
        self, shape: torch.Size, encoding: Encoding, region: Region, place: str, streamer: Streamer
    ) -> None:
        super().__init__(shape, torch.uint8, region, place, streamer)
        self._encoding = encoding

    def size(self, shape: torch.Size, dtype: torch.dtype) -> int:
        return self._encoding.size(shape)

    def view(self) -> None:
        return None

    def copy_from(self, source: EncodedRows) -> None:
        assert source.encoding == self._encoding
        for rows in self.spans:
            self.region.write(self._extent(rows).start, source.tile(rows))

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        device = self.streamer.device if device_of(self.streamer.device).separate_memory else "cpu"
        return torch.cat([as_bytes(part) for part in self._encoding.encode(values, device)])

    def _decode(self, data: torch.Tensor, rows: int, dtype: torch.dtype) -> torch.Tensor:
        layout = self._encoding.layout(shape := torch.Size([rows, self.shape[1]]))
        parts = data.split([length * kind.itemsize for length, kind in layout])
        typed = [part.view(kind) for part, (_, kind) in zip(parts, layout, strict=True)]
        if (step := _rows_at_once(self._encoding, shape, self.streamer.device)) == rows:
            values = self._encoding.decode(typed, shape, dtype)
            is_ready = values.dtype == dtype
            return (
                values if is_ready else self.streamer.buffer("values", shape, dtype).copy_(values)
            )
        tile = self.streamer.buffer("values", shape, dtype)
        for start, strip in zip(range(0, rows, step), tile.split(step), strict=True):
            some = self._encoding.of_rows(typed, shape[1], slice(start, start + len(strip)))
            strip.copy_(self._encoding.decode(some, strip.shape, dtype))
        return tile

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        values = torch.empty(*ids.shape, self.shape[1], device=ids.device)
        for rows in self.spans:
            if (inside := (ids >= rows.start) & (ids < rows.stop)).any():
                values[inside] = self._tile(rows, torch.float32)[ids[inside] - rows.start]
        return values
