"""The operations in plain PyTorch: what a CPU runs, and what a fused kernel must agree with."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Probabilities below e^-50 change no sum, and as subnormal numbers they would slow a CPU greatly.
_MIN_LOG_PROBABILITY = -50.0
# 512 KiB of fp32 numbers, which stay in a core's cache from one operation to the next.
_CACHED_NUMEL = 2**17


def functions(dtype: torch.dtype) -> dict[str, Callable[..., Any]]:
    return {
        "rms_norm": functools.partial(rms_norm, dtype=dtype),
        "rotate": rotate,
        "swiglu": swiglu,
        "cross_entropy_": cross_entropy_,
    }


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, *, dtype: torch.dtype) -> Tensor:
    """Normalise the last dimension, with statistics in fp32. The result is in `dtype`."""
    full = hidden.float()
    normalised = full * full.square().mean(-1, keepdim=True).add(eps).rsqrt()
    # The stock modules round to the input's dtype here. Backward then holds the smaller tensor.
    return (weight * normalised.to(hidden.dtype)).to(dtype)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotary positions, on [tokens, heads, size]. `cos` and `sin` are [1, tokens, size]."""
    cos, sin = cos.transpose(0, 1), sin.transpose(0, 1)
    return _rotated(query, cos, sin), _rotated(key, cos, sin)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    front, back = heads.chunk(2, dim=-1)
    return (heads * cos + torch.cat((-back, front), dim=-1) * sin).to(heads.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """[tokens, size] each."""
    return F.silu(gate) * up


def shifted_exp_(scores: Tensor, shifts: Tensor) -> Tensor:
    """`exp(scores - shifts)` in place, with one shift for each row of the last dimension."""
    return scores.sub_(shifts[..., None]).clamp_(min=_MIN_LOG_PROBABILITY).exp_()


def cross_entropy_(logits: Tensor, targets: Tensor, weights: Tensor, smoothing: float) -> Tensor:
    """Each token's loss, unweighted. `logits` become the gradient of the weighted losses' sum.

    `logits` are [tokens, vocabulary], contiguous and in fp32. Autograd records nothing.
    """
    tokens, vocab_size = logits.shape
    targets, weights = targets[:, None], weights[:, None]
    log_probs = torch.log_softmax(logits, 1, out=logits)
    losses = log_probs.gather(1, targets)[:, 0] * (smoothing - 1)
    if smoothing:
        losses -= smoothing * log_probs.mean(1)
    # A CPU takes a few tokens at a time, so that these operations cross its memory only once.
    cached_tokens = torch.get_num_threads() * _CACHED_NUMEL // vocab_size
    size = max(1, cached_tokens if logits.is_cpu else tokens)
    for part, part_weights in zip(log_probs.split(size), weights.split(size), strict=True):
        part.clamp_(min=_MIN_LOG_PROBABILITY).exp_()
        if smoothing:
            part.sub_(smoothing / vocab_size)
        part.mul_(part_weights)
    logits.scatter_add_(1, targets, weights * (smoothing - 1))
    return losses
