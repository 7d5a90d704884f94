"""Index tables for running a recurrence over rows of different lengths, without padding."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from snugfit.engine.tensors import to_device


class TimeSteps:
    """The layout of torch's `PackedSequence`. Rows must be sorted longest first.

    The rows "abc" and "de" are "abcde" in row order, and "adbec" when packed. A state history is
    [rows + tokens, size]: each row's initial state, then the state after each packed token.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.num_rows, self.num_tokens, self._device = len(lengths), int(lengths.sum()), device
        batch_sizes = np.bincount(lengths)[:0:-1].cumsum()[::-1]
        self.batch_sizes: list[int] = batch_sizes.tolist()
        starts = np.cumsum(batch_sizes) - batch_sizes
        position = np.repeat(np.arange(len(batch_sizes)), batch_sizes)
        row = np.arange(self.num_tokens) - starts[position]
        self.row, self.position = self.tensor(row), self.tensor(position)
        # Indexing with these packs, unpacks, or reverses each row of a packed tensor.
        self.pack_index = (np.cumsum(lengths) - lengths)[row] + position
        self.unpack_index = self.tensor(np.argsort(self.pack_index))
        self.reverse_index = self.tensor(starts[lengths[row] - 1 - position] + row)
        # Indices into a history: the state before each token, and each row's final state.
        history_starts = np.concatenate([[0], self.num_rows + starts])
        self.previous = self.tensor(history_starts[position] + row)
        self.final = self.tensor(history_starts[lengths] + np.arange(self.num_rows))

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        return to_device(self._device, values)

    def new_history(self, initial_state: torch.Tensor) -> torch.Tensor:
        history = initial_state.new_empty(self.num_rows + self.num_tokens, initial_state.shape[1])
        history[: self.num_rows] = initial_state
        return history

    def __iter__(self) -> Iterator[tuple[slice, slice, slice]]:
        """For each time step: its packed tokens, and their states before and after in a history."""
        previous_start, starts = 0, itertools.accumulate([0, *self.batch_sizes])
        for start, size in zip(starts, self.batch_sizes, strict=False):
            after = slice(self.num_rows + start, self.num_rows + start + size)
            yield slice(start, start + size), slice(previous_start, previous_start + size), after
            previous_start = after.start
