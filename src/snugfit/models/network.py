"""What the training loop and the tasks ask of any model family."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch


@dataclass(eq=False)
class Weight:
    """A tensor that trains."""

    name: str
    parameter: torch.nn.Parameter
    active_rows: torch.Tensor | None = None
    """For an embedding table, the only rows that can have a gradient."""
    gradient: torch.Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the part that needs a gradient and moments."""
        shape = tuple(self.parameter.shape)
        return shape if self.active_rows is None else (len(self.active_rows), *shape[1:])

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def decays(self) -> bool:
        return self.parameter.ndim > 1

    def accumulate_in(self, buffer: torch.Tensor) -> None:
        self.gradient = buffer.view(self.shape)
        if self.active_rows is None:
            self.parameter.grad = self.gradient


class Network(Protocol):
    module: torch.nn.Module
    device: torch.device
    weights: list[Weight]
    packed: bool
    can_recompute: bool

    def __call__(self, rows: Sequence[np.ndarray], *, recompute: bool = False) -> torch.Tensor:
        """The fp32 outputs for rows of token ids, which come longest first."""

    def made_up_rows(self, lengths: Sequence[int]) -> list[np.ndarray]:
        """Rows that this network can train on, for probes."""

    def weight_bytes(self) -> int: ...

    def weights_changed(self) -> None: ...

    def save(self, folder: Path) -> None: ...
