"""The BiLSTM-CRF tagger, over frozen embeddings."""

from pathlib import Path

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.data.chain import Chain
from snugfit.data.encoders.spelling import words_of
from snugfit.models import layers
from snugfit.models.network import EpochPosition
from snugfit.models.recurrent.body import locked_dropout
from snugfit.models.recurrent.cells import Lstm
from snugfit.models.recurrent.config import Config
from snugfit.models.recurrent.embeddings.embedding import Sentences, groups
from snugfit.models.recurrent.embeddings.pooled_vectors import PooledVectors
from snugfit.models.recurrent.embeddings.stack import Stack
from snugfit.models.recurrent.network import RecurrentNetwork
from snugfit.models.recurrent.time_steps import Lattice, TimeSteps
from snugfit.models.spec import TrainingSetup
from snugfit.run_files import POOLED_VECTORS

_WORD_DROPOUT, _LOCKED_DROPOUT = 0.05, 0.5


class _BothWays(torch.nn.Module):
    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.forwards, self.backwards = Lstm(inputs, size), Lstm(inputs, size)

    def forward(self, values: torch.Tensor, steps: TimeSteps) -> torch.Tensor:
        start = [values.new_zeros(steps.rows, size) for size in self.forwards.state_sizes]
        onward = self.forwards(values, steps, list(start))
        back = self.backwards(values.index_select(0, steps.mirrored), steps, list(start))
        return torch.cat([onward, back.index_select(0, steps.mirrored)], dim=1)


class _Body(torch.nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        # With the embeddings frozen, this is what adapts them.
        self.embedding = layers.Linear(config.input_size, config.input_size)
        widths = [config.input_size, *(2 * size for size in config.sizes[:-1])]
        self.layers = torch.nn.ModuleList(map(_BothWays, widths, config.sizes))


class _Head(layers.Linear):
    def __init__(self, inputs: int, states: int) -> None:
        super().__init__(inputs, states)
        self.transitions = torch.nn.Parameter(torch.zeros(states + 1, states + 1))


class Tagger(torch.nn.Module):
    def __init__(self, config: Config, dropout: float | None) -> None:
        super().__init__()
        self.body, self.head = _Body(config), _Head(2 * config.sizes[-1], len(Chain(config.labels)))
        self._rates = (_WORD_DROPOUT, _LOCKED_DROPOUT) if dropout is None else (dropout, dropout)

    def forward(self, vectors: torch.Tensor, steps: TimeSteps) -> Lattice:
        of_words, locked = self._rates if self.training else (0.0, 0.0)
        if of_words:
            vectors.mul_(vectors.new_empty(len(vectors), 1).bernoulli_(1 - of_words))
        values = self.body.embedding(locked_dropout(vectors, steps, locked))
        for layer in self.body.layers:
            values = locked_dropout(layer(values, steps), steps, locked)
        return Lattice(self.head(values), self.head.transitions, steps)


class TaggerNetwork(RecurrentNetwork):
    def __init__(
        self,
        model: Tagger,
        config: Config,
        training: TrainingSetup | None,
        stack: Stack,
        pool: PooledVectors | None,
    ) -> None:
        super().__init__(model, config, training)
        self._stack, self._pool, self.embedding_bytes = stack, pool, stack.working_bytes

    def weight_bytes(self) -> int:
        return super().weight_bytes() + self._stack.weight_bytes

    def begin_batch(self, batch: Batch, position: EpochPosition) -> None:
        stack, pool, sentences = self._stack, self._pool, _sentences(batch)
        for layer in self.module.modules():
            if isinstance(layer, Lstm):
                layer.draw()
        stack.foresee(sentences, map(_sentences, position.upcoming))
        if not pool:
            return
        pool.table.roll_back()
        if position.is_first:
            pool.table.clear()
        for group in groups(sentences, stack.group_words // 4) if self.module.training else ():
            vectors = np.empty((sum(map(len, group)), stack.context_width), np.float32)
            stack.in_context(group, vectors)
            pool.learn(group, vectors)

    def commit(self) -> None:
        if self._pool:
            self._pool.table.commit()

    def __call__(self, batch: Batch, *, checkpointing: bool = False) -> Lattice:
        steps = TimeSteps(np.array([len(own) for own in batch.positions if len(own)]), self.device)
        vectors = self.vectors(_sentences(batch), steps.tokens)[steps.source]
        return self.module(vectors.to(self.device, self.module.head.weight.dtype), steps)

    def vectors(self, sentences: Sentences, words: int) -> torch.Tensor:
        """For each word: its vectors in context, those out of it, and any pooled ones."""
        stack, vectors = self._stack, torch.zeros(words, self.config.input_size)
        # Probes have no words.
        if sentences:
            own, plain, pooled = np.split(vectors.numpy(), [stack.context_width, stack.width], 1)
            stack.in_context(sentences, own)
            stack.out_of_context(sentences, plain)
            if self._pool:
                self._pool.read(sentences, own, pooled, learnt=self.module.training)
        return vectors

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self._pool:
            self._pool.table.copy_committed(folder / POOLED_VECTORS)


def _sentences(batch: Batch) -> Sentences:
    rows = zip(batch.ids, batch.extras.get("characters", ()), batch.positions, strict=False)
    return [
        words_of(lengths, characters) for lengths, characters, positions in rows if len(positions)
    ]
