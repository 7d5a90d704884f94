"""The Triton kernels. Each program works on one token, and computes in fp32.

The number of tokens is only in the grid, and block sizes are fixed, so a new micro-batch compiles
nothing. Token numbers are int64, because a tensor may have more than 2^31 elements.
"""

import triton
import triton.language as tl


@triton.jit
def rotate(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    head_count: tl.tensor,
    half: tl.tensor,
    TRANSPOSED: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Turn each pair of columns that lie `half` apart. The transposed turn gives the gradient."""
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None].to(tl.int64)
    column = (tl.program_id(2) * BLOCK + tl.arange(0, BLOCK))[None, :]
    in_half = column < half
    inside = (head < head_count) & in_half

    angle = token * 2 * half + column
    cos_front = tl.load(cos + angle, in_half).to(tl.float32)
    cos_back = tl.load(cos + angle + half, in_half).to(tl.float32)
    back_to_front = -tl.load(sin + angle, in_half).to(tl.float32)
    front_to_back = tl.load(sin + angle + half, in_half).to(tl.float32)
    if TRANSPOSED:
        back_to_front, front_to_back = front_to_back, back_to_front

    source = heads + token * token_stride + head * head_stride + column
    front = tl.load(source, inside).to(tl.float32)
    back = tl.load(source + half, inside).to(tl.float32)
    target = out + (token * head_count + head) * 2 * half + column
    tl.store(target, front * cos_front + back * back_to_front, inside)
    tl.store(target + half, back * cos_back + front * front_to_back, inside)


@triton.jit
def swiglu_forward(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < size
    gates = tl.load(gate + token * gate_stride + column, inside).to(tl.float32)
    ups = tl.load(up + token * up_stride + column, inside).to(tl.float32)
    tl.store(out + token * size + column, gates * tl.sigmoid(gates) * ups, inside)


@triton.jit
def swiglu_backward(
    gate: tl.tensor,
    up: tl.tensor,
    grad_out: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, place = column < size, token * size + column
    gates = tl.load(gate + token * gate_stride + column, inside).to(tl.float32)
    ups = tl.load(up + token * up_stride + column, inside).to(tl.float32)
    grads = tl.load(grad_out + place, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gates)
    silu = gates * sigmoid
    tl.store(grad_gate + place, grads * ups * (sigmoid + silu * (1 - sigmoid)), inside)
    tl.store(grad_up + place, grads * silu, inside)


@triton.jit
def cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    smoothing: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One pass over a token's logits finds their log-sum-exp, and a second writes the gradient."""
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * vocab_size, tl.load(targets + token)

    # Finite, so that a first block of masked words (-inf) does not give inf - inf.
    largest = tl.full((), -1e38, tl.float32)
    exp_sum = tl.zeros((), tl.float32)
    # The logits' mean under the smoothed target distribution, summed after the loop.
    expected = tl.zeros((BLOCK,), tl.float32)
    # Not `range`, which Triton 3.6 cannot interpret under NumPy 2.4.
    start = tl.zeros((), tl.int32)
    while start < vocab_size:
        word = start + tl.arange(0, BLOCK)
        inside = word < vocab_size
        values = tl.load(row + word, inside).to(tl.float32)
        values = tl.where(inside, values, float("-inf"))
        raised = tl.maximum(largest, tl.max(values, 0))
        exp_sum = exp_sum * tl.exp(largest - raised) + tl.sum(tl.exp(values - raised), 0)
        largest = raised
        wanted = tl.where(word == target, 1 - smoothing, 0.0) + smoothing / vocab_size
        expected += wanted * tl.where(inside & (wanted > 0), values, 0.0)
        start += BLOCK
    tl.store(losses + token, largest - tl.sum(expected, 0) + tl.log(exp_sum))

    weight = tl.load(weights + token)
    start = tl.zeros((), tl.int32)
    while start < vocab_size:
        word = start + tl.arange(0, BLOCK)
        inside = word < vocab_size
        values = tl.load(row + word, inside).to(tl.float32)
        wanted = tl.where(word == target, 1 - smoothing, 0.0) + smoothing / vocab_size
        # The weight holds the loss scale. It is applied before rounding, or fp16 would underflow.
        tl.store(row + word, weight * (tl.exp(values - largest) / exp_sum - wanted), inside)
        start += BLOCK
