"""Stand-ins' weights and gradients, which are all views of one block of zeros."""

import functools
from collections.abc import Iterable

import numpy as np
import torch

from snugfit.models.network import Allocate, Network


def views_of_one_block(sizes: Iterable[int], device: torch.device) -> Allocate:
    # numpy's zeros are not resident until they are written to.
    zeros = np.zeros(max(sizes, default=0), dtype=np.float32)
    block = functools.cache(lambda: torch.from_numpy(zeros).to(device))
    return lambda shape, kind: block().view(kind)[: shape.numel()].view(shape)


def lend_weights(model: torch.nn.Module, device: torch.device) -> None:
    """To a model that was made on the meta device."""
    weights = views_of_one_block((parameter.numel() for parameter in model.parameters()), device)
    for parameter in model.parameters():
        values = weights(parameter.shape, torch.float32)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values, parameter.requires_grad))
    buffers = views_of_one_block((-(-buffer.nbytes // 4) for buffer in model.buffers()), device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            large = buffer.numel() > 2**16 and buffer.itemsize <= 4
            lent = buffers(buffer.shape, buffer.dtype) if large else None
            setattr(module, name, torch.zeros_like(buffer, device=device) if lent is None else lent)


def lend_gradients(network: Network) -> None:
    gradients = views_of_one_block((weight.size for weight in network.weights), network.device)
    for weight in network.weights:
        weight.accumulate_in(gradients(torch.Size(weight.shape), torch.float32))
