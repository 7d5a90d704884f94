"""The packed forward of ModernBERT, over the stock model's own layers."""

from typing import Any

import torch

from snugfit.models.transformer.attention import attend
from snugfit.models.transformer.packing import Packed

Rotation = tuple[torch.Tensor, torch.Tensor]


def classify(model: Any, piece: Packed) -> torch.Tensor:
    first_only = model.config.classifier_pooling == "cls"
    pooled = hidden = _encode(model.model, piece, first_only=first_only)
    if not first_only:
        sums = hidden.new_zeros(len(piece.lengths), hidden.shape[1])
        pooled = sums.index_add(0, piece.row_of_token, hidden) / piece.lengths[:, None]
    return model.classifier(model.drop(model.head(pooled)))


def _encode(base: Any, piece: Packed, *, first_only: bool) -> torch.Tensor:
    hidden = base.embeddings(input_ids=piece.ids)
    kinds = base.config.layer_types
    rotations = {kind: base.rotary_emb(hidden, piece.places[None], kind) for kind in set(kinds)}
    for layer, kind in zip(base.layers, kinds, strict=True):
        window = base.config.sliding_window if kind == "sliding_attention" else None
        cut = first_only and layer is base.layers[-1]
        hidden = piece.through(_layer, layer, hidden, piece, rotations[kind], window, cut)
    return base.final_norm(hidden)


def _rotate(heads: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    cos, sin = (part.transpose(0, 1) for part in rotation)
    front, back = heads.chunk(2, dim=-1)
    return (heads * cos + torch.cat((-back, front), dim=-1) * sin).to(heads.dtype)


def _layer(
    layer: Any,
    hidden: torch.Tensor,
    piece: Packed,
    rotation: Rotation,
    window: int | None,
    first_only: bool,
) -> torch.Tensor:
    attention = layer.attn
    projected = attention.Wqkv(layer.attn_norm(hidden)).unflatten(1, (3, -1, attention.head_dim))
    query, key, value = projected.unbind(1)
    query, key = _rotate(query, rotation), _rotate(key, rotation)
    if first_only:
        hidden, query = hidden.index_select(0, piece.starts), query.index_select(0, piece.starts)
    dropout = attention.attention_dropout if attention.training else 0.0
    attended = attend(
        query, key, value, piece, dropout=dropout, first_only=first_only, window=window
    )
    hidden = hidden + attention.out_drop(attention.Wo(attended))
    return hidden + layer.mlp(layer.mlp_norm(hidden))
