"""Reading memory use between layers, to abandon a micro-batch before it crosses the budget."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from snugfit.engine.budget import Budget
from snugfit.errors import DiskError

_SECONDS_BETWEEN_REFRESHES = 0.25
# Without leeway, a heap that settles just above the forecast would be trimmed at every step.
_FORECAST_LEEWAY = 1.04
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
    """Call `visit` after each layer that has weights, in the forward and the backward pass."""

    def after_forward(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        visit()
        if isinstance(output, torch.Tensor) and output.grad_fn is not None:
            output.register_hook(lambda gradient: visit())

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_hook(after_forward))
        yield


class MemoryMonitor:
    """Raises MemoryError in time: Linux would kill the process, and Windows would start paging."""

    def __init__(self, budget: Budget, forecast: int | None = None, baseline: int = 0) -> None:
        self.budget, self.forecast = budget, forecast or budget.compute.limit
        self.baseline = baseline
        """What the plan expects the process to hold between two micro-batches."""
        self.headroom = 0
        """The most that the current micro-batch allocates between two checks."""
        self._allocator_raises = budget.device.has_allocator_limit
        self._refreshed_at = 0.0

    def watching(self, model: torch.nn.Module) -> AbstractContextManager[None]:
        return nullcontext() if self._allocator_raises else between_layers(model, self.check)

    def check(self) -> None:
        pool = self.budget.compute
        if time.monotonic() - self._refreshed_at > _SECONDS_BETWEEN_REFRESHES:
            self.refresh()
        # Freed blocks are quick to reuse, so return them to the system only near a limit.
        threshold = min(_FORECAST_LEEWAY * self.forecast, pool.usable - self.headroom)
        if pool.used() > (pool.usable if self._allocator_raises else threshold):
            pool.device.release()
            used = pool.used()
            if used + self.headroom > pool.usable:
                raise MemoryError("The next layer might cross the budget.")
            self.forecast = max(self.forecast, used + self.headroom)

    def refresh(self) -> None:
        for pool in self.budget.pools:
            pool.refresh()
        self._refreshed_at = time.monotonic()

    def others_hold_memory(self) -> bool:
        """Whether other programs have taken memory that the plan counted on."""
        self.refresh()
        pool = self.budget.compute
        return pool.usable < min(pool.limit, self.forecast + self.headroom)
