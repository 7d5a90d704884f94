"""The packed forward of ModernBERT, over the stock model's own layers."""

from typing import Any

import torch

from snugfit.models.head import Head
from snugfit.models.huggingface.attention import Rotation, attend, rotate
from snugfit.models.huggingface.packing import PackedBatch


def forward(model: Any, batch: PackedBatch, head: Head) -> torch.Tensor:
    by_mean = batch.read is None and model.config.classifier_pooling == "mean"
    read = batch.starts if batch.read is None and not by_mean else batch.read
    hidden = _encode(model.model, batch, read)
    if by_mean:
        sums = hidden.new_zeros(len(batch.lengths), hidden.shape[1])
        hidden = sums.index_add(0, batch.row_of_token, hidden) / batch.lengths[:, None]
    hidden = model.head(hidden)
    return hidden if head.is_lm else model.classifier(model.drop(hidden))


def _encode(base: Any, batch: PackedBatch, read: torch.Tensor | None) -> torch.Tensor:
    hidden = base.embeddings(input_ids=batch.ids)
    kinds = base.config.layer_types
    rotations = {
        kind: base.rotary_emb(hidden, batch.position_ids[None], kind) for kind in set(kinds)
    }
    for layer, kind in zip(base.layers, kinds, strict=True):
        window = base.config.sliding_window if kind == "sliding_attention" else None
        cut = read if layer is base.layers[-1] else None
        hidden = batch.through(_layer, layer, hidden, batch, rotations[kind], window, cut)
    return base.final_norm(hidden)


def _layer(
    layer: Any,
    hidden: torch.Tensor,
    batch: PackedBatch,
    rotation: Rotation,
    window: int | None,
    read: torch.Tensor | None,
) -> torch.Tensor:
    attention = layer.attn
    projected = attention.Wqkv(layer.attn_norm(hidden)).unflatten(1, (3, -1, attention.head_dim))
    query, key, value = projected.unbind(1)
    query, key = rotate(query, rotation), rotate(key, rotation)
    dropout = attention.attention_dropout if attention.training else 0.0
    attended = attend(query, key, value, batch, dropout=dropout, window=window)
    if read is not None:
        hidden, attended = hidden.index_select(0, read), attended.index_select(0, read)
    hidden = hidden + attention.out_drop(attention.Wo(attended))
    return hidden + layer.mlp(layer.mlp_norm(hidden))
