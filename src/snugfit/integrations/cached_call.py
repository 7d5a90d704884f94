"""Gradient caching for a user's function, whose outputs any loss may then read as a whole."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from snugfit.engine.gradient_cache import GradientCache
from snugfit.engine.microbatch import MicroBatch
from snugfit.engine.runner import Attempt
from snugfit.errors import InputError
from snugfit.integrations import user_model
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.joined_outputs import COPIES_IN_A_LOSS, LARGE_BYTES, JoinedOutputs
from snugfit.integrations.model_call import loss_of
from snugfit.integrations.replicas import Restart
from snugfit.integrations.user_batch import UserBatch
from snugfit.integrations.work_planner import Work
from snugfit.system import internals

_Cache = GradientCache[list[torch.Tensor]]


class PaddingUsed(BaseException):
    """The loss depends on outputs for padding that was trimmed."""


class _Function:
    """Runs in the autocast that it was made in, which the second pass is outside of."""

    def __init__(self, guarded: GuardedModel, function: Callable[[Any], Any]) -> None:
        self._guarded, self._function, device = guarded, function, guarded.device.type
        self._autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def __call__(self, tensors: Any, checkpointing: bool = False) -> Any:
        autocast = torch.autocast(self._guarded.device.type, *self._autocast, cache_enabled=False)
        with (
            autocast if self._autocast[1] else nullcontext(),
            self._guarded.contexts.checkpointed(checkpointing),
        ):
            return self._function(tensors)

    def probe(self, tensors: Any, checkpointing: bool) -> None:
        leaves = internals.tree_leaves(self(tensors, checkpointing))
        if leaves := [leaf for leaf in leaves if getattr(leaf, "requires_grad", False)]:
            self._guarded.gradients.backward(leaves, [torch.zeros_like(leaf) for leaf in leaves])


class CachedCall:
    """Making one runs the first pass. After a loss's backward on `outputs`, call `backward`."""

    def __init__(
        self,
        guarded: GuardedModel,
        rows: UserBatch,
        function: Callable[[Any], Any],
        kind: Hashable,
        *,
        can_shorten: bool = False,
        leave_out_large: bool = False,
        retains: bool = True,
    ) -> None:
        """With `retains`, it keeps as many micro-batches' activations as the budget allows."""
        if training := torch.is_grad_enabled():
            user_model.refuse_inputs_with_gradients(rows.values.values())
        self._guarded, self._rows, self._function = guarded, rows, _Function(guarded, function)
        probe, retains = rows.probing(self._function.probe), retains and training
        work = Work(kind, probe, can_shorten, retains=retains)
        self._runner = guarded.planner.runner(rows, work)
        for attempt in self._runner.attempts(rows.lengths):
            with attempt:
                self._first_pass(attempt, leave_out_large)
        self._micro_batches, self.outputs = attempt.micro_batches, self._joined.for_a_loss()

    def _first_pass(self, attempt: Attempt, leave_out_large: bool) -> None:
        guarded, rows, function = self._guarded, self._rows, self._function
        joined = JoinedOutputs(rows, guarded.memory, leave_out_large)

        # This must not refer to `self`: a cycle would hold the outputs until Python collects it.
        def forward(micro_batch: MicroBatch) -> list[torch.Tensor]:
            # The first micro-batch keeps all of its padding, and so shows the joined shapes.
            width = int(micro_batch.lengths[0]) if micro_batch.number else rows.width or 1
            outputs = function(rows.micro_batch(micro_batch.rows, width), micro_batch.checkpointing)
            return joined.select(outputs, len(micro_batch.rows))

        cache = _Cache(forward, guarded.budget.device)
        for micro_batch in attempt:
            seed = int(torch.randint(2**62, ())) if guarded.model.training else 0
            joined.add(micro_batch, cache.first_pass(micro_batch, seed))
        # Only now, so that an attempt that fails leaves no tensor behind.
        self._joined, self._cache = joined, cache

    @property
    def is_reached(self) -> bool:
        """Whether a loss has left a gradient on the outputs."""
        return any(whole.grad is not None for whole in self._joined.tensors)

    def on_gradient(self, hook: Callable[[torch.Tensor], None]) -> None:
        for whole in self._joined.tensors:
            if whole.requires_grad:
                whole.register_hook(hook)

    def backward(self) -> None:
        """Backpropagate the outputs' gradients into the model."""
        if not self.is_reached:
            return
        self.on_gradient(_refuse_second_backward)
        for attempt in self._runner.revisit(self._micro_batches):
            with attempt:
                for micro_batch in attempt:
                    self._second_pass(micro_batch)
            # Recovery comes next, and can free only the activations that are no longer retained.
            del self._cache
        if attempt.ran_out_of_memory:
            raise Restart
        # Each micro-batch has taken its part of the gradients. The rest is on trimmed padding.
        by_row = list(enumerate(whole.grad for whole in self._joined.tensors))[self._joined.sums :]
        reached = [n for n, g in by_row if g is not None and g.ndim > 1 and g.any()]
        if reached and not self._is_zero_on_padding(reached):
            raise PaddingUsed

    def _second_pass(self, micro_batch: MicroBatch) -> None:
        recomputed = not self._cache.is_retained(micro_batch)
        parts = self._cache.second_pass(micro_batch)
        if pairs := list(self._joined.take_gradients(micro_batch, parts, recomputed=recomputed)):
            self._guarded.gradients.backward(*zip(*pairs, strict=True))

    @torch.no_grad()
    def _is_zero_on_padding(self, numbers: list[int]) -> bool:
        """Such as TRL's log-probabilities. The zeros that stood for them were then right."""
        row = self._rows.lengths.argmin(0, keepdims=True)
        trimmed, padded = (
            self._joined.select(self._function(self._rows.micro_batch(row, width)), rows=1)
            for width in (int(self._rows.lengths[row[0]]), self._rows.width or 1)
        )
        for number in numbers:
            padded[number][tuple(map(slice, trimmed[number].shape))] = 0
        return not any(padded[number].any() for number in numbers)


class WholeCall:
    """The function on a batch that cannot be split. A loss's backward goes straight through it."""

    def __init__(
        self, guarded: GuardedModel, rows: UserBatch, function: Callable[[Any], Any], kind: Hashable
    ) -> None:
        self._guarded, self._rows, self._function = guarded, rows, _Function(guarded, function)
        work = Work(kind, rows.probing(self._function.probe), can_shorten=False)
        self._runner = guarded.planner.runner(rows, work)

    def forward(self) -> Any:
        for attempt in self._runner.attempts(self._rows.lengths):
            with attempt:
                (outputs,) = [self._function(self._rows.whole(), m.checkpointing) for m in attempt]
        self._micro_batches = attempt.micro_batches
        size = max(getattr(leaf, "nbytes", 0) for leaf in internals.tree_leaves(outputs))
        if size >= LARGE_BYTES and torch.is_grad_enabled() and loss_of(outputs) is None:
            use = f"a loss over {self._rows.least_part}"
            self._guarded.memory.require((COPIES_IN_A_LOSS - 1) * size, use)
        return outputs

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        for attempt in self._runner.revisit(self._micro_batches):
            # The loss's backward pass is in here too, and its collectives run once.
            with attempt, self._guarded.replicas.meeting_before_collectives():
                yield
        if attempt.ran_out_of_memory:
            raise Restart


def _refuse_second_backward(gradient: torch.Tensor) -> None:
    raise InputError(
        "Two backward passes reach the same outputs of the model. Add up their losses, and run "
        "backward once."
    )
