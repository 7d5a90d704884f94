"""The parameter store: each trainable parameter's value, gradient and optimizer state, by name.

The store decides where those live, and hands them out in slices of a few million numbers: `read`
brings a slice to the device and `write` puts it back. So an update allocates nothing, and an update
rule never learns what was off the device.
"""

import functools
import math
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit.engine.regions import new_regions
from snugfit.engine.slices import Slice, Weight, add_slices, offloaded_slices
from snugfit.engine.storage import DeviceStorage, FileStorage, PinnedStorage, Storage
from snugfit.engine.stored import (
    StoredGradient,
    adding_to_gradient,
    tiles_of,
)
from snugfit.engine.streamer import row_tiles
from snugfit.engine.tensors import allocate
from snugfit.system.disk import cache_folder, writing_to

_ALIGNMENT = 16
Actions = Iterator[Callable[[], object]]


class Staged(NamedTuple):
    """A slice on the device. The gradients and each array of state are flat."""

    values: list[torch.Tensor]
    gradients: torch.Tensor
    state: torch.Tensor
    matrix: torch.Tensor | None = None
    """What `values` was taken from, if it has to be put back."""


class Block(NamedTuple):
    """Some rows of one weight on the device: all of them, unless it is offloaded."""

    values: torch.Tensor
    gradient: torch.Tensor
    active_rows: torch.Tensor | None


def _stored_gradient(weight: Weight) -> StoredGradient:
    assert weight.stored and weight.stored.gradient
    return weight.stored.gradient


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
        self,
        weights: Sequence[Weight],
        *,
        state_arrays: int,
        state_place: str,
        slice_numel: int,
        offloadable: Collection[str] = (),
    ) -> None:
        """`offloadable` names the weights that are off the device, or may leave it later."""
        self.weights = {weight.name: weight for weight in weights}
        self.state_arrays, self._offloadable = state_arrays, offloadable
        # The many small biases and norms go together, so that they end up in few slices.
        self._ordered = sorted(weights, key=lambda w: (w.name in offloadable, not w.decays))
        *starts, self._size = np.cumsum([0, *(_aligned(w.size) for w in self._ordered)]).tolist()
        self._offsets = {w.name: start for w, start in zip(self._ordered, starts, strict=True)}
        self._cache = cache_folder()
        # Up to two rows stage the optimizer state, and the third is for anything else.
        scratch = weights[0].parameter.new_zeros(3, min(self._size, slice_numel))
        self._staging, self.scratch = scratch[:state_arrays], scratch[2]
        self.slices: list[Slice] = []
        self.allocate_gradients()
        self._state = self._new_storage(state_place)

    def free_gradients(self) -> None:
        """Those on the device. Call `allocate_gradients` before the store is used again."""
        self._gradients = self.scratch[:0]
        for weight in self._ordered:
            weight.gradient = weight.parameter.grad = None

    def allocate_gradients(self) -> None:
        """Give each weight a gradient of zero in the place where its values now are."""
        for place in ("ram", "disk"):
            lacking = [
                (weight, stored)
                for weight in self._ordered
                if (stored := weight.stored) and stored.place == place and not stored.gradient
            ]
            regions = new_regions(place, [4 * w.size for w, _ in lacking], self.scratch.device)
            for (weight, stored), region in zip(lacking, regions, strict=True):
                stored.gradient = StoredGradient(weight.shape, region, stored.streamer)
        size = sum(_aligned(weight.size) for weight in self._ordered if not weight.stored)
        self._gradients = allocate([size], self.scratch.device, self.scratch.dtype)
        self.slices, position = [], 0
        for weight in self._ordered:
            offset, longest = self._offsets[weight.name], len(self.scratch)
            if weight.stored:
                self.slices += offloaded_slices(weight, weight.stored, offset, longest)
            else:
                weight.accumulate_in(self._gradients[position : position + weight.size])
                add_slices(self.slices, weight, offset, offset - position, longest)
                position += _aligned(weight.size)
        self.zero_gradients()

    @property
    def slices_with_state(self) -> list[Slice]:
        """A slice of an offloaded embedding table may have no active row."""
        return [part for part in self.slices if part.span.stop > part.span.start]

    def _read_gradients(self, part: Slice) -> torch.Tensor:
        if not part.is_offloaded:
            start, stop = part.span.start, part.span.stop
            return self._gradients[start - part.gradient_shift : stop - part.gradient_shift]
        return _stored_gradient(part.weight).read(part.gradient_rows).view(-1)

    def _read_matrix(self, part: Slice) -> torch.Tensor:
        if part.matrix_rows and (stored := part.weight.stored):
            return stored.read(part.matrix_rows)
        return part.weight.parameter.detach()

    def _write_matrix(self, part: Slice, matrix: torch.Tensor) -> None:
        if part.matrix_rows and (stored := part.weight.stored):
            stored.write(part.matrix_rows, matrix)

    def read(self, part: Slice) -> Staged:
        gradients, state = self._read_gradients(part), self._state.read(part.span)
        if part.active_rows is None and not part.is_offloaded:
            values = [w.parameter.detach().view(-1)[within] for w, within, _ in part.segments]
            return Staged(values, gradients, state)
        matrix = self._read_matrix(part)
        if part.active_rows is None:
            return Staged([matrix.view(-1)], gradients, state, matrix)
        rows = self.scratch[: len(gradients)]
        torch.index_select(matrix, 0, part.active_rows, out=rows.view(len(part.active_rows), -1))
        return Staged([rows], gradients, state, matrix)

    def _write_state(self, part: Slice, staged: Staged) -> None:
        # A copy-on-write file system can fill up even under a file that is already written.
        with writing_to(self._cache):
            self._state.write(part.span, staged.state)

    def write_as_gradients(self, part: Slice, staged: Staged) -> None:
        """Put back the state, and let the staged values replace the gradients. For LAMB."""
        self._write_state(part, staged)
        if part.is_offloaded:
            _stored_gradient(part.weight).write(part.gradient_rows, staged.values[0])
        else:
            staged.gradients.copy_(staged.values[0])

    def write(self, part: Slice, staged: Staged) -> None:
        """Put back the state and the values. `finish_update` must follow the last slice."""
        self._write_state(part, staged)
        if staged.matrix is not None:
            if part.active_rows is not None:
                staged.matrix.index_copy_(
                    0, part.active_rows, staged.values[0].view(len(part.active_rows), -1)
                )
            self._write_matrix(part, staged.matrix)
        if part.is_offloaded:
            _stored_gradient(part.weight).zero(part.gradient_rows)
        elif self.scratch.is_cpu:
            # They are still in the CPU's cache.
            staged.gradients.zero_()

    def finish_update(self) -> None:
        """The written slices' gradients are then all zero. On a GPU that takes one launch."""
        if not self.scratch.is_cpu:
            self._gradients.zero_()

    def for_blocks(
        self, weight: Weight, *operations: Callable[[Block], object], write: bool = True
    ) -> Actions:
        """Actions that run the operations on all of one weight. `write` keeps changed values."""
        if weight.gradient is not None:
            whole = Block(weight.parameter.detach(), weight.gradient, weight.active_rows)
            yield from (functools.partial(operation, whole) for operation in operations)
            return

        def run(part: Slice) -> None:
            gradient = self._read_gradients(part).view(-1, weight.shape[1])
            block = Block(self._read_matrix(part), gradient, part.active_rows)
            for operation in operations:
                operation(block)
            if write:
                self._write_matrix(part, block.values)

        yield from (functools.partial(run, part) for part in self.slices if part.weight is weight)

    def zero_gradients(self) -> None:
        self._gradients.zero_()
        for weight in self._ordered:
            if weight.stored:
                _stored_gradient(weight).zero()

    def gradient_buckets(self) -> Iterator[torch.Tensor]:
        """To all-reduce in place, one at a time.

        They do not depend on what is offloaded, since that may differ between processes.
        """
        fixed = sum(_aligned(w.size) for w in self._ordered if w.name not in self._offloadable)
        if fixed:
            yield from self._gradients[:fixed].split(4 * len(self.scratch))
        for weight in (w for w in self._ordered if w.name in self._offloadable):
            for rows in row_tiles(torch.Size(weight.shape), self.scratch.device):
                if weight.gradient is not None:
                    yield weight.gradient[rows]
                else:
                    with adding_to_gradient(weight.parameter, rows) as tile:
                        yield tile

    def gradient_norm(self) -> float:
        # By slices: one fp32 sum over tens of millions of numbers is off by parts in a thousand.
        parts = map(self._read_gradients, self.slices_with_state)
        if self.scratch.is_cuda and not any(part.is_offloaded for part in self.slices):
            return math.hypot(*torch.stack(torch._foreach_norm(list(parts))).tolist())
        return math.sqrt(sum(torch.stack([part @ part for part in parts]).tolist()))

    def values_are_finite(self) -> bool:
        dtype = self.scratch.dtype
        sums = [tile.sum() for w in self._ordered for _, tile in tiles_of(w.parameter, dtype)]
        return bool(torch.stack(sums).isfinite().all())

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
            for part in self.slices_with_state:
                storage.write(part.span, zeros[:, : part.span.stop - part.span.start])
        return storage

    def _copy_state_to(self, target: Storage) -> None:
        for part in self.slices_with_state:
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
            for part in self.slices_with_state:
                for weight, within, _ in part.segments:
                    if weight.name not in skip:
                        saved, own = index["offsets"][weight.name], self._offsets[weight.name]
                        values = file.read(slice(saved + within.start, saved + within.stop))
                        self._state.write(slice(own + within.start, own + within.stop), values)

    def close(self) -> None:
        self._state.close()
