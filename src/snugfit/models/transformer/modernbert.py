"""The packed forward of ModernBERT, over the stock model's own layers."""

from typing import Any

import torch

from snugfit.models.network import Kind
from snugfit.models.transformer.attention import Rotation, attend, rotate
from snugfit.models.transformer.packing import Packed


def forward(model: Any, piece: Packed, kind: Kind) -> torch.Tensor:
    by_mean = piece.read is None and model.config.classifier_pooling == "mean"
    read = piece.starts if piece.read is None and not by_mean else piece.read
    hidden = _encode(model.model, piece, read)
    if by_mean:
        sums = hidden.new_zeros(len(piece.lengths), hidden.shape[1])
        hidden = sums.index_add(0, piece.row_of_token, hidden) / piece.lengths[:, None]
    hidden = model.head(hidden)
    return hidden if kind == "masked" else model.classifier(model.drop(hidden))


def _encode(base: Any, piece: Packed, read: torch.Tensor | None) -> torch.Tensor:
    hidden = base.embeddings(input_ids=piece.ids)
    kinds = base.config.layer_types
    rotations = {kind: base.rotary_emb(hidden, piece.positions[None], kind) for kind in set(kinds)}
    for layer, kind in zip(base.layers, kinds, strict=True):
        window = base.config.sliding_window if kind == "sliding_attention" else None
        cut = read if layer is base.layers[-1] else None
        hidden = piece.through(_layer, layer, hidden, piece, rotations[kind], window, cut)
    return base.final_norm(hidden)


def _layer(
    layer: Any,
    hidden: torch.Tensor,
    piece: Packed,
    rotation: Rotation,
    window: int | None,
    read: torch.Tensor | None,
) -> torch.Tensor:
    attention = layer.attn
    projected = attention.Wqkv(layer.attn_norm(hidden)).unflatten(1, (3, -1, attention.head_dim))
    query, key, value = projected.unbind(1)
    query, key = rotate(query, rotation), rotate(key, rotation)
    dropout = attention.attention_dropout if attention.training else 0.0
    attended = attend(query, key, value, piece, dropout=dropout, window=window)
    if read is not None:
        hidden, attended = hidden.index_select(0, read), attended.index_select(0, read)
    hidden = hidden + attention.out_drop(attention.Wo(attended))
    return hidden + layer.mlp(layer.mlp_norm(hidden))
