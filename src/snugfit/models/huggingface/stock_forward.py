"""The model's own forward pass and `generate`, on padded rows. Any model can run this way."""

import inspect
import warnings
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit.data.batch import Batch, Rows
from snugfit.engine.activation_checkpointing import checkpointed, layers_of
from snugfit.engine.transfer import Array, move
from snugfit.models.head import SEQ2SEQ_LM, Head
from snugfit.models.huggingface import generation_settings
from snugfit.models.huggingface.hub import quiet
from snugfit.models.lm_head import ChunkedLMHead, ChunkedLogits
from snugfit.models.sampling import Decoding

Outputs = torch.Tensor | ChunkedLogits


class PaddedBatch(NamedTuple):
    arguments: dict[str, Array]
    outputs: tuple[Array, Array] | None
    """The row and the position of each token that the loss reads. None for one output a row."""


def seq2seq_sides(model: Any, batch: Batch) -> tuple[Rows, Rows]:
    """The sources, and the decoder's inputs: each target, moved right by a start token.

    A row is a source and then its target, which starts at `extras["source_length"]`.
    """
    start = getattr(model.config, "decoder_start_token_id", None)
    start = model.generation_config.decoder_start_token_id if start is None else start
    rows = list(zip(batch.ids, np.concatenate(batch.extras["source_length"]), strict=True))
    return [ids[:n] for ids, n in rows], [np.append(start, ids[n:-1]) for ids, n in rows]


def _padded(rows: Rows, filler: int = 0, *, left: bool = False) -> np.ndarray:
    grid = np.full((len(rows), max(map(len, rows))), filler, dtype=np.int64)
    for line, row in zip(grid, rows, strict=True):
        line[slice(len(line) - len(row), None) if left else slice(len(row))] = row
    return grid


class StockForward:
    def __init__(self, model: Any, head: Head) -> None:
        self._model, self._head = model, head
        self.blocks = layers_of(model) if model.supports_gradient_checkpointing else []
        self._takes_types = "token_type_ids" in inspect.signature(model.forward).parameters

    def _ids_and_mask(self, rows: Rows, *, left: bool = False) -> dict[str, Array]:
        return {
            "input_ids": _padded(rows, self._model.config.pad_token_id or 0, left=left),
            "attention_mask": _padded([np.ones_like(row) for row in rows], left=left),
        }

    def prepare(self, batch: Batch) -> PaddedBatch:
        if self._head == SEQ2SEQ_LM:
            sources, targets = seq2seq_sides(self._model, batch)
            arguments = self._ids_and_mask(sources)
            arguments["decoder_input_ids"] = _padded(targets, self._model.config.pad_token_id)
        else:
            arguments = self._ids_and_mask(batch.ids)
        if batch.type_ids and self._takes_types:
            arguments["token_type_ids"] = _padded(batch.type_ids)
        if self._head.type == "SequenceClassification":
            return PaddedBatch(arguments, None)
        rows = np.repeat(np.arange(len(batch.ids)), list(map(len, batch.positions)))
        return PaddedBatch(arguments, (rows, np.concatenate(batch.positions).astype(np.int64)))

    def __call__(
        self, inputs: PaddedBatch, lm_head: ChunkedLMHead | None, *, checkpointing: bool = False
    ) -> Outputs:
        arguments, hidden = inputs.arguments | {"return_dict": True}, []
        if getattr(self._model.config, "use_cache", False):
            arguments["use_cache"] = False

        def skip_logits(output_layer: torch.nn.Module, given: tuple[torch.Tensor]) -> torch.Tensor:
            # Keep the head's input, and let the head itself run on no tokens.
            hidden.append(given[0])
            return given[0][:, :0]

        with checkpointed(self.blocks if checkpointing else []), ExitStack() as hooks:
            if lm_head:
                hooks.enter_context(lm_head.layer.register_forward_pre_hook(skip_logits))
            outputs = self._tensor_of(self._model(**arguments))
        if inputs.outputs:
            outputs = (hidden[0] if hidden else outputs)[inputs.outputs]
        if lm_head and hidden:
            return ChunkedLogits(outputs, lm_head)
        return outputs.to(self._model.dtype)

    def _tensor_of(self, output: Any) -> torch.Tensor:
        if self._head.type == "QuestionAnswering":
            return torch.stack([output.start_logits, output.end_logits], dim=-1)
        return output.last_hidden_state if self._head.type == "Embedding" else output.logits

    def generate(self, prompts: Rows, decoding: Decoding) -> list[np.ndarray]:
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

        plain = {"do_sample": False, "num_return_sequences": 1, "use_cache": True}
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
                pad_token_id=model.config.pad_token_id,
            )
        # An encoder-decoder's result starts with its decoder's start token, and not the prompt.
        rows = generated[:, max(map(len, prompts)) if continues else 1 :].cpu().numpy()
        return [row[np.isin(row, ends).cumsum() == 0] for row in rows]
