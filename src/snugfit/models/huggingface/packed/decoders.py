"""GPT-2, and Llama and its relatives."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batch import Batch
from snugfit.models.head import Head
from snugfit.models.huggingface.packed.batch import starts_of
from snugfit.models.huggingface.packed.stack import Context, Stack
from snugfit.models.huggingface.packed.varlen import AttentionKind
from snugfit.models.projections import project


class _Decoder(Stack):
    def pooled_tokens(self, batch: Batch) -> np.ndarray:
        """A stock classifier reads the last token that is not padding, or else the first."""
        padding = self.model.config.pad_token_id
        last = [np.flatnonzero(ids != padding).max(initial=0) for ids in batch.ids]
        return starts_of(batch.lengths) + last

    def _task_head(self, hidden: torch.Tensor) -> torch.Tensor:
        model, head = self.model, self.head_spec
        if head.is_lm or head.type == "Embedding":
            return hidden
        output = model.score if hasattr(model, "score") else model.classifier
        return output(model.dropout(hidden) if head.per_token else hidden)


class Gpt2(_Decoder):
    settings = (
        *("n_inner", "activation_function", "layer_norm_epsilon", "reorder_and_upcast_attn"),
        *("attn_pdrop", "embd_pdrop", "resid_pdrop", "is_causal"),
    )

    def __init__(self, model: Any, head: Head) -> None:
        super().__init__(model, head)
        self.layers = model.base_model.h
        heads, size = self.layers[0].attn.num_heads, self.layers[0].attn.head_dim
        self.kinds = [AttentionKind(heads, heads, size, causal=True)] * len(self.layers)

    @property
    def attention_dropout(self) -> float:
        return self.layers[0].attn.attn_dropout.p

    def last_product(self, number: int) -> torch.nn.Module:
        return self.layers[number].mlp.c_proj

    def embed(self, context: Context) -> torch.Tensor:
        base, batch = self.model.base_model, context.batch
        return base.drop(base.wte(batch.ids) + base.wpe(batch.position_ids))

    def block(self, number: int, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        layer, kind = self.layers[number], self.kinds[number]
        attention, mlp = layer.attn, layer.mlp
        projected = attention.c_attn(layer.ln_1(hidden)).unflatten(1, (3, -1, kind.size))
        query, key, value = projected.unbind(1)
        dropout = attention.attn_dropout.p * attention.training
        attended = context.attend(query, key, value, kind, dropout)
        hidden, attended = self._only_outputs(number, context, hidden, attended)
        hidden = hidden + attention.resid_dropout(attention.c_proj(attended))
        inner = mlp.c_fc(layer.ln_2(hidden))
        # transformers computes this same formula in eight separate operations.
        is_tanh_gelu = attention.config.activation_function == "gelu_new"
        inner = F.gelu(inner, approximate="tanh") if is_tanh_gelu else mlp.act(inner)
        return hidden + mlp.dropout(mlp.c_proj(inner))

    def head(self, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        return self._task_head(self.model.base_model.ln_f(hidden))


class Llama(_Decoder):
    settings = (
        *("num_key_value_heads", "head_dim", "layer_types", "sliding_window", "rope_parameters"),
        *("hidden_act", "rms_norm_eps", "attention_bias", "mlp_bias", "token_classification_bias"),
        *("attention_dropout", "is_causal"),
    )

    def __init__(self, model: Any, head: Head) -> None:
        super().__init__(model, head)
        self.layers = model.base_model.layers
        self.kinds = [self._kind_of(layer.self_attn) for layer in self.layers]

    def _kind_of(self, attention: Any) -> AttentionKind:
        config = attention.config
        holder = config if config.model_type == "mistral" else attention
        sliding = getattr(holder, "sliding_window", None)
        heads = config.num_attention_heads, config.num_key_value_heads, attention.head_dim
        return AttentionKind(*heads, True, sliding - 1 if sliding else None)

    @property
    def attention_dropout(self) -> float:
        return self.layers[0].self_attn.attention_dropout

    def embed(self, context: Context) -> torch.Tensor:
        return self.model.base_model.embed_tokens(context.batch.ids)

    def add_positions(self, hidden: torch.Tensor, context: Context) -> None:
        rotary = self.model.base_model.rotary_emb
        context.positional = rotary(hidden, context.batch.position_ids[None])

    def last_product(self, number: int) -> torch.nn.Module:
        return self.layers[number].mlp.down_proj

    def block(self, number: int, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        layer, kind, kernels = self.layers[number], self.kinds[number], context.kernels
        attention, mlp = layer.self_attn, layer.mlp
        tokens = _norm(layer.input_layernorm, hidden, context)
        projected = project(tokens, (attention.q_proj, attention.k_proj, attention.v_proj))
        query, key, value = (part.unflatten(1, (-1, kind.size)) for part in projected)
        if hasattr(attention, "q_norm"):
            query = _norm(attention.q_norm, query, context)
            key = _norm(attention.k_norm, key, context)
        query, key = kernels.rotate(query, key, *context.positional)
        dropout = attention.attention_dropout * attention.training
        attended = context.attend(query, key, value, kind, dropout)
        hidden, attended = self._only_outputs(number, context, hidden, attended)
        hidden = hidden + attention.o_proj(attended)
        tokens = _norm(layer.post_attention_layernorm, hidden, context)
        if attention.config.hidden_act != "silu":
            return hidden + mlp(tokens)
        return hidden + mlp.down_proj(kernels.swiglu(mlp.gate_proj(tokens), mlp.up_proj(tokens)))

    def head(self, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        return self._task_head(self.model.base_model.norm(hidden))


def _norm(norm: Any, hidden: torch.Tensor, context: Context) -> torch.Tensor:
    return context.kernels.rms_norm(hidden, norm.weight, norm.variance_epsilon)
