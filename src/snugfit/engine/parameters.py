"""The parameter store: each trainable parameter's value, gradient and optimizer state, by name.

The store decides where those live, and hands them out in slices of a few million numbers: `read`
brings a slice to the device and `write` puts it back. So an update allocates nothing, and an update
rule never learns what was off the device.
"""

import math
import tempfile
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from snugfit.disk import cache_folder, writing_to
from snugfit.engine.storage import DeviceStorage, FileStorage, PinnedStorage, Storage
from snugfit.engine.tensors import allocate

_ALIGNMENT = 16


@dataclass(eq=False)
class Weight:
    """A parameter that is trained."""

    name: str
    parameter: torch.nn.Parameter
    depth: int = 0
    """How many layers below the head it lies. Weights of one depth share a learning rate."""
    active_rows: torch.Tensor | None = None
    """For an embedding table, the only rows that can get a gradient. The others only decay."""
    gradient: torch.Tensor | None = None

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
        return self.parameter.ndim > 1

    def accumulate_in(self, buffer: torch.Tensor) -> None:
        self.gradient = buffer.view(self.shape)
        if self.active_rows is None:
            self.parameter.grad = self.gradient


class _Segment(NamedTuple):
    weight: Weight
    within_weight: slice
    within_slice: slice


@dataclass
class Slice:
    """Parts of neighbouring weights that share their learning rate and weight decay."""

    span: slice
    """Where it lies in the flat arrays of gradients and optimizer state."""
    depth: int
    decays: bool
    segments: list[_Segment] = field(default_factory=list)
    rows: torch.Tensor | None = None
    """If the slice is some of an embedding table's active rows, which ones."""


class Staged(NamedTuple):
    """A slice on the device. The gradients and each array of state are flat."""

    values: list[torch.Tensor]
    gradients: torch.Tensor
    state: torch.Tensor


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def store_bytes(weights: Sequence[Weight], state_arrays: int, slice_numel: int) -> dict[str, Any]:
    """What a ParameterStore would allocate, as fields of MemoryNeeds."""
    size = sum(_aligned(weight.size) for weight in weights)
    # Three slices of scratch, and on a GPU two more for state that is on its way out.
    scratch = (5 if weights[0].parameter.is_cuda else 3) * 4 * min(size, slice_numel)
    state = 4 * size * state_arrays
    return {"gradients": 4 * size, "optimizer_state": state, "optimizer_scratch": scratch}


class ParameterStore:
    def __init__(
        self, weights: Sequence[Weight], *, state_arrays: int, state_place: str, slice_numel: int
    ) -> None:
        self.weights = {weight.name: weight for weight in weights}
        self.state_arrays = state_arrays
        self._size = sum(_aligned(weight.size) for weight in weights)
        self._cache, first = cache_folder(), weights[0].parameter
        self._gradients = allocate([self._size], first.device, first.dtype).zero_()
        scratch = self._gradients.new_zeros(3, min(self._size, slice_numel))
        self._staging, self.scratch = scratch[:state_arrays], scratch[2]
        self._offsets: dict[str, int] = {}
        self.slices: list[Slice] = []
        offset = 0
        # Matrices first, so that the many small biases and norms end up in few slices.
        for weight in sorted(weights, key=lambda weight: not weight.decays):
            self._add(weight, offset)
            offset += _aligned(weight.size)
        self._state = self._new_storage(state_place)

    def _add(self, weight: Weight, offset: int) -> None:
        weight.accumulate_in(self._gradients[offset : offset + weight.size])
        self._offsets[weight.name], longest = offset, len(self.scratch)
        width = 1 if weight.active_rows is None else weight.shape[1]
        for start in range(0, weight.size, step := longest // width * width):
            stop = min(start + step, weight.size)
            last = self.slices[-1] if self.slices else None
            if (
                last is None
                or last.rows is not None
                or weight.active_rows is not None
                or (last.depth, last.decays) != (weight.depth, weight.decays)
                or offset + stop - last.span.start > longest
            ):
                last = Slice(slice(offset + start, None), weight.depth, weight.decays)
                self.slices.append(last)
            if weight.active_rows is not None:
                last.rows = weight.active_rows[start // width : stop // width]
            last.span = slice(last.span.start, offset + stop)
            shift = offset - last.span.start
            last.segments.append(
                _Segment(weight, slice(start, stop), slice(shift + start, shift + stop))
            )

    def read(self, part: Slice) -> Staged:
        gradients = self._gradients[part.span]
        if part.rows is None:
            values = [w.parameter.detach().view(-1)[within] for w, within, _ in part.segments]
        else:
            table, values = part.segments[0].weight.parameter, [self.scratch[: len(gradients)]]
            torch.index_select(table.detach(), 0, part.rows, out=values[0].view(len(part.rows), -1))
        return Staged(values, gradients, self._state.read(part.span))

    def write(self, part: Slice, staged: Staged, *, values: bool = True) -> None:
        # A copy-on-write file system can fill up even under a file that is already written.
        with writing_to(self._cache):
            self._state.write(part.span, staged.state)
        if values and part.rows is not None:
            table = part.segments[0].weight.parameter.detach()
            table.index_copy_(0, part.rows, staged.values[0].view(len(part.rows), -1))

    def zero_gradients(self) -> None:
        self._gradients.zero_()

    def gradient_buckets(self) -> list[torch.Tensor]:
        return list(self._gradients.split(4 * len(self.scratch)))

    def gradient_norm(self) -> float:
        # By slices: one fp32 sum over tens of millions of numbers is off by parts in a thousand.
        parts = (self._gradients[part.span] for part in self.slices)
        return math.sqrt(sum(torch.stack([part @ part for part in parts]).tolist()))

    def _new_storage(self, place: str) -> Storage:
        if place != "disk":
            return (DeviceStorage if place == "device" else PinnedStorage)(
                self._size, self._staging
            )
        with writing_to(self._cache):
            # The file has no name, so a killed run leaves nothing behind. It is written in full, so
            # a full disk shows now and not in the middle of an update.
            file = tempfile.TemporaryFile(dir=self._cache)  # noqa: SIM115
            storage, zeros = FileStorage(self._size, file, self._staging), self._staging.zero_()
            for part in self.slices:
                storage.write(part.span, zeros[:, : part.span.stop - part.span.start])
        return storage

    def _copy_state_to(self, target: Storage) -> None:
        for part in self.slices:
            target.write(part.span, self._state.read(part.span))

    def move_state(self, place: str) -> None:
        self._copy_state_to(moved := self._new_storage(place))
        self._state.close()
        self._state = moved

    def save_state(self, path: Path) -> dict[str, Any]:
        """Write the optimizer state, and return the index that `load_state` needs to find it.

        In the file, array `a` of a weight starts at element `a * size + offsets[name]`.
        """
        with closing(FileStorage(self._size, path.open("wb"), self._staging)) as file:
            self._copy_state_to(file)
        return {"size": self._size, "offsets": self._offsets}

    def load_state(self, path: Path, index: dict[str, Any], *, skip: Collection[str] = ()) -> None:
        """The weights named in `skip` keep the state that they have."""
        with closing(FileStorage(index["size"], path.open("rb"), self._staging)) as file:
            for part in self.slices:
                for weight, within, _ in part.segments:
                    if weight.name not in skip:
                        saved, own = index["offsets"][weight.name], self._offsets[weight.name]
                        values = file.read(slice(saved + within.start, saved + within.stop))
                        self._state.write(slice(own + within.start, own + within.stop), values)

    def close(self) -> None:
        self._state.close()
