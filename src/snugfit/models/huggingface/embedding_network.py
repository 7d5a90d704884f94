"""A transformer without a head, whose hidden states are pooled into one vector for each row."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batch import Batch, Rows
from snugfit.engine.tensors import to_device
from snugfit.models.huggingface.network import TransformerNetwork
from snugfit.models.sentences import SentenceSettings


class EmbeddingNetwork(TransformerNetwork):
    """`Batch.positions` are the tokens to pool."""

    def __init__(self, settings: SentenceSettings, *arguments: Any) -> None:
        self._settings = settings
        super().__init__(*arguments)

    def __call__(self, batch: Batch, *, checkpointing: bool = False) -> torch.Tensor:
        modes = self._settings.pooling_modes
        # The last layer then works on that one token only.
        if modes in (("cls",), ("lasttoken",)):
            needed = slice(1) if "cls" in modes else slice(-1, None)
            batch = replace(batch, positions=[row[needed] for row in batch.positions])
        hidden = self._forward(batch, checkpointing)
        assert isinstance(hidden, torch.Tensor)
        vectors = torch.cat([_pool(hidden, batch.positions, mode) for mode in modes], dim=1)
        return F.normalize(vectors) if self._settings.normalize else vectors


def _pool(hidden: torch.Tensor, positions: Rows, mode: str) -> torch.Tensor:
    """[tokens, hidden] to [rows, hidden]."""
    counts = np.array([len(row) for row in positions])
    if mode in ("cls", "lasttoken"):
        chosen = counts.cumsum() - (counts if mode == "cls" else 1)
        return hidden.index_select(0, to_device(hidden.device, chosen))
    pooled = hidden.new_zeros(len(counts), hidden.shape[1])
    rows = to_device(hidden.device, np.repeat(np.arange(len(counts)), counts))
    if mode == "max":
        index = rows[:, None].expand_as(hidden)
        return pooled.scatter_reduce(0, index, hidden, "amax", include_self=False)
    if mode == "weightedmean":
        weights = np.concatenate([(row + 1) / (row + 1).sum() for row in positions])
        weighted = hidden * to_device(hidden.device, weights, hidden.dtype)[:, None]
        return pooled.index_add(0, rows, weighted)
    divisors = to_device(hidden.device, counts ** (1.0 if mode == "mean" else 0.5), hidden.dtype)
    return pooled.index_add(0, rows, hidden) / divisors[:, None]
