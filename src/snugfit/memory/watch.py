"""Reading the meter between layers, to abandon a piece before it crosses the line."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from snugfit.errors import DiskError
from snugfit.memory.budget import Budget

_SECONDS_BETWEEN_LOOKS = 0.25
# A heap that settles just above the forecast would be trimmed, and faulted in, at every step.
_LEEWAY = 1.04
_OUT_OF_MEMORY = (
    "out of memory",
    "alloc_failed",
    "allocation_failed",
    "paging file is too small",
    "can't allocate memory",
    "cannot allocate memory",
    "not enough memory",
    "invalid buffer size",
    "bad_alloc",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, DiskError) and error.__cause__:
        # Windows reports a lack of memory as an OSError, which in a save looks like the disk's.
        error = error.__cause__
    message = str(error).lower() if isinstance(error, RuntimeError | OSError) else ""
    return any(spelling in message for spelling in _OUT_OF_MEMORY)


@contextmanager
def between_layers(model: torch.nn.Module, visit: Callable[[], None]) -> Iterator[None]:
    """Call `visit` after each layer that has weights, on the way forward and back."""

    def after_forward(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        visit()
        if isinstance(output, torch.Tensor) and output.grad_fn is not None:
            output.register_hook(lambda gradient: visit())

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_hook(after_forward))
        yield


class Watch:
    """Linux kills without raising and Windows spills silently, so the watch raises first."""

    def __init__(self, budget: Budget, forecast: int | None = None, lasting: int = 0) -> None:
        self.budget, self.lasting = budget, lasting
        """`lasting` is what the plan expects the process to hold between two pieces."""
        self.leap = 0
        """The most that the running piece allocates between two checks."""
        self.forecast = forecast or budget.working.limit
        self._refuses = budget.device.refuses_at_limit
        self._looked = 0.0

    def over(self, model: torch.nn.Module) -> AbstractContextManager[None]:
        return nullcontext() if self._refuses else between_layers(model, self.check)

    def check(self) -> None:
        pool = self.budget.working
        if time.monotonic() - self._looked > _SECONDS_BETWEEN_LOOKS:
            self.look_around()
        # Freed blocks are quick to reuse, so they go back to the system only near a line.
        near = pool.line if self._refuses else min(_LEEWAY * self.forecast, pool.line - self.leap)
        if pool.used() > near:
            pool.meter.release()
            used = pool.used()
            if used + self.leap > pool.line:
                raise MemoryError("The next layer might cross the budget.")
            self.forecast = max(self.forecast, used + self.leap)

    def look_around(self) -> None:
        for pool in self.budget.pools:
            pool.look_around()
        self._looked = time.monotonic()

    def crowded(self) -> bool:
        """Whether other programs hold memory that the plan counted on."""
        self.look_around()
        pool = self.budget.working
        return pool.line < min(pool.limit, self.forecast + self.leap)
