"""The packed forward of GPT-2, and of Llama and its relatives, over the stock models' layers."""

from typing import Any

import torch
import torch.nn.functional as F

from snugfit.models.head import Head
from snugfit.models.huggingface.attention import Rotation, attend, rotate
from snugfit.models.huggingface.packing import PackedBatch
from snugfit.models.projections import project


def forward(model: Any, batch: PackedBatch, head: Head) -> torch.Tensor:
    positions = batch.output_positions
    if positions is None:
        # A stock classifier reads the last token that is not the padding one.
        positions = batch.last_tokens_other_than(model.config.pad_token_id)
    encode = _gpt2 if model.config.model_type == "gpt2" else _llama
    hidden = encode(model.base_model, batch, positions)
    if head.is_lm or head.type == "Embedding":
        return hidden
    output = model.score if hasattr(model, "score") else model.classifier
    return output(model.dropout(hidden) if head.per_token else hidden)


def _gpt2(base: Any, batch: PackedBatch, positions: torch.Tensor) -> torch.Tensor:
    hidden = base.drop(base.wte(batch.ids) + base.wpe(batch.position_ids))
    for block in base.h:
        keep = positions if block is base.h[-1] else None
        hidden = batch.run_layer(_gpt2_layer, block, hidden, batch, keep)
    return base.ln_f(hidden)


def _gpt2_layer(
    block: Any, hidden: torch.Tensor, batch: PackedBatch, positions: torch.Tensor | None
) -> torch.Tensor:
    attention, mlp = block.attn, block.mlp
    projected = attention.c_attn(block.ln_1(hidden)).unflatten(1, (3, -1, attention.head_dim))
    dropout = attention.attn_dropout.p if attention.training else 0.0
    query, key, value = projected.unbind(1)
    attended = attend(query, key, value, batch, dropout=dropout, causal=True)
    if positions is not None:
        hidden, attended = hidden.index_select(0, positions), attended.index_select(0, positions)
    hidden = hidden + attention.resid_dropout(attention.c_proj(attended))
    intermediate = mlp.c_fc(block.ln_2(hidden))
    # transformers computes this same formula in eight separate operations.
    is_tanh_gelu = attention.config.activation_function == "gelu_new"
    intermediate = (
        F.gelu(intermediate, approximate="tanh") if is_tanh_gelu else mlp.act(intermediate)
    )
    return hidden + mlp.dropout(mlp.c_proj(intermediate))


def _llama(base: Any, batch: PackedBatch, positions: torch.Tensor) -> torch.Tensor:
    hidden = base.embed_tokens(batch.ids)
    rotation = base.rotary_emb(hidden, batch.position_ids[None])
    for layer in base.layers:
        keep = positions if layer is base.layers[-1] else None
        hidden = batch.run_layer(_llama_layer, layer, hidden, batch, rotation, keep)
    return base.norm(hidden)


def _llama_layer(
    layer: Any,
    hidden: torch.Tensor,
    batch: PackedBatch,
    rotation: Rotation,
    positions: torch.Tensor | None,
) -> torch.Tensor:
    attention, config = layer.self_attn, layer.self_attn.config
    tokens = layer.input_layernorm(hidden).to(batch.dtype)
    projected = project(tokens, (attention.q_proj, attention.k_proj, attention.v_proj))
    query, key, value = (part.unflatten(1, (-1, attention.head_dim)) for part in projected)
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query).to(batch.dtype), attention.k_norm(key).to(batch.dtype)
    query, key = rotate(query, rotation), rotate(key, rotation)
    if (repeats := attention.num_key_value_groups) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    sliding = getattr(config if config.model_type == "mistral" else attention, "sliding_window", 0)
    attended = attend(
        *(query, key, value, batch),
        dropout=attention.attention_dropout if attention.training else 0.0,
        causal=True,
        window=sliding - 1 if sliding else None,
    )
    if positions is not None:
        hidden, attended = hidden.index_select(0, positions), attended.index_select(0, positions)
    hidden = hidden + attention.o_proj(attended)
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))
