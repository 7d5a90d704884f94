"""Running a model that was created on the meta device, without reading its weights.

Every weight and gradient becomes a view of one block of zeros. The model then allocates activations
exactly as the real one would, so the planner can measure them.
"""

import functools
from collections.abc import Collection, Iterable

import numpy as np
import torch

from snugfit.engine.regions import MemoryRegion
from snugfit.engine.stored import StoredGradient, StoredWeight
from snugfit.engine.streamer import Streamer, row_tiles
from snugfit.engine.weight import Allocate
from snugfit.models.network import Network

_LARGEST_BLOCK = 2**24


def shared_zeros(sizes: Iterable[int], device: torch.device) -> Allocate:
    # numpy's zeros are not resident until they are written to.
    zeros = np.zeros(max(sizes, default=0), dtype=np.float32)
    block = functools.cache(lambda: torch.from_numpy(zeros).to(device))
    return lambda shape, kind: block().view(kind)[: shape.numel()].view(shape)


class _ZeroWeight(StoredWeight):
    """For a matrix too large for the block. One tile allocates as much as all of them would."""

    def __init__(self, shape: torch.Size, zeros: Allocate, streamer: Streamer) -> None:
        region = MemoryRegion(torch.empty(0))
        super().__init__(shape, torch.float32, region, "nowhere", streamer)
        self._zeros, self.spans, self._first_expert = zeros, self.spans[:1], self.spans[:1]
        self.gradient = _ZeroGradient(self._zeros(self._tile_shape, torch.float32))

    @property
    def _tile_shape(self) -> torch.Size:
        return torch.Size([self.spans[0].stop, self.shape[1]])

    def _tile(self, rows: slice, dtype: torch.dtype) -> torch.Tensor:
        return self._zeros(self._tile_shape, dtype)

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.zeros(*ids.shape, self.shape[1], device=ids.device)


class _ZeroGradient(StoredGradient):
    def __init__(self, tile: torch.Tensor) -> None:
        self._tile = tile

    def read(self, rows: slice) -> torch.Tensor:
        return self._tile

    def write(self, rows: slice, tile: torch.Tensor) -> None:
        pass

    def index_add(self, ids: torch.Tensor, values: torch.Tensor) -> None:
        pass


def give_zero_weights(
    model: torch.nn.Module, device: torch.device, streamable: Collection[torch.Tensor] = ()
) -> None:
    """To a model that was made on the meta device."""
    large = {p for p in streamable if p.numel() > _LARGEST_BLOCK}
    sizes = (
        row_tiles(p.shape, device)[0].stop * p.shape[-1] if p in large else p.numel()
        for p in model.parameters()
    )
    weights, streamer = shared_zeros(sizes, device), Streamer(device, 0, 0)
    for parameter in model.parameters():
        shape, is_large = parameter.shape, parameter in large
        values = weights(torch.Size([0]) if is_large else shape, torch.float32)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values, parameter.requires_grad))
        if is_large:
            _ZeroWeight(shape, weights, streamer).attach(parameter, filler=0.0)
    buffers = shared_zeros((-(-buffer.nbytes // 4) for buffer in model.buffers()), device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            is_large = buffer.numel() > 2**16 and buffer.itemsize <= 4
            shared = buffers(buffer.shape, buffer.dtype) if is_large else None
            setattr(
                module, name, torch.zeros_like(buffer, device=device) if shared is None else shared
            )


def give_zero_gradients(network: Network) -> None:
    weights = [weight for weight in network.weights.trained if not weight.stored]
    gradients = shared_zeros((weight.size for weight in weights), network.device)
    for weight in weights:
        weight.accumulate_in(gradients(torch.Size(weight.shape), torch.float32))
