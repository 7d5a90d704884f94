"""Running a model that was created on the meta device, without reading its weights.

Every weight and gradient becomes a view of one block of zeros. The model then allocates activations
exactly as the real one would, so the planner can measure them.
"""

import functools
from collections.abc import Iterable

import numpy as np
import torch

from snugfit.models.network import Allocate, Network


def shared_zeros(sizes: Iterable[int], device: torch.device) -> Allocate:
    # numpy's zeros are not resident until they are written to.
    zeros = np.zeros(max(sizes, default=0), dtype=np.float32)
    block = functools.cache(lambda: torch.from_numpy(zeros).to(device))
    return lambda shape, kind: block().view(kind)[: shape.numel()].view(shape)


def give_zero_weights(model: torch.nn.Module, device: torch.device) -> None:
    """To a model that was made on the meta device."""
    weights = shared_zeros((parameter.numel() for parameter in model.parameters()), device)
    for parameter in model.parameters():
        values = weights(parameter.shape, torch.float32)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values, parameter.requires_grad))
    buffers = shared_zeros((-(-buffer.nbytes // 4) for buffer in model.buffers()), device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            large = buffer.numel() > 2**16 and buffer.itemsize <= 4
            shared = buffers(buffer.shape, buffer.dtype) if large else None
            setattr(
                module, name, torch.zeros_like(buffer, device=device) if shared is None else shared
            )


def give_zero_gradients(network: Network) -> None:
    gradients = shared_zeros((weight.size for weight in network.weights), network.device)
    for weight in network.weights:
        weight.accumulate_in(gradients(torch.Size(weight.shape), torch.float32))
