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
from snugfit.models.recurrent.crf import CrfScores
from snugfit.models.recurrent.embeddings.embedding import Sentences, batched
from snugfit.models.recurrent.embeddings.pooled_vectors import PooledVectors
from snugfit.models.recurrent.embeddings.stack import StackedEmbeddings
from snugfit.models.recurrent.network import RecurrentNetwork, RecurrentSaver, RecurrentWeights
from snugfit.models.recurrent.time_steps import TimeSteps
from snugfit.models.spec import TrainingSetup
from snugfit.records.run_files import POOLED_VECTORS

_WORD_DROPOUT, _LOCKED_DROPOUT = 0.05, 0.5


class _BiLstm(torch.nn.Module):
    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.forwards, self.backwards = Lstm(inputs, size), Lstm(inputs, size)

    def forward(self, values: torch.Tensor, steps: TimeSteps) -> torch.Tensor:
        zeros = [values.new_zeros(steps.num_rows, size) for size in self.forwards.state_sizes]
        left_to_right = self.forwards(values, steps, list(zeros))
        reverse = steps.reverse_index
        right_to_left = self.backwards(values.index_select(0, reverse), steps, list(zeros))
        return torch.cat([left_to_right, right_to_left.index_select(0, reverse)], dim=1)


class _Body(torch.nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        # The stacked embeddings are frozen, so this trainable projection adapts them.
        self.embedding = layers.Linear(config.input_size, config.input_size)
        widths = [config.input_size, *(2 * size for size in config.sizes[:-1])]
        self.layers = torch.nn.ModuleList(map(_BiLstm, widths, config.sizes))


class _Head(layers.Linear):
    def __init__(self, inputs: int, states: int) -> None:
        super().__init__(inputs, states)
        self.transitions = torch.nn.Parameter(torch.zeros(states + 1, states + 1))


class Tagger(torch.nn.Module):
    def __init__(self, config: Config, dropout: float | None) -> None:
        super().__init__()
        self.body, self.head = _Body(config), _Head(2 * config.sizes[-1], len(Chain(config.labels)))
        self._rates = (_WORD_DROPOUT, _LOCKED_DROPOUT) if dropout is None else (dropout, dropout)

    def forward(self, vectors: torch.Tensor, steps: TimeSteps) -> CrfScores:
        word_rate, locked_rate = self._rates if self.training else (0.0, 0.0)
        if word_rate:
            vectors.mul_(vectors.new_empty(len(vectors), 1).bernoulli_(1 - word_rate))
        values = self.body.embedding(locked_dropout(vectors, steps, locked_rate))
        for layer in self.body.layers:
            values = locked_dropout(layer(values, steps), steps, locked_rate)
        return CrfScores(self.head(values), self.head.transitions, steps)


class _PoolSaver(RecurrentSaver):
    def __init__(
        self, model: Tagger, config: Config, weights: RecurrentWeights, pool: PooledVectors
    ) -> None:
        super().__init__(model, config, weights)
        self._pool = pool

    def save(self, folder: Path) -> None:
        super().save(folder)
        self._pool.table.copy_committed(folder / POOLED_VECTORS)


class TaggerNetwork(RecurrentNetwork):
    def __init__(
        self,
        model: Tagger,
        config: Config,
        training: TrainingSetup | None,
        stack: StackedEmbeddings,
        pool: PooledVectors | None,
    ) -> None:
        super().__init__(model, config, training)
        self._stack, self._pool, self.embedding_bytes = stack, pool, stack.working_bytes
        self.weights.other_bytes = stack.weight_bytes
        if pool:
            self.saver = _PoolSaver(model, config, self.weights, pool)

    def begin_batch(self, batch: Batch, position: EpochPosition) -> None:
        stack, pool, sentences = self._stack, self._pool, _sentences(batch)
        for layer in self.module.modules():
            if isinstance(layer, Lstm):
                layer.prepare_step()
        stack.precompute(sentences, map(_sentences, position.upcoming))
        if not pool:
            return
        pool.table.rollback()  # Undo the updates of a failed attempt at this step.
        if position.is_first:
            pool.table.clear()
        for group in batched(sentences, stack.batch_words // 4) if self.module.training else ():
            vectors = np.empty((sum(map(len, group)), stack.contextual_width), np.float32)
            stack.embed_contextual(group, vectors)
            pool.update(group, vectors)

    def commit(self) -> None:
        if self._pool:
            self._pool.table.commit()

    def forward(self, batch: Batch, *, checkpointing: bool = False) -> CrfScores:
        steps = TimeSteps(np.array([len(row) for row in batch.positions if len(row)]), self.device)
        vectors = self._embed(_sentences(batch), steps.num_tokens)[steps.pack_index]
        return self.module(vectors.to(self.device, self.module.head.weight.dtype), steps)

    def _embed(self, sentences: Sentences, words: int) -> torch.Tensor:
        """[words, input_size]: the contextual vectors, then the static ones, then the pooled."""
        stack, vectors = self._stack, torch.zeros(words, self.config.input_size)
        if sentences:  # The planner's dummy batches have no words.
            boundaries = [stack.contextual_width, stack.width]
            contextual, static, pooled = np.split(vectors.numpy(), boundaries, 1)
            stack.embed_contextual(sentences, contextual)
            stack.embed_static(sentences, static)
            if self._pool:
                self._pool.read(sentences, contextual, pooled, in_table=self.module.training)
        return vectors


def _sentences(batch: Batch) -> Sentences:
    rows = zip(batch.ids, batch.extras.get("characters", ()), batch.positions, strict=False)
    return [words_of(lengths, chars) for lengths, chars, positions in rows if len(positions)]
