"""Dropout for the CPU, where torch draws its masks many times slower than this."""

import math
from typing import Any

import numpy as np
import torch

_CHUNK = 2**19


def draw_mask(shape: torch.Size, rate: float) -> tuple[torch.Tensor, float]:
    """Bytes that are 1 where a unit is kept, and the scale that keeps the mean."""
    # Seeded from torch, so that seeds and recomputation govern these masks as they do its own.
    random = np.random.Generator(np.random.SFC64(int(torch.randint(2**62, ()))))
    # One random byte a unit drops at the rate rounded down to 256ths. A Poisson number of hits,
    # which fall on each unit independently, drops the rest.
    threshold = int(rate * 256)
    hits_per_unit = math.log((1 - threshold / 256) / (1 - rate))
    mask = torch.empty(shape, dtype=torch.uint8)
    flat = mask.numpy().reshape(-1).view(np.bool_)
    for start in range(0, len(flat), _CHUNK):
        part = flat[start : start + _CHUNK]
        draws = random.bit_generator.random_raw(-(-len(part) // 8)).view(np.uint8)
        np.greater_equal(draws[: len(part)], threshold, out=part)
        part[random.integers(len(part), size=random.poisson(hits_per_unit * len(part)))] = False
    return mask, 1 / (1 - rate)


def _apply(values: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    kept = mask.to(values.dtype)
    return torch.addcmul(kept.new_zeros(()), kept, values, value=scale, out=kept)


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, rate: float) -> torch.Tensor:
        mask, ctx.scale = draw_mask(values.shape, rate)
        ctx.save_for_backward(mask)
        return _apply(values, mask, ctx.scale)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _apply(gradient, ctx.saved_tensors[0], ctx.scale), None


def dropout(values: torch.Tensor, rate: float, training: bool) -> torch.Tensor:
    if training and 0 < rate < 1 and values.is_cpu:
        return _Drop.apply(values, rate)
    return torch.nn.functional.dropout(values, rate, training)


class Dropout(torch.nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return dropout(input, self.p, self.training)
