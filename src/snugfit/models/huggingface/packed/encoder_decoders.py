"""T5 and BART. Each has two stacks, and the decoder's context has the encoder's output."""

from typing import Any

import torch

from snugfit.models.dropout import dropout
from snugfit.models.head import Head
from snugfit.models.huggingface.packed.stack import Context, Stack
from snugfit.models.huggingface.packed.varlen import AttentionKind


def _by_head(kind: AttentionKind, *projected: torch.Tensor) -> list[torch.Tensor]:
    return [part.unflatten(1, (kind.heads, -1)) for part in projected]


def cross(kind: AttentionKind) -> AttentionKind:
    """Of the attention to the encoder, in a decoder's layer of this kind."""
    return kind._replace(causal=False, cross=True)


class T5Encoder(Stack):
    side, needs_groups = "encoder", True
    settings = (
        *("d_kv", "d_ff", "num_decoder_layers", "dense_act_fn", "is_gated_act", "dropout_rate"),
        *("relative_attention_num_buckets", "relative_attention_max_distance"),
        *("layer_norm_epsilon", "initializer_factor", "scale_decoder_outputs"),
        "decoder_start_token_id",
    )

    def __init__(self, model: Any, head: Head) -> None:
        super().__init__(model, head)
        self._stock, config = getattr(model, self.side), model.config
        self.layers = self._stock.block
        kind = AttentionKind(
            config.num_heads, config.num_heads, config.d_kv, self.side == "decoder"
        )
        self.kinds = [kind] * len(self.layers)

    @property
    def attention_dropout(self) -> float:
        return self.layers[0].layer[0].SelfAttention.dropout

    def embed(self, context: Context) -> torch.Tensor:
        batch, first = context.batch, self.layers[0].layer[0].SelfAttention
        assert batch.layout
        bias = first.compute_bias(batch.layout.longest, batch.layout.longest)[0]
        context.positional = bias.to(batch.dtype).contiguous()
        return self._stock.dropout(self._stock.embed_tokens(batch.ids))

    def block(self, number: int, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        def attend(
            module: Any, kind: AttentionKind, tokens: torch.Tensor, keys: torch.Tensor, **how: Any
        ) -> torch.Tensor:
            query, key, value = _by_head(kind, module.q(tokens), module.k(keys), module.v(keys))
            rate = module.dropout * module.training
            return module.o(context.attend(query, key, value, kind, rate, scale=1.0, **how))

        kind, (layer, *_, feed_forward) = self.kinds[number], self.layers[number].layer
        tokens = layer.layer_norm(hidden).to(context.batch.dtype)
        output = attend(layer.SelfAttention, kind, tokens, tokens, bias=context.positional)
        hidden = hidden + layer.dropout(output)
        if context.source:
            layer, (keys, source) = self.layers[number].layer[1], context.source
            tokens = layer.layer_norm(hidden).to(context.batch.dtype)
            output = attend(layer.EncDecAttention, cross(kind), tokens, keys, source=source)
            hidden = hidden + layer.dropout(output)
        return feed_forward(hidden)

    def head(self, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        return self._stock.dropout(self._stock.final_layer_norm(hidden))


class T5Decoder(T5Encoder):
    side = "decoder"

    def head(self, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        hidden = super().head(hidden, context)
        is_scaled = getattr(self.model.config, "scale_decoder_outputs", False)
        return hidden * self.model.model_dim**-0.5 if is_scaled else hidden


class BartEncoder(Stack):
    side = "encoder"
    settings = (
        *("decoder_layers", "decoder_attention_heads", "encoder_ffn_dim", "decoder_ffn_dim"),
        *("dropout", "attention_dropout", "activation_dropout", "activation_function"),
        *("encoder_layerdrop", "decoder_layerdrop", "scale_embedding", "decoder_start_token_id"),
    )

    def __init__(self, model: Any, head: Head) -> None:
        super().__init__(model, head)
        self._stock = getattr(model.model, self.side)
        self.layers = self._stock.layers
        heads, size = self.layers[0].self_attn.num_heads, self.layers[0].self_attn.head_dim
        self.kinds = [AttentionKind(heads, heads, size, self.side == "decoder")] * len(self.layers)

    @property
    def attention_dropout(self) -> float:
        return self.layers[0].self_attn.dropout

    def embed(self, context: Context) -> torch.Tensor:
        stock, batch = self._stock, context.batch
        positions = stock.embed_positions(batch.ids[None], position_ids=batch.position_ids)[0]
        hidden = stock.layernorm_embedding(stock.embed_tokens(batch.ids) + positions)
        return dropout(hidden, stock.dropout, stock.training)

    def block(self, number: int, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        def attend(
            module: Any, kind: AttentionKind, tokens: torch.Tensor, keys: torch.Tensor, **how: Any
        ) -> torch.Tensor:
            projected = module.q_proj(tokens), module.k_proj(keys), module.v_proj(keys)
            (query, key, value), rate = _by_head(kind, *projected), module.dropout * module.training
            output = module.out_proj(context.attend(query, key, value, kind, rate, **how))
            return dropout(output, layer.dropout, layer.training)

        layer, kind, dtype = self.layers[number], self.kinds[number], context.batch.dtype
        if layer.training and self._stock.layerdrop and torch.rand([]) < self._stock.layerdrop:
            return hidden
        tokens = hidden.to(dtype)
        hidden = layer.self_attn_layer_norm(hidden + attend(layer.self_attn, kind, tokens, tokens))
        if context.source:
            keys, source = context.source
            output = attend(layer.encoder_attn, cross(kind), hidden.to(dtype), keys, source=source)
            hidden = layer.encoder_attn_layer_norm(hidden + output)
        inner = layer.activation_fn(layer.fc1(hidden))
        output = layer.fc2(dropout(inner, layer.activation_dropout, layer.training))
        return layer.final_layer_norm(hidden + dropout(output, layer.dropout, layer.training))

    def head(self, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        return hidden


class BartDecoder(BartEncoder):
    side = "decoder"
