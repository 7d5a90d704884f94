"""A network's weights as a whole: which train, where they are, their bytes and their precision."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from snugfit.engine.profile import HalfPrecision, Offloadable
from snugfit.engine.slices import TrainedWeight
from snugfit.engine.weight import Allocate


class NetworkWeights:
    """The defaults suit weights that stay on the device, and are multiplied as they are."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.other_modules: list[torch.nn.Module] = []
        """Small parts of the network that are outside the model, and always stay on the device."""
        self.trained: list[TrainedWeight] = []
        self.dtype = torch.float32
        """Of matrix products."""

    def nbytes(self) -> int:
        """With nothing offloaded, and no copies in half precision."""
        modules = self._module, *self.other_modules
        return sum(
            t.nbytes for module in modules for t in (*module.parameters(), *module.buffers())
        )

    def offloadable(self) -> list[Offloadable]:
        """The matrices that can leave the device. Ask this of a network without real weights."""
        return []

    def streaming_bytes(self) -> tuple[int, int]:
        """The buffers that stored matrices always need, and those that offloading adds."""
        return 0, 0

    def bytes_to_offload(self) -> int:
        """What `offload` would move."""
        return 0

    def offload(self, place: str) -> None:
        """Move every offloadable matrix that is still on the device to `ram` or `disk`."""

    def begin_pass(self) -> None:
        """Call this before each forward pass, so that the order of reads can be learnt."""

    def half_precision_needs(self) -> HalfPrecision:
        return HalfPrecision()

    def keep_half_copies(self, allocate: Allocate) -> None:
        """From now on, cast each matrix once a step and not for every product."""

    def refresh_half_copies(self) -> None:
        """They keep their addresses."""

    def after_update(self) -> None:
        """Refresh whatever is derived from the weights that train."""
        self.refresh_half_copies()
        for refresh in self._layers_after_update:
            refresh()

    @functools.cached_property
    def _layers_after_update(self) -> list[Callable[[], None]]:
        return [m.after_update for m in self._module.modules() if hasattr(m, "after_update")]  # type: ignore[misc]

    def in_fp32(self) -> AbstractContextManager[None]:
        """For rows that overflow in fp16."""
        return nullcontext()
