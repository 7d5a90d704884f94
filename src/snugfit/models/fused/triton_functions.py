"""The functions of `plain` over the Triton kernels. Importing this module imports Triton.

They read splits of a joined product without a copy. torch allocates every result, so the planner's
probes count it, and autograd's tensors are never overwritten.
"""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from snugfit.models.fused import triton_kernels

_ROTATE_HEADS, _ROTATE_BLOCK = 8, 64
_SWIGLU_BLOCK = 1024
_VOCABULARY_BLOCK = 4096


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    for heads in (query, key):
        tokens, _, size = heads.shape
        _require_shape((1, tokens, size), cos, sin)
    cos, sin = cos.contiguous(), sin.contiguous()
    return _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    _require_shape((len(gate), gate.shape[-1]), gate, up)
    return _SwiGLU.apply(_with_adjacent_columns(gate), _with_adjacent_columns(up))


def cross_entropy_(logits: Tensor, targets: Tensor, weights: Tensor, smoothing: float) -> Tensor:
    """`logits` may also be in half precision."""
    tokens, vocab_size = logits.shape
    _require_shape((tokens,), targets, weights)
    if not logits.is_contiguous():
        raise ValueError("The logits must be contiguous.")
    losses = logits.new_empty(tokens, dtype=torch.float32)
    _launch(
        triton_kernels.cross_entropy,
        (tokens,),
        *(logits, targets.contiguous(), weights.contiguous(), losses, float(smoothing), vocab_size),
        BLOCK=_VOCABULARY_BLOCK,
        num_warps=16,
    )
    return losses


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, transposed=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad_out, cos, sin, transposed=True), None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, *, transposed: bool) -> Tensor:
    heads, out = _with_adjacent_columns(heads), heads.new_empty(heads.shape)
    tokens, head_count, size = heads.shape
    _launch(
        triton_kernels.rotate,
        (tokens, triton.cdiv(head_count, _ROTATE_HEADS), triton.cdiv(size // 2, _ROTATE_BLOCK)),
        *(heads, cos, sin, out, heads.stride(0), heads.stride(1), head_count, size // 2),
        TRANSPOSED=transposed,
        HEADS=_ROTATE_HEADS,
        BLOCK=_ROTATE_BLOCK,
    )
    return out


class _SwiGLU(torch.autograd.Function):
    """Backward computes the activation again, so two tensors are held for it, and not three."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        out = gate.new_empty(gate.shape)
        _launch_swiglu(triton_kernels.swiglu_forward, gate, up, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gradients = gate.new_empty(gate.shape), up.new_empty(up.shape)
        _launch_swiglu(triton_kernels.swiglu_backward, gate, up, grad_out.contiguous(), *gradients)
        return gradients


def _launch_swiglu(kernel: Any, gate: Tensor, up: Tensor, *contiguous: Tensor) -> None:
    tokens, size = gate.shape
    _launch(
        kernel,
        (tokens, triton.cdiv(size, _SWIGLU_BLOCK)),
        *(gate, up, *contiguous, gate.stride(0), up.stride(0), size),
        BLOCK=_SWIGLU_BLOCK,
    )


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(arguments[0]):
        # Triton 3.9 warns unless it is told whether to fuse multiplications with additions.
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)


def _with_adjacent_columns(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _require_shape(shape: tuple[int, ...], *tensors: Tensor) -> None:
    """Given another shape, a kernel would silently read outside the tensor."""
    for tensor in tensors:
        if tensor.shape != shape:
            raise ValueError(f"Expected the shape {shape}, but got {tuple(tensor.shape)}.")
