"""The trained weights' gradients: one flat tensor on the device, and those that are off it."""

from collections.abc import Iterator

import torch

from snugfit.engine.regions import new_regions
from snugfit.engine.slices import Slice, SliceLayout, TrainedWeight, aligned
from snugfit.engine.stored import StoredGradient
from snugfit.engine.streamer import row_tiles
from snugfit.engine.tensors import allocate
from snugfit.engine.weight import weight_of


def _stored_gradient(weight: TrainedWeight) -> StoredGradient:
    assert weight.stored and weight.stored.gradient
    return weight.stored.gradient


class Gradients:
    def __init__(self, layout: SliceLayout) -> None:
        self._layout, self._device = layout, layout.device
        self.allocate()

    def free(self) -> None:
        """Those on the device. Call `allocate` before the parameter store is used again."""
        self._on_device = torch.empty(0)
        for weight in self._layout.weights:
            weight.accumulate_in(None)

    def allocate(self) -> None:
        """Give each weight a gradient of zero in the place where its values now are."""
        layout, device = self._layout, self._device.torch
        for place in ("ram", "disk"):
            lacking = [
                (weight, stored)
                for weight in layout.weights
                if (stored := weight.stored) and stored.place == place and not stored.gradient
            ]
            regions = new_regions(place, [4 * weight.size for weight, _ in lacking], device)
            for (weight, stored), region in zip(lacking, regions, strict=True):
                stored.gradient = StoredGradient(weight.shape, region, stored.streamer)
        resident = [weight for weight in layout.weights if not weight.stored]
        sizes = [aligned(weight.size) for weight in resident]
        self._on_device = allocate([sum(sizes)], device, layout.dtype)
        start = 0
        for weight, size in zip(resident, sizes, strict=True):
            weight.accumulate_in(self._on_device[start : start + weight.size])
            start += size
        layout.cut()
        self.zero()

    def read(self, part: Slice) -> torch.Tensor:
        """Flat, and on the device."""
        if part.is_offloaded:
            return _stored_gradient(part.weight).read(part.gradient_rows).view(-1)
        shift = part.gradient_shift
        return self._on_device[part.span.start - shift : part.span.stop - shift]

    def write(self, part: Slice, values: torch.Tensor) -> None:
        if part.is_offloaded:
            _stored_gradient(part.weight).write(part.gradient_rows, values)
        else:
            self.read(part).copy_(values)

    def zero(self) -> None:
        self._on_device.zero_()
        for weight in self._layout.weights:
            if weight.stored:
                _stored_gradient(weight).zero()

    def discard(self, part: Slice) -> None:
        """The update has used this slice. It is zero once `finish_update` has been called."""
        if part.is_offloaded:
            _stored_gradient(part.weight).zero(part.gradient_rows)
        elif not self._device.launches_kernels:
            # It is still in the CPU's cache.
            self.read(part).zero_()

    def finish_update(self) -> None:
        """On a GPU, one launch zeroes all the slices."""
        if self._device.launches_kernels:
            self._on_device.zero_()

    def buckets(self) -> Iterator[torch.Tensor]:
        """To all-reduce in place, one at a time.

        They do not depend on what is offloaded, since that may differ between processes.
        """
        layout = self._layout
        if fixed := sum(
            aligned(w.size) for w in layout.weights if w.name not in layout.offloadable
        ):
            yield from self._on_device[:fixed].split(4 * layout.slice_numel)
        for weight in (w for w in layout.weights if w.name in layout.offloadable):
            for rows in row_tiles(torch.Size(weight.shape), self._device.torch):
                with weight_of(weight.parameter).adding_to_gradient(rows) as tile:
                    yield tile
