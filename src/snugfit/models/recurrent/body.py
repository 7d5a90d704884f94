"""The body of a recurrent language model or classifier: embeddings, then layers of cells."""

from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit.data.batch import Rows
from snugfit.models import layers
from snugfit.models.recurrent.cells import Cell, Lstm, Qrnn, State
from snugfit.models.recurrent.config import Config
from snugfit.models.recurrent.time_steps import TimeSteps


class DropoutRates(NamedTuple):
    """Of dropout."""

    output: float = 0.0
    hidden: float = 0.0
    input: float = 0.0
    embedding: float = 0.0
    weight: float = 0.0
    head: float = 0.0


def locked_dropout(
    values: torch.Tensor, steps: TimeSteps, rate: float, random: torch.Generator | None = None
) -> torch.Tensor:
    """All of a row's tokens lose the same units."""
    if not rate:
        return values
    mask = values.new_empty(steps.rows, values.shape[1]).bernoulli_(1 - rate, generator=random)
    return _ByRow.apply(values, mask.div_(1 - rate), steps.row)


class _ByRow(torch.autograd.Function):
    """Keeps a mask for each row, where a plain product would keep one for each token."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, mask: torch.Tensor, row: Any) -> torch.Tensor:
        ctx.save_for_backward(mask, row)
        return mask.index_select(0, row).mul_(values)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        mask, row = ctx.saved_tensors
        return mask.index_select(0, row).mul_(gradient), None, None


class Body(torch.nn.Module):
    kept_words: torch.Tensor

    def __init__(self, config: Config, rates: DropoutRates) -> None:
        super().__init__()
        self.rates = rates
        self.embedding = layers.Embedding(config.vocabulary_size, config.input_size)
        torch.nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        self.register_buffer("kept_words", torch.ones(config.vocabulary_size, 1), persistent=False)
        self.cells: list[Cell] = [
            Qrnn(inputs, size, rates.weight, looks_back=not number)
            if config.family == "qrnn"
            else Lstm(inputs, size, rates.weight)
            for number, (inputs, size) in enumerate(
                zip([config.input_size, *config.sizes], config.sizes, strict=False)
            )
        ]
        self.layers = torch.nn.ModuleList(self.cells)
        self.projection = (
            layers.Linear(config.sizes[-1], config.projection) if config.projection else None
        )

    def draw(self) -> None:
        """The masks that a whole step shares."""
        if self.training:
            self.kept_words.bernoulli_(1 - self.rates.embedding).div_(1 - self.rates.embedding)
        for cell in self.cells:
            cell.draw()

    def first_state(self, rows: int) -> list[State]:
        zeros = self.embedding.weight.new_zeros
        return [[zeros(rows, size) for size in cell.state_sizes] for cell in self.cells]

    def forward(
        self, rows: Rows, state: list[State], random: torch.Generator | None = None
    ) -> tuple[torch.Tensor, TimeSteps]:
        """Each token's output. `state` moves on, and keeps only these rows, which are its first."""
        steps = TimeSteps(np.array([len(row) for row in rows]), self.kept_words.device)
        ids = steps.tensor(np.concatenate(rows)[steps.source])
        values, rates = self.embedding(ids), self.rates if self.training else DropoutRates()
        if rates.embedding:
            values = values * self.kept_words[ids]
        for cell, own in zip(self.cells, state, strict=True):
            rate = rates.input if cell is self.cells[0] else rates.hidden
            own[:] = [part[: steps.rows] for part in own]
            values = cell(locked_dropout(values, steps, rate, random), steps, own)
        return self.projection(values) if self.projection else values, steps
