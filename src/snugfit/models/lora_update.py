"""What the adapters of linear layers, experts and tables have in common.

They compute what peft's layers do, which need a whole matrix and so cannot stream one.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch


class LoraSettings(NamedTuple):
    rank: int
    scaling: float
    dropout: float


class LowRankUpdate(ABC):
    """What an adapter adds to one frozen matrix."""

    enabled = True

    @abstractmethod
    def merged(self, rows: slice, tile: torch.Tensor) -> torch.Tensor:
        """A new tensor: this fp32 tile of the matrix with the update in it."""
