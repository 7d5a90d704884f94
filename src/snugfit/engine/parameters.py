"""The parameter store: each trainable parameter's value, gradient and optimizer state, by name.

The store decides where those live, and hands them out in slices of a few million numbers: `read`
brings a slice to the device and `write` puts it back. So an update allocates nothing, and an update
rule never learns what was off the device.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from snugfit.engine.devices import device_of
from snugfit.engine.gradients import Gradients
from snugfit.engine.optimizer_state import OptimizerState
from snugfit.engine.slices import Slice, SliceLayout, TrainedWeight, aligned
from snugfit.engine.weight import weight_of

Actions = Iterator[Callable[[], object]]


class Staged(NamedTuple):
    """A slice on the device. The gradients and each array of state are flat."""

    values: list[torch.Tensor]
    gradients: torch.Tensor
    state: torch.Tensor
    matrix: torch.Tensor | None = None
    """What `values` was taken from, if it has to be put back."""


class Block(NamedTuple):
    """Some rows of one weight on the device: all of them, unless it is offloaded."""

    values: torch.Tensor
    gradient: torch.Tensor
    active_rows: torch.Tensor | None


def store_bytes(
    weights: Sequence[TrainedWeight], state_arrays: int, slice_numel: int
) -> dict[str, Any]:
    """What a ParameterStore would allocate, as fields of MemoryNeeds."""
    size = sum(aligned(weight.size) for weight in weights)
    # Three slices of scratch, and on a GPU two more for state that is on its way out.
    scratch = (
        (5 if device_of(weights[0].parameter.device).separate_memory else 3)
        * 4
        * min(size, slice_numel)
    )
    state = 4 * size * state_arrays
    return {"gradients": 4 * size, "optimizer_state": state, "optimizer_scratch": scratch}


class ParameterStore:
    def __init__(
        self,
        weights: Sequence[TrainedWeight],
        *,
        state_arrays: int,
        state_place: str,
        slice_numel: int,
        offloadable: Collection[str] = (),
    ) -> None:
        """`offloadable` names the weights that are off the device, or may leave it later."""
        self.weights = {weight.name: weight for weight in weights}
        self.layout = SliceLayout(weights, slice_numel, offloadable)
        # Up to two rows stage the optimizer state, and the third is for anything else.
        scratch = weights[0].parameter.new_zeros(3, self.layout.slice_numel)
        self.scratch, self.gradients = scratch[2], Gradients(self.layout)
        self.state = OptimizerState(self.layout, scratch[:state_arrays], state_place)

    def _read_matrix(self, part: Slice) -> torch.Tensor:
        if part.matrix_rows and (stored := part.weight.stored):
            return stored.read(part.matrix_rows)
        return part.weight.parameter.detach()

    def _write_matrix(self, part: Slice, matrix: torch.Tensor) -> None:
        if part.matrix_rows and (stored := part.weight.stored):
            stored.write(part.matrix_rows, matrix)

    def read(self, part: Slice) -> Staged:
        gradients, state = self.gradients.read(part), self.state.read(part.span)
        if part.active_rows is None and not part.is_offloaded:
            values = [w.parameter.detach().view(-1)[within] for w, within, _ in part.segments]
            return Staged(values, gradients, state)
        matrix = self._read_matrix(part)
        if part.active_rows is None:
            return Staged([matrix.view(-1)], gradients, state, matrix)
        rows = self.scratch[: len(gradients)]
        torch.index_select(matrix, 0, part.active_rows, out=rows.view(len(part.active_rows), -1))
        return Staged([rows], gradients, state, matrix)

    def write_as_gradients(self, part: Slice, staged: Staged) -> None:
        """Put back the state, and let the staged values replace the gradients. For LAMB."""
        self.state.write(part.span, staged.state)
        self.gradients.write(part, staged.values[0])

    def write(self, part: Slice, staged: Staged) -> None:
        """Put back the state and the values. `gradients.finish_update` follows the last slice."""
        self.state.write(part.span, staged.state)
        if staged.matrix is not None:
            if part.active_rows is not None:
                staged.matrix.index_copy_(
                    0, part.active_rows, staged.values[0].view(len(part.active_rows), -1)
                )
            self._write_matrix(part, staged.matrix)
        self.gradients.discard(part)

    def for_blocks(
        self, weight: TrainedWeight, *operations: Callable[[Block], object], write: bool = True
    ) -> Actions:
        """Actions that run the operations on all of one weight. `write` keeps changed values."""
        if weight.gradient is not None:
            whole = Block(weight.parameter.detach(), weight.gradient, weight.active_rows)
            yield from (functools.partial(operation, whole) for operation in operations)
            return

        def run(part: Slice) -> None:
            gradient = self.gradients.read(part).view(-1, weight.shape[-1])
            block = Block(self._read_matrix(part), gradient, part.active_rows)
            for operation in operations:
                operation(block)
            if write:
                self._write_matrix(part, block.values)

        yield from (
            functools.partial(run, part) for part in self.layout.slices if part.weight is weight
        )

    def values_are_finite(self) -> bool:
        weights = (weight_of(weight.parameter) for weight in self.layout.weights)
        sums = [tile.sum() for weight in weights for _, tile in weight.tiles(self.layout.dtype)]
        return bool(torch.stack(sums).isfinite().all())
