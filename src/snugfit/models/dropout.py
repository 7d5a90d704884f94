"""Dropout for the CPU, where torch draws its masks about twenty times slower than this."""

from typing import Any

import numpy as np
import torch

_LEVELS = 2**16
_CHUNK = 2**18


def draw_mask(shape: torch.Size, rate: float) -> tuple[torch.Tensor, float]:
    """Bytes that are 1 where a unit is kept, and the scale that keeps the mean."""
    threshold = min(round(rate * _LEVELS), _LEVELS - 1)
    # Seeded from torch, so that seeds and recomputation govern these masks as they do its own.
    bits = np.random.SFC64(int(torch.randint(2**62, ())))
    mask = torch.empty(shape, dtype=torch.uint8)
    flat = mask.numpy().reshape(-1).view(np.bool_)
    for start in range(0, len(flat), _CHUNK):
        part = flat[start : start + _CHUNK]
        draws = bits.random_raw(-(-len(part) // 4)).view(np.uint16)
        np.greater_equal(draws[: len(part)], threshold, out=part)
    return mask, _LEVELS / (_LEVELS - threshold)


def _apply(values: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    return mask.to(values.dtype).mul_(values).mul_(scale)


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, rate: float) -> torch.Tensor:
        mask, ctx.scale = draw_mask(values.shape, rate)
        ctx.save_for_backward(mask)
        return _apply(values, mask, ctx.scale)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _apply(gradient, ctx.saved_tensors[0], ctx.scale), None


class Dropout(torch.nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.training and 0 < self.p < 1 and input.is_cpu:
            return _Drop.apply(input, self.p)
        return super().forward(input)
