"""Attention with dropout on a CPU, which has no fused kernel for it.

It saves one matrix of probabilities for the backward pass, where autograd would save three. It also
gathers the tokens into padded groups only once on the way in and once on the way out.
"""

from collections.abc import Iterator
from typing import Any

import torch

from snugfit.engine import onednn
from snugfit.models.dropout import draw_mask
from snugfit.models.huggingface.packing import PackedBatch


def _groups(batch: PackedBatch, heads: int, *tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Each group's part of every tensor, as [heads × rows, width, size]."""
    sizes = [heads * group.rows * group.width for group in batch.groups]
    for group, *parts in zip(
        batch.groups, *(tensor.split(sizes) for tensor in tensors), strict=True
    ):
        yield [part.unflatten(0, (-1, group.width)) for part in parts]


def _product(left: torch.Tensor, right: torch.Tensor, factor: float, out: torch.Tensor) -> Any:
    # A wide group is one row of a rounded width. The others come in too many shapes for oneDNN.
    wide = out.shape[1] > onednn.WIDE_ATTENTION
    with onednn.choosing_kernel(left, use_onednn=wide) as in_fp32:
        if in_fp32:
            return torch.mul(left.float() @ right.float(), factor, out=out)
        return out.baddbmm_(left, right, beta=0, alpha=factor)


class AttentionWithDropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        batch: PackedBatch,
        masks: list[torch.Tensor | None],
        rate: float,
    ) -> torch.Tensor:
        """[tokens, heads, size] each, to the same. There is a mask for each group."""
        ctx.batch, (_, heads, size) = batch, query.shape
        order = batch.by_head(heads)
        inputs = [
            part.flatten(0, 1).index_select(0, order.to_padded) for part in (query, key, value)
        ]
        output, saved = torch.empty_like(inputs[0]), []
        for mask, (q, k, v, out) in zip(masks, _groups(batch, heads, *inputs, output), strict=True):
            scores = _product(q, k.mT, size**-0.5, q.new_empty(*q.shape[:2], q.shape[1]))
            if mask is not None:
                scores.unflatten(0, (heads, -1)).add_(mask[:, 0])
            probabilities = scores.softmax(-1)
            keep_mask, ctx.scale = draw_mask(probabilities.shape, rate)
            _product(scores.copy_(keep_mask).mul_(probabilities), v, ctx.scale, out)
            saved += [probabilities, keep_mask]
        ctx.save_for_backward(*inputs, *saved)
        return output.index_select(0, order.to_packed).view_as(query)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (_, heads, size), saved = gradient.shape, ctx.saved_tensors
        order = ctx.batch.by_head(heads)
        grad_output = gradient.flatten(0, 1).index_select(0, order.to_padded)
        grad_output.index_fill_(0, order.padding, 0)
        grad_inputs = [torch.empty_like(grad_output) for _ in range(3)]
        groups = _groups(ctx.batch, heads, *saved[:3], grad_output, *grad_inputs)
        for group, probabilities, keep_mask in zip(groups, saved[3::2], saved[4::2], strict=True):
            q, k, v, grad_out, grad_q, grad_k, grad_v = group
            dropped = keep_mask.to(probabilities.dtype).mul_(probabilities)
            _product(dropped.mT, grad_out, ctx.scale, grad_v)
            # Softmax's gradient is p·g − p·Σ(p·g). Here p·g is `dropped` times grad_out·vᵀ.
            grad_scores = _product(grad_out, v.mT, 1.0, torch.empty_like(probabilities)).mul_(
                dropped
            )
            grad_scores.addcmul_(probabilities, grad_scores.sum(-1, keepdim=True), value=-1)
            _product(grad_scores, k, ctx.scale * size**-0.5, grad_q)
            _product(grad_scores.mT, q, ctx.scale * size**-0.5, grad_k)
        unpadded = (part.index_select(0, order.to_packed).view_as(gradient) for part in grad_inputs)
        return *unpadded, None, None, None
