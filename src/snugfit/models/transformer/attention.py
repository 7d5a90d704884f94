"""Attention within each row of a packed piece."""

from typing import Any

import torch
import torch.nn.functional as F

from snugfit.models.transformer.dropout import draw_mask
from snugfit.models.transformer.packing import Packed


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    piece: Packed,
    *,
    dropout: float,
    first_only: bool,
    window: int | None = None,
) -> torch.Tensor:
    """[tokens, heads, size] each, to [tokens, heads × size].

    With `first_only`, the queries and the result are those of each row's first token.
    A `window` is the furthest that a token sees to either side.
    """
    if first_only:
        queries = list(query.unsqueeze(2).split([group.rows for group in piece.groups]))
    else:
        queries = piece.pad(query)
    outputs = []
    for number, inputs in enumerate(zip(queries, piece.pad(key), piece.pad(value), strict=True)):
        mask = piece.mask(number, window, first_only)
        if dropout and query.is_cpu:
            output = _DroppedAttention.apply(*inputs, mask, dropout)
        else:
            output = F.scaled_dot_product_attention(*inputs, mask, dropout)
        outputs.append(output.transpose(1, 2).flatten(2).flatten(0, 1))
    joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return joined if first_only else piece.unpad(joined)


class _DroppedAttention(torch.autograd.Function):
    """The CPU has no fused kernel with dropout. This keeps one score matrix rather than three."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        rate: float,
    ) -> torch.Tensor:
        query = query.clone(memory_format=torch.contiguous_format).mul_(query.shape[-1] ** -0.5)
        key, value = key.contiguous(), value.contiguous()
        scores = query @ key.mT
        if mask is not None:
            scores += mask
        shares = scores.softmax(-1)
        kept, ctx.scale = draw_mask(shares.shape, rate)
        ctx.save_for_backward(query, key, value, shares, kept)
        return (scores.copy_(kept).mul_(shares) @ value).mul_(ctx.scale)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, shares, kept = ctx.saved_tensors
        gradient = gradient.clone(memory_format=torch.contiguous_format).mul_(ctx.scale)
        dropped = kept.to(shares.dtype).mul_(shares)
        of_value = dropped.mT @ gradient
        # Softmax's gradient is p·g − p·Σ(p·g), and p·g is the dropped shares times this product.
        of_scores = (gradient @ value.mT).mul_(dropped)
        of_scores.addcmul_(shares, of_scores.sum(-1, keepdim=True), value=-1)
        of_query = (of_scores @ key).mul_(query.shape[-1] ** -0.5)
        return of_query, of_scores.mT @ query, of_value, None, None
