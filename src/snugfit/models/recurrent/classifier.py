"""ULMFiT's classifier, whose memory does not grow with a document's length.

A row is read in chunks, and the state is detached between them (truncated backpropagation through
time). So a chunk whose activations were not kept can be recomputed alone during backward.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batch import Batch
from snugfit.models import layers
from snugfit.models.network import CoupledNetwork, EpochPosition
from snugfit.models.recurrent.body import Body, DropoutRates
from snugfit.models.recurrent.config import Config
from snugfit.models.recurrent.network import RecurrentNetwork
from snugfit.models.recurrent.time_steps import TimeSteps
from snugfit.models.spec import TrainingSetup

_CHUNK_LENGTH, _HEAD_SIZE = 70, 50


class _DeferredBatchNorm(torch.nn.BatchNorm1d):
    """Updates its running statistics only in `commit`, so that a failed step can be retried."""

    _pending: list[torch.Tensor] | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        assert self.running_mean is not None and self.running_var is not None
        running = [self.running_mean.clone(), self.running_var.clone()]
        # A single row has no variance, so it is normalised with the running statistics.
        use_batch = self.training and len(input) > 1
        self._pending = running if use_batch else None
        return F.batch_norm(input, running[0], running[1], self.weight, self.bias, use_batch)

    def commit(self) -> None:
        if self._pending:
            self.running_mean, self.running_var = self._pending


class Classifier(torch.nn.Module):
    def __init__(self, config: Config, rates: DropoutRates) -> None:
        super().__init__()
        self.body = Body(config, rates)
        pooled = 3 * config.output_size
        self.head = torch.nn.Sequential(
            *(_DeferredBatchNorm(pooled), torch.nn.Dropout(rates.output)),
            *(layers.Linear(pooled, _HEAD_SIZE, bias=False), torch.nn.ReLU()),
            *(_DeferredBatchNorm(_HEAD_SIZE), torch.nn.Dropout(rates.head)),
            layers.Linear(_HEAD_SIZE, len(config.labels), bias=False),
        )


class ClassifierNetwork(RecurrentNetwork, CoupledNetwork):
    layout = replace(RecurrentNetwork.layout, chunk_length=_CHUNK_LENGTH)

    def __init__(self, model: Classifier, config: Config, training: TrainingSetup | None) -> None:
        super().__init__(model, config, training)
        if not training or training.recipe.couples_decay:
            return
        # Tokens that never occur in the data get no gradient, so they need no optimizer state.
        for weight in self.weights.trained:
            if weight.parameter is model.body.embedding.weight:
                model.body.embedding.train_only(weight, np.union1d(training.active_ids, [0]))

    def begin_batch(self, batch: Batch, position: EpochPosition) -> None:
        self.module.body.prepare_step()

    def commit(self) -> None:
        for layer in self.module.head:
            if isinstance(layer, _DeferredBatchNorm):
                layer.commit()

    def encode(self, batch: Batch, retained_tokens: int) -> torch.Tensor:
        body = self.module.body
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in body.parameters())
        chunks = _ChunkedPass(body, batch, retained_tokens if trains else 0)
        with torch.no_grad():
            vectors = chunks.pooled()
        if trains:
            vectors.requires_grad_().register_hook(chunks.backward)
        return vectors

    def head(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.module.head(vectors)


class _ChunkedPass:
    """A micro-batch's forward and backward pass. Keeps the activations of `retained_tokens`."""

    def __init__(self, body: Body, batch: Batch, retained_tokens: int) -> None:
        self._body, self._ids, self._tokens_left = body, batch.ids, retained_tokens
        self._lengths = torch.tensor(batch.lengths, device=body.kept_words.device)
        self._starts = range(0, int(batch.lengths[0]), _CHUNK_LENGTH)
        self._seed = int(torch.randint(2**62, ())) if body.training else 0
        self._kept: list[tuple[int, torch.Tensor, TimeSteps]] = []
        self._state_after_kept = body.initial_state(len(batch.ids))

    def _run_chunks(self, *, recompute: bool) -> Iterator[tuple[int, torch.Tensor, TimeSteps]]:
        """Run the chunks after the kept ones. Each seeds its dropout, so a rerun is identical."""
        state = [list(layer_state) for layer_state in self._state_after_kept]
        for start in self._starts[len(self._kept) :]:
            rows = [ids[start : start + _CHUNK_LENGTH] for ids in self._ids if len(ids) > start]
            self._tokens_left -= sum(map(len, rows))
            keep = self._tokens_left >= 0 and not recompute
            generator = torch.Generator(self._lengths.device).manual_seed(self._seed + start)
            with torch.set_grad_enabled(keep or recompute):
                outputs, steps = self._body(rows, state, generator)
            if keep:
                self._kept.append((start, outputs, steps))
                self._state_after_kept = [list(layer_state) for layer_state in state]
            yield start, outputs, steps

    def pooled(self) -> torch.Tensor:
        """Concat pooling, [rows, 3 * size]: the last output, the max and the mean over time."""
        size = self._body.cells[-1].state_sizes[0]
        last = self._body.embedding.weight.new_zeros(len(self._lengths), size)
        maximum, total = torch.full_like(last, -torch.inf), torch.zeros_like(last)
        self._argmax = torch.zeros_like(last, dtype=torch.int64)
        for start, outputs, steps in self._run_chunks(recompute=False):
            outputs, rows = outputs.detach(), slice(steps.num_rows)
            padded = outputs.new_full((len(steps.batch_sizes), steps.num_rows, size), -torch.inf)
            padded[steps.position, steps.row] = outputs
            best, at = padded.max(0)
            self._argmax[rows] = torch.where(best > maximum[rows], start + at, self._argmax[rows])
            maximum[rows] = torch.maximum(best, maximum[rows])
            total.index_add_(0, steps.row, outputs)
            last[rows] = outputs[steps.final - steps.num_rows]
        return torch.cat([last, maximum, total / self._lengths[:, None]], dim=1)

    def backward(self, gradient: torch.Tensor) -> None:
        grad_last, grad_max, grad_mean = gradient.chunk(3, dim=1)
        grad_per_token = grad_mean / self._lengths[:, None]

        def backward_chunk(start: int, outputs: torch.Tensor, steps: TimeSteps) -> None:
            row, position = steps.row, (start + steps.position)[:, None]
            grad = grad_per_token[row].addcmul_(grad_max[row], self._argmax[row] == position)
            grad.addcmul_(grad_last[row], self._lengths[row, None] - 1 == position)
            outputs.backward(grad)

        for chunk in self._kept:
            backward_chunk(*chunk)
        for chunk in self._run_chunks(recompute=True):
            backward_chunk(*chunk)
        self._kept.clear()
