"""A Hugging Face model, on the fastest forward pass that gives the same outputs as its own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from snugfit.data.batch import Batch, Rows
from snugfit.engine.buckets import Bucket
from snugfit.engine.devices import device_of
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.monitor import is_out_of_memory
from snugfit.engine.profile import RowLayout
from snugfit.engine.transfer import move
from snugfit.engine.weight import weight_of
from snugfit.models import layers
from snugfit.models.experts import matrices_in, swap_experts
from snugfit.models.head import CAUSAL_LM, SEQ2SEQ_LM, Head
from snugfit.models.huggingface.families import family_of
from snugfit.models.huggingface.loss_trial import LossForm, own_loss_refusal
from snugfit.models.huggingface.new_head import TransformerHead
from snugfit.models.huggingface.packed.block_major import PackedBlockMajor
from snugfit.models.huggingface.packed.forward import PackedForward
from snugfit.models.huggingface.packed.long_prompts import reading_prompt
from snugfit.models.huggingface.packed.mixers import keep_projections_unfused, scan_length
from snugfit.models.huggingface.packed.settings import unknown_settings
from snugfit.models.huggingface.packed.stock_decoder import StockDecoder
from snugfit.models.huggingface.packed.survey import linears_in
from snugfit.models.huggingface.packed.varlen import AttentionKind
from snugfit.models.huggingface.saver import TransformerSaver
from snugfit.models.huggingface.sparse_attention import (
    choose_attention_by_length,
    longest_dense_row,
)
from snugfit.models.huggingface.stock_forward import (
    Outputs,
    Padding,
    StockForward,
    keep_attention_softcap,
)
from snugfit.models.huggingface.trained_weights import check_vocabulary, trained_weights
from snugfit.models.huggingface.trials import Trials
from snugfit.models.huggingface.weights import TransformerWeights
from snugfit.models.lm_head import NO_CAPPING, ChunkedLMHead, ChunkedLogits
from snugfit.models.network import FastPaths, Network
from snugfit.models.router_loss import Routers
from snugfit.models.sampling import Decoding
from snugfit.models.spec import TrainingSetup

# Attention has two products, and its backward pass computes one of them again.
_ATTENTION_PRODUCTS = 7 / 3


class TransformerNetwork(Network):
    weights: TransformerWeights
    block_major: PackedBlockMajor | None

    def __init__(
        self,
        model: Any,
        head: Head,
        sample: np.ndarray,
        training: TrainingSetup | None,
        fast_paths: FastPaths,
        weights: TransformerWeights | None = None,
    ) -> None:
        """Without `weights`, the model is a user's, which their own loop trains."""
        self._trains = bool(training) or weights is None
        self.weights = weights or TransformerWeights(model, model.device)
        self.saver = TransformerSaver(model, self.weights)
        self.module: Any = model.eval()
        self.device, self._head_spec, self._sample = model.device, head, sample
        if weights:
            choose_attention_by_length(model)
            swap_experts(model)
            keep_attention_softcap(model)
            keep_projections_unfused(model)
        layers.swap_layers(model)
        if training:
            check_vocabulary(model, training.active_ids)
        if training and training.recipe.fit_head:
            keeps = training.recipe.keeps_hidden_layer
            self.linear_head = TransformerHead(model, keeps_hidden_layer=keeps)
        self._stock, self._prompt_padding = StockForward(model, head), Padding.RIGHT
        self._trials = Trials(self._stock, model, head, sample)
        form = LossForm(NO_CAPPING)
        if head.is_lm:
            with self._without_blocks_products():
                form = self._trials.loss_form(check_loss=self._trains)
        output_layer, self._capping = model.get_output_embeddings(), form.capping
        # BART and Marian add this to the output layer's result.
        self._logits_bias = getattr(model, "final_logits_bias", None)
        # Both fast paths take the logits from the output layer.
        can_chunk = head.is_lm and type(output_layer) is layers.Linear
        if fast_paths.chunked_logits and form.capping and can_chunk:
            self.lm_head = ChunkedLMHead(output_layer, self._logits_bias, form.capping)
        self.packed: PackedForward | None = None
        # A user's rows may be of any length.
        can_batch = weights or self._stock.longest_to_batch == np.inf
        if fast_paths.packed and form.capping and can_batch:
            self._try_packing()
        if form.balancing:
            # On padded rows the routers would count the padding. A user's loop has its own way.
            if not (self.packed and weights):
                raise own_loss_refusal(model.config)
            self.routers, self.packed.stacks[0].needs_every_token = Routers(form.balancing), True
        # A pooled vector needs all of a row's hidden states at once, and so do whole logits.
        has_chunks = self.lm_head if head.is_lm else head.type != "Embedding"
        if self.packed and self.packed.is_separable and has_chunks:
            self.block_major = PackedBlockMajor(self.packed, self.weights, self.lm_head)
        self.layout = RowLayout(
            padded=not self.packed,
            longest_dense_row=longest_dense_row(model.config),
            scan_length=scan_length(model),
        )
        self.supports_checkpointing = bool(self.packed or self._stock.blocks)
        if training:
            output = self.trace_stock_forward([5, 3], self.lm_head)
            self.weights.trained = trained_weights(model, output, head, training, sample)

    def _try_packing(self) -> None:
        stacks = family_of(self.module.config.model_type).stacks
        if len(stacks) != (2 if self._head_spec == SEQ2SEQ_LM else 1):
            return
        if unknown_settings(self.module, stacks):
            return
        try:
            self.packed = PackedForward(self.module, self._head_spec, stacks)
            with torch.no_grad(), self._without_blocks_products():
                self._body(self._dummy_batch([3]))
        except Exception as error:
            # Stock code that was not written for our attention can fail in any way.
            if is_out_of_memory(error):
                raise
            self.packed = None

    @property
    def fast_paths(self) -> FastPaths:
        return FastPaths(self.packed is not None, self.lm_head is not None)

    @property
    def padding(self) -> Padding:
        return self._stock.padding

    # A micro-batch.

    def prepare(self, batch: Batch, bucket: Bucket | None = None) -> Any:
        if self.packed:
            return self.packed.prepare(batch.sequences(), self.weights.dtype, bucket)
        return self._stock.prepare(batch.sequences())

    def forward(self, inputs: Any, *, checkpointing: bool = False) -> Outputs:
        self.weights.begin_pass()
        with self.weights.autocast():
            if not self.packed:
                return self._stock(inputs, self.lm_head, checkpointing=checkpointing)
            outputs = self.packed(inputs, checkpointing=checkpointing)
            if self.lm_head:
                return ChunkedLogits(outputs, self.lm_head)
            if self._head_spec.is_lm:
                outputs = self.module.get_output_embeddings()(outputs)
                outputs = outputs if self._logits_bias is None else outputs + self._logits_bias
                outputs = (self._capping or NO_CAPPING)(outputs)
            return outputs.to(self.module.dtype)

    def generate(self, prompts: Rows, decoding: Decoding) -> list[np.ndarray]:
        sizes, texts = [(len(ids) + decoding.max_tokens,) for ids in prompts], []
        for rows in self._stock.groups(sizes, self._prompt_padding):
            with self.weights.autocast():
                texts += self._stock.generate(
                    [prompts[row] for row in rows], decoding.of_rows(rows)
                )
        return texts

    def generate_by_blocks(
        self,
        prompt: np.ndarray,
        decoding: Decoding,
        settings: MemorySettings,
        before_chunk: Callable[[], None],
    ) -> np.ndarray:
        assert self.block_major
        reading = reading_prompt(self.block_major, prompt, settings, before_chunk)
        with reading, self.weights.autocast():
            return self._stock.generate([prompt], decoding, use_cache=False)[0]

    def running(self, *, generating: bool = False) -> AbstractContextManager[Any]:
        if self.packed and not (generating or self.packed.stacks[0].has_stock_products):
            return nullcontext()
        return device_of(self.device).products(self.weights.dtype).in_stock_code(self.module)

    # For the planner.

    @property
    def can_be_replayed(self) -> bool:
        # An encoder-decoder would need a graph for each pair of buckets.
        stacks = self.packed.stacks if self.packed else ()
        return len(stacks) == 1 and not stacks[0].reads_values

    def has_varlen_attention(self, longest: int) -> bool:
        return bool(self.packed and self.packed.attention_kernel(self.weights.dtype, longest))

    def has_window_masks(self, longest: int, *, generating: bool) -> bool:
        window = getattr(self.module.config.get_text_config(), "sliding_window", None)
        is_narrower = isinstance(window, int) and 0 < window < longest
        return is_narrower and (generating or not self.has_varlen_attention(longest))

    def attention_workspace(self, longest: int) -> tuple[int, int]:
        return (
            self.packed.attention_workspace(self.weights.dtype, longest) if self.packed else (0, 0)
        )

    def work_of(self, lengths: np.ndarray) -> float:
        """The products' multiplications. A model that is not packed is taken to have no windows."""
        config, sizes = self.module.config.get_text_config(), lengths.astype(np.float64)
        matrices = (weight for module in self.module.modules() for weight in matrices_in(module))
        # A token goes through only a few of the experts in a 3-D weight.
        top_k = getattr(config, "num_experts_per_tok", None) or 1
        work = sum(w.shape[-2:].numel() * top_k ** (w.ndim - 2) for w in matrices) * sizes.sum()
        if self.packed:
            kinds = self.packed.stacks[0].kinds
        else:
            kind = AttentionKind(
                1, 1, getattr(config, "hidden_size", 0), self._head_spec == CAUSAL_LM
            )
            kinds = [kind] * len(self._stock.blocks)
        for kind in kinds:
            seen = sizes / 2 if kind.causal else sizes
            seen = seen if kind.window is None else seen.clip(max=kind.window * (2 - kind.causal))
            work += _ATTENTION_PRODUCTS * kind.heads * kind.size * (sizes @ seen)
        return float(work)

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

    @torch.no_grad()
    def _in_chunks(self, batch: Batch) -> torch.Tensor:
        """As `_body`, block by block and with the longer rows cut. The LM head is left out."""
        assert self.packed
        blocks = PackedBlockMajor(self.packed, self.weights, None)
        sizes, tokens = blocks.sizes(), int(batch.lengths.sum())
        room = 2 * tokens * (sizes.key_bytes + sizes.hidden_bytes) + 2**16
        settings = MemorySettings(int(batch.lengths[0]) * 2 // 3, store_on_device=room)
        with blocks.open([batch], settings) as block_pass:
            block_pass.forward()
            return torch.cat([outputs for _, outputs in block_pass.outputs()])

    @torch.enable_grad()
    def trace_stock_forward(
        self, lengths: Sequence[int] = (3,), head: ChunkedLMHead | None = None
    ) -> Outputs:
        """On dummy rows. The outputs' autograd graph shows what reads each parameter."""
        inputs = move(self._stock.prepare(self._dummy_batch(lengths)), self.device)
        # In another family a product may decide what runs, as a router's does.
        with self._without_blocks_products() if self.packed else nullcontext():
            return self._stock(inputs, head)

    def _without_blocks_products(self) -> AbstractContextManager[None]:
        """A pass over a large model's matrices takes seconds, however few the tokens."""
        return layers.without_products(linears_in(self._stock.blocks), backward=True)

    def abridged(self) -> AbstractContextManager[None]:
        """Only matrices that must be read or cast are left out, and only on the fast path.

        The first two blocks and the last two are kept, and the first with each set of layers.
        """
        blocks = self._stock.blocks if self.packed else []
        kept = {str(block): block for block in blocks[::-1]}.values()
        middle = linears_in(block for block in blocks[2:-2] if block not in kept)
        stored = [layer for layer in middle if not weight_of(matrices_in(layer)[0]).is_resident]
        return layers.without_products(stored, backward=True)

    def verify_fast_paths(self, max_length: int) -> None:
        """With the real weights: keep only the ways to batch rows that leave their outputs alone.

        Packed rows cannot see each other, so if they match the padded ones, padding is safe too.
        """
        trials, head = self._trials, self._head_spec
        with trials.sensitive():
            is_stock = self.block_major and isinstance(self.block_major.stack, StockDecoder)
            in_chunks = self._in_chunks if is_stock else None
            with self.abridged():
                if self.packed and trials.equals_stock(
                    self._body,
                    self.lm_head,
                    max_length,
                    gradients=self._trains,
                    in_chunks=in_chunks,
                ):
                    return
            if self.routers:
                raise own_loss_refusal(self.module.config)
            self.packed = self.block_major = None
            self.layout = replace(self.layout, padded=True)
            trials.choose_padding(self.lm_head, max_length)
            self._prompt_padding = self.padding
            # Its prompts are padded on the left. Training need not find out, as it writes no text.
            pads_left = head == CAUSAL_LM and self.padding is Padding.RIGHT
            if pads_left and (self._trains or not trials.can_pad_prompts(max_length)):
                self._prompt_padding = Padding.EQUAL_LENGTHS
