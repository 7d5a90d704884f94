"""ULMFiT's classifier, whose memory does not grow with a document's length.

A row is read in chunks, with its state carried but detached, and pooled as it goes. So a chunk's
gradient needs only the head's, and a chunk that was not kept can be replayed alone.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batches import Batch
from snugfit.memory.pieces import Layout
from snugfit.models import layers
from snugfit.models.network import Coupled, Setup, Turn
from snugfit.models.recurrent.body import Body, Rates
from snugfit.models.recurrent.cells import State
from snugfit.models.recurrent.config import Config
from snugfit.models.recurrent.network import RecurrentNetwork
from snugfit.models.recurrent.ticks import Ticks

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
    def __init__(self, config: Config, rates: Rates) -> None:
        super().__init__()
        self.body = Body(config, rates)
        pooled = 3 * config.output_size
        self.head = torch.nn.Sequential(
            *(_Norm(pooled), torch.nn.Dropout(rates.output)),
            *(layers.Linear(pooled, _HEAD_SIZE, bias=False), torch.nn.ReLU()),
            *(_Norm(_HEAD_SIZE), torch.nn.Dropout(rates.head)),
            layers.Linear(_HEAD_SIZE, len(config.labels), bias=False),
        )


class ClassifierNetwork(RecurrentNetwork, Coupled):
    def __init__(self, model: Classifier, config: Config, setup: Setup) -> None:
        super().__init__(model, config, setup)
        table = model.body.embedding
        for weight in self.weights if setup.recipe and not setup.recipe.couples_decay else ():
            if weight.parameter is table.weight and setup.active_ids is not None:
                table.train_only(weight, np.union1d(setup.active_ids, [0]))

    @property
    def layout(self) -> Layout:
        return replace(super().layout, reach=CHUNK)

    def begin(self, batch: Batch, turn: Turn) -> None:
        self.module.body.draw()

    def commit(self) -> None:
        for layer in self.module.head:
            if isinstance(layer, _Norm):
                layer.commit()

    def encode(self, batch: Batch, kept_tokens: int) -> torch.Tensor:
        body = self.module.body
        learning = [p for p in body.parameters() if p.requires_grad and torch.is_grad_enabled()]
        reading = _Reading(body, batch, kept_tokens if learning else 0)
        return _Pooled.apply(learning[0], reading) if learning else reading.pooled()

    def join(self, encoded: torch.Tensor) -> torch.Tensor:
        return self.module.head(encoded)


class _Reading:
    """A piece's way through the body, and back."""

    def __init__(self, body: Body, batch: Batch, kept_tokens: int) -> None:
        self._body, self._batch, self._room = body, batch, kept_tokens
        self._lengths = torch.tensor(batch.lengths, device=body.kept_words.device)
        self._starts = range(0, int(batch.lengths[0]), CHUNK)
        self._seed = int(torch.randint(2**62, ())) if body.training else 0
        self._kept: list[tuple[int, torch.Tensor, Ticks]] = []
        self._state_after_kept = body.first_state(len(batch.ids))

    def _chunks(self, *, replay: bool) -> Iterator[tuple[int, torch.Tensor, Ticks]]:
        """From the first that is not kept. Its masks follow from its place, so a replay's agree."""
        state: list[State] = [list(own) for own in self._state_after_kept]
        for start in self._starts[len(self._kept) :]:
            rows = [ids[start : start + CHUNK] for ids in self._batch.ids if len(ids) > start]
            self._room -= sum(map(len, rows))
            keep = self._room >= 0 and not replay
            random = torch.Generator(self._lengths.device).manual_seed(self._seed + start)
            with torch.set_grad_enabled(keep or replay):
                outputs, ticks = self._body(rows, state, random)
            if keep:
                self._kept.append((start, outputs, ticks))
                self._state_after_kept = [list(own) for own in state]
            yield start, outputs, ticks

    def pooled(self) -> torch.Tensor:
        """Each row's last output, then the largest and the mean of each unit."""
        last = self._body.embedding.weight.new_zeros(len(self._lengths), self._width())
        largest, total = torch.full_like(last, -torch.inf), torch.zeros_like(last)
        self._largest_at = torch.zeros_like(last, dtype=torch.int64)
        for start, outputs, ticks in self._chunks(replay=False):
            outputs, rows = outputs.detach(), slice(ticks.rows)
            grid = outputs.new_full((len(ticks.sizes), ticks.rows, last.shape[1]), -torch.inf)
            grid[ticks.position, ticks.row] = outputs
            best, at = grid.max(0)
            self._largest_at[rows] = torch.where(
                best > largest[rows], start + at, self._largest_at[rows]
            )
            largest[rows] = torch.maximum(best, largest[rows])
            total.index_add_(0, ticks.row, outputs)
            last[rows] = outputs[ticks.last - ticks.rows]
        return torch.cat([last, largest, total / self._lengths[:, None]], dim=1)

    def _width(self) -> int:
        return self._body.cells[-1].state_sizes[0]

    def send_back(self, gradient: torch.Tensor) -> None:
        of_last, of_largest, of_mean = gradient.chunk(3, dim=1)
        of_each = of_mean / self._lengths[:, None]

        def back(start: int, outputs: torch.Tensor, ticks: Ticks) -> None:
            row, position = ticks.row, (start + ticks.position)[:, None]
            own = of_each[row].addcmul_(of_largest[row], self._largest_at[row] == position)
            outputs.backward(own.addcmul_(of_last[row], self._lengths[row, None] - 1 == position))

        for chunk in self._kept:
            back(*chunk)
        for chunk in self._chunks(replay=True):
            back(*chunk)
        self._kept.clear()


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, any_weight: torch.Tensor, reading: _Reading) -> torch.Tensor:
        ctx.reading = reading
        return reading.pooled()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        vars(ctx).pop("reading").send_back(gradient)
        return None, None
