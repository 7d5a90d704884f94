"""The model's own forward pass and `generate`, on padded rows. Any model can run this way."""

import inspect
import itertools
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit.data.batch import Batch, Rows
from snugfit.engine.activation_checkpointing import checkpointed, layers_of
from snugfit.engine.transfer import Array, move
from snugfit.errors import InputError
from snugfit.models.head import SEQ2SEQ_LM, Head
from snugfit.models.huggingface import generation_settings
from snugfit.models.huggingface.hub import quiet
from snugfit.models.huggingface.sparse_attention import longest_dense_row
from snugfit.models.lm_head import ChunkedLMHead, ChunkedLogits
from snugfit.models.sampling import Decoding

Outputs = torch.Tensor | ChunkedLogits


class Padding(Enum):
    """How rows can run together and still get the outputs that they have alone. Cheapest first."""

    RIGHT = auto()
    LEFT = auto()
    """XLNet's classifier reads the last position."""
    EQUAL_LENGTHS = auto()
    """ConvBERT and FNet mix their padding into the other tokens, whatever the mask says."""
    ALONE = auto()
    """The rows of a batch bear on each other, as where they share an expert's capacity."""


class PaddedBatch(NamedTuple):
    arguments: dict[str, Array]
    outputs: tuple[Array, Array] | None
    """The row and the position of each token that the loss reads. None for one output a row."""


def decoder_start(model: Any) -> int | None:
    """The token before each target, or None if that is the target's own last one, as in mBART."""
    start = getattr(model.config, "decoder_start_token_id", None)
    start = model.generation_config.decoder_start_token_id if start is None else start
    padding, shifted = model.config.pad_token_id or 0, None
    labels = [(start or 0) + padding + n for n in (1, 2, 3)]
    # Some models have no such method, and some refuse a config that names no start token.
    with suppress(AttributeError, ValueError, TypeError):
        shift = model.prepare_decoder_input_ids_from_labels
        (shifted,) = shift(torch.tensor([labels], device="cpu")).tolist()
    if shifted and shifted[1:] == labels[:-1]:
        return None if shifted[0] == labels[-1] else shifted[0]
    if shifted or start is None:
        raise InputError(
            f"This {model.config.model_type} model does not start its decoder with a "
            "decoder_start_token_id from its config.json, and snugfit knows no other way."
        )
    return start


def seq2seq_sides(start: int | None, batch: Batch) -> tuple[Rows, Rows]:
    """The sources, and the decoder's inputs: each target, moved right by its `decoder_start`.

    A row is a source and then its target, which starts at `extras["source_length"]`.
    """
    rows = list(zip(batch.ids, np.concatenate(batch.extras["source_length"]), strict=True))
    targets = [np.append(ids[-1] if start is None else start, ids[n:-1]) for ids, n in rows]
    return [ids[:n] for ids, n in rows], targets


def longest_to_batch(config: Any) -> float:
    """A longer row would change the rotary embeddings or the attention of the rows beside it."""
    limits, config = [longest_dense_row(config)], config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    # Some models have parameters for each type of layer.
    for each in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        if each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
        elif each.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(limits)


def keep_attention_softcap(model: Any) -> None:
    """transformers' default attention leaves out the cap that Gemma 2 was trained with."""
    if any(getattr(module, "attn_logit_softcapping", None) for module in model.modules()):
        model.set_attn_implementation("eager")


def _padded(rows: Rows, filler: int = 0, *, left: bool = False) -> np.ndarray:
    grid = np.full((len(rows), max(map(len, rows))), filler, dtype=np.int64)
    for line, row in zip(grid, rows, strict=True):
        line[slice(len(line) - len(row), None) if left else slice(len(row))] = row
    return grid


class StockForward:
    def __init__(self, model: Any, head: Head) -> None:
        self._model, self._head = model, head
        self._config = model.config if head == SEQ2SEQ_LM else model.config.get_text_config()
        self.blocks = layers_of(model) if model.supports_gradient_checkpointing else []
        self._takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        self._start = decoder_start(model) if head == SEQ2SEQ_LM else None
        self.longest_to_batch = longest_to_batch(model.config)
        self._dynamic_rotations = [
            module for module in model.modules() if getattr(module, "rope_type", None) == "dynamic"
        ]
        self.padding = Padding.RIGHT
        """Until a trial shows that the model needs another."""

    def groups(self, sizes: Sequence[tuple[int, ...]], padding: Padding) -> list[np.ndarray]:
        """The runs of rows that can go through the model together. A row has a size a side."""

        def key(row: int) -> object:
            if padding is Padding.ALONE:
                return row
            can_pad = padding is not Padding.EQUAL_LENGTHS
            return None if can_pad and max(sizes[row]) <= self.longest_to_batch else sizes[row]

        return [np.array([*rows]) for _, rows in itertools.groupby(range(len(sizes)), key)]

    def _ids_and_mask(self, rows: Rows, *, left: bool = False) -> dict[str, Array]:
        return {
            "input_ids": _padded(rows, self._config.pad_token_id or 0, left=left),
            "attention_mask": _padded([np.ones_like(row) for row in rows], left=left),
        }

    def prepare(self, batch: Batch) -> tuple[PaddedBatch, ...]:
        """One for each pass through the model. Together they take no more memory than one would."""
        sides = seq2seq_sides(self._start, batch) if self._head == SEQ2SEQ_LM else (batch.ids,)
        sizes = [tuple(map(len, row)) for row in zip(*sides, strict=True)]
        return tuple(self._prepare(batch.take(rows)) for rows in self.groups(sizes, self.padding))

    def _prepare(self, batch: Batch) -> PaddedBatch:
        left = self.padding is Padding.LEFT
        if self._head == SEQ2SEQ_LM:
            sources, targets = seq2seq_sides(self._start, batch)
            arguments = self._ids_and_mask(sources)
            arguments["decoder_input_ids"] = _padded(targets, self._model.config.pad_token_id)
        else:
            arguments = self._ids_and_mask(batch.ids, left=left)
        if batch.type_ids and self._takes_types:
            arguments["token_type_ids"] = _padded(batch.type_ids, left=left)
        if self._head.type == "SequenceClassification":
            return PaddedBatch(arguments, None)
        rows = np.repeat(np.arange(len(batch.ids)), list(map(len, batch.positions)))
        return PaddedBatch(arguments, (rows, np.concatenate(batch.positions).astype(np.int64)))

    def __call__(
        self,
        inputs: tuple[PaddedBatch, ...],
        lm_head: ChunkedLMHead | None,
        *,
        checkpointing: bool = False,
    ) -> Outputs:
        with checkpointed(self.blocks if checkpointing else []):
            parts = [self._outputs(part, lm_head) for part in inputs]
        outputs = torch.cat(parts) if len(parts) > 1 else parts[0]
        return ChunkedLogits(outputs, lm_head) if lm_head else outputs.to(self._model.dtype)

    def _outputs(self, inputs: PaddedBatch, lm_head: ChunkedLMHead | None) -> torch.Tensor:
        hidden = []

        def skip_logits(output_layer: torch.nn.Module, given: tuple[torch.Tensor]) -> torch.Tensor:
            # Keep the head's input, and let the head itself run on no tokens.
            hidden.append(given[0])
            return given[0][:, :0]

        with ExitStack() as hooks:
            if lm_head:
                hooks.enter_context(lm_head.layer.register_forward_pre_hook(skip_logits))
            outputs = self._tensor_of(self.call(inputs.arguments))
        outputs = hidden[0] if lm_head else outputs
        return outputs[inputs.outputs] if inputs.outputs else outputs

    def _forget_earlier_lengths(self) -> None:
        """A dynamic rotary embedding would keep the frequencies of the longest row so far."""
        for rotation in self._dynamic_rotations:
            rotation.max_seq_len_cached = 0

    def call(self, arguments: dict[str, Array]) -> Any:
        self._forget_earlier_lengths()
        no_cache = {"use_cache": False} if getattr(self._config, "use_cache", False) else {}
        return self._model(**arguments, **no_cache, return_dict=True)

    def _tensor_of(self, output: Any) -> torch.Tensor:
        if self._head.type == "QuestionAnswering":
            return torch.stack([output.start_logits, output.end_logits], dim=-1)
        if self._head.type != "Embedding":
            return output.logits
        # Llama 4's wrapper has no class without its LM head.
        if "last_hidden_state" not in output:
            raise InputError(
                f"A {self._model.config.model_type} model gives no last_hidden_state to pool, so "
                "it cannot do --task embed. Choose another model."
            )
        return output.last_hidden_state

    def generate(
        self, prompts: Rows, decoding: Decoding, *, use_cache: bool = True
    ) -> list[np.ndarray]:
        model, sampler, settings = self._model, decoding.sampler, self._model.generation_config
        eos, continues = settings.eos_token_id, not model.config.is_encoder_decoder
        is_padded = len(set(map(len, prompts))) > 1
        if is_padded and generation_settings.see_padding(settings, continues_prompt=continues):
            return [self.generate([ids], decoding.of_rows([n]))[0] for n, ids in enumerate(prompts)]
        ends = [*decoding.stops, *([eos] if isinstance(eos, int) else eos or [])]

        def checked(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            # A score of -inf only bans a token.
            if not scores.amax(1).isfinite().all():
                raise FloatingPointError
            return sampler(scores) if sampler else scores

        self._forget_earlier_lengths()
        plain = {"do_sample": False, "num_return_sequences": 1, "use_cache": use_cache}
        with quiet(), warnings.catch_warnings():
            # A dry run asks for fewer tokens than the model's `min_length`.
            warnings.filterwarnings("ignore", "Unfeasible length constraints")
            generated = model.generate(
                **move(self._ids_and_mask(prompts, left=continues), model.device),
                **dict.fromkeys(generation_settings.not_applied(settings)) | plain,
                max_new_tokens=decoding.max_tokens,
                num_beams=decoding.beams,
                logits_processor=[checked],
                eos_token_id=ends or None,
                pad_token_id=self._config.pad_token_id or 0,
            )
        # An encoder-decoder's result starts with its decoder's start token, and not the prompt.
        rows = generated[:, max(map(len, prompts)) if continues else 1 :].cpu().numpy()
        return [row[np.isin(row, ends).cumsum() == 0] for row in rows]
