"""A transformer without a head, whose hidden states are pooled into one vector for each row."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batch import Batch, Rows
from snugfit.engine.buckets import Bucket
from snugfit.engine.transfer import Array
from snugfit.models.huggingface.network import TransformerNetwork
from snugfit.models.sentences import SentenceSettings


class _Pooling(NamedTuple):
    counts: Array
    """How many tokens each row has to pool."""
    row_of_token: Array
    position_weights: Array
    """For the weighted mean: each token's position, as a share of the sum of its row's."""


class EmbeddingNetwork(TransformerNetwork):
    """`Batch.positions` are the tokens to pool."""

    def __init__(self, settings: SentenceSettings, *arguments: Any) -> None:
        self._settings = settings
        super().__init__(*arguments)

    def prepare(self, batch: Batch, bucket: Bucket | None = None) -> Any:
        modes = self._settings.pooling_modes
        # The last layer then works on that one token only.
        if modes in (("cls",), ("lasttoken",)):
            needed = slice(1) if "cls" in modes else slice(-1, None)
            batch = replace(batch, positions=[row[needed] for row in batch.positions])
        return super().prepare(batch, bucket), _pooling_of(batch.positions)

    def forward(self, inputs: Any, *, checkpointing: bool = False) -> torch.Tensor:
        (rows, pooling), modes = inputs, self._settings.pooling_modes
        hidden = super().forward(rows, checkpointing=checkpointing)
        assert isinstance(hidden, torch.Tensor)
        vectors = torch.cat([_pool(hidden, pooling, mode) for mode in modes], dim=1)
        return F.normalize(vectors) if self._settings.normalize else vectors


def _pooling_of(positions: Rows) -> _Pooling:
    counts = np.array([len(row) for row in positions])
    rows, ranks = np.repeat(np.arange(len(counts)), counts), np.concatenate(positions) + 1
    return _Pooling(counts, rows, (ranks / np.bincount(rows, ranks)[rows]).astype(np.float32))


def _pool(hidden: torch.Tensor, pooling: _Pooling, mode: str) -> torch.Tensor:
    """[tokens, hidden] to [rows, hidden]."""
    counts, rows, position_weights = pooling
    if mode in ("cls", "lasttoken"):
        return hidden.index_select(0, counts.cumsum(0) - (counts if mode == "cls" else 1))
    pooled = hidden.new_zeros(len(counts), hidden.shape[1])
    if mode == "max":
        index = rows[:, None].expand_as(hidden)
        return pooled.scatter_reduce(0, index, hidden, "amax", include_self=False)
    if mode == "weightedmean":
        return pooled.index_add(0, rows, hidden * position_weights[:, None])
    divisors = counts if mode == "mean" else counts.sqrt()
    return pooled.index_add(0, rows, hidden) / divisors[:, None]
