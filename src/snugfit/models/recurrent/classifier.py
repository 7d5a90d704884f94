"""ULMFiT's classifier, whose memory does not grow with a document's length.

A row is read in chunks, with its state carried but detached, and pooled as it goes. So a chunk's
gradient needs only the head's, and a chunk that was not kept can be replayed alone.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batch import Batch
from snugfit.engine.strategies import Encoded
from snugfit.models import layers
from snugfit.models.network import CoupledNetwork, EpochPosition
from snugfit.models.recurrent.body import Body, DropoutRates
from snugfit.models.recurrent.cells import State
from snugfit.models.recurrent.config import Config
from snugfit.models.recurrent.network import RecurrentNetwork
from snugfit.models.recurrent.time_steps import TimeSteps
from snugfit.models.spec import TrainingSetup

CHUNK = 70
_HEAD_SIZE = 50


class _Norm(torch.nn.BatchNorm1d):
    """Its running statistics move only with the update."""

    _pending: list[torch.Tensor] | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        assert self.running_mean is not None and self.running_var is not None
        running = [self.running_mean.clone(), self.running_var.clone()]
        # One row has no spread of its own.
        learns = self.training and len(input) > 1
        self._pending = running if learns else None
        return F.batch_norm(input, running[0], running[1], self.weight, self.bias, learns)

    def commit(self) -> None:
        if self._pending:
            self.running_mean, self.running_var = self._pending


class Classifier(torch.nn.Module):
    def __init__(self, config: Config, rates: DropoutRates) -> None:
        super().__init__()
        self.body = Body(config, rates)
        pooled = 3 * config.output_size
        self.head = torch.nn.Sequential(
            *(_Norm(pooled), torch.nn.Dropout(rates.output)),
            *(layers.Linear(pooled, _HEAD_SIZE, bias=False), torch.nn.ReLU()),
            *(_Norm(_HEAD_SIZE), torch.nn.Dropout(rates.head)),
            layers.Linear(_HEAD_SIZE, len(config.labels), bias=False),
        )


class ClassifierNetwork(RecurrentNetwork, CoupledNetwork):
    layout = replace(RecurrentNetwork.layout, chunk_length=CHUNK)

    def __init__(self, model: Classifier, config: Config, training: TrainingSetup | None) -> None:
        super().__init__(model, config, training)
        table = model.body.embedding
        for weight in self.weights:
            if weight.parameter is table.weight and training and not training.recipe.couples_decay:
                table.train_only(weight, np.union1d(training.active_ids, [0]))

    def begin_batch(self, batch: Batch, position: EpochPosition) -> None:
        self.module.body.draw()

    def commit(self) -> None:
        for layer in self.module.head:
            if isinstance(layer, _Norm):
                layer.commit()

    def encode(self, batch: Batch, retained_tokens: int) -> Encoded:
        body = self.module.body
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in body.parameters())
        chunks = _ChunkedPass(body, batch, retained_tokens if trains else 0)
        with torch.no_grad():
            return Encoded(chunks.pooled(), chunks.backward if trains else None)

    def head(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.module.head(vectors)


class _ChunkedPass:
    """A micro-batch's way through the body, and back."""

    def __init__(self, body: Body, batch: Batch, retained_tokens: int) -> None:
        self._body, self._batch, self._room = body, batch, retained_tokens
        self._lengths = torch.tensor(batch.lengths, device=body.kept_words.device)
        self._starts = range(0, int(batch.lengths[0]), CHUNK)
        self._seed = int(torch.randint(2**62, ())) if body.training else 0
        self._kept: list[tuple[int, torch.Tensor, TimeSteps]] = []
        self._state_after_kept = body.first_state(len(batch.ids))

    def _chunks(self, *, replay: bool) -> Iterator[tuple[int, torch.Tensor, TimeSteps]]:
        """From the first that is not kept. Its masks follow from its place, so a replay's agree."""
        state: list[State] = [list(own) for own in self._state_after_kept]
        for start in self._starts[len(self._kept) :]:
            rows = [ids[start : start + CHUNK] for ids in self._batch.ids if len(ids) > start]
            self._room -= sum(map(len, rows))
            keep = self._room >= 0 and not replay
            random = torch.Generator(self._lengths.device).manual_seed(self._seed + start)
            with torch.set_grad_enabled(keep or replay):
                outputs, steps = self._body(rows, state, random)
            if keep:
                self._kept.append((start, outputs, steps))
                self._state_after_kept = [list(own) for own in state]
            yield start, outputs, steps

    def pooled(self) -> torch.Tensor:
        """Each row's last output, then the largest and the mean of each unit."""
        last = self._body.embedding.weight.new_zeros(len(self._lengths), self._width())
        largest, total = torch.full_like(last, -torch.inf), torch.zeros_like(last)
        self._largest_at = torch.zeros_like(last, dtype=torch.int64)
        for start, outputs, steps in self._chunks(replay=False):
            outputs, rows = outputs.detach(), slice(steps.rows)
            grid = outputs.new_full((len(steps.sizes), steps.rows, last.shape[1]), -torch.inf)
            grid[steps.position, steps.row] = outputs
            best, at = grid.max(0)
            self._largest_at[rows] = torch.where(
                best > largest[rows], start + at, self._largest_at[rows]
            )
            largest[rows] = torch.maximum(best, largest[rows])
            total.index_add_(0, steps.row, outputs)
            last[rows] = outputs[steps.last - steps.rows]
        return torch.cat([last, largest, total / self._lengths[:, None]], dim=1)

    def _width(self) -> int:
        return self._body.cells[-1].state_sizes[0]

    def backward(self, gradient: torch.Tensor) -> None:
        of_last, of_largest, of_mean = gradient.chunk(3, dim=1)
        of_each = of_mean / self._lengths[:, None]

        def back(start: int, outputs: torch.Tensor, steps: TimeSteps) -> None:
            row, position = steps.row, (start + steps.position)[:, None]
            own = of_each[row].addcmul_(of_largest[row], self._largest_at[row] == position)
            outputs.backward(own.addcmul_(of_last[row], self._lengths[row, None] - 1 == position))

        for chunk in self._kept:
            back(*chunk)
        for chunk in self._chunks(replay=True):
            back(*chunk)
        self._kept.clear()
