"""A recurrent language model, which carries each stream's state from block to block."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from snugfit.data.batch import SCORED_STREAMS, Batch, Rows
from snugfit.models import layers
from snugfit.models.lm_head import ChunkedLMHead, ChunkedLogits
from snugfit.models.network import EpochPosition
from snugfit.models.recurrent.body import Body, DropoutRates, locked_dropout
from snugfit.models.recurrent.cells import State
from snugfit.models.recurrent.config import Config, save_model
from snugfit.models.recurrent.network import RecurrentNetwork
from snugfit.models.spec import TrainingSetup
from snugfit.run_files import CARRIED_STATE

# Merity et al. 2017: on the last layer's output, and on its change from token to token.
_SIZE_PENALTY, _CHANGE_PENALTY = 2.0, 1.0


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
        self._sizes = [size for cell in model.body.cells for size in cell.state_sizes]
        streams = {True: training.recipe.batch_size if training else 0, False: SCORED_STREAMS}
        # A block reads one slot and writes the other, so a step that is redone starts alike.
        self._carried = {
            mode: model.head.weight.new_zeros(2, count, sum(self._sizes))
            for mode, count in streams.items()
        }
        self._tokens_a_pair = 1.0
        self._written: list[torch.Tensor] = []

    def weight_bytes(self) -> int:
        return super().weight_bytes() + sum(states.nbytes for states in self._carried.values())

    def begin_batch(self, batch: Batch, position: EpochPosition) -> None:
        self._body.draw()
        slot = (self._streams(batch)[1] + 1) % 2 if "streams" in batch.extras else None
        self._written = [] if slot is None else [self._carried[self.module.training][slot].zero_()]
        counts = np.array([len(positions) for positions in batch.positions])
        self._tokens_a_pair = counts.sum() / max((counts - 1).clip(min=0).sum(), 1)

    def __call__(self, batch: Batch, *, checkpointing: bool = False) -> ChunkedLogits:
        read = [
            ids[: len(own)] for ids, own in zip(batch.ids, batch.positions, strict=True) if len(own)
        ]
        outputs, steps = self._body(read, state := self._state_before(batch, len(read)))
        if "streams" in batch.extras:
            streams, _ = self._streams(batch)
            flat = torch.cat(list(itertools.chain(*state)), dim=1)
            self._written[0][streams] = flat
        if not self.module.training:
            return ChunkedLogits(outputs[steps.by_row], self.lm_head)
        dropped, penalty = locked_dropout(outputs, steps, self._body.rates.output), None
        if self.config.family != "char-lstm":
            earlier = outputs.index_select(0, steps.before[steps.rows :] - steps.rows)
            change = (outputs[steps.rows :] - earlier).square().sum() * self._tokens_a_pair
            penalty = _SIZE_PENALTY * dropped.square().sum() + _CHANGE_PENALTY * change
            penalty = penalty / outputs.shape[1]
        return ChunkedLogits(dropped.index_select(0, steps.by_row), self.lm_head, penalty)

    def _streams(self, batch: Batch) -> tuple[list[int], int]:
        streams = batch.extras["streams"]
        return [int(stream) for stream, _ in streams], int(streams[0][1])

    def _state_before(self, batch: Batch, rows: int) -> list[State]:
        streams, turn = self._streams(batch) if "streams" in batch.extras else ([], 0)
        if not turn:
            return self._body.first_state(rows)
        parts = iter(self._carried[self.module.training][turn % 2, streams].split(self._sizes, 1))
        return [[next(parts) for _ in cell.state_sizes] for cell in self._body.cells]

    def generate(self, prompts: Rows, max_tokens: int, stops: Sequence[int]) -> list[np.ndarray]:
        state, written = self._body.first_state(len(prompts)), np.empty((len(prompts), 0), int)
        given = prompts
        while written.shape[1] < max_tokens and not np.isin(written, stops).any(1).all():
            outputs, steps = self._body(given, state)
            logits = self.lm_head.layer(outputs[steps.last - steps.rows])
            if not logits.isfinite().all():
                raise FloatingPointError
            written = np.column_stack([written, logits.argmax(1).cpu().numpy()])
            given = list(written[:, -1:])
        return [row[np.isin(row, stops).cumsum() == 0] for row in written]

    def save(self, folder: Path) -> None:
        tensors = self.module.state_dict()
        if self.lm_head.layer.weight is self._body.embedding.weight:
            del tensors["head.weight"]
        save_model(folder, self.config, tensors)

    def carried_state(self) -> list[torch.Tensor]:
        return self._written

    def save_carried_state(self, checkpoint: Path) -> None:
        save_file({"states": self._carried[True]}, checkpoint / CARRIED_STATE)

    def load_carried_state(self, checkpoint: Path) -> None:
        self._carried[True].copy_(load_file(checkpoint / CARRIED_STATE)["states"])
