"""A micro-batch's rows laid end to end. Only attention pads them, in groups of similar length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from snugfit.data.batch import Batch
from snugfit.data.encoders.tokenizer import common_prefix_length
from snugfit.engine import onednn
from snugfit.engine.tensors import to_device

# The attention scores of one group and head. More would not fit the CPU's cache, and would make
# blocks that are too large for glibc to reuse.
_MAX_CPU_SCORES = 2**17
# On a GPU, another group means about 15 more launches in each layer. Copying this many tokens of
# padding takes about as long, and so does computing this many scores for them.
_GPU_PADDING_TOKENS, _GPU_PADDING_SCORES = 2048, 2**18


@dataclass(frozen=True)
class Group:
    """Neighbouring rows that attention pads to one width."""

    lengths: np.ndarray
    width: int

    @property
    def rows(self) -> int:
        return len(self.lengths)


class ByHead(NamedTuple):
    """Indices that convert between the packed [tokens, heads] and padded [heads, rows, width]."""

    to_padded: torch.Tensor
    to_packed: torch.Tensor
    padding: torch.Tensor


def group_starts(lengths: np.ndarray, device: torch.device) -> list[int]:
    """The rows, other than the first, that start a group."""
    starts, max_scores = [0], _MAX_CPU_SCORES if device.type == "cpu" else np.inf
    shortest = width = tokens = int(lengths[0])
    for row, length in enumerate(lengths[1:].tolist(), start=1):
        shortest, width, rows = min(shortest, length), max(width, length), row - starts[-1] + 1
        tokens += length
        if device.type != "cpu" and _is_cheaper_than_a_group(rows * width - tokens, tokens, width):
            continue
        if width - shortest > max(8, width // 5) or rows * width**2 > max_scores:
            starts.append(row)
            shortest = width = tokens = length
    return starts[1:]


def _is_cheaper_than_a_group(padding: int, tokens: int, width: int) -> bool:
    """The plan does not count this padding, so it is also limited in proportion to the tokens.

    A tight budget has little of it: there a batch is split, and each part has similar lengths.
    """
    return padding <= min(2 * tokens, _GPU_PADDING_TOKENS, _GPU_PADDING_SCORES // width)


class _Pad(torch.autograd.Function):
    """Padding gets no gradient, so backward only has to pick the real tokens out again."""

    @staticmethod
    def forward(
        ctx: Any, tokens: torch.Tensor, to_padded: torch.Tensor, to_packed: torch.Tensor
    ) -> torch.Tensor:
        ctx.to_packed = to_packed
        return tokens.index_select(0, to_padded)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient.index_select(0, ctx.to_packed), None, None


def _without_shared_prefixes(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that must be computed, and for every token which of those stands for it.

    A causal model computes the same for a prompt whichever answer follows it. Only such a model
    gets rows of several sequences.
    """
    sources, start = np.arange(batch.lengths.sum()), 0
    for row, (place,) in enumerate(batch.extras.get("place", ())):
        if place:
            earlier = batch.ids[row - 1]
            shared = common_prefix_length(earlier.tolist(), batch.ids[row].tolist())
            sources[start : start + shared] = sources[start - len(earlier) :][:shared]
        start += len(batch.ids[row])
    computed = np.flatnonzero(sources == np.arange(len(sources)))
    return computed, computed.searchsorted(sources)


class PackedBatch:
    def __init__(
        self,
        batch: Batch,
        device: torch.device,
        dtype: torch.dtype,
        checkpointing: bool,
        per_token: bool,
        groups_from: list[int] | None = None,
    ) -> None:
        """`dtype` is that of matrix products. Rows that are sorted by length make fewest groups.

        The two sides of cross-attention need the same groups, and so the same `groups_from`.
        """
        self.device, self.dtype, self._checkpointing = device, dtype, checkpointing
        self._batch, lengths = batch, batch.lengths
        starts = np.cumsum(lengths) - lengths
        position_ids = np.arange(lengths.sum()) - np.repeat(starts, lengths)
        computed, computed_as = _without_shared_prefixes(batch)
        self.shared: tuple[torch.Tensor, torch.Tensor] | None = None
        """If some tokens are left out as copies: the indices that put them back for attention,
        and those that leave them out again."""
        if len(computed) < len(computed_as):
            self.shared = self._tensor(computed_as), self._tensor(computed)
        self.ids = self._tensor(np.concatenate(batch.ids)[computed])
        self.type_ids = self._tensor(np.concatenate(batch.type_ids)) if batch.type_ids else None
        self.lengths, self.starts = self._tensor(lengths), self._tensor(starts)
        self.cu_seqlens = to_device(device, np.append(starts, lengths.sum()), torch.int32)
        self.position_ids = self._tensor(position_ids[computed])
        self.output_positions: torch.Tensor | None = None
        """The tokens that need an output. None if there is one output a row."""
        if per_token:
            outputs = np.concatenate(list(map(np.add, starts, batch.positions)))
            self.output_positions = self._tensor(computed_as[outputs])
        self.row_of_token = self._tensor(np.repeat(np.arange(len(lengths)), lengths))
        width_of = onednn.rounded_width if onednn.is_half_on_cpu(device, dtype) else int
        parts = np.split(
            lengths, group_starts(lengths, device) if groups_from is None else groups_from
        )
        self.groups = [Group(part, width_of(int(part.max()))) for part in parts]
        self.width = max(group.width for group in self.groups)
        self._masks: dict[tuple[int, int | None, bool], torch.Tensor] = {}
        self._by_head: dict[int, ByHead] = {}

        widths = np.concatenate([np.full(group.rows, group.width) for group in self.groups])
        self._to_packed: torch.Tensor | None = None
        if widths.sum() > lengths.sum():
            real = np.repeat(np.cumsum(widths) - widths, lengths) + position_ids
            # Padding repeats token 0. It is masked as a key and dropped as a query.
            source = np.zeros(widths.sum(), dtype=np.int64)
            source[real] = np.arange(len(real))
            self._to_packed, self._to_padded = self._tensor(real), self._tensor(source)

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return to_device(self.device, values)

    def last_tokens_other_than(self, unwanted_id: int) -> torch.Tensor:
        """Each row's last such token, or else its first."""
        lengths = self._batch.lengths
        last = [np.flatnonzero(ids != unwanted_id).max(initial=0) for ids in self._batch.ids]
        return self._tensor(np.cumsum(lengths) - lengths + last)

    def pad(self, tokens: torch.Tensor) -> list[torch.Tensor]:
        """[tokens, heads, size] to [rows, heads, width, size] for each group."""
        if self._to_packed is not None:
            tokens = _Pad.apply(tokens, self._to_padded, self._to_packed)
        sizes = [group.rows * group.width for group in self.groups]
        parts = tokens.split(sizes) if len(sizes) > 1 else [tokens]
        return [
            part.unflatten(0, (group.rows, group.width)).transpose(1, 2)
            for group, part in zip(self.groups, parts, strict=True)
        ]

    def by_head(self, heads: int) -> ByHead:
        if heads not in self._by_head:
            first, parts = 0, []
            for group in self.groups:
                filled = np.arange(group.width) < group.lengths[:, None]
                tokens = first + filled.cumsum() - 1
                indices = tokens * heads + np.arange(heads)[:, None]
                parts.append(np.where(filled.ravel(), indices, -1).ravel())
                first = tokens[-1] + 1
            source = np.concatenate(parts)
            padding, real = np.split(source.argsort(kind="stable"), [len(source) - first * heads])
            self._by_head[heads] = ByHead(*map(self._tensor, (source.clip(min=0), real, padding)))
        return self._by_head[heads]

    def unpad(self, padded: torch.Tensor) -> torch.Tensor:
        return padded if self._to_packed is None else padded.index_select(0, self._to_packed)

    def mask(
        self, number: int, window: int | None = None, causal: bool = False
    ) -> torch.Tensor | None:
        """What to add to a group's scores, as [rows or 1, 1, queries or 1, keys]."""
        group, key = self.groups[number], (number, window, causal)
        if window is None and not causal and group.lengths.min() == group.width:
            return None
        if key not in self._masks:
            keys = np.arange(group.width, dtype=np.int32)
            queries = keys[None, None, :, None]
            # Padding comes last, so a causal mask hides it from every real token.
            masked = keys > queries if causal else keys >= group.lengths[:, None, None, None]
            if window is not None:
                masked = masked | (keys > queries + window) | (keys < queries - window)
            mask = torch.zeros(masked.shape, dtype=self.dtype, device=self.device)
            # Not -inf: a padded query may see no key at all, and must not become NaN.
            lowest = torch.finfo(self.dtype).min / 2
            self._masks[key] = mask.masked_fill_(to_device(self.device, masked, torch.bool), lowest)
        return self._masks[key]

    def run_layer(self, layer: Callable[..., torch.Tensor], *inputs: Any) -> torch.Tensor:
        """Run a layer, with activation checkpointing if this micro-batch uses it."""
        if self._checkpointing:
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)
