"""Applying an update rule to a parameter store, in actions that survive running out of memory."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np
import torch

from snugfit.engine.graphs import Recorder, check_replay
from snugfit.engine.parameters import Actions, ParameterStore, Staged
from snugfit.engine.shards import length, shifted
from snugfit.engine.slices import Slice, TrainedWeight
from snugfit.engine.transfer import Array, DeviceInputs
from snugfit.engine.update_rules import UpdateRule, lamb_step
from snugfit.system import internals

# A step at this rate is lost in the rounding of any weight that is not zero.
_TRIAL_LR = 1e-20

Run = Callable[[Callable[[], object]], object]


class LayerStep(NamedTuple):
    """For the weights of one depth."""

    lr: float
    earlier_steps: int


class _Scalars(NamedTuple):
    """The numbers that change from step to step. The first three have an entry for each depth."""

    lr: Array
    step: Array
    decay_factor: Array
    grad_divisor: Array
    one: Array


class Optimizer:
    def __init__(self, store: ParameterStore, after_update: Callable[[], None]) -> None:
        """`after_update` refreshes what is derived from the weights. A graph records it too."""
        self._store, self._after_update = store, after_update
        self._depths = 1 + max(weight.depth for weight in store.weights.values())
        self._scalars = DeviceInputs(self._prepare(0.0, {}, 1.0), store.scratch.device)
        self._kernel_divides = store.layout.device.has_fused_grad_scale
        self._graphs: dict[tuple[UpdateRule, frozenset[int]], torch.cuda.CUDAGraph] = {}

    def gradient_squares(self) -> torch.Tensor:
        """Those of all the processes add up to the gradient's squared norm."""
        # By slices: one fp32 sum over tens of millions of numbers is off by parts in a thousand.
        layout = self._store.layout
        parts = (part for whole in layout.slices_with_state for part in self._owned(whole))
        if layout.device.batches_launches and not any(s.is_offloaded for s in layout.slices):
            return torch.stack(internals.foreach_norm(list(parts))).square()
        return torch.stack([part @ part for part in parts])

    def _owned(self, part: Slice) -> list[torch.Tensor]:
        gradients, owned = self._store.gradients.read(part), self._store.layout.shard.within
        return [gradients[shifted(span, -part.span.start)] for span, _ in owned(part.span)]

    def update(
        self, rule: UpdateRule, by_depth: Mapping[int, LayerStep], scale: float, run: Run
    ) -> None:
        """Update the weights at the depths in `by_depth` from `scale` times their gradients.

        `run` calls each action, and may retry it: one that fails has changed nothing, or is safe to
        repeat. The gradients end up zero.
        """
        run(lambda: self._scalars.load(self._prepare(rule.weight_decay, by_depth, scale)))
        if graph := self._graphs.get((rule, frozenset(by_depth))):
            run(graph.replay)
        else:
            self._update(rule, by_depth.keys(), run)

    def _prepare(self, decay: float, by_depth: Mapping[int, LayerStep], scale: float) -> _Scalars:
        lr, steps = np.zeros((2, self._depths))
        for depth, layer in by_depth.items():
            lr[depth], steps[depth] = layer.lr, layer.earlier_steps + 1
        values = lr, steps, 1 - lr * decay, 1 / scale, 1
        # A rate beyond fp32 becomes infinite, and the run then reports that it has diverged.
        with np.errstate(over="ignore"):
            return _Scalars(*(np.array(value, dtype=np.float32) for value in values))

    def _update(self, rule: UpdateRule, depths: Collection[int], run: Run) -> None:
        """With several processes, each puts its pieces' new values in their gradients' place.

        That is one layout wherever the weights are, so the values travel as the gradients did.
        """
        store, scalars, is_lamb = self._store, self._scalars.tensors, rule.name == "lamb"
        weights = [weight for weight in store.weights.values() if weight.depth in depths]
        slices = [part for part in store.layout.slices if part.depth in depths]
        in_place = store.layout.group.size == 1 and not is_lamb

        def run_all(actions: Actions) -> None:
            for action in actions:
                run(action)

        for weight in weights if rule.weight_decay and not is_lamb else ():
            run_all(self._decay_table(weight, scalars.decay_factor[weight.depth]))
        for part in slices:
            if part.pieces:
                write = store.write if in_place else store.write_as_gradients
                run_all(self._update_slice(part, rule, write))
        store.all_gather_gradients()
        if is_lamb:
            for weight in weights:
                run_all(lamb_step(store, weight, scalars.lr[weight.depth], rule.weight_decay))
        elif not in_place:
            for part in slices:
                if length(part.span):
                    run(functools.partial(store.copy_gradients_to_values, part))
        run(store.gradients.finish_update if in_place else store.gradients.zero)
        run(self._after_update)

    def _decay_table(self, weight: TrainedWeight, factor: torch.Tensor) -> Actions:
        """Inactive embedding rows have no gradient and no state, but must still decay.

        One pass over the table costs about 0.5% of a step. Unlike lazy decay, it leaves the table
        always fit to save.
        """
        if weight.active_rows is not None:
            yield from self._store.for_blocks(weight, lambda block: block.values.mul_(factor))

    def _update_slice(
        self, part: Slice, rule: UpdateRule, write: Callable[[Slice, Staged], None]
    ) -> Actions:
        """LAMB needs whole weights. Here it only replaces the gradients by Adam's direction."""
        is_lamb, scalars = rule.name == "lamb", self._scalars.tensors
        staged: Staged  # Set by `read`.

        def read() -> None:
            nonlocal staged
            staged = self._store.read(part)
            if is_lamb:
                # Run Adam on zeros at a rate of 1, so that the result is its update direction.
                zeros = self._store.scratch[: len(staged.gradients)].zero_()
                staged = staged._replace(values=[zeros[p.within_slice] for p in part.pieces])

        def apply() -> None:
            gradients = [staged.gradients[piece.within_slice] for piece in part.pieces]
            state = [[array[piece.within_state] for piece in part.pieces] for array in staged.state]
            lr = scalars.lr[part.depth]
            if (factor := part.weight.lr_factor) != 1:
                lr = lr * factor
            rule.apply(
                *(staged.values, gradients, state, [scalars.step[part.depth]] * len(gradients)),
                lr=scalars.one if is_lamb else lr,
                decays=part.decays and part.active_rows is None and not is_lamb,
                grad_scale=scalars.grad_divisor if self._kernel_divides else None,
            )

        yield read
        if not self._kernel_divides:
            yield lambda: staged.gradients.div_(scalars.grad_divisor)
        yield apply
        yield lambda: write(part, staged)

    # The update as a CUDA graph.

    def capture(self, recorder: Recorder, rule: UpdateRule, depths: Collection[int]) -> None:
        """The weights and their state must be on the device, and state and gradients be zero."""

        def update() -> None:
            self._update(rule, depths, lambda action: action())

        with recorder.trying():
            with recorder.on_stream(stream := torch.cuda.Stream(recorder.device)):
                eager = self._trial(update, rule, depths)
            # Other numbers than the trial's, which shows that the graph has not frozen them.
            self._scalars.load(self._prepare(0.0, {}, 1.0))
            graph = recorder.capture(update, torch.cuda.graph_pool_handle(), stream)
            check_replay(self._trial(graph.replay, rule, depths), eager)
            self._graphs[rule, frozenset(depths)] = graph

    def drop_graph(self) -> None:
        self._graphs.clear()

    def _trial(
        self, update: Callable[[], None], rule: UpdateRule, depths: Collection[int]
    ) -> torch.Tensor:
        """How `update` moves one number of each weight. Everything is then as it was before.

        There is no room to copy the weights. So that number is set to zero and alone gets a
        gradient, and the rate is too small to move any other.
        """
        store = self._store
        values, gradients = zip(*map(_first_numbers, store.weights.values()), strict=True)
        before = torch.cat(values)
        by_depth = dict.fromkeys(depths, LayerStep(_TRIAL_LR, earlier_steps=2))
        self._scalars.load(self._prepare(rule.weight_decay, by_depth, 0.5))
        try:
            internals.foreach_zero_(values)
            internals.foreach_add_(gradients, 1.0)
            update()
            return torch.cat(values).cpu() / _TRIAL_LR
        finally:
            internals.foreach_copy_(values, before.split(1))
            store.gradients.zero()
            for part in store.layout.slices_with_state:
                store.state.write(part.state_span, store.state.read(part.state_span).zero_())
            self._after_update()


def _first_numbers(weight: TrainedWeight) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the first value that trains, and of its gradient."""
    values, rows = weight.parameter.detach(), weight.active_rows
    assert weight.gradient is not None
    first_row = values if rows is None else values[int(rows[0])]
    return first_row.view(-1)[:1], weight.gradient.view(-1)[:1]
