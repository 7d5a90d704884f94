"""Attention within each row of a packed micro-batch."""

from typing import Any

import torch
import torch.nn.functional as F

from snugfit.engine.devices import device_of
from snugfit.models.huggingface.packed import varlen
from snugfit.models.huggingface.packed.batch import Groups, PackedBatch, Varlen
from snugfit.models.huggingface.packed.cpu_attention import AttentionWithDropout, Scoring
from snugfit.models.huggingface.packed.varlen import AttentionKind, repeat_keys


class _Pad(torch.autograd.Function):
    """Padding gets no gradient, so backward only has to pick the real tokens out again."""

    @staticmethod
    def forward(ctx: Any, tokens: torch.Tensor, layout: Groups) -> torch.Tensor:
        assert layout.to_padded is not None
        ctx.to_packed = layout.to_packed
        return tokens.index_select(0, layout.to_padded)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.index_select(0, ctx.to_packed), None


def pad(tokens: torch.Tensor, layout: Groups) -> list[torch.Tensor]:
    """[tokens, heads, size] to [rows, heads, width, size] for each group."""
    if layout.to_padded is not None:
        tokens = _Pad.apply(tokens, layout)
    sizes = [group.rows * group.width for group in layout.groups]
    parts = tokens.split(sizes) if len(sizes) > 1 else [tokens]
    return [
        part.unflatten(0, (group.rows, group.width)).transpose(1, 2)
        for group, part in zip(layout.groups, parts, strict=True)
    ]


def unpad(groups: list[torch.Tensor], layout: Groups) -> torch.Tensor:
    """The reverse of `pad`, but to [tokens, heads × size]."""
    parts = [group.transpose(1, 2).flatten(2).flatten(0, 1) for group in groups]
    tokens = torch.cat(parts) if len(parts) > 1 else parts[0]
    return tokens if layout.to_packed is None else tokens.index_select(0, layout.to_packed)


class Attention:
    """For one pass over one micro-batch, whose layers share its masks."""

    def __init__(self, batch: PackedBatch) -> None:
        self._batch, self._layout = batch, batch.layout
        self._masks: dict[tuple[int, int | None, bool], torch.Tensor] = {}

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kind: AttentionKind,
        dropout: float,
        *,
        source: "Attention | None" = None,
        bias: torch.Tensor | None = None,
        scale: float | None = None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """[tokens, heads, size] each, to [tokens, heads × size].

        In cross-attention, the keys and values lie as the rows of `source` do. A `bias` of [heads,
        width, width] is added to every row's scores. `sinks` are one more score for each head, of a
        key with no value. These two and `scale` need rows in Groups.
        """
        shared, source = self._batch.shared, source or self
        if shared:
            query, key, value = (part.index_select(0, shared[0]) for part in (query, key, value))
        query, key, value = (part.to(self._batch.dtype) for part in (query, key, value))
        if isinstance(rows := self._layout, Varlen):
            assert isinstance(source._layout, Varlen) and bias is None and scale is None
            output = varlen.attend(query, key, value, rows, source._layout, kind, dropout)
        elif kind.softcap or sinks is not None:
            output = self._by_scores(query, key, value, kind, dropout, sinks)
        else:
            key, value = repeat_keys(key, kind), repeat_keys(value, kind)
            output = self._in_groups(query, key, value, kind, dropout, source, bias, scale)
        return output.flatten(1).index_select(0, shared[1]) if shared else output.flatten(1)

    def _in_groups(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kind: AttentionKind,
        dropout: float,
        source: "Attention",
        bias: torch.Tensor | None,
        scale: float | None,
    ) -> torch.Tensor:
        rows, key_rows, window = self._groups, source._groups, kind.window
        windows = [None if window is None or window >= g.width else window for g in rows.groups]
        if dropout and rows.by_head:
            masks = [source._mask(*numbered, kind.causal) for numbered in enumerate(windows)]
            scoring = Scoring(rows, key_rows, masks, scale or kind.size**-0.5)
            return AttentionWithDropout.apply(query, key, value, bias, scoring, dropout)
        outputs, products = [], device_of(query.device).products(query.dtype)
        padded = zip(pad(query, rows), pad(key, key_rows), pad(value, key_rows), strict=True)
        for number, (q, k, v) in enumerate(padded):
            is_causal = kind.causal and windows[number] is None and bias is None
            mask = None if is_causal else source._mask(number, windows[number], kind.causal)
            if bias is not None:
                cut = bias[None, :, : q.shape[2], : q.shape[2]]
                mask = (cut.contiguous() if mask is None else cut + mask).to(q.dtype)
            options = {"attn_mask": mask, "dropout_p": dropout, "is_causal": is_causal}
            outputs.append(products.attention(q, k, v, **options, scale=scale))
        return unpad(outputs, rows)

    def _by_scores(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kind: AttentionKind,
        dropout: float,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """With all of a group's scores at once, for what no fused kernel does."""
        rows, outputs = self._groups, []
        parts = query * kind.size**-0.5, repeat_keys(key, kind), repeat_keys(value, kind)
        for number, (q, k, v) in enumerate(zip(*(pad(part, rows) for part in parts), strict=True)):
            scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32))
            if kind.softcap:
                scores = (scores / kind.softcap).tanh() * kind.softcap
            if (mask := self._mask(number, kind.window, kind.causal)) is not None:
                scores = scores + mask
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
            weights = F.dropout(scores.softmax(-1)[..., : k.shape[2]], dropout)
            outputs.append(weights.to(v.dtype) @ v)
        return unpad(outputs, rows)

    @property
    def _groups(self) -> Groups:
        assert isinstance(self._layout, Groups)
        return self._layout

    def _mask(
        self, number: int, window: int | None = None, causal: bool = False
    ) -> torch.Tensor | None:
        """What to add to a group's scores, as [rows or 1, 1, queries or 1, keys]."""
        group, key, dtype = self._groups.groups[number], (number, window, causal), self._batch.dtype
        if window is None and not causal and group.lengths is None:
            return None
        if key not in self._masks:
            keys = torch.arange(group.width, device=self._batch.ids.device)
            queries = keys[None, None, :, None]
            ends = group.width if group.lengths is None else group.lengths[:, None, None, None]
            # Padding comes last, so a causal mask hides it from every real token.
            masked = keys > queries if causal else keys >= ends
            if window is not None:
                masked = masked | (keys > queries + window) | (keys < queries - window)
            # Not -inf: a padded query may see no key at all, and must not become NaN.
            lowest = torch.finfo(dtype).min / 2
            self._masks[key] = torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, lowest)
        return self._masks[key]

    def from_one_query(
        self,
        query: torch.Tensor,
        hidden: torch.Tensor,
        key_matrix: torch.Tensor,
        value_matrix: torch.Tensor,
        value_bias: torch.Tensor,
        dropout: Any,
    ) -> torch.Tensor:
        """For one query a row, [rows, heads, size], without computing keys or values.

        q·(Kx) = (qK)·x and Σp(Vx) = V(Σpx). So K and V multiply one vector for each head, and not
        every token. The key's bias adds the same to all of a query's scores, so softmax cancels it.
        """
        (_, heads, size), rows = query.shape, self._groups
        keys, values = (matrix.view(heads, size, -1) for matrix in (key_matrix, value_matrix))
        projected = torch.einsum("rhs,hsw->rhw", query * size**-0.5, keys)
        by_group = projected.unsqueeze(1).split([group.rows for group in rows.groups])
        weighted_sums, totals = [], []
        for number, tokens in enumerate(pad(hidden[:, None], rows)):
            scores, mask = by_group[number] @ tokens.mT, self._mask(number)
            probabilities = (scores if mask is None else scores + mask).softmax(-1)
            probabilities = dropout(probabilities).to(tokens.dtype)
            weighted_sums.append((probabilities @ tokens).squeeze(1))
            totals.append(probabilities.sum(-1).flatten(1))
        output = torch.einsum("rhw,hsw->rhs", torch.cat(weighted_sums), values)
        return (output + torch.cat(totals)[..., None] * value_bias.view(heads, size)).flatten(1)
