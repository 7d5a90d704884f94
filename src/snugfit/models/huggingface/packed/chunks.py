"""What the host prepares for a block-major pass: chunks of whole rows, and of cut ones."""

from dataclasses import dataclass, field

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.engine.activation_store import Slot
from snugfit.engine.transfer import move
from snugfit.models.huggingface.packed.batch import PackedBatch, pack
from snugfit.models.huggingface.packed.chunk_attention import RowKeys
from snugfit.models.huggingface.packed.forward import PackedForward


@dataclass(eq=False)
class Chunk:
    """Tokens that go through a block together."""

    batch: PackedBatch
    """On the device."""
    span: range | None = None
    """Their positions in their row, if they are only part of it."""

    # The pass fills these in.
    number: int = 0
    """Its place in its row."""
    seeds: np.ndarray | None = None
    """One for each block, then one for the head and one for the embeddings."""
    inputs: dict[int, Slot] = field(default_factory=dict)
    """By block. The head's input is under the number after the last block's."""
    gradient: Slot = field(init=False)
    row_keys: list[RowKeys] = field(default_factory=list)
    """By block."""

    @property
    def tokens(self) -> int:
        return len(self.batch.ids)

    @property
    def outputs(self) -> int:
        """How many hidden states it gives to the head."""
        return len(self.batch.lengths if self.batch.outputs is None else self.batch.outputs)


Run = list[Chunk]
"""All the chunks of a row that is cut, or one chunk of whole rows."""


def runs_of(packed: PackedForward, rows: Batch, chunk_tokens: int, dtype: torch.dtype) -> list[Run]:
    """For one micro-batch. Its outputs come in the same order as they would uncut."""
    sequences = rows.sequences()
    if sequences.lengths.sum() <= chunk_tokens:
        (whole,) = move(packed.prepare(sequences, dtype), packed.device)
        return [[Chunk(whole)]]
    # A chunk reads its own row's keys, so sequences that share a prefix each compute it.
    alone = Batch(sequences.ids, sequences.type_ids, sequences.positions)
    rows_alone = (alone.take(np.array([number])) for number in range(len(alone.ids)))
    return [cut(packed, row, chunk_tokens, dtype) for row in rows_alone]


def cut(packed: PackedForward, row: Batch, chunk_tokens: int, dtype: torch.dtype) -> Run:
    whole = pack(row, packed.stacks[0].position_ids(row), packed.outputs_of(row), None, dtype)
    outputs, tokens = whole.outputs, range(len(whole.ids))
    assert outputs is None or (np.diff(outputs) >= 0).all()
    spans = [tokens[start : start + chunk_tokens] for start in tokens[::chunk_tokens]]

    def part(span: range) -> PackedBatch:
        own = slice(span.start, span.stop)
        inside = outputs is not None and (span.start <= outputs) & (outputs < span.stop)
        return whole._replace(
            ids=whole.ids[own],
            type_ids=None if whole.type_ids is None else whole.type_ids[own],
            position_ids=whole.position_ids[own],
            outputs=None if outputs is None else outputs[inside] - span.start,
            row_of_token=whole.row_of_token[own],
        )

    parts = move(tuple(map(part, spans)), packed.device)
    return [Chunk(*pair, number) for number, pair in enumerate(zip(parts, spans, strict=True))]
