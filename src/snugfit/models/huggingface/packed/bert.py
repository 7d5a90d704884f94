"""BERT and its relatives."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batch import Batch
from snugfit.engine.devices import device_of
from snugfit.models.head import Head
from snugfit.models.huggingface.packed.batch import Groups, starts_of
from snugfit.models.huggingface.packed.stack import Context, Stack
from snugfit.models.huggingface.packed.varlen import AttentionKind
from snugfit.models.layers import is_plain_linear
from snugfit.models.projections import project

_POSITIONS_AFTER_PADDING_ID = {"roberta", "camembert", "xlm-roberta"}


@dataclass(frozen=True)
class _Layer:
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


class Bert(Stack):
    settings = (
        *("hidden_act", "hidden_dropout_prob", "attention_probs_dropout_prob", "layer_norm_eps"),
        *("type_vocab_size", "embedding_size", "hidden_dim", "activation", "sinusoidal_pos_embds"),
        *("dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"),
    )

    def __init__(self, model: Any, head: Head) -> None:
        super().__init__(model, head)
        base, self._family = model.base_model, model.config.model_type
        if self._family == "distilbert":
            self.layers = [_Layer(*_DISTILBERT_PARTS(layer)) for layer in base.transformer.layer]
        else:
            self.layers = [_Layer(*_BERT_PARTS(layer)) for layer in base.encoder.layer]
        heads = model.config.num_attention_heads
        size = len(self.layers[0].query.weight) // heads
        self.kinds = [AttentionKind(heads, heads, size)] * len(self.layers)

    @property
    def attention_dropout(self) -> float:
        return self.layers[0].attention_dropout.p

    def position_ids(self, batch: Batch) -> np.ndarray:
        if self._family not in _POSITIONS_AFTER_PADDING_ID:
            return super().position_ids(batch)
        # These models number positions from padding_idx + 1, and skip a padding id in the text.
        padding = self.model.base_model.embeddings.padding_idx
        counted = np.concatenate(batch.ids) != padding
        before = np.append(0, counted.cumsum())
        before_row = np.repeat(before[starts_of(batch.lengths)], batch.lengths)
        return (before[1:] - before_row) * counted + padding

    def embed(self, context: Context) -> torch.Tensor:
        base, batch = self.model.base_model, context.batch
        inputs = {"input_ids": batch.ids[None], "position_ids": batch.position_ids[None]}
        if hasattr(base.embeddings, "token_type_embeddings"):
            type_ids = torch.zeros_like(batch.ids) if batch.type_ids is None else batch.type_ids
            inputs["token_type_ids"] = type_ids[None]
        hidden = base.embeddings(**inputs).squeeze(0)
        return base.embeddings_project(hidden) if hasattr(base, "embeddings_project") else hidden

    def block(self, number: int, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        layer, kind = self.layers[number], self.kinds[number]
        if self._needs_one_query_a_row(number, context):
            tokens, (hidden,) = hidden, self._only_outputs(number, context, hidden)
            query = layer.query(hidden).unflatten(1, (kind.heads, -1))
            attended = _attend_from_one_query(layer, query, tokens, context)
        else:
            inputs = hidden.to(context.batch.dtype)
            projected = project(inputs, (layer.query, layer.key, layer.value))
            query, key, value = (part.unflatten(1, (kind.heads, -1)) for part in projected)
            dropout = layer.attention_dropout.p * layer.attention_dropout.training
            attended = context.attend(query, key, value, kind, dropout)
            hidden, attended = self._only_outputs(number, context, hidden, attended)
        output = layer.attention_output(attended)
        if layer.attention_output_dropout:
            output = layer.attention_output_dropout(output)
        hidden = layer.attention_norm(hidden + output)
        output = layer.down_projection(layer.activation(layer.up_projection(hidden)))
        return layer.output_norm(hidden + layer.output_dropout(output))

    def _needs_one_query_a_row(self, number: int, context: Context) -> bool:
        """A classifier's last layer. The shortcut reads the key and value matrices directly."""
        layer = self.layers[number]
        return (
            layer is self.layers[-1]
            and self.head_spec.type == "SequenceClassification"
            and isinstance(context.batch.layout, Groups)
            and all(map(is_plain_linear, (layer.key, layer.value)))
        )

    def head(self, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        model = self.model
        match self.head_spec.type, self._family:
            case "Embedding", _:
                return hidden
            case "TokenClassification", _:
                return model.classifier(model.dropout(hidden))
            case "QuestionAnswering", "distilbert":
                return model.qa_outputs(model.dropout(hidden))
            case "QuestionAnswering", _:
                return model.qa_outputs(hidden)
            case "MaskedLM", "bert":
                return model.cls.predictions.transform(hidden)
            case "MaskedLM", "distilbert":
                return model.vocab_layer_norm(model.activation(model.vocab_transform(hidden)))
            case "MaskedLM", "electra":
                return model.generator_predictions(hidden)
            case "MaskedLM", _:
                return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden)))
            case _, "bert":
                return model.classifier(model.dropout(model.bert.pooler(hidden.unsqueeze(1))))
            case _, "distilbert":
                return model.classifier(model.dropout(model.pre_classifier(hidden).relu()))
            case _:
                return model.classifier(hidden.unsqueeze(1))


def _attend_from_one_query(
    layer: _Layer, query: torch.Tensor, tokens: torch.Tensor, context: Context
) -> torch.Tensor:
    weights, dtype = (layer.key.weight, layer.value.weight, layer.value.bias), context.batch.dtype
    attend, dropout = context.attend.from_one_query, layer.attention_dropout
    if not device_of(query.device).products(dtype).compiles_kernels:
        return attend(query, tokens.to(dtype), *weights, dropout)
    # These products are small, and come in too many shapes for a kernel each.
    with torch.autocast(query.device.type, enabled=False):
        return attend(query.float(), tokens.float(), *weights, dropout)
