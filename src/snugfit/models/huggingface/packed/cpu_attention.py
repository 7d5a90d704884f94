"""Attention with dropout on a CPU, which has no fused kernel for it.

It saves one matrix of probabilities for the backward pass, where autograd would save three. It also
gathers the tokens into padded groups only once on the way in and once on the way out.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from snugfit.engine import onednn
from snugfit.models.dropout import draw_mask
from snugfit.models.huggingface.packed.batch import Groups


class Scoring(NamedTuple):
    """Which queries meet which keys, and what their products are multiplied by."""

    queries: Groups
    keys: Groups
    masks: list[torch.Tensor | None]
    """One for each group."""
    scale: float

    def product(
        self, left: torch.Tensor, right: torch.Tensor, factor: float, out: torch.Tensor
    ) -> Any:
        # A wide group is one row of a rounded width. Others come in too many shapes for oneDNN.
        wide = out.shape[1] > onednn.WIDE_ATTENTION and self.queries is self.keys
        with onednn.choosing_kernel(left, use_onednn=wide) as in_fp32:
            if in_fp32:
                return torch.mul(left.float() @ right.float(), factor, out=out)
            return out.baddbmm_(left, right, beta=0, alpha=factor)


def _padded(rows: Groups, tokens: torch.Tensor) -> torch.Tensor:
    return tokens.flatten(0, 1).index_select(0, rows.by_head[tokens.shape[1]].to_padded)


def _packed(rows: Groups, heads: int, padded: torch.Tensor) -> torch.Tensor:
    return padded.index_select(0, rows.by_head[heads].to_packed).unflatten(0, (-1, heads))


def _groups(rows: Groups, heads: int, *tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Each group's part of every tensor, as [heads × rows, width, size]."""
    sizes = [heads * group.rows * group.width for group in rows.groups]
    for group, *parts in zip(
        rows.groups, *(tensor.split(sizes) for tensor in tensors), strict=True
    ):
        yield [part.unflatten(0, (-1, group.width)) for part in parts]


class AttentionWithDropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        bias: torch.Tensor | None,
        scoring: Scoring,
        rate: float,
    ) -> torch.Tensor:
        """[tokens, heads, size] each, to the same."""
        ctx.scoring, heads, ctx.bias_shape = scoring, query.shape[1], getattr(bias, "shape", None)
        query = _padded(scoring.queries, query)
        key, value = _padded(scoring.keys, key), _padded(scoring.keys, value)
        output, saved = torch.empty_like(query), []
        sides = (
            _groups(scoring.queries, heads, query, output),
            _groups(scoring.keys, heads, key, value),
        )
        for mask, (q, out), (k, v) in zip(scoring.masks, *sides, strict=True):
            width = k.shape[1]
            scores = scoring.product(q, k.mT, scoring.scale, q.new_empty(*q.shape[:2], width))
            if bias is not None:
                scores.unflatten(0, (heads, -1)).add_(bias[:, None, :width, :width])
            if mask is not None:
                scores.unflatten(0, (heads, -1)).add_(mask[:, 0])
            probabilities = scores.softmax(-1)
            keep_mask, ctx.kept_scale = draw_mask(probabilities.shape, rate)
            scoring.product(scores.copy_(keep_mask).mul_(probabilities), v, ctx.kept_scale, out)
            saved += [probabilities, keep_mask]
        ctx.save_for_backward(query, key, value, *saved)
        return _packed(scoring.queries, heads, output).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        scoring, heads, (query, key, value, *saved) = (
            ctx.scoring,
            gradient.shape[1],
            ctx.saved_tensors,
        )
        grad_output = _padded(scoring.queries, gradient)
        grad_output.index_fill_(0, scoring.queries.by_head[heads].padding, 0)
        grad_query, grad_key, grad_value = map(torch.empty_like, (query, key, value))
        grad_bias = query.new_zeros(ctx.bias_shape) if ctx.needs_input_grad[3] else None
        for (q, grad_out, grad_q), (k, v, grad_k, grad_v), probabilities, keep_mask in zip(
            _groups(scoring.queries, heads, query, grad_output, grad_query),
            _groups(scoring.keys, heads, key, value, grad_key, grad_value),
            *(saved[::2], saved[1::2]),
            strict=True,
        ):
            dropped = keep_mask.to(probabilities.dtype).mul_(probabilities)
            scoring.product(dropped.mT, grad_out, ctx.kept_scale, grad_v)
            # Softmax's gradient is p·g − p·Σ(p·g). Here p·g is `dropped` times grad_out·vᵀ.
            grad_scores = scoring.product(grad_out, v.mT, 1.0, torch.empty_like(probabilities))
            grad_scores.mul_(dropped)
            grad_scores.addcmul_(probabilities, grad_scores.sum(-1, keepdim=True), value=-1)
            scoring.product(grad_scores, k, ctx.kept_scale * scoring.scale, grad_q)
            scoring.product(grad_scores.mT, q, ctx.kept_scale * scoring.scale, grad_k)
            if grad_bias is not None:
                by_head = grad_scores.unflatten(0, (heads, -1)).sum(1)
                grad_bias[:, : k.shape[1], : k.shape[1]].add_(by_head, alpha=ctx.kept_scale)
        grad_key, grad_value = (
            _packed(scoring.keys, heads, grad) for grad in (grad_key, grad_value)
        )
        return (
            _packed(scoring.queries, heads, grad_query),
            grad_key,
            grad_value,
            grad_bias,
            None,
            None,
        )
