"""CUDA's fused attention over padded rows, its RMS norm, and cuDNN's LSTM.

torch would compose these from small operators on an unknown device, and keep far more for the
backward pass than CUDA does. Here the host does the arithmetic out of sight, in fp32, and the
device holds only what the real kernel would.
"""

import contextlib
import itertools
import math

import torch
import torch.nn.functional as F

from tests.simulated_gpu import kernels, operations, packed_attention


class _Kernel(torch.autograd.Function):
    """`compute` takes CPU tensors and gives a tuple of them. Backward runs it again."""

    @staticmethod
    def forward(ctx, compute, kept_bytes, seed, *inputs):
        kernels.check_devices(inputs)
        operations.note("fused kernel")
        device, dtype = inputs[0].device, inputs[0].dtype
        kept = [torch.empty(size, dtype=torch.uint8, device=device) for size in kept_bytes]

        count = len(inputs)

        def run(*tensors):
            with _seeded(tensors[count:]):
                return compute(*map(kernels.widened, tensors[:count]))

        ctx.run, ctx.inputs = run, len(inputs) + len(seed)
        # The first result gives the shapes. Under capture its values are garbage, and are dropped.
        with kernels.unseen():
            results = run(*map(kernels.host_view, [*inputs, *seed]))
        outputs = tuple(torch.empty_like(result, device=device, dtype=dtype) for result in results)
        fill = run if torch.cuda.is_current_stream_capturing() else lambda *_: results
        kernels.launch("a fused kernel", fill, [*inputs, *seed], outputs)
        ctx.save_for_backward(*inputs, *seed, outputs[0], *kept)
        return outputs

    @staticmethod
    def backward(ctx, *of_outputs):
        operations.note("fused kernel's backward")
        inputs, run, count = ctx.saved_tensors[: ctx.inputs], ctx.run, ctx.inputs
        needed = [n for n, needs in enumerate(ctx.needs_input_grad[3:]) if needs]

        def differentiate(*tensors):
            copies = list(tensors[:count])
            for n in needed:
                copies[n] = kernels.widened(copies[n]).detach().requires_grad_()
            of_results = [*map(kernels.widened, tensors[count:])]
            with torch.enable_grad():
                return torch.autograd.grad(run(*copies), [copies[n] for n in needed], of_results)

        gradients = {n: torch.empty_like(inputs[n]) for n in needed}
        name = "a fused kernel's backward"
        kernels.launch(name, differentiate, [*inputs, *of_outputs], gradients.values())
        return None, None, None, *map(gradients.get, range(len(ctx.needs_input_grad) - 3))


@contextlib.contextmanager
def _seeded(seed):
    """The same dropout both ways, and the host's random state left as it was."""
    with torch.random.fork_rng([]):
        if seed:
            torch.default_generator.manual_seed(int(seed[0]))
        yield


def _dropout_seed(rate, device):
    """A list of one seed, or of none."""
    return [kernels.dropout_seed(rate, device)] if rate else []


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


def rms_norm(inputs, shape, weight, eps):
    """Keeps only the reciprocal of each root mean square."""
    dims, wide = tuple(range(-len(shape), 0)), torch.promote_types(inputs.dtype, torch.float32)
    eps = torch.finfo(wide).eps if eps is None else eps
    weights = [] if weight is None else [weight]
    if any(weight.dtype != inputs.dtype for weight in weights):
        raise RuntimeError(f"expected scalar type {inputs.dtype} but found {weight.dtype}")

    def compute(inputs, weight=1.0):
        inputs = kernels.widened(inputs)
        scales = (inputs.square().mean(dims, keepdim=True) + eps).rsqrt()
        return inputs * scales * weight, scales

    kept_shape = inputs.shape[: -len(shape)] + (1,) * len(shape)
    outputs = inputs.new_empty(inputs.shape), inputs.new_empty(kept_shape, dtype=wide)
    kernels.launch("RMS norm", compute, [inputs.contiguous(), *weights], outputs)
    return outputs


def rms_norm_backward(of_output, inputs, shape, scales, weight, wanted):
    dims, weights = tuple(range(-len(shape), 0)), [] if weight is None else [weight]

    def compute(of_output, inputs, scales, weight=1.0):
        of_output, normalized = kernels.widened(of_output), inputs * scales
        of_normalized = of_output * weight
        along = (of_normalized * normalized).mean(dims, keepdim=True)
        of_weight = (of_output * normalized).reshape(-1, *shape).sum(0)
        return itertools.compress(
            [(of_normalized - normalized * along) * scales, of_weight], wanted
        )

    of_inputs = inputs.new_empty(inputs.shape) if wanted[0] else None
    of_weight = torch.empty_like(weight) if wanted[1] else None
    outputs = list(itertools.compress([of_inputs, of_weight], wanted))
    kernels.launch("RMS norm's backward", compute, [of_output, inputs, scales, *weights], outputs)
    return of_inputs, of_weight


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
    _aten.impl("_fused_rms_norm", rms_norm, "PrivateUse1")
    _aten.impl("_fused_rms_norm_backward", rms_norm_backward, "PrivateUse1")
    packed_attention.register(_aten)
