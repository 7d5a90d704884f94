"""ModernBERT."""

from typing import Any

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.models.head import Head
from snugfit.models.huggingface.packed.stack import Context, Stack
from snugfit.models.huggingface.packed.varlen import AttentionKind


class ModernBert(Stack):
    settings = (
        *("layer_types", "rope_parameters", "local_attention", "sliding_window", "head_dim"),
        *("hidden_activation", "norm_eps", "norm_bias", "attention_bias", "mlp_bias"),
        *("attention_dropout", "embedding_dropout", "mlp_dropout", "initializer_cutoff_factor"),
        *("classifier_pooling", "classifier_activation", "classifier_bias", "decoder_bias"),
        *("sparse_prediction", "sparse_pred_ignore_index", "deterministic_flash_attn"),
    )

    def __init__(self, model: Any, head: Head) -> None:
        super().__init__(model, head)
        self.layers, config = model.base_model.layers, model.config
        heads, size = config.num_attention_heads, self.layers[0].attn.head_dim
        windows = {"sliding_attention": config.sliding_window}
        self.kinds = [
            AttentionKind(heads, heads, size, window=windows.get(layer_type))
            for layer_type in config.layer_types
        ]

    @property
    def attention_dropout(self) -> float:
        return self.layers[0].attn.attention_dropout

    def pooled_tokens(self, batch: Batch) -> np.ndarray | None:
        by_mean = self.model.config.classifier_pooling == "mean"
        return None if by_mean else super().pooled_tokens(batch)

    def embed(self, context: Context) -> torch.Tensor:
        return self.model.base_model.embeddings(input_ids=context.batch.ids)

    def add_positions(self, hidden: torch.Tensor, context: Context) -> None:
        base, batch = self.model.base_model, context.batch
        context.positional = {
            layer_type: base.rotary_emb(hidden, batch.position_ids[None], layer_type)
            for layer_type in dict.fromkeys(base.config.layer_types)
        }

    @property
    def trains_pooling(self) -> bool:
        return any(p.requires_grad for p in self.model.base_model.final_norm.parameters())

    def last_product(self, number: int) -> torch.nn.Module:
        return self.layers[number].mlp.Wo

    def block(self, number: int, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        layer, kind = self.layers[number], self.kinds[number]
        attention, rotation = layer.attn, context.positional[self.model.config.layer_types[number]]
        projected = attention.Wqkv(layer.attn_norm(hidden)).unflatten(1, (3, -1, kind.size))
        query, key, value = projected.unbind(1)
        query, key = context.kernels.rotate(query, key, *rotation)
        dropout = attention.attention_dropout * attention.training
        attended = context.attend(query, key, value, kind, dropout)
        hidden, attended = self._only_outputs(number, context, hidden, attended)
        hidden = hidden + attention.out_drop(attention.Wo(attended))
        return hidden + layer.mlp(layer.mlp_norm(hidden))

    def pool(self, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        hidden, batch = self.model.base_model.final_norm(hidden), context.batch
        if batch.outputs is not None:
            return hidden
        sums = hidden.new_zeros(len(batch.lengths), hidden.shape[1])
        # A bucket's dummy rows may be empty.
        return sums.index_add(0, batch.row_of_token, hidden) / batch.lengths.clamp(min=1)[:, None]

    def head(self, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        model = self.model
        if self.head_spec.type == "Embedding":
            return hidden
        hidden = model.head(hidden)
        return hidden if self.head_spec.is_lm else model.classifier(model.drop(hidden))
