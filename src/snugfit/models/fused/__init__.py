"""A decoder's operations that are bound by memory, each fused into one kernel where that works.

RMSNorm is torch's own CUDA kernel. The other three are written in Triton, which torch's CUDA build
installs on Linux. Every function can be captured in a CUDA graph after one call.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from snugfit.engine.devices import device_of
from snugfit.models.fused import plain, trials


@dataclass(frozen=True)
class Kernels:
    """Each function is a fused kernel that has passed its trial, or the one in `plain`."""

    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    rotate: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    swiglu: Callable[[Tensor, Tensor], Tensor]
    cross_entropy_: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    fused: tuple[str, ...]
    """The names of the functions that are fused."""


@functools.cache
def kernels_for(device: torch.device, dtype: torch.dtype) -> Kernels:
    """`dtype` is that of matrix products. The first call compiles and reads tensors' values."""
    candidates = _cuda_kernels(dtype) if device_of(device).has_fused_kernels else {}
    return choose_kernels(candidates, device, dtype)


def choose_kernels(
    candidates: dict[str, Callable[..., Any]], device: torch.device, dtype: torch.dtype
) -> Kernels:
    """The candidates that pass their trial, and the plain functions for the rest."""
    passed = {
        name: kernel
        for name, kernel in candidates.items()
        if trials.passes(name, kernel, device, dtype)
    }
    return Kernels(**(plain.functions(dtype) | passed), fused=tuple(passed))


def _cuda_kernels(dtype: torch.dtype) -> dict[str, Callable[..., Any]]:
    kernels: dict[str, Callable[..., Any]] = {
        "rms_norm": functools.partial(_torch_rms_norm, dtype=dtype)
    }
    # Triton may be missing, as on Windows, or broken in any way.
    with trials.ignoring_failure():
        from snugfit.models.fused import triton_functions

        kernels["rotate"] = triton_functions.rotate
        kernels["swiglu"] = triton_functions.swiglu
        kernels["cross_entropy_"] = triton_functions.cross_entropy_
    return kernels


def _torch_rms_norm(hidden: Tensor, weight: Tensor, eps: float, *, dtype: torch.dtype) -> Tensor:
    # torch takes its fused kernel only if the input has the weight's dtype.
    return F.rms_norm(hidden.to(weight.dtype), weight.shape, weight, eps).to(dtype)
