"""Gradient caching (Gao et al. 2021), for a loss that couples rows as a contrastive loss does.

A first pass gives every micro-batch's outputs, without gradients, and the loss runs on all of them
at once. A second pass computes each micro-batch again with the same random state, so that its part
of the outputs' gradient can be backpropagated. That is exact for any loss.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from snugfit.engine.devices import Device
from snugfit.engine.microbatch import MicroBatch

T = TypeVar("T")


class GradientCache(Generic[T]):
    """For one attempt at one batch."""

    def __init__(
        self, forward: Callable[[MicroBatch], T], device: Device, *, retains_all: bool = False
    ) -> None:
        """`retains_all` is for a `forward` that limits the activations that it keeps by itself."""
        self._forward, self._device, self._retains_all = forward, device, retains_all
        self._seeds: dict[int, int] = {}
        self._retained: dict[int, T] = {}
        self._allowance = 0

    def first_pass(self, micro_batch: MicroBatch, seed: int) -> T:
        """The outputs have a graph only if this micro-batch's activations are retained."""
        # Each micro-batch brings its share of the retained tokens. Once the shares add up to a
        # whole micro-batch, that one keeps its activations and is not computed again.
        tokens = int(micro_batch.lengths.sum())
        self._allowance += micro_batch.retained_tokens
        retains = torch.is_grad_enabled() and (self._retains_all or self._allowance >= tokens)
        self._seeds[micro_batch.number] = seed
        with torch.set_grad_enabled(retains):
            outputs = self._seeded_forward(micro_batch)
        if retains:
            self._allowance -= tokens
            self._retained[micro_batch.number] = outputs
        return outputs

    def is_retained(self, micro_batch: MicroBatch) -> bool:
        return micro_batch.number in self._retained

    def second_pass(self, micro_batch: MicroBatch) -> T:
        """The same outputs, with the graph to backpropagate through."""
        if self.is_retained(micro_batch):
            return self._retained.pop(micro_batch.number)
        return self._seeded_forward(micro_batch)

    def _seeded_forward(self, micro_batch: MicroBatch) -> T:
        with self._device.fork_rng():
            self._device.seed(self._seeds[micro_batch.number])
            return self._forward(micro_batch)
