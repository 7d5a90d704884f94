"""A Hugging Face model, on the fastest forward pass that gives the same outputs as its own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from snugfit.data.batch import Batch, Rows
from snugfit.engine.buckets import Bucket
from snugfit.engine.devices import device_of
from snugfit.engine.profile import RowLayout
from snugfit.engine.transfer import move
from snugfit.models import layers
from snugfit.models.head import SEQ2SEQ_LM, Head
from snugfit.models.huggingface.families import family_of
from snugfit.models.huggingface.packed.forward import PackedForward
from snugfit.models.huggingface.saver import TransformerSaver
from snugfit.models.huggingface.stock_forward import Outputs, StockForward
from snugfit.models.huggingface.trained_weights import check_vocabulary, trained_weights
from snugfit.models.huggingface.weights import TransformerWeights
from snugfit.models.lm_head import ChunkedLMHead, ChunkedLogits
from snugfit.models.network import FastPaths, Network
from snugfit.models.sampling import Decoding
from snugfit.models.spec import TrainingSetup


class TransformerNetwork(Network):
    weights: TransformerWeights

    def __init__(
        self,
        model: Any,
        head: Head,
        sample: np.ndarray,
        training: TrainingSetup | None,
        fast_paths: FastPaths,
        weights: TransformerWeights | None = None,
    ) -> None:
        self.weights = weights or TransformerWeights(model, model.device)
        self.saver = TransformerSaver(model, self.weights)
        self.module: Any = model.eval()
        self.device, self._head_spec, self._sample = model.device, head, sample
        layers.swap_layers(model)
        output_layer = model.get_output_embeddings() if head.is_lm else None
        if fast_paths.chunked_logits and type(output_layer) is layers.Linear:
            # BART and Marian add this to the output layer's result.
            self.lm_head = ChunkedLMHead(output_layer, getattr(model, "final_logits_bias", None))
        self._stock = StockForward(model, head)
        self.packed: PackedForward | None = None
        if fast_paths.packed:
            self._try_packing()
        self.layout = RowLayout(padded=not self.packed)
        self.supports_checkpointing = bool(self.packed or self._stock.blocks)
        if training:
            check_vocabulary(model, training.active_ids)
            output = self.trace_stock_forward([5, 3], self.lm_head)
            self.weights.trained = trained_weights(model, output, head, training, sample)

    def _try_packing(self) -> None:
        stacks = family_of(self.module.config.model_type).stacks
        if len(stacks) != (2 if self._head_spec == SEQ2SEQ_LM else 1):
            return
        try:
            self.packed = PackedForward(self.module, self._head_spec, stacks)
            with torch.no_grad():
                self._body(self._dummy_batch([3]))
        except (AttributeError, TypeError):
            # Another release of transformers has moved the layers that it calls.
            self.packed = None

    @property
    def fast_paths(self) -> FastPaths:
        return FastPaths(self.packed is not None, self.lm_head is not None)

    # A micro-batch.

    def prepare(self, batch: Batch, bucket: Bucket | None = None) -> Any:
        if self.packed:
            return self.packed.prepare(batch.sequences(), self.weights.dtype, bucket)
        return self._stock.prepare(batch.sequences())

    def forward(self, inputs: Any, *, checkpointing: bool = False) -> Outputs:
        self.weights.begin_pass()
        with self._autocast():
            if not self.packed:
                return self._stock(inputs, self.lm_head, checkpointing=checkpointing)
            outputs = self.packed(inputs, checkpointing=checkpointing)
            if self.lm_head:
                return ChunkedLogits(outputs, self.lm_head)
            if self._head_spec.is_lm:
                outputs = self.module.get_output_embeddings()(outputs)
            return outputs.to(self.module.dtype)

    def generate(self, prompts: Rows, decoding: Decoding) -> list[np.ndarray]:
        with self._autocast():
            return self._stock.generate(prompts, decoding)

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.weights.dtype == self.module.dtype:
            return nullcontext()
        # A graph that used a cached cast would go on reading it after it is freed.
        return torch.autocast(self.device.type, self.weights.dtype, cache_enabled=False)

    def running(self, *, generating: bool = False) -> AbstractContextManager[Any]:
        if self.packed and not generating:
            return nullcontext()
        return device_of(self.device).products(self.weights.dtype).in_stock_code(self.module)

    # For the planner.

    @property
    def can_be_replayed(self) -> bool:
        # An encoder-decoder would need a graph for each pair of buckets.
        return self.packed is not None and len(self.packed.stacks) == 1

    def has_varlen_attention(self, longest: int) -> bool:
        return bool(self.packed and self.packed.attention_kernel(self.weights.dtype, longest))

    def attention_workspace(self, longest: int) -> tuple[int, int]:
        return (
            self.packed.attention_workspace(self.weights.dtype, longest) if self.packed else (0, 0)
        )

    def dummy_rows(self, lengths: Sequence[int]) -> list[np.ndarray]:
        # A real row's two ends are kept, since some heads look for its special tokens.
        first, *body, last = self._sample
        rows = ([first, *np.resize(body, max(n - 2, 0)), last][:n] for n in lengths)
        return [np.array(row, dtype=np.int64) for row in rows]

    # Trials at load time.

    def _dummy_batch(self, lengths: Sequence[int]) -> Batch:
        rows = self.dummy_rows(lengths)
        if self._head_spec != SEQ2SEQ_LM:
            return Batch(rows, positions=[np.unique([0, n // 2, n - 1]) for n in lengths])
        return Batch(
            list(map(np.append, rows, rows[::-1])),
            positions=[np.arange(len(target)) for target in rows[::-1]],
            extras={"source_length": [np.array([len(source)]) for source in rows]},
        )

    def _body(self, batch: Batch) -> Outputs:
        """Without what a subclass adds to the outputs, as the stock forward gives them."""
        inputs = move(TransformerNetwork.prepare(self, batch), self.device)
        return TransformerNetwork.forward(self, inputs)

    def _stock_outputs(self, batch: Batch, lm_head: ChunkedLMHead | None) -> Outputs:
        return self._stock(move(self._stock.prepare(batch), self.device), lm_head)

    @torch.enable_grad()
    def trace_stock_forward(
        self, lengths: Sequence[int] = (3,), head: ChunkedLMHead | None = None
    ) -> Outputs:
        """On dummy rows. The outputs' autograd graph shows what reads each parameter."""
        return self._stock_outputs(self._dummy_batch(lengths), head)

    @torch.no_grad()
    def verify_fast_paths(self, max_length: int) -> None:
        """Drop any that differ from the stock forward, on rows that attention pads and groups."""
        batch = self._dummy_batch([min(length, max_length) for length in (20, 17, 3)])

        def matches(found: Any) -> bool:
            if self.lm_head and not isinstance(found, ChunkedLogits):
                return False
            expected = stock.log_softmax(1) if self.lm_head else stock
            found = found.log_probabilities() if self.lm_head else found
            # Adding a constant to a token's logits changes nothing, so the scale ignores it.
            scale = (stock - stock.mean(1, keepdim=True) if self.lm_head else stock).norm()
            return bool((found - expected).norm() <= 1e-3 * scale)

        if not self.packed and not self.lm_head:
            return
        stock: Any = self._stock_outputs(batch, None)
        if not matches(self._body(batch)):
            self.packed, self.layout = None, RowLayout(padded=True)
            self.lm_head = self.lm_head if matches(self._body(batch)) else None
