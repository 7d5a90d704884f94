"""The trained weights' gradients: one flat tensor on the device, and those that are off it."""

from collections.abc import Callable
from contextlib import nullcontext

import torch

from snugfit.engine.regions import new_regions
from snugfit.engine.shards import chunks
from snugfit.engine.slices import Slice, SliceLayout, TrainedWeight, aligned
from snugfit.engine.stored import StoredGradient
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

    def exchange(self, collective: Callable[[torch.Tensor], None]) -> None:
        """Run a collective of the process group on all the gradients, in place."""
        layout = self._layout
        # NCCL would wait for ever for a process that dies while its own work is still queued.
        self._device.synchronize()
        with layout.group.exchanging():
            for span, weight, rows in layout.buckets:
                with (
                    weight_of(weight.parameter).adding_to_gradient(rows)
                    if weight
                    else nullcontext(self._on_device[span])
                ) as bucket:
                    for part in chunks(slice(0, bucket.numel()), layout.slice_numel):
                        collective(bucket.view(-1)[part])
            # If a process is lost now, this waits where the heartbeat can still end it.
            self._device.synchronize()
