"""A recurrent language model, which carries each stream's state from block to block."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from snugfit.data.batches import SCORED_STREAMS, Batch, Rows
from snugfit.models import layers
from snugfit.models.network import CARRIED_FILE, Setup, Turn
from snugfit.models.recurrent.body import Body, Rates, locked_dropout
from snugfit.models.recurrent.cells import State
from snugfit.models.recurrent.config import Config, save_model
from snugfit.models.recurrent.network import RecurrentNetwork
from snugfit.models.vocabulary import Deferred, VocabularyHead

# Merity et al. 2017: on the last layer's output, and on its change from token to token.
_SIZE_PENALTY, _CHANGE_PENALTY = 2.0, 1.0


class LanguageModel(torch.nn.Module):
    def __init__(self, config: Config, rates: Rates) -> None:
        super().__init__()
        self.body = Body(config, rates)
        self.head = layers.Linear(config.output_size, config.vocabulary_size)
        torch.nn.init.uniform_(self.head.weight, -0.1, 0.1)
        torch.nn.init.zeros_(self.head.bias)
        if config.family != "char-lstm":
            self.head.weight = self.body.embedding.weight


class LanguageNetwork(RecurrentNetwork):
    head: VocabularyHead

    def __init__(self, model: LanguageModel, config: Config, setup: Setup) -> None:
        super().__init__(model, config, setup)
        self._body, self.head = model.body, VocabularyHead(model.head)
        self._sizes = [size for cell in model.body.cells for size in cell.state_sizes]
        streams = {True: setup.recipe.batch_size if setup.recipe else 0, False: SCORED_STREAMS}
        # A block reads one slot and writes the other, so a step that is redone starts alike.
        self._carried = {
            training: model.head.weight.new_zeros(2, count, sum(self._sizes))
            for training, count in streams.items()
        }
        self._tokens_a_pair = 1.0
        self._written: list[torch.Tensor] = []

    def weight_bytes(self) -> int:
        return super().weight_bytes() + sum(states.nbytes for states in self._carried.values())

    def begin(self, batch: Batch, turn: Turn) -> None:
        self._body.draw()
        slot = (self._streams(batch)[1] + 1) % 2 if batch.streams else None
        self._written = [] if slot is None else [self._carried[self.module.training][slot].zero_()]
        counts = np.array([len(places) for places in batch.places])
        self._tokens_a_pair = counts.sum() / max((counts - 1).clip(min=0).sum(), 1)

    def __call__(self, batch: Batch, *, recompute: bool = False) -> Deferred:
        read = [
            ids[: len(own)] for ids, own in zip(batch.ids, batch.places, strict=True) if len(own)
        ]
        outputs, ticks = self._body(read, state := self._state_before(batch, len(read)))
        if batch.streams:
            streams, _ = self._streams(batch)
            flat = torch.cat(list(itertools.chain(*state)), dim=1)
            self._written[0][streams] = flat
        if not self.module.training:
            return Deferred(outputs[ticks.by_row], self.head)
        dropped, penalty = locked_dropout(outputs, ticks, self._body.rates.output), None
        if self.config.family != "char-lstm":
            earlier = outputs.index_select(0, ticks.before[ticks.rows :] - ticks.rows)
            change = (outputs[ticks.rows :] - earlier).square().sum() * self._tokens_a_pair
            penalty = _SIZE_PENALTY * dropped.square().sum() + _CHANGE_PENALTY * change
            penalty = penalty / outputs.shape[1]
        return Deferred(dropped.index_select(0, ticks.by_row), self.head, penalty)

    def _streams(self, batch: Batch) -> tuple[list[int], int]:
        return [int(stream) for stream, _ in batch.streams], int(batch.streams[0][1])

    def _state_before(self, batch: Batch, rows: int) -> list[State]:
        streams, turn = self._streams(batch) if batch.streams else ([], 0)
        if not turn:
            return self._body.first_state(rows)
        parts = iter(self._carried[self.module.training][turn % 2, streams].split(self._sizes, 1))
        return [[next(parts) for _ in cell.state_sizes] for cell in self._body.cells]

    def generate(self, prompts: Rows, most: int, stops: Sequence[int]) -> list[np.ndarray]:
        state, written = self._body.first_state(len(prompts)), np.empty((len(prompts), 0), int)
        given = prompts
        while written.shape[1] < most and not np.isin(written, stops).any(1).all():
            outputs, ticks = self._body(given, state)
            logits = self.head.layer(outputs[ticks.last - ticks.rows])
            if not logits.isfinite().all():
                raise FloatingPointError
            written = np.column_stack([written, logits.argmax(1).cpu().numpy()])
            given = list(written[:, -1:])
        return [row[np.isin(row, stops).cumsum() == 0] for row in written]

    def save(self, folder: Path) -> None:
        tensors = self.module.state_dict()
        if self.head.layer.weight is self._body.embedding.weight:
            del tensors["head.weight"]
        save_model(folder, self.config, tensors)

    def carried_on(self) -> list[torch.Tensor]:
        return self._written

    def save_carried(self, checkpoint: Path) -> None:
        save_file({"states": self._carried[True]}, checkpoint / CARRIED_FILE)

    def load_carried(self, checkpoint: Path) -> None:
        self._carried[True].copy_(load_file(checkpoint / CARRIED_FILE)["states"])
