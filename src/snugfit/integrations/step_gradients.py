"""The gradients of one step of a user's model, which can be thrown away until the step ends."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from snugfit.engine.budget import Budget
from snugfit.integrations import user_model
from snugfit.integrations.model_memory import ModelMemory, refusal
from snugfit.system import internals
from snugfit.system.units import MIB

_MOST_STARTS = 40


class Restart(BaseException):
    """The step must `start` again. It passes through the user's `except Exception`."""


class StepGradients:
    def __init__(self, model: torch.nn.Module, budget: Budget, memory: ModelMemory) -> None:
        self._model, self._budget, self._memory = model, budget, memory
        self.trained: list[torch.Tensor] = []
        self.has_finished_batch = False
        """Whether they include a finished batch's part, which zeroing them would lose."""
        self.factor = 1.0
        """What they are multiplied by when the step ends."""
        self._zeros: list[tuple[weakref.ref[torch.Tensor], int]] = []
        """Each gradient as it was zeroed, and its version then."""
        self._starts = 0

    @contextmanager
    def step(self, *, accumulate: bool = False) -> Iterator[None]:
        """Call `start` in it, and again after each `Restart`.

        With `accumulate`, the earlier gradients are added at the end, or put back after an error.
        A hook on a weight's gradient runs once, at the end, since it need not be linear.
        """
        memory, self._starts = self._memory, 0
        self.trained = trained = user_model.trained_parameters(self._model, memory.optimizer)
        earlier = [parameter.grad if accumulate else None for parameter in trained]
        user_model.drop_gradients(trained)
        try:
            gradient_bytes = sum(parameter.nbytes for parameter in trained)
            memory.offload_state_unless_it_fits(gradient_bytes)
            wanted = gradient_bytes + sum(memory.optimizer_needs())
            memory.require(wanted, "gradients and the optimizer")
            with torch.enable_grad(), internals.without_gradient_hooks(trained):
                yield
        except BaseException:
            for parameter, gradient in zip(trained, earlier, strict=True):
                parameter.grad = gradient
            raise
        for parameter, before, (zero, version) in zip(trained, earlier, self._zeros, strict=True):
            gradient, parameter.grad = parameter.grad, before
            # As in a plain loop, a weight that the loss does not reach gets no gradient.
            if gradient is None or (
                gradient is zero() and internals.tensor_version(gradient) == version
            ):
                continue
            if self.factor != 1:
                gradient *= self.factor
            if internals.has_gradient_hooks(parameter):
                parameter.backward(gradient)
            else:
                parameter.grad = gradient if before is None else before.add_(gradient)
        memory.free_bytes(wanted=sum(memory.optimizer_needs()))

    def start(self) -> None:
        if self._starts == _MOST_STARTS:
            raise refusal(self._budget.compute, "this batch", self._budget.compute.limit + 64 * MIB)
        self._starts, self.has_finished_batch, self.factor = self._starts + 1, False, 1.0
        self.zero()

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
