"""Attention within each row of a packed micro-batch."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import varlen

from snugfit.engine import onednn
from snugfit.models.huggingface.cpu_attention import AttentionWithDropout, Scoring
from snugfit.models.huggingface.packing import PackedBatch

Rotation = tuple[torch.Tensor, torch.Tensor]


def rotate(heads: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    """Rotary positions, on [tokens, heads, size]."""
    cos, sin = (part.transpose(0, 1) for part in rotation)
    front, back = heads.chunk(2, dim=-1)
    return (heads * cos + torch.cat((-back, front), dim=-1) * sin).to(heads.dtype)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    batch: PackedBatch,
    *,
    dropout: float,
    causal: bool = False,
    window: int | None = None,
    key_batch: PackedBatch | None = None,
    bias: torch.Tensor | None = None,
    scale: float | None = None,
) -> torch.Tensor:
    """[tokens, heads, size] each, to [tokens, heads × size].

    A `window` is the furthest that a token sees to either side. In cross-attention, the keys and
    values are laid out as `key_batch`. A `bias` of [heads, width, width] is added to every row's
    scores.
    """
    how = dropout, causal, window, key_batch, bias, scale
    if not batch.shared:
        return _attend(query, key, value, batch, *how)
    with_copies, without_copies = batch.shared
    query, key, value = (part.index_select(0, with_copies) for part in (query, key, value))
    return _attend(query, key, value, batch, *how).index_select(0, without_copies)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    batch: PackedBatch,
    dropout: float,
    causal: bool,
    window: int | None,
    key_batch: PackedBatch | None,
    bias: torch.Tensor | None,
    scale: float | None,
) -> torch.Tensor:
    ordinary = key_batch is None and bias is None and scale is None
    if ordinary and not dropout and _has_varlen(query.device, batch.dtype, query.shape[-1]):
        heads = [part.to(batch.dtype) for part in (query, key, value)]
        side = -1 if window is None else window
        sides = side, 0 if causal else side
        return _varlen(heads, batch.cu_seqlens, batch.width, sides).flatten(1)
    key_batch = key_batch or batch
    windows = [None if window is None or window >= g.width else window for g in batch.groups]
    if dropout and query.is_cpu:
        masks = [key_batch.mask(number, own, causal) for number, own in enumerate(windows)]
        scoring = Scoring(batch, key_batch, masks, scale or query.shape[-1] ** -0.5)
        return AttentionWithDropout.apply(query, key, value, bias, scoring, dropout).flatten(1)
    outputs = []
    padded = zip(batch.pad(query), key_batch.pad(key), key_batch.pad(value), strict=True)
    for number, (q, k, v) in enumerate(padded):
        plain = causal and windows[number] is None and bias is None
        mask = None if plain else key_batch.mask(number, windows[number], causal)
        if bias is not None:
            own = bias[None, :, : q.shape[2], : q.shape[2]]
            mask = own.contiguous() if mask is None else own + mask
        output = F.scaled_dot_product_attention(q, k, v, mask, dropout, plain, scale=scale)
        outputs.append(output.transpose(1, 2).flatten(2).flatten(0, 1))
    return batch.unpad(torch.cat(outputs) if len(outputs) > 1 else outputs[0])


def _varlen(heads: Any, cu_seqlens: torch.Tensor, longest: int, sides: tuple[int, int]) -> Any:
    query, key, value = heads
    return varlen.varlen_attn(
        query, key, value, cu_seqlens, cu_seqlens, longest, longest, window_size=sides
    )


@functools.cache
def _has_varlen(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    """Whether flash attention takes unpadded rows here, and gives what plain attention does."""
    if device.type in ("cpu", "mps") or dtype == torch.float32:
        return False
    with torch.enable_grad():
        heads = torch.arange(3 * 12 * 2 * size, device=device).sin().view(3, 12, 2, size)
        heads = heads.to(dtype).requires_grad_()
        # Two rows, of 5 and 7 tokens, under a causal mask.
        tokens = torch.arange(12, device=device)
        mask = (tokens[:, None] >= tokens) & ((tokens[:, None] < 5) == (tokens < 5))
        query, key, value = heads.transpose(1, 2)
        expected = F.scaled_dot_product_attention(query, key, value, mask).transpose(0, 1)
        try:
            cu_seqlens = torch.tensor([0, 5, 12], dtype=torch.int32, device=device)
            found = _varlen(heads, cu_seqlens, 7, (-1, 0))
            torch.autograd.grad(found.sum(), heads)
        except (RuntimeError, TypeError, ValueError):
            return False
    return torch.allclose(found, expected, atol=0.03)


def attend_from_first(
    query: torch.Tensor,
    hidden: torch.Tensor,
    key: Any,
    value: Any,
    batch: PackedBatch,
    dropout: Any,
) -> torch.Tensor:
    """Attention for one query a row, [rows, heads, size], without computing keys or values.

    q·(Kx) = (qK)·x and Σp(Vx) = V(Σpx). So K and V multiply one vector for each head, and not every
    token. The key's bias adds the same to all of a query's scores, so softmax cancels it.
    """
    if not onednn.is_half_on_cpu(query.device, batch.dtype):
        return _from_first(query, hidden.to(batch.dtype), key, value, batch, dropout)
    # These products are small, and come in too many shapes for oneDNN.
    with torch.autocast("cpu", enabled=False):
        return _from_first(query.float(), hidden.float(), key, value, batch, dropout)


def _from_first(
    query: torch.Tensor,
    hidden: torch.Tensor,
    key: Any,
    value: Any,
    batch: PackedBatch,
    dropout: Any,
) -> torch.Tensor:
    heads, size = query.shape[1:]
    key_matrix, value_matrix = (layer.weight.view(heads, size, -1) for layer in (key, value))
    projected = torch.einsum("rhs,hsw->rhw", query * size**-0.5, key_matrix)
    by_group = projected.unsqueeze(1).split([group.rows for group in batch.groups])
    weighted_sums, totals = [], []
    for number, (queries, tokens) in enumerate(
        zip(by_group, batch.pad(hidden[:, None]), strict=True)
    ):
        scores, mask = queries @ tokens.mT, batch.mask(number)
        probabilities = dropout((scores if mask is None else scores + mask).softmax(-1)).to(
            tokens.dtype
        )
        weighted_sums.append((probabilities @ tokens).squeeze(1))
        totals.append(probabilities.sum(-1).flatten(1))
    values = torch.einsum("rhw,hsw->rhs", torch.cat(weighted_sums), value_matrix)
    return (values + torch.cat(totals)[..., None] * value.bias.view(heads, size)).flatten(1)
