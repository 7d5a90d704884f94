"""The packed forward of ModernBERT, over the stock model's own layers."""

from typing import Any

import torch

from snugfit.models.head import Head
from snugfit.models.huggingface.attention import Rotation, attend, rotate
from snugfit.models.huggingface.packing import PackedBatch


def forward(model: Any, batch: PackedBatch, head: Head) -> torch.Tensor:
    by_mean = batch.output_positions is None and model.config.classifier_pooling == "mean"
    positions = (
        batch.starts if batch.output_positions is None and not by_mean else batch.output_positions
    )
    hidden = _encode(model.base_model, batch, positions)
    if head.type == "Embedding":
        return hidden
    if by_mean:
        sums = hidden.new_zeros(len(batch.lengths), hidden.shape[1])
        hidden = sums.index_add(0, batch.row_of_token, hidden) / batch.lengths[:, None]
    hidden = model.head(hidden)
    return hidden if head.is_lm else model.classifier(model.drop(hidden))


def _encode(base: Any, batch: PackedBatch, positions: torch.Tensor | None) -> torch.Tensor:
    hidden = base.embeddings(input_ids=batch.ids)
    kinds = base.config.layer_types
    rotations = {
        kind: base.rotary_emb(hidden, batch.position_ids[None], kind) for kind in set(kinds)
    }
    for layer, kind in zip(base.layers, kinds, strict=True):
        window = base.config.sliding_window if kind == "sliding_attention" else None
        keep = positions if layer is base.layers[-1] else None
        hidden = batch.run_layer(_layer, layer, hidden, batch, rotations[kind], window, keep)
    return base.final_norm(hidden)


def _layer(
    layer: Any,
    hidden: torch.Tensor,
    batch: PackedBatch,
    rotation: Rotation,
    window: int | None,
    positions: torch.Tensor | None,
) -> torch.Tensor:
    attention = layer.attn
    projected = attention.Wqkv(layer.attn_norm(hidden)).unflatten(1, (3, -1, attention.head_dim))
    query, key, value = projected.unbind(1)
    query, key = rotate(query, rotation), rotate(key, rotation)
    dropout = attention.attention_dropout if attention.training else 0.0
    attended = attend(query, key, value, batch, dropout=dropout, window=window)
    if positions is not None:
        hidden, attended = hidden.index_select(0, positions), attended.index_select(0, positions)
    hidden = hidden + attention.out_drop(attention.Wo(attended))
    return hidden + layer.mlp(layer.mlp_norm(hidden))
