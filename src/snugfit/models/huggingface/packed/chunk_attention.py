"""Attention in a row that is cut into chunks. It is exact, and holds one tile at a time.

Each chunk's keys and values wait in the activation store, and so do their gradients while the other
chunks add to them. Here `keys` are both together, as [tokens, 2, key heads, size].
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from snugfit.engine.activation_store import Slot
from snugfit.models.huggingface.packed.attention import Attention
from snugfit.models.huggingface.packed.batch import PackedBatch
from snugfit.models.huggingface.packed.tile_kernels import Tile, kernel_for
from snugfit.models.huggingface.packed.varlen import AttentionKind


@dataclass(frozen=True)
class RowKeys:
    """Of one row in one block. Each field has an entry for each chunk."""

    spans: Sequence[range]
    slots: Sequence[Slot]
    gradients: Sequence[Slot]

    @classmethod
    def inside(
        cls, spans: Sequence[range], kind: AttentionKind, keys: list[Slot], gradients: list[Slot]
    ) -> Self:
        """In slots that the rows and the blocks use in turn, and that may be for larger keys."""
        shapes = [(len(span), 2, kind.key_heads, kind.size) for span in spans]
        fitted = (
            [slot.shaped(shape) for slot, shape in zip(slots, shapes, strict=False)]
            for slots in (keys, gradients)
        )
        return cls(spans, *fitted)

    def seen_from(self, queries: Tile) -> Iterator[tuple[int, Tile, torch.Tensor]]:
        """The chunks that these queries see: each one's number, tile and keys."""
        tiles = {
            number: tile
            for number, span in enumerate(self.spans)
            if (tile := queries._replace(keys=span, seed=queries.seed + number)).seen_by(
                queries.queries
            )
        }
        keys = self.slots[0].store.read_each([self.slots[number] for number in tiles])
        return zip(tiles, tiles.values(), keys, strict=True)


def attend_to_tiles(
    query: torch.Tensor, tiles: Iterable[tuple[Tile, torch.Tensor]], sinks: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the log-sum-exp over all of these keys."""
    precise = torch.promote_types(query.dtype, torch.float32)
    output = torch.zeros_like(query, dtype=precise)
    total = output.new_full((query.shape[1], len(query)), torch.finfo(precise).min)
    total = total if sinks is None else total.copy_(sinks[:, None])
    with torch.autocast(query.device.type, enabled=False):
        for tile, keys in tiles:
            part, logsumexp = kernel_for(tile, query).forward(query, keys[:, 0], keys[:, 1], tile)
            total, before = torch.logaddexp(total, logsumexp), total
            output.mul_((before - total).exp_().T[..., None])
            output.addcmul_(part, (logsumexp - total).exp_().T[..., None])
    return output.to(query.dtype), total


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        keys: torch.Tensor,
        sinks: torch.Tensor | None,
        row: RowKeys,
        number: int,
        queries: Tile,
    ) -> torch.Tensor:
        tiles = ((tile, keys) for _, tile, keys in row.seen_from(queries))
        output, logsumexp = attend_to_tiles(query, tiles, sinks)
        ctx.save_for_backward(query, output, logsumexp, sinks)
        ctx.row, ctx.number, ctx.queries = row, number, queries
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """The chunk's own keys get all that has been added to their gradient so far."""
        (query, output, logsumexp, sinks), row = ctx.saved_tensors, ctx.row
        grad, grad_query = grad.contiguous(), torch.zeros_like(query, dtype=logsumexp.dtype)
        for number, tile, keys in row.seen_from(ctx.queries):
            saved = [grad, query, keys[:, 0], keys[:, 1], output, logsumexp]
            of_query, *of_keys = kernel_for(tile, query).backward(saved, tile)
            grad_query += of_query
            row.gradients[number].add(torch.stack(of_keys, 1))
        own = row.gradients[ctx.number]
        grad_keys, own.is_written = own.read().to(query.dtype, copy=True), False
        grad_sinks = None
        if ctx.needs_input_grad[2]:
            # A sink has no value, so it only takes its share of the probability from the output.
            along = (grad.to(logsumexp.dtype) * output).sum(-1).T
            grad_sinks = -((sinks[:, None] - logsumexp).exp() * along).sum(1)
        return grad_query.to(query.dtype), grad_keys, grad_sinks, None, None, None


class KeysAreReady(Exception):
    """Ends a block early, when only its keys are needed."""

    def __init__(self, keys: torch.Tensor) -> None:
        self.keys = keys


class KeyedAttention(Attention):
    """Takes the place of `Attention` for tokens that are only part of their row."""

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kind: AttentionKind,
        dropout: float,
        *,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> torch.Tensor:
        assert not others
        dtype = self._batch.dtype
        keys = torch.stack([key.to(dtype), value.to(dtype)], 1)
        return self.attend(query.to(dtype).contiguous(), keys, kind, dropout, sinks).flatten(1)

    def attend(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        kind: AttentionKind,
        dropout: float,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        raise KeysAreReady(keys)


class ChunkAttention(KeyedAttention):
    """The keys of the other chunks that it sees must be in their slots."""

    def __init__(self, batch: PackedBatch, row: RowKeys, number: int) -> None:
        super().__init__(batch)
        self._row, self._number = row, number

    def attend(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        kind: AttentionKind,
        dropout: float,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        row, number = self._row, self._number
        row.slots[number].write(keys)
        # Drawn from torch, so that a chunk that is recomputed drops the same units.
        seed = int(torch.randint(2**31, (), device="cpu")) if dropout else 0
        own = Tile(kind, row.spans[number], row.spans[number], dropout, seed)
        return _Attend.apply(query, keys, sinks, row, number, own)
