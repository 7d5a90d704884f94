"""A transformer without a head, whose hidden states are pooled into one vector for each row."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batch import Batch, Rows
from snugfit.engine.buckets import Bucket
from snugfit.engine.slices import TrainedWeight
from snugfit.engine.transfer import Array
from snugfit.models import layers
from snugfit.models.huggingface.dense import DenseModules, SaverWithDense
from snugfit.models.huggingface.network import TransformerNetwork
from snugfit.models.meta import give_zero_weights
from snugfit.models.saver import Saver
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
        """The Dense modules hold zeros until `load_dense`."""
        self._settings, self._dense = settings, DenseModules(settings.dense)
        super().__init__(*arguments)
        give_zero_weights(self._dense, self.device)
        layers.swap_layers(self._dense)
        self.weights.other_modules.append(self._dense)
        self.saver: Saver = SaverWithDense(self.saver, self._dense)
        # An adapter cannot hold them, and would be wrong over its base model if they had changed.
        trains = self._trains and not hasattr(self.module, "adapter_config")
        named = self._dense.requires_grad_(trains).named_parameters("sentence_dense")
        self.weights.trained += [TrainedWeight(name, p) for name, p in named if trains]

    def load_dense(self) -> None:
        self._dense.load(self._settings.dense_from, self.device)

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
        vectors = self._dense(torch.cat([_pool(hidden, pooling, mode) for mode in modes], dim=1))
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
