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
    output: float = 0.0
    hidden: float = 0.0
    input: float = 0.0
    embedding: float = 0.0
    weight: float = 0.0
    head: float = 0.0


def locked_dropout(
    values: torch.Tensor, steps: TimeSteps, rate: float, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Variational dropout on packed [tokens, size] values: one mask for all tokens of a row."""
    if not rate:
        return values
    mask = values.new_empty(steps.num_rows, values.shape[1])
    mask.bernoulli_(1 - rate, generator=generator).div_(1 - rate)
    return _RowMask.apply(values, mask, steps.row)


class _RowMask(torch.autograd.Function):
    """Saves a [rows, size] mask for backward, where autograd would save [tokens, size]."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, mask: torch.Tensor, row: Any) -> torch.Tensor:
        ctx.save_for_backward(mask, row)
        return mask.index_select(0, row).mul_(values)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        mask, row = ctx.saved_tensors
        return mask.index_select(0, row).mul_(gradient), None, None


class Body(torch.nn.Module):
    kept_words: torch.Tensor  # [vocabulary, 1]: the embedding dropout mask, already scaled

    def __init__(self, config: Config, rates: DropoutRates) -> None:
        super().__init__()
        self.rates = rates
        self.embedding = layers.Embedding(config.vocabulary_size, config.input_size)
        torch.nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        self.register_buffer("kept_words", torch.ones(config.vocabulary_size, 1), persistent=False)
        input_sizes = [config.input_size, *config.sizes[:-1]]
        self.cells: list[Cell] = [
            Qrnn(inputs, size, rates.weight, sees_previous=index == 0)
            if config.family == "qrnn"
            else Lstm(inputs, size, rates.weight)
            for index, (inputs, size) in enumerate(zip(input_sizes, config.sizes, strict=False))
        ]
        self.layers = torch.nn.ModuleList(self.cells)
        self.projection = (
            layers.Linear(config.sizes[-1], config.projection) if config.projection else None
        )

    def prepare_step(self) -> None:
        """Draw the embedding and weight dropout masks, which all micro-batches of a step share."""
        if self.training:
            self.kept_words.bernoulli_(1 - self.rates.embedding).div_(1 - self.rates.embedding)
        for cell in self.cells:
            cell.prepare_step()

    def initial_state(self, rows: int) -> list[State]:
        zeros = self.embedding.weight.new_zeros
        return [[zeros(rows, size) for size in cell.state_sizes] for cell in self.cells]

    def forward(
        self, rows: Rows, state: list[State], generator: torch.Generator | None = None
    ) -> tuple[torch.Tensor, TimeSteps]:
        """Packed outputs, [tokens, size]. `state` is cut to its first `len(rows)`, and updated."""
        steps = TimeSteps(np.array([len(row) for row in rows]), self.kept_words.device)
        ids = steps.tensor(np.concatenate(rows)[steps.pack_index])
        values, rates = self.embedding(ids), self.rates if self.training else DropoutRates()
        if rates.embedding:
            values = values * self.kept_words[ids]
        for cell, layer_state in zip(self.cells, state, strict=True):
            rate = rates.input if cell is self.cells[0] else rates.hidden
            layer_state[:] = [part[: steps.num_rows] for part in layer_state]
            values = cell(locked_dropout(values, steps, rate, generator), steps, layer_state)
        return self.projection(values) if self.projection else values, steps
