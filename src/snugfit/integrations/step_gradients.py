"""The gradients of one step of a user's model, which can be thrown away until the step ends."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

from snugfit.engine.budget import Budget
from snugfit.errors import InputError
from snugfit.integrations import user_model
from snugfit.integrations.model_memory import ModelMemory, refusal
from snugfit.integrations.replicas import BUCKET_BYTES, Replicas, Restart
from snugfit.system import internals
from snugfit.system.units import MIB

T = TypeVar("T")

_MOST_STARTS = 40


class StepGradients:
    def __init__(
        self, model: torch.nn.Module, budget: Budget, memory: ModelMemory, replicas: Replicas
    ) -> None:
        self._replicas = replicas
        self._model, self._budget, self._memory = model, budget, memory
        self.trained: list[torch.Tensor] = []
        self.has_finished_batch = False
        """Whether they include a finished batch's part, which zeroing them would lose."""
        self.factor = 1.0
        """What they are multiplied by when the step ends."""
        self._zeros: list[tuple[weakref.ref[torch.Tensor], int]] = []
        """Each gradient as it was zeroed, and its version then."""

    def compute(
        self, attempt: Callable[[], T], *, accumulate: bool = False, reduce: bool = True
    ) -> T:
        """Run `attempt` until it raises no `Restart`, and average the processes' gradients.

        With `accumulate`, the earlier gradients are added at the end, or put back after an error.
        Without `reduce`, the averaging is left to a later call that accumulates.
        A hook on a weight's gradient runs once, at the end, since it need not be linear.
        """
        memory = self._memory
        self.trained = trained = user_model.trained_parameters(self._model, memory.optimizer)
        earlier = [parameter.grad if accumulate else None for parameter in trained]
        user_model.drop_gradients(trained)
        try:
            gradient_bytes = sum(parameter.nbytes for parameter in trained)
            gradient_bytes += min(gradient_bytes, BUCKET_BYTES) * (self._replicas.size > 1)
            memory.offload_state_unless_it_fits(gradient_bytes)
            wanted = gradient_bytes + sum(memory.optimizer_needs())
            memory.require(wanted, "gradients and the optimizer")
            with torch.enable_grad(), internals.without_gradient_hooks(trained):
                result = self._attempt_until_done(attempt)
            gradients = self._finished_gradients()
            if self._replicas.size > 1:
                self._average(gradients, earlier, reduce=reduce)
        except BaseException:
            for parameter, gradient in zip(trained, earlier, strict=True):
                parameter.grad = gradient
            raise
        for number, (parameter, before) in enumerate(zip(trained, earlier, strict=True)):
            gradient, gradients[number], parameter.grad = gradients[number], None, before
            if gradient is not None and internals.has_gradient_hooks(parameter):
                parameter.backward(gradient)
            elif gradient is not None:
                parameter.grad = gradient if before is None else before.add_(gradient)
        memory.free_bytes(wanted=sum(memory.optimizer_needs()))
        return result

    def _attempt_until_done(self, attempt: Callable[[], T]) -> T:
        # Each process may make all the others start again.
        for _ in range(_MOST_STARTS * self._replicas.size):
            self.has_finished_batch, self.factor = False, 1.0
            self.zero()
            with suppress(Restart), self._replicas.attempt():
                return attempt()
        raise refusal(self._budget.compute, "this batch", self._budget.compute.limit + 64 * MIB)

    def _finished_gradients(self) -> list[torch.Tensor | None]:
        """As in a plain loop, a weight that the loss does not reach gets no gradient."""
        gradients = [parameter.grad for parameter in self.trained]
        for number, (zero, version) in enumerate(self._zeros):
            if (gradient := gradients[number]) is None:
                continue
            if gradient is zero() and internals.tensor_version(gradient) == version:
                gradients[number] = None
            elif self.factor != 1:
                gradient *= self.factor
        return gradients

    def _average(
        self,
        gradients: list[torch.Tensor | None],
        earlier: list[torch.Tensor | None],
        *,
        reduce: bool,
    ) -> None:
        """Moves what `earlier` holds into `gradients`, which become the processes' mean.

        A weight that any process has reached gets a gradient in all, and any other in none.
        """
        replicas, trained = self._replicas, self.trained
        # A hook must see this call's whole gradient and no other, so then every call reduces.
        has_hooks = any(map(internals.has_gradient_hooks, trained))
        if has_hooks:
            earlier, reduce = [None] * len(trained), True
        reached = [
            gradient is not None or before is not None
            for gradient, before in zip(gradients, earlier, strict=True)
        ]
        setup = [parameter.numel() for parameter in trained], has_hooks, reduce
        gathered = replicas.gather("the gradients", (setup, reached))
        if any(theirs != setup for theirs, _ in gathered):
            raise InputError(
                "The processes differ in which of their weights train or have hooks, or only some "
                "are in no_sync()."
            )
        if not reduce:
            return
        for number, parameter in enumerate(trained):
            if any(theirs[number] for _, theirs in gathered):
                whole = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                if (before := earlier[number]) is not None:
                    # Averaging a second time changes nothing, so it may have been averaged or not.
                    whole += before
                gradients[number], earlier[number] = whole.div_(replicas.size), None
        replicas.sum([gradient for gradient in gradients if gradient is not None])

    def zero(self) -> None:
        """Undo a probe, or a batch that ran out of memory."""
        if self.has_finished_batch:
            raise Restart
        user_model.drop_gradients(self.trained)
        gradients = [torch.zeros_like(parameter) for parameter in self.trained]
        self._zeros = [(weakref.ref(g), internals.tensor_version(g)) for g in gradients]
        for parameter, gradient in zip(self.trained, gradients, strict=True):
            parameter.grad = gradient

    def backward(self, tensors: Any, gradients: Any = None) -> None:
        with torch.autocast(self._budget.device.torch.type, enabled=False):
            torch.autograd.backward(tensors, gradients)
