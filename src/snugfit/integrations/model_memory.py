"""What someone else's model and optimizer hold, and moving it away when memory is short."""

import torch

from snugfit.engine.budget import Budget, MemoryPool
from snugfit.engine.footprint import library_bytes
from snugfit.errors import BudgetError
from snugfit.integrations import offloading, user_model
from snugfit.system.units import MIB, show_size

# A slice of the state, and what an optimizer that is not fused makes of it.
_OFFLOADED_STEP_BYTES = 6 * 4 * offloading.SLICE_NUMEL


class ModelMemory:
    def __init__(self, model: torch.nn.Module, budget: Budget) -> None:
        self._model, self._budget, self._device = model, budget, budget.device
        self.optimizer: torch.optim.Optimizer | None = None
        self.offloaded_state: offloading.OffloadedState | None = None
        self.streaming_bytes = 0
        """The RAM that frozen weights take while they are streamed. Until then it is 0."""
        self._read_weights()

    def _read_weights(self) -> None:
        """Weights that are still mapped from their file take no RAM until they are read."""
        frozen = set(offloading.frozen_matrices(self._model))
        for parameter in self._model.parameters():
            if parameter in frozen and self.free_bytes(parameter.nbytes) < parameter.nbytes:
                self.stream_frozen_weights()
            if not (parameter in frozen and self.streaming_bytes):
                parameter.detach().sum()

    def stream_frozen_weights(self) -> bool:
        if self.streaming_bytes or not (matrices := offloading.frozen_matrices(self._model)):
            return False
        offloading.stream(matrices)
        self.streaming_bytes = sum(sorted(matrix.nbytes for matrix in matrices)[-2:])
        self._budget.release()
        return True

    def use_optimizer(self, optimizer: torch.optim.Optimizer | None) -> None:
        if optimizer is not self.optimizer:
            self.optimizer, self.offloaded_state = optimizer, None

    def offload_state_unless_it_fits(self, more: int) -> offloading.OffloadedState | None:
        """`more` bytes must fit beside it. Returns the state if it is off the device."""
        wanted = sum(user_model.optimizer_needs(self.optimizer)) + more
        if self.can_offload_state and self.free_bytes(wanted) < wanted:
            self.offload_state("disk")
        return self.offloaded_state

    @property
    def can_offload_state(self) -> bool:
        return not self.offloaded_state and offloading.can_offload(self.optimizer, self._device)

    def offload_state(self, place: str) -> bool:
        if not (self.optimizer and self.can_offload_state):
            return False
        size, ram = (
            user_model.optimizer_needs(self.optimizer, counting_all=True)[0],
            self._budget.ram,
        )
        place = "ram" if self._budget.vram and ram.used() + size <= ram.usable else place
        self.offloaded_state = offloading.OffloadedState(self.optimizer, place)
        self._budget.release()
        return True

    def optimizer_needs(self) -> tuple[int, int]:
        if self.offloaded_state:
            return 0, _OFFLOADED_STEP_BYTES
        return user_model.optimizer_needs(self.optimizer)

    def free_bytes(self, wanted: int) -> int:
        """If fewer than `wanted` bytes are free, freed blocks are first returned to the system."""
        pool = self._budget.compute
        if pool.limit - pool.used() - library_bytes() < wanted:
            pool.device.release()
        return pool.limit - pool.used() - library_bytes()

    def require(self, wanted: int, use: str) -> None:
        if self.free_bytes(wanted) < wanted:
            self.stream_frozen_weights()
        if (free := self.free_bytes(wanted)) < wanted:
            pool = self._budget.compute
            raise refusal(pool, use, pool.limit + wanted - free)


def refusal(pool: MemoryPool, use: str, least: int) -> BudgetError:
    name = pool.device.option.removeprefix("--")
    return BudgetError(
        f"The process holds {show_size(pool.used())}, which leaves too little for {use}. "
        f'That takes at least {name}="{least // MIB + 1}MiB".',
        **{f"min_{name}_bytes": least},
    )
