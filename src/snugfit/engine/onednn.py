"""Half-precision matrix products on a CPU, in a bounded number of shapes.

torch gives these products to oneDNN, which compiles a kernel for each shape and keeps up to 1,024
of them. Token counts differ in every micro-batch, so the kernels would soon take more memory than
a small model does. A library cannot shrink that cache once it exists. So a job runs with oneDNN
switched off, and `matmul` switches it on for products whose token count has been rounded up to
one of a few sizes. The plan then counts a kernel for every shape that can occur.
"""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F

from snugfit.engine.products import Products
from snugfit.system import internals
from snugfit.system.units import MIB

aten = torch.ops.aten
HALF = (torch.bfloat16, torch.float16)
KERNEL_BYTES = 2 * MIB // 3
"""A kernel takes about 0.6 MiB on a CPU with AMX."""
WORKSPACE_BYTES = 16 * MIB
"""What a layer takes that probes do not see: padding, new kernels and small fp32 products."""
_MOST_KERNELS = 1024
# A matrix this narrow, such as LoRA's or a classifier's, is limited by memory traffic rather than
# by arithmetic. It is about as fast in fp32, which needs no kernels.
_NARROW = 64
WIDE_ATTENTION = 256
"""Attention over longer rows than this is worth its kernels. Shorter rows use fp32 products."""
_PRODUCTS_IN_ATTENTION = 6
_PRODUCTS = {
    *(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default),
    *(aten.convolution.default, aten.convolution_backward.default),
    internals.cpu_flash_attention_backward,
}

_probing = ContextVar("probing", default=False)


def is_half_on_cpu(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype in HALF


@functools.cache
def is_supported(dtype: torch.dtype) -> bool:
    return torch.backends.mkldnn.is_available() and internals.onednn_supports(dtype)


@contextmanager
def switched(*, on: bool) -> Iterator[None]:
    before = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = on  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = before


@contextmanager
def probing() -> Iterator[None]:
    """Round nothing and compile nothing, so that memory use is linear in the number of tokens."""
    token = _probing.set(True)
    try:
        yield
    finally:
        _probing.reset(token)


def rounded(tokens: int) -> int:
    """The next of 16, 32, 64, 128, 192, ... 1024, 1152, ... 2048, 2304, ..."""
    if _probing.get() or not tokens:
        return tokens
    if tokens <= 32:
        return 16 if tokens <= 16 else 32
    return _round_up(tokens, least_step=64)


def rounded_width(width: int) -> int:
    """Of a row in attention: as it is up to 256, and then the next of 288, 320, ... 512, 576."""
    return width if width <= WIDE_ATTENTION else _round_up(width, least_step=32)


def _round_up(size: int, least_step: int) -> int:
    """There are at most eight sizes between two powers of two, so padding is under an eighth."""
    step = max(least_step, 2 ** ((size - 1).bit_length() - 4))
    return -(-size // step) * step


def is_wide(shape: torch.Size) -> bool:
    return min(shape) >= _NARROW


class _HalfProducts(Products):
    """For a narrow matrix, which is multiplied in fp32."""

    def matmul(
        self,
        left: torch.Tensor,
        right: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        with choosing_kernel(left, use_onednn=self.compiles_kernels) as in_fp32:
            # Products into a reused buffer follow one another, and a probe would add up the copies.
            if not in_fp32 or (out is not None and _probing.get()):
                return super().matmul(left, right, bias, out=out)
            bias = bias if bias is None else bias.float()
            product = F.linear(left.float(), right.float().T, bias)
            return product.to(left.dtype) if out is None else out.copy_(product)

    def add_product(self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        total.add_(self.matmul(left, right))

    def sum_rows(self, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        # Given a dtype, a CPU first copies all the rows to it. Without one it still adds in fp32,
        # and rounds only the result. In fp16 that result could overflow.
        if rows.dtype == torch.bfloat16:
            return rows.sum(0).to(dtype)
        return super().sum_rows(rows, dtype)

    def attention(self, *inputs: Any, **options: Any) -> torch.Tensor:
        mask = options["attn_mask"]
        if options["dropout_p"] or (mask is not None and mask.requires_grad):
            return super().attention(*inputs, **options)
        return _Attention.apply(*inputs, mask, options["is_causal"], options["scale"])


class _Attention(torch.autograd.Function):
    """torch's kernel, with its backward pass in fp32: without oneDNN, it is 2 to 9 times faster."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        *inputs, mask, ctx.is_causal, ctx.scale = arguments
        output, logsumexp = internals.cpu_flash_attention(
            *inputs, 0.0, ctx.is_causal, attn_mask=mask, scale=ctx.scale
        )
        ctx.save_for_backward(*inputs, output, logsumexp, mask)
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *saved, mask = ctx.saved_tensors
        arguments, options = (
            (grad, *saved, 0.0, ctx.is_causal),
            {"attn_mask": mask, "scale": ctx.scale},
        )
        return (
            *_in_fp32(internals.cpu_flash_attention_backward, arguments, options),
            None,
            None,
            None,
        )


class _OneDnnProducts(_HalfProducts):
    """For a wide matrix. The token count is rounded up, so that kernels are reused."""

    compiles_kernels, workspace_bytes = True, WORKSPACE_BYTES

    def count_kernel_shapes(self, model: torch.nn.Module) -> int:
        return count_wide_shapes(model)

    def padded(self, rows: torch.Tensor) -> torch.Tensor:
        if not (missing := rounded(len(rows)) - len(rows)):
            return rows
        return torch.cat([rows, rows.new_zeros(missing, rows.shape[1])])

    def padded_tokens(self, tokens: int) -> int:
        return rounded(tokens)

    def padded_width(self, width: int) -> int:
        return rounded_width(width)

    def chunk_tokens(self, most: int) -> int:
        return most // 64 * 64 or most

    def in_stock_code(self, model: torch.nn.Module) -> AbstractContextManager[Any]:
        return RoundedProducts(model)


NARROW_PRODUCTS, WIDE_PRODUCTS = _HalfProducts(), _OneDnnProducts()


@contextmanager
def choosing_kernel(operand: torch.Tensor, *, use_onednn: bool) -> Iterator[bool]:
    """Switch oneDNN on for a product, or yield True if the caller must multiply in fp32.

    Without oneDNN, torch's own half-precision product is up to 60 times slower than that.
    """
    if not is_half_on_cpu(operand.device, operand.dtype):
        yield False
    elif (use_onednn or _probing.get()) and is_supported(operand.dtype):
        with switched(on=not _probing.get()):
            yield False
    else:
        with torch.autocast("cpu", enabled=False):
            yield True


def _wide_shapes(model: torch.nn.Module) -> set[torch.Size]:
    """Of its matrices, and of each expert's in a 3-D weight."""
    layers = (module for module in model.modules() if not isinstance(module, torch.nn.Embedding))
    shapes = (p.shape for layer in layers for p in layer.parameters(recurse=False))
    return {shape[-2:] for shape in shapes if len(shape) in (2, 3) and is_wide(shape[-2:])}


def count_wide_shapes(model: torch.nn.Module) -> int:
    return len(_wide_shapes(model))


def count_kernels(shapes: int, most_tokens: int, *, training: bool, longest_row: int = 0) -> int:
    """The most that micro-batches of up to `most_tokens` can need, for so many shapes of matrix.

    `longest_row` adds those of attention with dropout.
    """
    sizes = {rounded(tokens) for tokens in range(1, most_tokens + 1, 16)}
    widths = {rounded_width(n) for n in range(WIDE_ATTENTION + 1, longest_row + 1, 32)}
    # Backward adds a product for the input's gradient and one for the weight's.
    of_layers = shapes * len(sizes) * (3 if training else 1)
    of_attention = _PRODUCTS_IN_ATTENTION * len(widths) if shapes and training else 0
    return min(of_layers + of_attention, _MOST_KERNELS)


class RoundedProducts(internals.TorchDispatchMode):
    """Applies this module's rule to code that is not ours: a stock forward, or a user's model.

    A size that none of the model's matrices has is taken for a token count.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._matrices = set(map(frozenset, _wide_shapes(model)))
        self.saw_half_precision = False
        self.shapes_seen: set[tuple[object, ...]] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS:
            return func(*args, **kwargs)
        # oneDNN is on inside `matmul`, whose caller has rounded already.
        if torch.backends.mkldnn.enabled or not is_half_on_cpu(args[0].device, args[0].dtype):
            return func(*args, **kwargs)
        self.saw_half_precision = True
        plain_bias = func is aten.addmm.default and args[0].ndim == 1 and not kwargs
        if (func is aten.mm.default or plain_bias) and not _probing.get():
            product = self._rounded_product(args[-2], args[-1], args[0] if plain_bias else None)
            if product is not None:
                return product
        return _in_fp32(func, args, kwargs)

    def _rounded_product(
        self, left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor | None:
        rows, inner, columns = *left.shape, right.shape[1]
        if frozenset((inner, columns)) in self._matrices:
            left = WIDE_PRODUCTS.padded(left)
        elif frozenset((rows, columns)) in self._matrices:
            left, right = WIDE_PRODUCTS.padded(left.T).T, WIDE_PRODUCTS.padded(right)
        else:
            return None
        self.shapes_seen.add((left.shape, left.stride(), right.shape, right.stride()))
        product = WIDE_PRODUCTS.matmul(left, right, bias)
        # A copy, since autograd takes an operation's result to own its storage.
        return product if len(product) == rows else product[:rows].clone()


def _in_fp32(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def converted(value: Any, dtype: torch.dtype) -> Any:
        return value.to(dtype) if isinstance(value, torch.Tensor) else value

    named = {name: converted(value, torch.float32) for name, value in kwargs.items()}
    result = func(*(converted(value, torch.float32) for value in args), **named)
    if isinstance(result, tuple):
        return tuple(converted(value, args[0].dtype) for value in result)
    return result.to(args[0].dtype)
