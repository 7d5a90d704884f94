"""Trained weights, and how they are cut into the slices that the optimizer works through."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from snugfit.engine.devices import device_of
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.shards import Shard, chunks, equal_parts, shifted
from snugfit.engine.stored import StoredWeight
from snugfit.engine.streamer import row_tiles
from snugfit.engine.weight import ResidentWeight, weight_of

_ALIGNMENT = 16


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@dataclass(eq=False)
class TrainedWeight:
    """A parameter that is trained."""

    name: str
    parameter: torch.nn.Parameter
    depth: int = 0
    """How many layers below the head it lies. Weights of one depth share a learning rate."""
    active_rows: torch.Tensor | None = None
    """For an embedding table, the only rows that can get a gradient. The others only decay."""
    lr_factor: float = 1.0
    """Multiplies its depth's rate, unless the rule is LAMB. It then has no weight decay."""

    @property
    def stored(self) -> StoredWeight | None:
        """The weight, if it is offloaded."""
        weight = weight_of(self.parameter)
        return weight if isinstance(weight, StoredWeight) else None

    @property
    def gradient(self) -> torch.Tensor | None:
        """None if the weight is offloaded, since its gradient then is too."""
        return ResidentWeight(self.parameter).gradient

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the part that needs a gradient and optimizer state."""
        shape = tuple(self.parameter.shape)
        return shape if self.active_rows is None else (len(self.active_rows), *shape[1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def decays(self) -> bool:
        return self.parameter.ndim > 1 and self.lr_factor == 1

    def accumulate_in(self, buffer: torch.Tensor | None) -> None:
        ResidentWeight(self.parameter).gradient = (
            None if buffer is None else buffer.view(self.shape)
        )


class _Segment(NamedTuple):
    weight: TrainedWeight
    within_weight: slice
    within_slice: slice


class Piece(NamedTuple):
    """Some of a segment, which this process updates."""

    segment: int
    within_segment: slice
    within_slice: slice
    within_state: slice


class Bucket(NamedTuple):
    """Gradients that the processes exchange: a tile of a matrix, or those that never leave."""

    span: slice
    weight: TrainedWeight | None = None
    rows: slice = slice(None)


@dataclass
class Slice:
    """Parts of neighbouring weights that share their learning rate and weight decay."""

    span: slice
    """Where it lies among all the trained weights, laid end to end."""
    depth: int
    decays: bool
    segments: list[_Segment] = field(default_factory=list)
    active_rows: torch.Tensor | None = None
    """If the slice is some of an embedding table's active rows, which ones."""
    gradient_shift: int = 0
    """`span` less this is its place among the gradients on the device, if it is there."""
    matrix_rows: slice | None = None
    """An offloaded slice is these rows of one matrix. `active_rows` counts from the first."""
    state_span: slice = field(init=False)
    """Where this process keeps the optimizer state of its `pieces`."""
    pieces: list[Piece] = field(init=False)

    def take_pieces(self, shard: Shard) -> None:
        self.state_span, self.pieces = shard.stored_span(self.span), []
        for number, segment in enumerate(self.segments):
            whole = shifted(segment.within_slice, self.span.start)
            for span, stored in shard.within(whole):
                spans = shifted(span, -whole.start), shifted(span, -self.span.start)
                self.pieces.append(Piece(number, *spans, shifted(stored, -self.state_span.start)))

    @property
    def is_offloaded(self) -> bool:
        return self.matrix_rows is not None

    @property
    def weight(self) -> TrainedWeight:
        return self.segments[0].weight

    @property
    def gradient_rows(self) -> slice:
        """Of an offloaded slice."""
        within, width = self.segments[0].within_weight, self.weight.shape[-1]
        return slice(within.start // width, within.stop // width)


class SliceLayout:
    """The trained weights laid end to end, cut into slices and shared out among the processes.

    The offsets and the shards never change. The slices do when weights leave the device.
    """

    def __init__(
        self,
        weights: Sequence[TrainedWeight],
        slice_numel: int,
        offloadable: Collection[str],
        group: ProcessGroup,
    ) -> None:
        """`offloadable` names the weights that are off the device, or may leave it later."""
        # The many small biases and norms go together, so that they end up in few slices.
        self.weights = sorted(weights, key=lambda w: (w.name in offloadable, not w.decays))
        *starts, self.size = itertools.accumulate(
            (aligned(w.size) for w in self.weights), initial=0
        )
        self.offsets = {w.name: start for w, start in zip(self.weights, starts, strict=True)}
        self.offloadable, self.slice_numel = offloadable, min(self.size, slice_numel)
        self.device, self.dtype = device_of(weights[0].parameter.device), weights[0].parameter.dtype
        self.slices: list[Slice] = []
        self.group, self.buckets = group, list(self._buckets()) if group.size > 1 else []
        spans = [span for b in self.buckets for span in chunks(b.span, self.slice_numel)]
        parts = (equal_parts(span, group.size) for span in spans or [slice(0, self.size)])
        self.shards = [Shard(owned) for owned in zip(*parts, strict=True)]
        self.shard = self.shards[group.rank]

    def _buckets(self) -> Iterator[Bucket]:
        matrices = [weight for weight in self.weights if weight.name in self.offloadable]
        yield Bucket(slice(0, self.offsets[matrices[0].name] if matrices else self.size))
        for weight in matrices:
            for rows in row_tiles(torch.Size(weight.shape), self.device.torch):
                span = slice(rows.start * weight.shape[-1], rows.stop * weight.shape[-1])
                yield Bucket(shifted(span, self.offsets[weight.name]), weight, rows)

    def cut(self) -> None:
        """For the places where the weights now are."""
        self.slices, position = [], 0
        for weight in self.weights:
            offset = self.offsets[weight.name]
            if stored := weight.stored:
                self.slices += _offloaded_slices(weight, stored, offset, self.slice_numel)
            else:
                _add_slices(self.slices, weight, offset, offset - position, self.slice_numel)
                position += aligned(weight.size)
        for part in self.slices:
            part.take_pieces(self.shard)

    @property
    def slices_with_state(self) -> list[Slice]:
        """Those of which this process updates any. One of a table may have no active row."""
        return [part for part in self.slices if part.pieces]


def _add_slices(
    slices: list[Slice], weight: TrainedWeight, offset: int, shift: int, longest: int
) -> None:
    """For a weight on the device, whose state starts at `offset`. It may join the last slice."""
    width = 1 if weight.active_rows is None else weight.shape[1]
    for start in range(0, weight.size, step := longest // width * width):
        stop = min(start + step, weight.size)
        last = slices[-1] if slices else None
        if (
            last is None
            or last.is_offloaded
            or last.active_rows is not None
            or weight.active_rows is not None
            or last.weight.lr_factor != weight.lr_factor
            or (last.depth, last.decays, last.gradient_shift)
            != (weight.depth, weight.decays, shift)
            or offset + stop - last.span.start > longest
        ):
            last = Slice(
                slice(offset + start, None), weight.depth, weight.decays, gradient_shift=shift
            )
            slices.append(last)
        if weight.active_rows is not None:
            last.active_rows = weight.active_rows[start // width : stop // width]
        last.span = slice(last.span.start, offset + stop)
        inside = offset - last.span.start
        last.segments.append(
            _Segment(weight, slice(start, stop), slice(inside + start, inside + stop))
        )


def _offloaded_slices(
    weight: TrainedWeight, stored: StoredWeight, offset: int, longest: int
) -> list[Slice]:
    """Each is some whole rows of the matrix, and has state for the active ones among them."""
    (count, width), slices = stored.shape, []
    step = min(longest // width, stored.spans[0].stop)
    active = np.arange(count) if weight.active_rows is None else weight.active_rows.cpu().numpy()
    height = weight.parameter.shape[-2]
    # No slice has rows of two experts, since only one of them may have a gradient.
    for expert, first_row in itertools.product(range(0, count, height), range(0, height, step)):
        rows = slice(start := expert + first_row, min(start + step, expert + height))
        first, last = active.searchsorted([rows.start, rows.stop]).tolist()
        segment = _Segment(
            weight, slice(first * width, last * width), slice(0, (last - first) * width)
        )
        span = slice(offset + first * width, offset + last * width)
        slices.append(part := Slice(span, weight.depth, weight.decays, [segment], matrix_rows=rows))
        if weight.active_rows is not None:
            part.active_rows = weight.active_rows[first:last] - start
    return slices
