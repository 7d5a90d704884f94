"""A block-major pass: all of a batch goes through one block before any of it enters the next.

Only one chunk's activations in one block are ever on the device. Each block's inputs wait in the
activation store, and the backward pass computes the block again from them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from snugfit.engine.activation_store import ActivationStore
from snugfit.engine.block_buffer import BlockBuffer
from snugfit.engine.devices import device_of
from snugfit.models.huggingface.packed.chunk_attention import (
    ChunkAttention,
    KeyedAttention,
    KeysAreReady,
    RowKeys,
)
from snugfit.models.huggingface.packed.chunks import Chunk, Run
from snugfit.models.huggingface.packed.stack import Context, Stack
from snugfit.models.layers import without_products
from snugfit.models.lm_head import ChunkedLMHead
from snugfit.models.network import BlockPass
from snugfit.models.tiled_logits import TiledLogits

_EMBEDDING = -1


@dataclass(kw_only=True)
class StackPass(BlockPass):
    stack: Stack
    blocks: list[torch.nn.Module]
    lm_head: ChunkedLMHead | None
    store: ActivationStore
    buffer: BlockBuffer
    autocast: Callable[[], AbstractContextManager[Any]]
    before_chunk: Callable[[], None]
    micro_batches: list[list[Run]]
    seed: int | None = None
    keeps_keys: bool = False
    """Whether each block's keys get slots of their own, for generating text."""

    def __post_init__(self) -> None:
        self._runs = list(itertools.chain(*self.micro_batches))
        self._chunks = list(itertools.chain(*self._runs))
        self._head, self._dtype = len(self.stack.layers), self.stack.model.dtype
        if self.seed is not None:
            seeds = np.random.SeedSequence(self.seed).generate_state(
                len(self._chunks) * (self._head + 2)
            )
            for chunk, own in zip(self._chunks, np.split(seeds, len(self._chunks)), strict=True):
                chunk.seeds = own
        training = torch.is_grad_enabled()
        self._trains_embedding = training and self._embed(self._chunks[0]).requires_grad
        trains = [training and any(p.requires_grad for p in b.parameters()) for b in self.blocks]
        trains[-1] |= training and self.stack.trains_pooling
        lowest = 0 if self._trains_embedding else [*trains, True].index(True)
        self._backward_blocks = range(lowest, self._head)
        self._take_slots()
        self.store.require_disk_space()

    def _take_slots(self) -> None:
        """Those that are read most often come first, and so lie nearest to the device."""
        store, dtype, kinds = self.store, self._dtype, self.stack.kinds
        width = self.stack.model.config.get_text_config().hidden_size
        if cut := [run for run in self._runs if run[0].span is not None]:
            first, numel = max(cut, key=len), max(kind.key_heads * kind.size for kind in kinds)
            shape = max(run[0].tokens for run in cut), 2, numel
            count = len(first) * bool(self._backward_blocks)
            gradients = [store.slot(shape, dtype) for _ in range(count)]
            sets = self._head if self.keeps_keys else 1
            rooms = [[store.slot(shape, first[0].batch.dtype) for _ in first] for _ in range(sets)]
            for run in cut:
                spans = [chunk.span for chunk in run if chunk.span]
                uses = [(kind, block % sets) for block, kind in enumerate(kinds)]
                keys = {(k, n): RowKeys.inside(spans, k, rooms[n], gradients) for k, n in set(uses)}
                by_block = [keys[use] for use in uses]
                for chunk in run:
                    chunk.row_keys = by_block
        for chunk in self._chunks:
            # This room takes each state that is not saved, and later the states' gradients.
            room = store.slot((max(chunk.tokens, chunk.outputs), width), dtype)
            chunk.gradient = room.first(chunk.tokens)
            chunk.inputs = dict.fromkeys(range(self._head), room.first(chunk.tokens))
            chunk.inputs[self._head] = room.first(chunk.outputs)
        self._with_outputs = [chunk for chunk in self._chunks if chunk.outputs]
        if self.lm_head:
            shapes = [(c.outputs, self.lm_head.layer.weight.shape[1]) for c in self._with_outputs]
            self._lm_inputs = [store.slot(shape, dtype) for shape in shapes]
            self._lm_gradients = [store.slot(s, dtype) for s in shapes if torch.is_grad_enabled()]
        for block, chunk in itertools.product(self._backward_blocks, self._chunks):
            chunk.inputs[block] = store.slot((chunk.tokens, width), dtype)

    # One chunk.

    def _context(self, chunk: Chunk, stage: int) -> Context:
        """Each run of a chunk through a stage has the same seed, and so the same dropout."""
        self.before_chunk()
        if chunk.seeds is not None:
            device_of(self.store.device).seed(int(chunk.seeds[stage]))
        return Context(chunk.batch)

    def _embed(self, chunk: Chunk) -> torch.Tensor:
        with self.autocast():
            return self.stack.embed(self._context(chunk, _EMBEDDING))

    def _block(self, block: int, chunk: Chunk, hidden: torch.Tensor) -> torch.Tensor:
        context = self._context(chunk, block)
        if chunk.span is not None:
            context.attend = ChunkAttention(chunk.batch, chunk.row_keys[block], chunk.number)
        with self.autocast():
            self.stack.add_positions(hidden, context)
            hidden = self.stack.block(block, hidden, context)
            return self.stack.pool(hidden, context) if block == self._head - 1 else hidden

    def _keys(self, block: int, chunk: Chunk, hidden: torch.Tensor) -> torch.Tensor:
        """Run the block only as far as attention."""
        context = self._context(chunk, block)
        context.attend = KeyedAttention(chunk.batch)
        try:
            with self.autocast():
                self.stack.add_positions(hidden, context)
                self.stack.block(block, hidden, context)
        except KeysAreReady as ready:
            return ready.keys
        raise AssertionError("The block has no attention.")

    def _with_inputs(
        self, block: int, chunks: Sequence[Chunk]
    ) -> Iterator[tuple[Chunk, torch.Tensor]]:
        return zip(chunks, self.store.read_each([c.inputs[block] for c in chunks]), strict=True)

    def _gives_output(self, block: int, chunk: Chunk) -> bool:
        """In the last block, a chunk that the head does not read has only its keys to give."""
        return block < self._head - 1 or chunk.outputs > 0 or self.stack.needs_every_token

    @torch.no_grad()
    def _store_keys(self, block: int, run: Run, chunks: Sequence[Chunk]) -> None:
        """Of these chunks. The row's others store theirs as they run."""
        if run[0].span is not None:
            slots = run[0].row_keys[block].slots
            for chunk, hidden in self._with_inputs(block, chunks):
                slots[chunk.number].write(self._keys(block, chunk, hidden))

    # The whole batch.

    @torch.no_grad()
    def forward(self) -> None:
        for chunk in self._chunks:
            chunk.inputs[0].write(self._embed(chunk))
        for block, module in enumerate(self.blocks):
            is_causal = self.stack.kinds[block].causal
            with self.buffer.holding(module, self.blocks[block + 1 :], gradients=False):
                for run in self._runs:
                    running = [chunk for chunk in run if self._gives_output(block, chunk)]
                    self._store_keys(
                        block, run, [c for c in run if not (is_causal and c in running)]
                    )
                    for chunk, hidden in self._with_inputs(block, running):
                        chunk.inputs[block + 1].write(self._block(block, chunk, hidden))

    def outputs(self) -> Iterator[tuple[slice, Any]]:
        if self.lm_head:
            yield from self._lm_outputs(self.lm_head)
            return
        for number, runs in enumerate(self.micro_batches):
            # A row's vector is the sum of what its chunks give. A token's is in one chunk.
            groups = [[chunk for chunk in run if chunk.outputs] for run in runs]
            if self.stack.head_spec.per_token:
                groups = [[chunk] for chunk in itertools.chain(*groups)]
            with torch.no_grad():
                parts = [self._run_head(group)[1] for group in groups]
            outputs = torch.cat(parts).requires_grad_(torch.is_grad_enabled())
            yield slice(number, number + 1), outputs
            if outputs.grad is not None:
                self._head_backward(groups, outputs.grad.split(list(map(len, parts))))

    def _lm_outputs(self, head: ChunkedLMHead) -> Iterator[tuple[slice, TiledLogits]]:
        groups = [[chunk] for chunk in self._with_outputs]
        with torch.no_grad():
            for group, slot in zip(groups, self._lm_inputs, strict=True):
                slot.write(self._run_head(group)[1])
        slots = self._lm_inputs, self._lm_gradients
        yield slice(None), TiledLogits(head, self.store, *slots, self.before_chunk)
        if torch.is_grad_enabled():
            self._head_backward(groups, self.store.read_each(self._lm_gradients))

    def _run_head(self, chunks: list[Chunk]) -> tuple[torch.Tensor, torch.Tensor]:
        """Its input, and its output."""
        parts = [hidden for _, hidden in self._with_inputs(self._head, chunks)]
        hidden = sum(parts[1:], parts[0]).requires_grad_(torch.is_grad_enabled())
        with self.autocast():
            outputs = self.stack.head(hidden, self._context(chunks[0], self._head))
        return hidden, outputs.to(self._dtype)

    def _head_backward(self, groups: list[list[Chunk]], gradients: Any) -> None:
        for chunks, gradient in zip(groups, gradients, strict=True):
            hidden, outputs = self._run_head(chunks)
            outputs.backward(gradient)
            for chunk in chunks:
                assert hidden.grad is not None
                chunk.inputs[self._head].write(hidden.grad)

    def backward(self) -> None:
        for block in self._backward_blocks[::-1]:
            below = self.blocks[self._backward_blocks.start : block][::-1]
            passes_on = self._trains_embedding or bool(below)
            with self.buffer.holding(self.blocks[block], below, gradients=True):
                for run in self._runs:
                    self._block_backward(block, run, passes_on=passes_on)
        if self._trains_embedding:
            gradients = self.store.read_each([chunk.gradient for chunk in self._chunks])
            for chunk, gradient in zip(self._chunks, gradients, strict=True):
                self._embed(chunk).backward(gradient)

    def _block_backward(self, block: int, run: Run, *, passes_on: bool) -> None:
        """Last chunk first: a causal chunk's keys then have their whole gradient when it runs."""
        is_last = block == self._head - 1
        running = [chunk for chunk in run[::-1] if self._gives_output(block, chunk)]
        self._store_keys(block, run, [chunk for chunk in run if chunk not in running[:1]])
        slots = [c.inputs[self._head] if is_last else c.gradient for c in running]
        unused = None if is_last else self.stack.last_product(block)
        for (chunk, hidden), gradient in zip(
            self._with_inputs(block, running), self.store.read_each(slots), strict=True
        ):
            with without_products([unused] if unused else [], backward=False):
                outputs = self._block(block, chunk, hidden.requires_grad_(passes_on))
            outputs.backward(gradient)
            if hidden.grad is not None:
                chunk.gradient.write(hidden.grad)
        if run[0].span is None:
            return
        # What is left is from chunks that ran later, or for chunks that did not run.
        of_keys = run[0].row_keys[block].gradients
        left = [chunk for chunk in run if of_keys[chunk.number].is_written]
        for chunk, hidden in self._with_inputs(block, left):
            keys = self._keys(block, chunk, hidden.requires_grad_(passes_on))
            if keys.requires_grad:
                keys.backward(of_keys[chunk.number].read())
            of_keys[chunk.number].is_written = False
            if hidden.grad is not None:
                chunk.gradient.add(hidden.grad)
        for chunk in run if passes_on else ():
            if not chunk.gradient.is_written:
                chunk.gradient.write(torch.zeros(chunk.gradient.shape, device=self.store.device))
