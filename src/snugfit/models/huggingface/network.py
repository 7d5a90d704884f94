"""A Hugging Face model, made ready to run micro-batches."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np
import torch

from snugfit.data.batch import Batch, Rows
from snugfit.engine.activation_checkpointing import checkpointed, layers_of
from snugfit.engine.devices import device_of
from snugfit.engine.profile import RowLayout
from snugfit.engine.tensors import to_device
from snugfit.models import layers
from snugfit.models.head import Head
from snugfit.models.huggingface.families import family_of
from snugfit.models.huggingface.hub import quiet
from snugfit.models.huggingface.packing import PackedBatch
from snugfit.models.huggingface.saver import TransformerSaver
from snugfit.models.huggingface.trained_weights import check_vocabulary, trained_weights
from snugfit.models.huggingface.weights import TransformerWeights
from snugfit.models.lm_head import ChunkedLMHead, ChunkedLogits
from snugfit.models.network import FastPaths, Network
from snugfit.models.sampling import Decoding
from snugfit.models.spec import TrainingSetup

Outputs = torch.Tensor | ChunkedLogits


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
        self.device = model.device
        self._head_spec, self._sample = head, sample
        self._family = family_of(model.config.model_type)
        self._blocks = layers_of(model) if model.supports_gradient_checkpointing else []
        self._takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        layers.swap_layers(model)
        self.lm_head = None
        output_layer = model.get_output_embeddings() if head.is_lm else None
        if fast_paths.chunked_logits and type(output_layer) is layers.Linear:
            # BART and Marian add this to the output layer's result.
            self.lm_head = ChunkedLMHead(output_layer, getattr(model, "final_logits_bias", None))
        self.packed = fast_paths.packed and self._has_packed_forward
        self.packed = self.packed and self._packed_forward_runs()
        self.layout = RowLayout(padded=not self.packed)
        self.supports_checkpointing = self.packed or bool(self._blocks)
        if training:
            check_vocabulary(model, training.active_ids)
            output = self.trace_stock_forward([5, 3], self.lm_head)
            self.weights.trained = trained_weights(model, output, head, training, sample)

    @property
    def fast_paths(self) -> FastPaths:
        return FastPaths(self.packed, self.lm_head is not None)

    def _autocast(self) -> AbstractContextManager[Any]:
        half = self.weights.dtype != self.module.dtype
        return torch.autocast(self.device.type, self.weights.dtype) if half else nullcontext()

    def __call__(self, batch: Batch, *, checkpointing: bool = False) -> Outputs:
        return self._forward(batch.sequences(), checkpointing)

    def _forward(self, batch: Batch, checkpointing: bool = False) -> Outputs:
        self.weights.begin_pass()
        with self._autocast():
            if not self.packed:
                return self._padded_forward(batch, checkpointing, self.lm_head)
            outputs = self._packed_forward(batch, checkpointing)
            if self.lm_head:
                return ChunkedLogits(outputs, self.lm_head)
            if self._head_spec.is_lm:
                outputs = self.module.get_output_embeddings()(outputs)
            return outputs.to(self.module.dtype)

    @property
    def _has_packed_forward(self) -> bool:
        return self._family.packed_forward is not None

    @property
    def _reads_positions(self) -> bool:
        return self._head_spec.type != "SequenceClassification"

    def _packed_forward(self, batch: Batch, checkpointing: bool) -> torch.Tensor:
        assert self._family.packed_forward
        packed = PackedBatch(
            batch, self.device, self.weights.dtype, checkpointing, self._reads_positions
        )
        return self._family.packed_forward(self.module, packed, self._head_spec)

    def _padded(self, rows: Rows, filler: int = 0, *, left: bool = False) -> torch.Tensor:
        grid = np.full((len(rows), max(map(len, rows))), filler)
        for line, row in zip(grid, rows, strict=True):
            line[slice(len(line) - len(row), None) if left else slice(len(row))] = row
        return to_device(self.device, grid)

    def _inputs(self, rows: Rows, *, left: bool = False) -> dict[str, Any]:
        return {
            "input_ids": self._padded(rows, self.module.config.pad_token_id or 0, left=left),
            "attention_mask": self._padded([np.ones_like(row) for row in rows], left=left),
        }

    def _stock_inputs(self, batch: Batch) -> dict[str, Any]:
        inputs = self._inputs(batch.ids)
        if batch.type_ids and self._takes_types:
            inputs["token_type_ids"] = self._padded(batch.type_ids)
        return inputs

    def _stock_output(self, output: Any) -> torch.Tensor:
        if self._head_spec.type == "QuestionAnswering":
            return torch.stack([output.start_logits, output.end_logits], dim=-1)
        return output.last_hidden_state if self._head_spec.type == "Embedding" else output.logits

    def _padded_forward(
        self, batch: Batch, checkpointing: bool, head: ChunkedLMHead | None
    ) -> Outputs:
        inputs, hidden = self._stock_inputs(batch), []
        if getattr(self.module.config, "use_cache", False):
            inputs["use_cache"] = False

        def skip_logits(output_layer: torch.nn.Module, given: tuple[torch.Tensor]) -> torch.Tensor:
            # Keep the head's input, and let the head itself run on no tokens.
            hidden.append(given[0])
            return given[0][:, :0]

        with checkpointed(self._blocks if checkpointing else []), ExitStack() as hooks:
            if head:
                hooks.enter_context(head.layer.register_forward_pre_hook(skip_logits))
            outputs = self._stock_output(self.module(**inputs, return_dict=True))
        if self._reads_positions:
            rows = np.repeat(np.arange(len(batch.ids)), list(map(len, batch.positions)))
            indices = to_device(self.device, np.stack([rows, np.concatenate(batch.positions)]))
            outputs = (hidden[0] if hidden else outputs)[indices[0], indices[1]]
        return ChunkedLogits(outputs, head) if head and hidden else outputs.to(self.module.dtype)

    def generate(self, prompts: Rows, decoding: Decoding) -> list[np.ndarray]:
        eos, sampler = self.module.generation_config.eos_token_id, decoding.sampler
        continues = not self.module.config.is_encoder_decoder
        ends = [*decoding.stops, *([eos] if isinstance(eos, int) else eos or [])]

        def checked(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            # A score of -inf only bans a token.
            if not scores.amax(1).isfinite().all():
                raise FloatingPointError
            return sampler(scores) if sampler else scores

        with self._autocast(), quiet():
            generated = self.module.generate(
                **self._inputs(prompts, left=continues),
                max_new_tokens=decoding.max_tokens,
                do_sample=False,
                num_beams=decoding.beams,
                num_return_sequences=1,
                use_cache=True,
                logits_processor=[checked],
                eos_token_id=ends or None,
                pad_token_id=self.module.config.pad_token_id,
            )
        # An encoder-decoder's result starts with its decoder's start token, and not the prompt.
        rows = generated[:, max(map(len, prompts)) if continues else 1 :].cpu().numpy()
        return [row[np.isin(row, ends).cumsum() == 0] for row in rows]

    def dummy_rows(self, lengths: Sequence[int]) -> list[np.ndarray]:
        # A real row's two ends are kept, since some heads look for its special tokens.
        first, *body, last = self._sample
        return [np.array([first, *np.resize(body, max(n - 2, 0)), last][:n]) for n in lengths]

    def _dummy_batch(self, lengths: Sequence[int]) -> Batch:
        positions = [np.unique([0, n // 2, n - 1]) for n in lengths]
        return Batch(self.dummy_rows(lengths), positions=positions)

    def _packed_forward_runs(self) -> bool:
        """Another release of transformers may have moved the layers that it calls."""
        try:
            with torch.no_grad():
                self._forward(self._dummy_batch([3]))
        except (AttributeError, TypeError):
            return False
        return True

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
        with torch.no_grad():
            stock: Any = self._padded_forward(batch, False, None)
            if not matches(self._forward(batch)):
                self.packed, self.layout = False, RowLayout(padded=True)
                self.lm_head = self.lm_head if matches(self._forward(batch)) else None

    @torch.enable_grad()
    def trace_stock_forward(
        self, lengths: Sequence[int] = (3,), head: ChunkedLMHead | None = None
    ) -> Outputs:
        """On dummy rows. The outputs' autograd graph shows what reads each parameter."""
        return self._padded_forward(self._dummy_batch(lengths), False, head)

    def running(self, *, generating: bool = False) -> AbstractContextManager[Any]:
        if self.packed and not generating:
            return nullcontext()
        return device_of(self.device).products(self.weights.dtype).in_stock_code(self.module)
