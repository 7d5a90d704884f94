"""The packed forwards of T5 and of BART, over the stock models' own layers.

Each returns the input of the LM head, for every token of the targets.
"""

from typing import Any

import torch

from snugfit.models.dropout import dropout
from snugfit.models.huggingface.attention import attend
from snugfit.models.huggingface.packing import PackedBatch

Encoded = tuple[torch.Tensor, PackedBatch]
"""The encoder's output, and its rows."""


def t5(model: Any, sources: PackedBatch, targets: PackedBatch) -> torch.Tensor:
    encoded = _t5_stack(model.encoder, sources, None).to(sources.dtype)
    hidden = _t5_stack(model.decoder, targets, (encoded, sources))
    is_scaled = getattr(model.config, "scale_decoder_outputs", False)
    return hidden * model.model_dim**-0.5 if is_scaled else hidden


def _t5_stack(stack: Any, batch: PackedBatch, encoded: Encoded | None) -> torch.Tensor:
    first = stack.block[0].layer[0].SelfAttention
    bias = first.compute_bias(batch.width, batch.width)[0].to(batch.dtype).contiguous()
    hidden = stack.dropout(stack.embed_tokens(batch.ids))
    for block in stack.block:
        hidden = batch.run_layer(_t5_block, block, hidden, batch, bias, encoded)
    return stack.dropout(stack.final_layer_norm(hidden))


def _t5_block(
    block: Any,
    hidden: torch.Tensor,
    batch: PackedBatch,
    bias: torch.Tensor,
    encoded: Encoded | None,
) -> torch.Tensor:
    def attention(own: Any, queries: torch.Tensor, keys: torch.Tensor, **how: Any) -> torch.Tensor:
        query, key, value = (
            part.unflatten(1, (own.n_heads, -1))
            for part in (own.q(queries), own.k(keys), own.v(keys))
        )
        rate = own.dropout if own.training else 0.0
        return own.o(attend(query, key, value, batch, dropout=rate, scale=1.0, **how))

    layer = block.layer[0]
    tokens = layer.layer_norm(hidden).to(batch.dtype)
    output = attention(layer.SelfAttention, tokens, tokens, bias=bias, causal=block.is_decoder)
    hidden = hidden + layer.dropout(output)
    if encoded:
        layer, (keys, key_batch) = block.layer[1], encoded
        tokens = layer.layer_norm(hidden).to(batch.dtype)
        output = attention(layer.EncDecAttention, tokens, keys, key_batch=key_batch)
        hidden = hidden + layer.dropout(output)
    return block.layer[-1](hidden)


def bart(model: Any, sources: PackedBatch, targets: PackedBatch) -> torch.Tensor:
    encoded = _bart_stack(model.model.encoder, sources, None).to(sources.dtype)
    return _bart_stack(model.model.decoder, targets, (encoded, sources))


def _bart_stack(stack: Any, batch: PackedBatch, encoded: Encoded | None) -> torch.Tensor:
    positions = stack.embed_positions(batch.ids[None], position_ids=batch.position_ids)[0]
    hidden = stack.layernorm_embedding(stack.embed_tokens(batch.ids) + positions)
    hidden = dropout(hidden, stack.dropout, stack.training)
    for layer in stack.layers:
        if not (stack.training and stack.layerdrop and torch.rand([]) < stack.layerdrop):
            hidden = batch.run_layer(_bart_layer, layer, hidden, batch, encoded)
    return hidden


def _bart_layer(
    layer: Any, hidden: torch.Tensor, batch: PackedBatch, encoded: Encoded | None
) -> torch.Tensor:
    def attention(own: Any, queries: torch.Tensor, keys: torch.Tensor, **how: Any) -> torch.Tensor:
        query, key, value = (
            part.unflatten(1, (own.num_heads, -1))
            for part in (own.q_proj(queries), own.k_proj(keys), own.v_proj(keys))
        )
        rate = own.dropout if own.training else 0.0
        output = own.out_proj(attend(query, key, value, batch, dropout=rate, **how))
        return dropout(output, layer.dropout, layer.training)

    tokens = hidden.to(batch.dtype)
    output = attention(layer.self_attn, tokens, tokens, causal=encoded is not None)
    hidden = layer.self_attn_layer_norm(hidden + output)
    if encoded:
        keys, key_batch = encoded
        output = attention(layer.encoder_attn, hidden.to(batch.dtype), keys, key_batch=key_batch)
        hidden = layer.encoder_attn_layer_norm(hidden + output)
    inner = dropout(
        layer.activation_fn(layer.fc1(hidden)), layer.activation_dropout, layer.training
    )
    return layer.final_layer_norm(hidden + dropout(layer.fc2(inner), layer.dropout, layer.training))
