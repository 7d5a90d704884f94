"""Applying an update rule to a parameter store, in actions that survive running out of memory."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from snugfit.engine.parameters import Actions, Block, ParameterStore, Staged
from snugfit.engine.slices import Slice
from snugfit.engine.update_rules import UpdateRule, lamb_step

# Before torch 2.13, MPS's fused Adam ignores `grad_scale` and its fused SGD refuses it.
_NO_GRAD_SCALE = ("mps",)


class LayerStep(NamedTuple):
    """For the weights of one depth."""

    lr: float
    earlier_steps: int


class Optimizer:
    def __init__(self, store: ParameterStore) -> None:
        self._store = store
        self._steps = store.scratch.new_zeros(len(store.weights), dtype=torch.float32)
        self._grad_scale = self._steps.new_ones(())
        self._kernel_scales = store.scratch.device.type not in _NO_GRAD_SCALE

    def update(self, rule: UpdateRule, layers: Mapping[int, LayerStep], scale: float) -> Actions:
        """Update the weights whose depth is in `layers` from `scale` times their gradients.

        The caller runs the actions in order. Each one either changes nothing if it fails or is safe
        to repeat, so it can simply be retried. The gradients end up zero. With a scale and rates of
        0, this is a dry run that changes no weight.
        """
        weights = [weight for weight in self._store.weights.values() if weight.depth in layers]
        yield lambda: self._grad_scale.fill_(1 / (scale or 1))
        # Inactive embedding rows have no gradient and no state, but must still decay. One pass over
        # the table costs about 0.5% of a step, and unlike lazy decay leaves it always fit to save.
        for weight in weights if rule.name != "lamb" else ():
            decay = layers[weight.depth].lr * rule.weight_decay
            if decay and weight.active_rows is not None:

                def shrink(block: Block, factor: float = 1 - decay) -> None:
                    block.values.mul_(factor)

                yield from self._store.for_blocks(weight, shrink)
        for part in self._store.slices_with_state:
            if part.depth in layers:
                yield from self._update_slice(part, rule, layers[part.depth], scale)
        for weight in weights if rule.name == "lamb" else ():
            lr = layers[weight.depth].lr
            yield from lamb_step(self._store, weight, lr, rule.weight_decay)
        if rule.name == "lamb":
            yield self._store.zero_gradients

    def _update_slice(
        self, part: Slice, rule: UpdateRule, layer: LayerStep, scale: float
    ) -> Actions:
        """LAMB needs whole weights. Here it only replaces the gradients by Adam's step."""
        lamb, staged = rule.name == "lamb", Staged([], self._steps, self._steps)

        def read() -> None:
            nonlocal staged
            staged = self._store.read(part)
            if lamb:
                # Adam moves zeros by exactly its step, at a rate of 1.
                zeros = self._store.scratch[: len(staged.gradients)].zero_()
                staged = staged._replace(values=[zeros])

        def apply() -> None:
            spans = [slice(None)] if lamb else [segment.within_slice for segment in part.segments]
            flat = (staged.gradients, *staged.state)
            gradients, *state = ([array[span] for span in spans] for array in flat)
            steps = list(self._steps.fill_(layer.earlier_steps)[: len(spans)])
            rule.apply(
                *(staged.values, gradients, state, steps),
                lr=1.0 if lamb else layer.lr,
                decays=part.decays and part.rows is None and bool(scale) and not lamb,
                grad_scale=self._grad_scale if scale and self._kernel_scales else None,
            )

        yield read
        if not scale:
            yield lambda: staged.gradients.zero_()
        elif not self._kernel_scales:
            yield lambda: staged.gradients.mul_(scale)
        yield apply
        yield lambda: self._store.write(part, staged, as_gradients=lamb)
