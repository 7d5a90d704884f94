"""What the host prepares of a micro-batch whose rows are laid end to end."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.data.encoders.tokenizer import common_prefix_length
from snugfit.engine.transfer import Array

# The attention scores of one group and head. More would not fit the CPU's cache, and would make
# blocks that are too large for glibc to reuse.
_MAX_CPU_SCORES = 2**17
# On a GPU, another group means about 15 more launches in each layer. Copying this many tokens of
# padding takes about as long, and so does computing this many scores for them.
_GPU_PADDING_TOKENS, _GPU_PADDING_SCORES = 2048, 2**18


class Varlen(NamedTuple):
    """Rows as a variable-length attention kernel takes them."""

    kernel: str
    cu_seqlens: Array
    """Where each row starts, and where the last one ends."""
    longest: int
    """No row is longer."""


class Group(NamedTuple):
    """Neighbouring rows that attention pads to one width."""

    rows: int
    width: int
    lengths: Array | None
    """None if no row has padding."""


class ByHead(NamedTuple):
    """Indices that convert between the packed [tokens, heads] and padded [heads, rows, width]."""

    to_padded: Array
    to_packed: Array
    padding: Array


class Groups(NamedTuple):
    """Rows for attention that has no variable-length kernel: padded, in groups of like length."""

    groups: tuple[Group, ...]
    to_padded: Array | None
    """For each place in the groups, its token. None if there is no padding."""
    to_packed: Array | None
    by_head: dict[int, ByHead]
    """By the number of heads. Only a CPU's attention with dropout needs it."""

    @property
    def longest(self) -> int:
        return max(group.width for group in self.groups)


class PackedBatch(NamedTuple):
    ids: Array
    type_ids: Array | None
    position_ids: Array
    outputs: Array | None
    """The tokens that the head reads, or None for all of them."""
    lengths: Array
    row_of_token: Array
    shared: tuple[Array, Array] | None
    """If some tokens are left out as copies: the indices that put them back for attention, and
    those that leave them out again."""
    layout: Varlen | Groups | None
    """None for part of a row, whose attention is in `chunk_attention.py`."""
    dtype: torch.dtype
    """Of matrix products."""


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def pack(
    batch: Batch,
    position_ids: np.ndarray,
    outputs: np.ndarray | None,
    layout: Varlen | Groups | None,
    dtype: torch.dtype,
) -> PackedBatch:
    """`position_ids` and `outputs` count every token of every row."""
    lengths, ids, shared = batch.lengths, np.concatenate(batch.ids, dtype=np.int64), None
    if outputs is not None:
        # An empty dummy row has no token of its own, and any other will do.
        outputs = outputs.clip(0, len(ids) - 1)
    computed, computed_as = _without_shared_prefixes(batch)
    if len(computed) < len(computed_as):
        ids, position_ids, shared = ids[computed], position_ids[computed], (computed_as, computed)
        outputs = computed_as if outputs is None else computed_as[outputs]
    type_ids = np.concatenate(batch.type_ids, dtype=np.int64) if batch.type_ids else None
    row_of_token = np.repeat(np.arange(len(lengths)), lengths)
    return PackedBatch(
        ids, type_ids, position_ids, outputs, lengths, row_of_token, shared, layout, dtype
    )


def _without_shared_prefixes(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that must be computed, and for every token which of those stands for it.

    A causal model computes the same for a prompt whichever answer follows it. Only such a model
    gets rows of several sequences.
    """
    sources, start = np.arange(batch.lengths.sum()), 0
    if "place" not in batch.extras:
        return sources, sources
    for row, (place,) in enumerate(batch.extras["place"]):
        if place:
            earlier = batch.ids[row - 1]
            shared = common_prefix_length(earlier.tolist(), batch.ids[row].tolist())
            sources[start : start + shared] = sources[start - len(earlier) :][:shared]
        start += len(batch.ids[row])
    computed = np.flatnonzero(sources == np.arange(len(sources)))
    return computed, computed.searchsorted(sources)


def group_starts(lengths: np.ndarray, *, on_cpu: bool) -> list[int]:
    """The rows, other than the first, that start a group. Sorted rows make the fewest."""
    starts, max_scores = [0], _MAX_CPU_SCORES if on_cpu else np.inf
    shortest = width = tokens = int(lengths[0])
    for row, length in enumerate(lengths[1:].tolist(), start=1):
        shortest, width, rows = min(shortest, length), max(width, length), row - starts[-1] + 1
        tokens += length
        if not on_cpu and _is_cheaper_than_a_group(rows * width - tokens, tokens, width):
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


def in_groups(
    lengths: np.ndarray, starts: list[int], width_of: Callable[[int], int], heads: Collection[int]
) -> Groups:
    """`width_of` may round a group's longest row up. Each of `heads` gets its ByHead."""
    parts = np.split(lengths, starts)
    widths = [width_of(int(part.max())) for part in parts]
    groups = tuple(
        Group(len(part), width, None if part.min() == width else part)
        for part, width in zip(parts, widths, strict=True)
    )
    filled = list(map(_filled, parts, widths))
    by_head = {count: _by_head(filled, count) for count in heads}
    if all(group.lengths is None for group in groups):
        return Groups(groups, None, None, by_head)
    return _with_indices(groups, np.concatenate(filled), by_head)


def in_one_group(lengths: np.ndarray, width: int) -> Groups:
    """For a bucket: the arrays' shapes do not depend on the lengths, and none is ever left out."""
    return _with_indices((Group(len(lengths), width, lengths),), _filled(lengths, width), {})


def _filled(lengths: np.ndarray, width: int) -> np.ndarray:
    """Which of a group's places hold a token."""
    return (np.arange(width) < lengths[:, None]).ravel()


def _with_indices(
    groups: tuple[Group, ...], filled: np.ndarray, by_head: dict[int, ByHead]
) -> Groups:
    # Padding repeats token 0. It is masked as a key and dropped as a query.
    return Groups(groups, (filled.cumsum() - 1) * filled, np.flatnonzero(filled), by_head)


def _by_head(filled: list[np.ndarray], heads: int) -> ByHead:
    first, parts = 0, []
    for is_token in filled:
        tokens = first + is_token.cumsum() - 1
        parts.append(np.where(is_token, tokens * heads + np.arange(heads)[:, None], -1).ravel())
        first = tokens[-1] + 1
    source = np.concatenate(parts)
    padding, real = np.split(source.argsort(kind="stable"), [len(source) - first * heads])
    return ByHead(source.clip(min=0), real, padding)
