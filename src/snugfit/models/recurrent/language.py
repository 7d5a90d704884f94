"""A recurrent language model, which carries each stream's state from block to block."""

import itertools
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from snugfit.data.batch import EVAL_STREAMS, Batch, Rows
from snugfit.models import layers
from snugfit.models.lm_head import ChunkedLMHead, ChunkedLogits
from snugfit.models.network import EpochPosition
from snugfit.models.recurrent.body import Body, DropoutRates, locked_dropout
from snugfit.models.recurrent.cells import State
from snugfit.models.recurrent.config import Config
from snugfit.models.recurrent.network import RecurrentNetwork
from snugfit.models.sampling import Decoding
from snugfit.models.spec import TrainingSetup
from snugfit.records.run_files import CARRIED_STATE

# Activation regularization (AR) and temporal AR of the last layer, from Merity et al. 2017.
_AR_ALPHA, _TAR_BETA = 2.0, 1.0


def _streams_and_block(batch: Batch) -> tuple[list[int], int]:
    streams = batch.extras["streams"]  # For each row: its stream, and the block's index in it.
    return [int(stream) for stream, _ in streams], int(streams[0][1])


class LanguageModel(torch.nn.Module):
    def __init__(self, config: Config, rates: DropoutRates) -> None:
        super().__init__()
        self.body = Body(config, rates)
        self.head = layers.Linear(config.output_size, config.vocabulary_size)
        torch.nn.init.uniform_(self.head.weight, -0.1, 0.1)
        torch.nn.init.zeros_(self.head.bias)
        if config.family != "char-lstm":
            self.head.weight = self.body.embedding.weight


class LanguageNetwork(RecurrentNetwork):
    lm_head: ChunkedLMHead

    def __init__(
        self, model: LanguageModel, config: Config, training: TrainingSetup | None
    ) -> None:
        super().__init__(model, config, training)
        self._body, self.lm_head = model.body, ChunkedLMHead(model.head)
        self._state_sizes = [size for cell in model.body.cells for size in cell.state_sizes]
        streams = {True: training.recipe.batch_size if training else 0, False: EVAL_STREAMS}
        # [2, streams, state size], keyed by `module.training`. Each block reads one of the two
        # slots and writes the other, so a retried step starts from the same state.
        self._carried = {
            mode: model.head.weight.new_zeros(2, count, sum(self._state_sizes))
            for mode, count in streams.items()
        }
        self._tar_scale = 1.0
        self._new_states: list[torch.Tensor] = []
        self.weights.other_bytes = sum(states.nbytes for states in self._carried.values())

    def begin_batch(self, batch: Batch, position: EpochPosition) -> None:
        self._body.prepare_step()
        self._new_states = []
        if "streams" in batch.extras:
            _, block = _streams_and_block(batch)
            self._new_states = [self._carried[self.module.training][(block + 1) % 2].zero_()]
        counts = np.array([len(positions) for positions in batch.positions])
        # TAR is a mean over pairs of neighbouring tokens, but the loss is divided by the tokens.
        self._tar_scale = counts.sum() / max((counts - 1).clip(min=0).sum(), 1)

    def forward(self, batch: Batch, *, checkpointing: bool = False) -> ChunkedLogits:
        rows = zip(batch.ids, batch.positions, strict=True)
        inputs = [ids[: len(positions)] for ids, positions in rows if len(positions)]
        outputs, steps = self._body(inputs, state := self._carried_into(batch, len(inputs)))
        if "streams" in batch.extras:
            streams, _ = _streams_and_block(batch)
            flat = torch.cat(list(itertools.chain(*state)), dim=1)
            self._new_states[0][streams] = flat
        if not self.module.training:
            return ChunkedLogits(outputs[steps.unpack_index], self.lm_head)
        dropped, penalty = locked_dropout(outputs, steps, self._body.rates.output), None
        if self.config.family != "char-lstm":
            previous = outputs.index_select(0, steps.previous[steps.num_rows :] - steps.num_rows)
            change = (outputs[steps.num_rows :] - previous).square().sum() * self._tar_scale
            penalty = _AR_ALPHA * dropped.square().sum() + _TAR_BETA * change
            penalty = penalty / outputs.shape[1]
        return ChunkedLogits(dropped.index_select(0, steps.unpack_index), self.lm_head, penalty)

    def _carried_into(self, batch: Batch, rows: int) -> list[State]:
        streams, block = _streams_and_block(batch) if "streams" in batch.extras else ([], 0)
        if block == 0:
            return self._body.initial_state(rows)
        flat = self._carried[self.module.training][block % 2, streams]
        parts = iter(flat.split(self._state_sizes, 1))
        return [[next(parts) for _ in cell.state_sizes] for cell in self._body.cells]

    def generate(self, prompts: Rows, decoding: Decoding) -> list[np.ndarray]:
        max_tokens, stops, sampler = decoding.max_tokens, decoding.stops, decoding.sampler
        inputs, state = prompts, self._body.initial_state(len(prompts))
        generated = np.empty((len(prompts), 0), int)
        while generated.shape[1] < max_tokens and not np.isin(generated, stops).any(1).all():
            outputs, steps = self._body(inputs, state)
            logits = self.lm_head.layer(outputs[steps.final - steps.num_rows])
            if not logits.isfinite().all():
                raise FloatingPointError
            logits = sampler(logits) if sampler else logits
            generated = np.column_stack([generated, logits.argmax(1).cpu().numpy()])
            inputs = list(generated[:, -1:])
        return [row[np.isin(row, stops).cumsum() == 0] for row in generated]

    def carried_state(self) -> list[torch.Tensor]:
        return self._new_states

    def save_carried_state(self, checkpoint: Path) -> None:
        save_file({"states": self._carried[True]}, checkpoint / CARRIED_STATE)

    def load_carried_state(self, checkpoint: Path) -> None:
        self._carried[True].copy_(load_file(checkpoint / CARRIED_STATE)["states"])
