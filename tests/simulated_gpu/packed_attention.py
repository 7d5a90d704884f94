"""CUDA's flash and memory-efficient attention over rows that lie end to end.

Autograd's own formulas call the backward kernels. Like the real ones, those rebuild the attention
weights from the saved log-sum-exp, so wrong arguments give wrong gradients and no error.
"""

import itertools
import math
from dataclasses import dataclass, replace

import torch

from tests.simulated_gpu import kernels

_HALVES = (torch.float16, torch.bfloat16)
_NO_MASK, _CAUSAL_FROM_TOP_LEFT, _CAUSAL_FROM_BOTTOM_RIGHT = range(3)


@dataclass(frozen=True)
class _Attention:
    """The arithmetic, on the host. Heads have the shape [tokens, heads, size]."""

    max_q: int
    max_k: int
    scale: float
    dropout: float
    left: float
    right: float
    from_bottom_right: bool
    # Whether every row and head reads the random numbers of the first.
    shares_one_mask: bool = False

    def rows(self, cu_q, cu_k, query, key):
        """For each row: its number, and the slices of its queries and keys."""
        spans = []
        for edges, most, tokens in ((cu_q, self.max_q, len(query)), (cu_k, self.max_k, len(key))):
            pairs = list(itertools.pairwise(edges.tolist()))
            assert all(0 <= a <= b <= tokens for a, b in pairs), "cu_seqlens points outside"
            # The real kernel would silently leave the rest of such a row out.
            assert all(b - a <= most for a, b in pairs), "a row is longer than max_q or max_k"
            spans.append([slice(*pair) for pair in pairs])
        return [(n, q, k) for n, (q, k) in enumerate(zip(*spans, strict=True))]

    def scores(self, query, key):
        scores = query @ key.mT * self.scale
        if self.left == self.right == math.inf:
            return scores
        queries, keys = scores.shape[1:]
        ahead = torch.arange(keys) - torch.arange(queries)[:, None]
        ahead -= (keys - queries) * self.from_bottom_right
        return scores.masked_fill_((ahead < -self.left) | (ahead > self.right), -math.inf)

    def dropout_factors(self, seed, row, shape):
        if not self.dropout:
            return 1.0
        row = 0 if self.shares_one_mask else row
        generator = torch.Generator().manual_seed(int(seed.view(torch.int64).flatten()[0]) + row)
        shape = shape[1:] if self.shares_one_mask else shape
        return (torch.rand(shape, generator=generator) >= self.dropout) / (1 - self.dropout)

    def forward(self, query, key, value, cu_q, cu_k, seed):
        """The output, and the log-sum-exp as [heads, tokens]."""
        tokens, heads, _ = query.shape
        output = torch.full((heads, tokens, value.shape[-1]), math.nan)
        logsumexp = torch.full((heads, tokens), math.nan)
        rows = self.rows(cu_q, cu_k, query, key)
        query, key, value = (_by_head(part, heads) for part in (query, key, value))
        for row, q, k in rows:
            scores = self.scores(query[:, q], key[:, k])
            # A query that sees no key gets zeros.
            total = scores.logsumexp(-1)
            logsumexp[:, q] = total.masked_fill_(total == -math.inf, math.inf)
            weights = (scores - total[..., None]).exp_()
            output[:, q] = weights * self.dropout_factors(seed, row, weights.shape) @ value[:, k]
        return output.transpose(0, 1), logsumexp

    def backward(self, of_output, query, key, value, output, logsumexp, cu_q, cu_k, seed):
        heads, key_heads = query.shape[1], key.shape[1]
        rows = self.rows(cu_q, cu_k, query, key)
        parts = [_by_head(part, heads) for part in (query, key, value, output, of_output)]
        query, key, value, output, of_output = parts
        of_query, of_key, of_value = (torch.full_like(part, math.nan) for part in parts[:3])
        for row, q, k in rows:
            weights = (self.scores(query[:, q], key[:, k]) - logsumexp[:, q, None]).exp_()
            kept = weights * self.dropout_factors(seed, row, weights.shape)
            delta = (of_output[:, q] * output[:, q]).sum(-1, keepdim=True)
            of_scores = (of_output[:, q] @ value[:, k].mT * kept - weights * delta) * self.scale
            of_query[:, q] = of_scores @ key[:, k]
            of_key[:, k] = of_scores.mT @ query[:, q]
            of_value[:, k] = kept.mT @ of_output[:, q]
        of_key, of_value = (t.unflatten(0, (key_heads, -1)).sum(1) for t in (of_key, of_value))
        return [gradient.transpose(0, 1) for gradient in (of_query, of_key, of_value)]


def _by_head(part, heads):
    """As [heads, tokens, size] in fp32, with grouped keys repeated."""
    part = part.transpose(0, 1).float()
    return part if len(part) == heads else part.repeat_interleave(heads // len(part), 0)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _round_up(size, unit):
    return -(-size // unit) * unit


def _floats(like, *shape):
    return like.new_empty(shape, dtype=torch.float32)


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


def _check_rows(query, key, value, cu_q, cu_k):
    _require(cu_q is not None and cu_k is not None, "The simulated kernel needs cu_seqlens")
    kernels.check_devices([query, key, value, cu_q, cu_k])
    _require(query.dtype == key.dtype == value.dtype, "query, key and value differ in dtype")
    _require(cu_q.dtype == cu_k.dtype == torch.int32, "cu_seqlens must have dtype int32")
    _require(cu_q.is_contiguous() and cu_k.is_contiguous(), "cu_seqlens must be contiguous")
    _require(cu_q.dim() == 1 and cu_q.shape == cu_k.shape, "cu_seqlens must have the same shape")
    _require(len(cu_q) > 1, "batch size must be positive")
    _require(key.shape[:-1] == value.shape[:-1], "key and value differ in shape")
    _require(query.shape[-1] == key.shape[-1], "query and key differ in head size")
    last_strides = {part.stride(-1) for part in (query, key, value)}
    _require(last_strides == {1}, "Input tensor must have contiguous last dimension")


def _is_aligned(part, numbers):
    strides = [stride for stride, size in zip(part.stride(), part.shape, strict=True) if size > 1]
    starts = part.storage_offset(), part.shape[-1], *strides[:-1]
    return not any(start % numbers for start in starts)


def _flash(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, scale, left, right):
    capability = torch.cuda.get_device_capability()
    _require(capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    _require(query.dtype in _HALVES, "FlashAttention only support fp16 and bf16 data type")
    _check_rows(query, key, value, cu_q, cu_k)
    _require(query.dim() == 3 and key.shape == value.shape, "Expected [tokens, heads, size]")
    size = query.shape[-1]
    _require(size % 8 == 0 and size <= 256, "head_size must be a multiple of 8, and at most 256")
    _require(query.shape[1] % key.shape[1] == 0, "Number of heads in key/value must divide query's")
    aligned = all(_is_aligned(part, 8) for part in (query, key, value))
    _require(aligned, "CUDA error: misaligned address")
    left, right = (math.inf if side is None or side < 0 else side for side in (left, right))
    return _Attention(
        max_q, max_k, _scale(query, scale), dropout, left, 0 if causal else right, True
    )


def flash_forward(
    query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, return_debug_mask,
    *, scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    _require(not return_debug_mask, "The simulated kernel gives no debug mask")
    settings = max_q, max_k, dropout, causal, scale, window_size_left, window_size_right
    attention = _flash(query, key, value, cu_q, cu_k, *settings)
    output, logsumexp = torch.empty_like(query), _floats(query, query.shape[1], len(query))
    seed = kernels.dropout_seed(dropout, query.device, [2]).view(torch.uint64)
    inputs = query, key, value, cu_q, cu_k, seed
    kernels.launch("flash attention", attention.forward, inputs, [output, logsumexp])
    return output, logsumexp, seed, seed.new_empty(()), query.new_empty(0)


def flash_backward(
    of_output, query, key, value, output, logsumexp, cu_q, cu_k, max_q, max_k, dropout, causal,
    seed, unused, *, scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    settings = max_q, max_k, dropout, causal, scale, window_size_left, window_size_right
    attention = _flash(query, key, value, cu_q, cu_k, *settings)
    inputs = of_output.contiguous(), query, key, value, output.contiguous(), logsumexp
    gradients = [torch.empty_like(part) for part in (query, key, value)]
    tokens, heads, size = query.shape
    padded = tokens + 128 * (len(cu_q) - 1)
    rounded = _round_up(size, 32) if size <= 192 else 256
    workspace = [_floats(query, heads, padded), _floats(query, padded, heads, rounded)]
    if key.shape[1] != heads:
        workspace += [key.new_empty(len(key), heads, size) for _ in range(2)]
    kernels.launch(
        "flash attention's backward",
        attention.backward,
        [*inputs, cu_q, cu_k, seed],
        gradients + workspace,
    )
    return tuple(gradients)


def _efficient(query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout, mask, scale, window):
    _require(query.dim() == key.dim() == 4, "Expected [1, tokens, heads, size]")
    _check_rows(query, key, value, cu_q, cu_k)
    _require(len(query) == len(key) == 1, "cu_seqlen only supports batch_size=1")
    _require(bias is None, "cu seqlen + bias not supported")
    _require(max_q is not None, "max_seqlen_q required with `cu_seqlens_q`")
    _require(query.shape[2] == key.shape[2], "Expected query.size(2) == key.size(2) to be true")
    ampere = torch.cuda.get_device_capability() >= (8, 0)
    dtypes = torch.float32, torch.float16, *[torch.bfloat16] * ampere
    _require(query.dtype in dtypes, "cutlassF: no kernel found to launch!")
    # The rule by which torch itself chooses this kernel.
    alignment = 8 if query.dtype in _HALVES else 4 if ampere else 1
    aligned = all(_is_aligned(part, alignment) for part in (query, key, value))
    _require(aligned, "query, key or value is not correctly aligned")
    _require(mask in range(3), "invalid value for `custom_mask_type`")
    _require(not window or mask != _NO_MASK, "custom_mask_type not supported with a window")
    left, right = window - 1 if window else math.inf, math.inf if mask == _NO_MASK else 0
    max_k = math.inf if max_k is None else max_k
    from_bottom_right = mask == _CAUSAL_FROM_BOTTOM_RIGHT
    return _Attention(max_q, max_k, _scale(query, scale), dropout, left, right, from_bottom_right)


def _places(cu_q):
    """Each token's row and position, and the slice of tokens that belong to a row."""
    lengths = cu_q.diff().long()
    rows = torch.repeat_interleave(lengths)
    tokens = slice(int(cu_q[0]), int(cu_q[-1]))
    return rows, torch.arange(tokens.start, tokens.stop) - cu_q[rows], tokens


def efficient_forward(
    query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout, mask, compute_logsumexp=False,
    *, scale=None, window_size=None,
):  # fmt: skip
    settings = max_q, max_k, dropout, mask, scale, window_size
    attention = _efficient(query, key, value, bias, cu_q, cu_k, *settings)
    # The real kernel spaces the random numbers of rows and heads by max_q * max_k, but with
    # cu_seqlens its forward pass takes max_k to be 0. Its backward pass does not.
    attention = replace(attention, shares_one_mask=True)
    shape = len(cu_q) - 1, query.shape[2], _round_up(max_q, 32) if compute_logsumexp else 0

    def compute(query, key, value, cu_q, cu_k, seed):
        output, of_tokens = attention.forward(query[0], key[0], value[0], cu_q, cu_k, seed)
        logsumexp = torch.full(shape, math.inf)
        if compute_logsumexp:
            rows, positions, tokens = _places(cu_q)
            logsumexp[rows, :, positions] = of_tokens[:, tokens].T
        return output, logsumexp

    outputs = query.new_empty(*query.shape[:3], value.shape[3]), _floats(query, *shape)
    seed = kernels.dropout_seed(dropout, query.device)
    kernels.launch("efficient attention", compute, [query, key, value, cu_q, cu_k, seed], outputs)
    return *outputs, seed, seed.new_empty(()), max_q, max_k or 0


def efficient_backward(
    of_output, query, key, value, bias, output, cu_q, cu_k, max_q, max_k, logsumexp, dropout, seed,
    offset, mask, bias_requires_grad, *, scale=None, window_size=None,
):  # fmt: skip
    settings = max_q, max_k, dropout, mask, scale, window_size
    attention = _efficient(query, key, value, bias, cu_q, cu_k, *settings)
    _require(0 < max_q <= query.shape[1], f"Invalid max_seqlen_q:{max_q}")
    _require(0 < max_k <= key.shape[1], f"Invalid max_seqlen_k:{max_k}")
    _require(logsumexp.numel(), "CUDA error: an illegal memory access: no log-sum-exp was saved")

    def compute(of_output, query, key, value, output, logsumexp, cu_q, cu_k, seed):
        parts = [part[0] for part in (of_output, query, key, value, output)]
        rows, positions, tokens = _places(cu_q)
        of_tokens = torch.full((query.shape[2], query.shape[1]), math.nan)
        of_tokens[:, tokens] = logsumexp[rows, :, positions].T
        return attention.backward(*parts, of_tokens, cu_q, cu_k, seed)

    inputs = of_output.contiguous(), query, key, value, output, logsumexp, cu_q, cu_k, seed
    gradients = [part.new_empty(part.shape) for part in (query, key, value)]
    _, tokens, heads, size = query.shape
    if query.dtype not in _HALVES or torch.cuda.get_device_capability() < (8, 0):
        # These kernels leave the sum of output times gradient to torch, which works in fp32.
        _floats(query, 3 if query.dtype in _HALVES else 1, *output.shape)
    # One tile of 64 x 64 floats and a lock, for each 64 queries that a row could have.
    tiles = (len(cu_q) - 1) * heads * -(-max_q // 64) * -(-size // 64)
    workspace = [_floats(query, heads, tokens), _floats(query, tiles, 64 * 64 + 4)]
    kernels.launch("efficient attention's backward", compute, inputs, gradients + workspace)
    return *gradients, None


def register(aten):
    aten.impl("_flash_attention_forward", flash_forward, "PrivateUse1")
    aten.impl("_flash_attention_backward", flash_backward, "PrivateUse1")
    aten.impl("_efficient_attention_forward", efficient_forward, "PrivateUse1")
    aten.impl("_efficient_attention_backward", efficient_backward, "PrivateUse1")
