"""A network and a task's loss together: what the host prepares, and what the device computes."""

from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.engine.buckets import Bucket
from snugfit.engine.transfer import Array, move
from snugfit.models.network import Network
from snugfit.tasks.task import Task


class Prepared(NamedTuple):
    inputs: Any
    targets: Any
    weights: Array
    """Of the loss's terms, with the loss scale: one for all, or one for each with 0 on padding."""
    checkpointing: bool


class Objective:
    def __init__(self, network: Network, task: Task, longest: int = 0) -> None:
        """`longest` is the length of the job's longest row."""
        self.network, self.task, self._longest = network, task, longest

    @property
    def dtype(self) -> torch.dtype:
        return self.network.weights.dtype

    # On the host.

    def prepare(self, rows: Batch, weight: float, *, checkpointing: bool) -> Prepared:
        inputs, targets = self.network.prepare(rows), self.task.loss.targets(rows)
        return Prepared(inputs, targets, self._weights(rows, weight), checkpointing)

    def _weights(self, rows: Batch, weight: float) -> Array:
        """One for all the outputs, or one for each if the rows have weights."""
        if not (of_rows := rows.extras.get("weights")):
            return _as_array(weight)
        by_output = np.repeat(np.concatenate(of_rows), self.task.output_counts(rows))
        return (weight * by_output.astype(np.float64)).astype(np.float32)

    def bucket_of(self, rows: Batch) -> Bucket | None:
        if self.network.has_varlen_attention(max(self._longest, int(rows.lengths.max()))):
            return Bucket.of(rows.lengths, self._longest)
        return Bucket.of_padded(rows.lengths, self._longest)

    def prepare_bucket(self, rows: Batch, weight: float, bucket: Bucket) -> Prepared:
        """With dummy rows and outputs, so that every shape follows from the bucket."""
        padded = _padded_to(bucket, rows, per_token=self.task.head.per_token)
        weights = np.zeros(self.task.output_counts(padded).sum(), dtype=np.float32)
        weights[: self.task.output_counts(rows).sum()] = self._weights(rows, weight)
        inputs = self.network.prepare(padded, bucket)
        return Prepared(inputs, self.task.loss.targets(padded), weights, checkpointing=False)

    # On the device.

    def forward_backward(self, prepared: Prepared) -> torch.Tensor:
        """Add a micro-batch's gradient to the weights', and return its weighted loss."""
        outputs = self.network.forward(prepared.inputs, checkpointing=prepared.checkpointing)
        return self.task.loss.backward(outputs, prepared.targets, prepared.weights)

    def loss_backward(self, outputs: Any, rows: Batch, weight: float) -> torch.Tensor:
        """The loss alone, for outputs that were computed earlier."""
        prepared = self.task.loss.targets(rows), self._weights(rows, weight)
        targets, weights = move(prepared, self.network.device)
        return self.task.loss.backward(outputs, targets, weights)


def _as_array(weight: float) -> Array:
    return np.array(weight, dtype=np.float32)


def _padded_to(bucket: Bucket, batch: Batch, *, per_token: bool) -> Batch:
    """The dummies repeat real tokens and targets.

    So they overflow no sooner than real rows do, and look up only embeddings that train.
    """
    lengths, filler = bucket.dummy_lengths(batch.lengths), np.resize(batch.ids[0], bucket.longest)
    ids = [*batch.ids, *(filler[:length] for length in lengths)]
    type_ids = batch.type_ids and [*batch.type_ids, *(np.zeros(n, np.int64) for n in lengths)]
    if not per_token:
        return Batch(ids, type_ids, targets=[*batch.targets, *[batch.targets[0]] * len(lengths)])
    targets = np.concatenate(batch.targets)
    extra = bucket.outputs(len(targets)) - len(targets)
    # The last row gets the extra outputs, at its first token.
    positions = [*batch.positions, *[np.zeros(0, np.int64)] * len(lengths)]
    positions[-1] = np.append(positions[-1], np.zeros(extra, np.int64))
    return Batch(ids, type_ids, positions, [targets, targets[:1].repeat(extra, axis=0)])
