"""CUDA's fused attention and cuDNN's LSTM.

torch would compose these from small operators on an unknown device, and keep far more for the
backward pass than CUDA does. Here the host does the arithmetic out of sight, in fp32, and the
device holds only what the real kernel would.
"""

import contextlib
import itertools
import math

import torch
import torch.nn.functional as F
from torch.nn.attention import varlen
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated_gpu import operations


class _Kernel(torch.autograd.Function):
    """`compute` takes CPU tensors and gives a tuple of them. Backward runs it again."""

    @staticmethod
    def forward(ctx, compute, kept_bytes, seed, *inputs):
        _check_devices(inputs)
        operations.note("fused kernel")
        device, dtype = inputs[0].device, inputs[0].dtype
        kept = [torch.empty(size, dtype=torch.uint8, device=device) for size in kept_bytes]
        with _on_the_host(seed):
            results = compute(*map(_to_host, inputs))
        outputs = tuple(_to_device(result, device, dtype) for result in results)
        ctx.compute, ctx.seed, ctx.inputs = compute, seed, len(inputs)
        ctx.save_for_backward(*inputs, outputs[0], *kept)
        return outputs

    @staticmethod
    def backward(ctx, *of_outputs):
        operations.note("fused kernel's backward")
        inputs = ctx.saved_tensors[: ctx.inputs]
        needed = [n for n, needs in enumerate(ctx.needs_input_grad[3:]) if needs]
        with _on_the_host(ctx.seed), torch.enable_grad():
            copies = [_to_host(t).requires_grad_(n in needed) for n, t in enumerate(inputs)]
            found = torch.autograd.grad(
                ctx.compute(*copies), [copies[n] for n in needed], [*map(_to_host, of_outputs)]
            )
        gradients = [None] * len(inputs)
        for n, gradient in zip(needed, found, strict=True):
            gradients[n] = _to_device(gradient, inputs[n].device, inputs[n].dtype)
        return None, None, None, *gradients


@contextlib.contextmanager
def _on_the_host(seed):
    """Unseen by a dispatch mode that counts tensors, and with the same dropout both ways."""
    with _disable_current_modes(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


def _host_view(tensor):
    with _disable_current_modes():
        return torch.ops.simulated_gpu.host_view(tensor.detach())


def _to_host(tensor):
    view = _host_view(tensor)
    return view.to(torch.promote_types(view.dtype, torch.float32))


def _to_device(result, device, dtype):
    tensor = torch.empty_like(result, device=device, dtype=dtype)
    with _disable_current_modes():
        _host_view(tensor).copy_(result)
    return tensor


def _check_devices(tensors):
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")


def _dropout_seed(rate, device):
    """From the device's random state, which a kernel without dropout leaves as it is."""
    with _disable_current_modes():
        return int(_host_view(torch.randint(2**62, (), device=device))) if rate else 0


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Keeps each query's log-sum-exp, in place of its scores."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_full((), -math.inf))

    def compute(query, key, value, mask=None):
        arguments = query, key, value, mask, dropout_p, is_causal
        return (F.scaled_dot_product_attention(*arguments, **options),)

    inputs = [tensor for tensor in (query, key, value, attn_mask) if tensor is not None]
    seed = _dropout_seed(dropout_p, query.device)
    return _Kernel.apply(compute, [4 * query.shape[:-1].numel()], seed, *inputs)[0]


def varlen_attention(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size=(-1, -1)):
    """Flash attention over unpadded rows, for self-attention only."""
    if torch.cuda.get_device_capability() < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if {query.dtype, key.dtype, value.dtype} not in ({torch.float16}, {torch.bfloat16}):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if query.shape[-1] % 8 or query.shape[-1] > 256:
        raise RuntimeError("head_size must be a multiple of 8, and at most 256")
    _check_devices([query, cu_seq_q, cu_seq_k])
    if not cu_seq_q.dtype == cu_seq_k.dtype == torch.int32:
        raise RuntimeError("cu_seqlens must have dtype int32")
    with _disable_current_modes():
        lengths = [end - start for start, end in itertools.pairwise(_host_view(cu_seq_q).tolist())]
    # The real kernel would silently leave the rest of such a row out.
    assert max(lengths) <= min(max_q, max_k), "a row is longer than max_q or max_k"
    left, right = (math.inf if side < 0 else side for side in window_size)

    def attend_row(*heads):
        positions = torch.arange(len(heads[0]))
        ahead = positions - positions[:, None]
        heads = [part.transpose(0, 1) for part in heads]
        seen = (-left <= ahead) & (ahead <= right)
        return F.scaled_dot_product_attention(*heads, seen, enable_gqa=True).transpose(0, 1)

    def compute(*heads):
        return (torch.cat([*map(attend_row, *(part.split(lengths) for part in heads))]),)

    return _Kernel.apply(compute, [4 * query.shape[:-1].numel()], 0, query, key, value)[0]


def _lstm(inputs, batch_sizes, state, weights, settings):
    """Keeps a flat copy of the weights for each call, as cuDNN does unless they are flat already.

    In training it also keeps a reserve, taken here to be four gates and a cell for each token.
    """
    _, layers, dropout, train, bidirectional, *_ = settings
    tensors = [inputs, *state, *weights]
    if torch.is_autocast_enabled(inputs.device.type):
        tensors = [tensor.to(torch.get_autocast_dtype(inputs.device.type)) for tensor in tensors]
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise RuntimeError("Input, hidden and parameter tensors are not the same dtype")
    if not train and torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
        tensors = [_ForwardOnly.apply(tensor) for tensor in tensors]
    cells = inputs.shape[:-1].numel() * state[1].shape[-1] * layers * (1 + bidirectional)
    kept = [0 if _are_flat(tensors[3:]) else sum(map(torch.numel, weights)), 5 * cells * train]

    def compute(inputs, hidden, cell, *weights):
        return torch.lstm(inputs, *batch_sizes, [hidden, cell], weights, *settings)

    kept_bytes = [numbers * tensors[0].itemsize for numbers in kept]
    seed = _dropout_seed(dropout * train, inputs.device)
    return _Kernel.apply(compute, kept_bytes, seed, *tensors)


def _are_flat(weights):
    """Whether they lie end to end, from the start of one storage."""
    starts = itertools.accumulate(map(torch.numel, weights), initial=0)
    return len({weight.untyped_storage().data_ptr() for weight in weights}) == 1 and all(
        weight.storage_offset() == start for weight, start in zip(weights, starts, strict=False)
    )


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")


def packed_lstm(data, batch_sizes, state, weights, *settings):
    return _lstm(data, [batch_sizes], state, weights, settings)


def padded_lstm(inputs, state, weights, *settings):
    return _lstm(inputs, [], state, weights, settings)


# torch drops a library's kernels when the library is collected.
_aten = torch.library.Library("aten", "IMPL")


def register():
    # The second key serves inference mode, which skips the first.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        _aten.impl("scaled_dot_product_attention", attention, key)
        _aten.impl("lstm.data", packed_lstm, key)
        _aten.impl("lstm.input", padded_lstm, key)
    varlen.varlen_attn = varlen_attention
