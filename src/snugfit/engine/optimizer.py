"""Applying an update rule to a parameter store, in actions that survive running out of memory."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from snugfit.engine.parameters import Actions, ParameterStore, Staged
from snugfit.engine.slices import Slice, TrainedWeight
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
        self._step, self._step_on_device = 0, store.scratch.new_zeros((), dtype=torch.float32)
        self._grad_divisor = self._step_on_device.new_ones(())
        self._kernel_divides = store.scratch.device.type not in _NO_GRAD_SCALE

    def update_actions(
        self, rule: UpdateRule, by_depth: Mapping[int, LayerStep], scale: float
    ) -> Actions:
        """Update the weights at the depths in `by_depth` from `scale` times their gradients.

        The caller runs the actions in order. Each one either changes nothing if it fails or is safe
        to repeat, so it can simply be retried. The gradients end up zero. With a scale and rates of
        0, this is a dry run that changes no weight.
        """
        store = self._store
        weights = [weight for weight in store.weights.values() if weight.depth in by_depth]
        yield lambda: self._grad_divisor.fill_(1 / (scale or 1))
        if rule.name != "lamb":
            for weight in weights:
                yield from self._decay_table(weight, by_depth[weight.depth].lr * rule.weight_decay)
        for part in store.layout.slices_with_state:
            if part.depth in by_depth:
                yield from self._update_slice(part, rule, by_depth[part.depth], scale)
        if rule.name == "lamb":
            for weight in weights:
                yield from lamb_step(store, weight, by_depth[weight.depth].lr, rule.weight_decay)
        yield store.gradients.zero if rule.name == "lamb" else store.gradients.finish_update

    def _decay_table(self, weight: TrainedWeight, decay: float) -> Actions:
        """Inactive embedding rows have no gradient and no state, but must still decay.

        One pass over the table costs about 0.5% of a step. Unlike lazy decay, it leaves the table
        always fit to save.
        """
        if decay and weight.active_rows is not None:
            yield from self._store.for_blocks(weight, lambda block: block.values.mul_(1 - decay))

    def _update_slice(
        self, part: Slice, rule: UpdateRule, layer: LayerStep, scale: float
    ) -> Actions:
        """LAMB needs whole weights. Here it only replaces the gradients by Adam's direction."""
        is_lamb, is_dry_run = rule.name == "lamb", scale == 0
        staged: Staged  # Set by `read`.

        def read() -> None:
            nonlocal staged
            staged = self._store.read(part)
            if is_lamb:
                # Run Adam on zeros at a rate of 1, so that the result is its update direction.
                zeros = self._store.scratch[: len(staged.gradients)].zero_()
                staged = staged._replace(values=[zeros])

        def apply() -> None:
            spans = (
                [slice(None)] if is_lamb else [segment.within_slice for segment in part.segments]
            )
            flat = (staged.gradients, *staged.state)
            gradients, *state = ([array[span] for span in spans] for array in flat)
            if self._step != layer.earlier_steps + 1:
                self._step_on_device.fill_(layer.earlier_steps + 1)
                self._step = layer.earlier_steps + 1
            steps = [self._step_on_device] * len(spans)
            rule.apply(
                *(staged.values, gradients, state, steps),
                lr=1.0 if is_lamb else layer.lr,
                decays=part.decays and part.active_rows is None and not (is_dry_run or is_lamb),
                grad_scale=self._grad_divisor if self._kernel_divides and not is_dry_run else None,
            )

        yield read
        if is_dry_run:
            yield lambda: staged.gradients.zero_()
        elif not self._kernel_divides:
            yield lambda: staged.gradients.mul_(scale)
        yield apply
        write = self._store.write_as_gradients if is_lamb else self._store.write
        yield lambda: write(part, staged)
