"""The packed forward of BERT and its relatives, over the stock model's own layers."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F

from snugfit.models.head import Head
from snugfit.models.huggingface.attention import attend, attend_from_first
from snugfit.models.huggingface.packing import PackedBatch
from snugfit.models.layers import is_plain_linear
from snugfit.models.projections import project

_POSITIONS_AFTER_PADDING_ID = {"roberta", "camembert", "xlm-roberta"}


@dataclass(frozen=True)
class _Block:
    """The parts of a post-norm layer, whatever the family calls them."""

    query: Any
    key: Any
    value: Any
    attention_dropout: Any
    attention_output: Any
    attention_norm: Any
    up_projection: Any
    activation: Any
    down_projection: Any
    output_dropout: Any
    output_norm: Any
    attention_output_dropout: Any = None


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


def forward(model: Any, batch: PackedBatch, head: Head) -> torch.Tensor:
    hidden = _encode(model.base_model, batch)
    match head.type:
        case "MaskedLM":
            return _mlm_transform(model, hidden)
        case "TokenClassification":
            return model.classifier(model.dropout(hidden))
        case "QuestionAnswering":
            # Only DistilBERT has dropout here.
            return model.qa_outputs(model.dropout(hidden) if hasattr(model, "dropout") else hidden)
        case "Embedding":
            return hidden
        case _:
            return _classify_rows(model, hidden)


def _mlm_transform(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    match model.config.model_type:
        case "bert":
            return model.cls.predictions.transform(hidden)
        case "distilbert":
            return model.vocab_layer_norm(model.activation(model.vocab_transform(hidden)))
        case "electra":
            return model.generator_predictions(hidden)
        case _:
            return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden)))


def _classify_rows(model: Any, first: torch.Tensor) -> torch.Tensor:
    match model.config.model_type:
        case "bert":
            return model.classifier(model.dropout(model.bert.pooler(first.unsqueeze(1))))
        case "distilbert":
            return model.classifier(model.dropout(model.pre_classifier(first).relu()))
        case _:
            return model.classifier(first.unsqueeze(1))


def _encode(base: Any, batch: PackedBatch) -> torch.Tensor:
    if base.config.model_type == "distilbert":
        blocks = [_Block(*_DISTILBERT_PARTS(layer)) for layer in base.transformer.layer]
    else:
        blocks = [_Block(*_BERT_PARTS(layer)) for layer in base.encoder.layer]
    hidden = _embed(base, batch)
    for block in blocks:
        last = block is blocks[-1]
        hidden = batch.run_layer(
            _layer, block, hidden, batch, base.config.num_attention_heads, last
        )
    return hidden


def _embed(base: Any, batch: PackedBatch) -> torch.Tensor:
    position_ids = batch.position_ids
    if base.config.model_type in _POSITIONS_AFTER_PADDING_ID:
        # These models number positions from padding_idx + 1, and skip a padding id in the text.
        padding = base.embeddings.padding_idx
        counted = (batch.ids != padding).long()
        total = counted.cumsum(0)
        before_row = (total - counted)[batch.starts]
        position_ids = (total - before_row[batch.row_of_token]) * counted + padding
    inputs = {"input_ids": batch.ids[None], "position_ids": position_ids[None]}
    if hasattr(base.embeddings, "token_type_embeddings"):
        type_ids = torch.zeros_like(batch.ids) if batch.type_ids is None else batch.type_ids
        inputs["token_type_ids"] = type_ids[None]
    hidden = base.embeddings(**inputs).squeeze(0)
    return base.embeddings_project(hidden) if hasattr(base, "embeddings_project") else hidden


def _layer(
    block: _Block, hidden: torch.Tensor, batch: PackedBatch, heads: int, last: bool
) -> torch.Tensor:
    # A classifier reads only each row's first token, so the last layer computes only that one.
    # The shortcut uses the key and value matrices directly, so it needs them plain.
    if (
        last
        and batch.output_positions is None
        and all(map(is_plain_linear, (block.key, block.value)))
    ):
        tokens, hidden = hidden, hidden.index_select(0, batch.starts)
        query = block.query(hidden).unflatten(1, (heads, -1))
        dropout = block.attention_dropout
        attended = attend_from_first(query, tokens, block.key, block.value, batch, dropout)
    else:
        projected = project(hidden.to(batch.dtype), (block.query, block.key, block.value))
        query, key, value = (part.unflatten(1, (heads, -1)) for part in projected)
        rate = block.attention_dropout.p if block.attention_dropout.training else 0.0
        attended = attend(query, key, value, batch, dropout=rate)
        if last:
            positions = batch.starts if batch.output_positions is None else batch.output_positions
            hidden, attended = (
                hidden.index_select(0, positions),
                attended.index_select(0, positions),
            )
    output = block.attention_output(attended)
    if block.attention_output_dropout:
        output = block.attention_output_dropout(output)
    hidden = block.attention_norm(hidden + output)
    output = block.down_projection(block.activation(block.up_projection(hidden)))
    return block.output_norm(hidden + block.output_dropout(output))
