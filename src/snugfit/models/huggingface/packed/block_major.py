"""Opening block-major passes over a packed model, and telling the planner what they take."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from snugfit.data.batch import Batch
from snugfit.engine.activation_checkpointing import layers_of
from snugfit.engine.activation_store import ActivationStore
from snugfit.engine.block_buffer import BlockBuffer
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.profile import BlockSizes
from snugfit.models import tiled_logits
from snugfit.models.huggingface.packed import tile_kernels
from snugfit.models.huggingface.packed.block_pass import StackPass
from snugfit.models.huggingface.packed.chunks import Run, runs_of
from snugfit.models.huggingface.packed.forward import PackedForward
from snugfit.models.huggingface.weights import TransformerWeights
from snugfit.models.lm_head import ChunkedLMHead
from snugfit.models.network import BlockMajor

# A token's id, type, position, row, place in a padded group, target, weight and softmax.
_INDEX_BYTES = 112
# Attention over tiles holds about this many tensors of the queries' size.
_QUERY_COPIES = 12


class PackedBlockMajor(BlockMajor):
    def __init__(
        self, packed: PackedForward, weights: TransformerWeights, lm_head: ChunkedLMHead | None
    ) -> None:
        self.packed, self.weights, self.lm_head = packed, weights, lm_head
        (self.stack,) = packed.stacks
        self._blocks = layers_of(self.stack.model.base_model)
        self._store, self._buffer = ActivationStore(packed.device), BlockBuffer(packed.device)

    def open(
        self,
        micro_batches: Sequence[Batch],
        settings: MemorySettings,
        *,
        seed: int | None = None,
        before_chunk: Callable[[], None] = lambda: None,
    ) -> AbstractContextManager[StackPass]:
        size, dtype = settings.micro_batch_tokens, self.weights.dtype
        runs = [runs_of(self.packed, rows, size, dtype) for rows in micro_batches]
        return self.open_runs(runs, settings, seed=seed, before_chunk=before_chunk)

    @contextmanager
    def open_runs(
        self, runs: list[list[Run]], settings: MemorySettings, **given: Any
    ) -> Iterator[StackPass]:
        self.weights.begin_pass()
        with (
            self._store.opened(settings.store_on_device, settings.store_in_ram),
            self._buffer.opened(settings.block_bytes, prefetches=settings.prefetches_block),
        ):
            block_pass = StackPass(
                **given,
                blocks=self._blocks,
                stack=self.stack,
                lm_head=self.lm_head,
                store=self._store,
                buffer=self._buffer,
                autocast=self.weights.autocast,
                micro_batches=runs,
            )
            try:
                yield block_pass
            finally:
                # Its slots keep the store's memory, which recovery needs back at once.
                vars(block_pass).clear()
                for run in (run for micro_batch in runs for run in micro_batch):
                    run.clear()

    def sizes(self) -> BlockSizes:
        model, kinds, trained = self.stack.model, self.stack.kinds, self.weights.trained
        kind, head = max(kinds, key=lambda kind: kind.heads * kind.size), self.lm_head
        itemsize, layer, training = model.dtype.itemsize, head and head.layer, bool(trained)
        has_labels = self.stack.head_spec.per_token and not layer
        device, keys = self.packed.device, 2 * max(k.key_heads * k.size for k in kinds)
        return BlockSizes(
            blocks=len(self._blocks),
            saved_blocks=min(max((w.depth or 1 for w in trained), default=0), len(self._blocks)),
            hidden_bytes=model.config.get_text_config().hidden_size * itemsize,
            lm_bytes=layer.weight.shape[1] * itemsize * (1 + training) if layer else 0,
            key_bytes=keys * (self.weights.dtype.itemsize + itemsize * training),
            # A CPU's attention with dropout has three indices for each head.
            index_bytes=_INDEX_BYTES + 24 * kind.heads * bool(self.stack.attention_dropout),
            # A row's logits, their parts, their softmax and two gradients.
            output_bytes=5 * itemsize * model.config.num_labels * has_labels,
            attention_bytes=_QUERY_COPIES * itemsize * kind.heads * kind.size,
            score_bytes=functools.partial(tile_kernels.workspace_bytes, device, kind),
            head_bytes=tiled_logits.workspace(head) if head else lambda tokens: 0,
        )
