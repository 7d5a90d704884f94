"""The packed forward of BERT and its relatives, over the stock model's own layers."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F

from snugfit.models.layers import Linear
from snugfit.models.network import Kind
from snugfit.models.transformer.attention import attend, attend_from_first
from snugfit.models.transformer.packing import Packed

_COUNT_FROM_PADDING = {"roberta", "camembert", "xlm-roberta"}


@dataclass(frozen=True)
class _Block:
    """The parts of a post-norm layer, whatever the family calls them."""

    query: Any
    key: Any
    value: Any
    share_dropout: Any
    mix: Any
    first_norm: Any
    widen: Any
    activation: Any
    narrow: Any
    last_dropout: Any
    last_norm: Any
    mix_dropout: Any = None


_BERT_PARTS = attrgetter(
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.self.dropout", "attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "intermediate.intermediate_act_fn"),
    *("output.dense", "output.dropout", "output.LayerNorm", "attention.output.dropout"),
)
_DISTILBERT_PARTS = attrgetter(
    *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    *("attention.dropout", "attention.out_lin", "sa_layer_norm"),
    *("ffn.lin1", "ffn.activation", "ffn.lin2", "ffn.dropout", "output_layer_norm"),
)


def forward(model: Any, piece: Packed, kind: Kind) -> torch.Tensor:
    hidden = _encode(model.base_model, piece)
    if kind == "masked":
        return _before_vocabulary(model, hidden)
    return model.classifier(model.dropout(hidden)) if kind == "tag" else _of_row(model, hidden)


def _before_vocabulary(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    match model.config.model_type:
        case "bert":
            return model.cls.predictions.transform(hidden)
        case "distilbert":
            return model.vocab_layer_norm(model.activation(model.vocab_transform(hidden)))
        case "electra":
            return model.generator_predictions(hidden)
        case _:
            return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden)))


def _of_row(model: Any, first: torch.Tensor) -> torch.Tensor:
    match model.config.model_type:
        case "bert":
            return model.classifier(model.dropout(model.bert.pooler(first.unsqueeze(1))))
        case "distilbert":
            return model.classifier(model.dropout(model.pre_classifier(first).relu()))
        case _:
            return model.classifier(first.unsqueeze(1))


def _encode(base: Any, piece: Packed) -> torch.Tensor:
    if base.config.model_type == "distilbert":
        blocks = [_Block(*_DISTILBERT_PARTS(layer)) for layer in base.transformer.layer]
    else:
        blocks = [_Block(*_BERT_PARTS(layer)) for layer in base.encoder.layer]
    hidden = _embed(base, piece)
    for block in blocks:
        last = block is blocks[-1]
        hidden = piece.through(_layer, block, hidden, piece, base.config.num_attention_heads, last)
    return hidden


def _embed(base: Any, piece: Packed) -> torch.Tensor:
    positions = piece.positions
    if base.config.model_type in _COUNT_FROM_PADDING:
        # These count from the padding id, and pass over that id where a text spells it out.
        padding = base.embeddings.padding_idx
        counted = (piece.ids != padding).long()
        total = counted.cumsum(0)
        before_row = (total - counted)[piece.starts]
        positions = (total - before_row[piece.row_of_token]) * counted + padding
    inputs = {"input_ids": piece.ids[None], "position_ids": positions[None]}
    if hasattr(base.embeddings, "token_type_embeddings"):
        types = torch.zeros_like(piece.ids) if piece.types is None else piece.types
        inputs["token_type_ids"] = types[None]
    hidden = base.embeddings(**inputs).squeeze(0)
    return base.embeddings_project(hidden) if hasattr(base, "embeddings_project") else hidden


def _layer(
    block: _Block, hidden: torch.Tensor, piece: Packed, heads: int, last: bool
) -> torch.Tensor:
    # An adapter makes a key or a value more than its matrix.
    if last and piece.read is None and type(block.key) is type(block.value) is Linear:
        tokens, hidden = hidden, hidden.index_select(0, piece.starts)
        query = block.query(hidden).unflatten(1, (heads, -1))
        dropout = block.share_dropout
        attended = attend_from_first(query, tokens, block.key, block.value, piece, dropout)
    else:
        tokens = hidden.to(piece.dtype)
        query, key, value = (
            layer(tokens).unflatten(1, (heads, -1))
            for layer in (block.query, block.key, block.value)
        )
        rate = block.share_dropout.p if block.share_dropout.training else 0.0
        attended = attend(query, key, value, piece, dropout=rate)
        if last:
            read = piece.starts if piece.read is None else piece.read
            hidden, attended = hidden.index_select(0, read), attended.index_select(0, read)
    mixed = block.mix(attended)
    hidden = block.first_norm(hidden + (block.mix_dropout(mixed) if block.mix_dropout else mixed))
    fed = block.narrow(block.activation(block.widen(hidden)))
    return block.last_norm(hidden + block.last_dropout(fed))
