"""Generating from a prompt whose keys and values do not fit on the device.

The prompt goes through the model block by block, and its keys stay in the activation store. Each
new token reads them from there. transformers' `generate` still chooses the tokens.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutput

from snugfit.data.batch import Batch
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.transfer import move
from snugfit.models.huggingface.packed.batch import PackedBatch, pack
from snugfit.models.huggingface.packed.block_major import PackedBlockMajor
from snugfit.models.huggingface.packed.chunk_attention import (
    KeyedAttention,
    RowKeys,
    attend_to_tiles,
)
from snugfit.models.huggingface.packed.chunks import cut
from snugfit.models.huggingface.packed.stack import Context
from snugfit.models.huggingface.packed.tile_kernels import Tile
from snugfit.models.huggingface.packed.varlen import AttentionKind

Keys = list[torch.Tensor]
"""Of the tokens after the stored ones, for each block."""


class _NextTokenAttention(KeyedAttention):
    """For one token, in each block in turn."""

    def __init__(self, batch: PackedBatch, stored: list[RowKeys], earlier: Keys) -> None:
        super().__init__(batch)
        self._stored, self._earlier = stored, earlier
        self.keys: Keys = []

    def attend(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        kind: AttentionKind,
        dropout: float,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        block = len(self.keys)
        keys, row = torch.cat([*self._earlier[block : block + 1], keys]), self._stored[block]
        self.keys.append(keys)
        recent = range(row.spans[-1].stop, row.spans[-1].stop + len(keys))
        own = Tile(kind, recent[-1:], recent)
        stored = ((tile, values) for _, tile, values in row.seen_from(own))
        return attend_to_tiles(query, itertools.chain([(own, keys)], stored), sinks)[0]


@contextmanager
def reading_prompt(
    model: PackedBlockMajor,
    prompt: np.ndarray,
    settings: MemorySettings,
    before_chunk: Callable[[], None],
) -> Iterator[None]:
    """In this context the stock model takes the prompt and what follows it, without a cache."""
    stack, dtype, stored = model.stack, model.weights.dtype, len(prompt) - 1
    all_but_last = Batch([prompt[:stored]], positions=[np.zeros(0, np.int64)])
    run = cut(model.packed, all_but_last, settings.micro_batch_tokens, dtype)
    keys_by_text: dict[tuple[int, ...], Keys] = {(): []}

    def next_logits(text: tuple[int, ...]) -> torch.Tensor:
        before_chunk()
        assert model.lm_head
        token, position = Batch([np.array(text[-1:])]), np.array([stored + len(text) - 1])
        context = Context(move(pack(token, position, None, None, dtype), model.packed.device))
        attention = _NextTokenAttention(context.batch, run[0].row_keys, keys_by_text[text[:-1]])
        context.attend, keys_by_text[text] = attention, attention.keys
        model.weights.begin_pass()
        return model.lm_head.capping(model.lm_head.layer(stack(context, checkpointing=False)))

    @functools.wraps(stack.model.forward)
    def forward(input_ids: torch.Tensor, **unused: Any) -> CausalLMOutput:
        beams = [tuple(text) for text in input_ids[:, stored:].tolist()]
        logits = {text: next_logits(text) for text in dict.fromkeys(beams)}
        for text in keys_by_text.keys() - logits.keys():
            del keys_by_text[text]
        by_beam: Any = torch.stack([logits[text] for text in beams])
        return CausalLMOutput(logits=by_beam)

    with model.open_runs([[run]], settings, before_chunk=before_chunk, keeps_keys=True) as blocks:
        blocks.forward()
        stack.model.forward = forward
        try:
            yield
        finally:
            del stack.model.forward
