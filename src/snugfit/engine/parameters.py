"""The parameter store: each trainable parameter's value, gradient and optimizer state, by name.

The store decides where those live, and hands them out in slices of a few million numbers: `read`
brings a slice to the device and `write` puts it back. So an update allocates nothing, and an update
rule never learns what was off the device, or which parts other processes update.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from snugfit.engine.devices import device_of
from snugfit.engine.gradients import Gradients
from snugfit.engine.optimizer_state import OptimizerState
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.slices import Slice, SliceLayout, TrainedWeight, aligned
from snugfit.engine.weight import weight_of
from snugfit.system import internals

Actions = Iterator[Callable[[], object]]


class Staged(NamedTuple):
    """A slice on the device. The gradients and each array of state are flat."""

    values: list[torch.Tensor]
    """One for each of the slice's pieces."""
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
    weights: Sequence[TrainedWeight], state_arrays: int, slice_numel: int, processes: int
) -> dict[str, Any]:
    """What a ParameterStore would allocate, as fields of MemoryNeeds."""
    size = sum(aligned(weight.size) for weight in weights)
    # Three slices of scratch, and on a GPU two more for state that is on its way out.
    scratch = (
        (5 if device_of(weights[0].parameter.device).separate_memory else 3)
        * 4
        * min(size, slice_numel)
    )
    state = 4 * -(-size // processes) * state_arrays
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
        group: ProcessGroup | None = None,
    ) -> None:
        """`offloadable` names the weights that are off the device, or may leave it later."""
        self.weights = {weight.name: weight for weight in weights}
        self.layout = SliceLayout(weights, slice_numel, offloadable, group or ProcessGroup())
        # Up to two rows stage the optimizer state, and the third is for anything else.
        scratch = weights[0].parameter.new_zeros(3, self.layout.slice_numel)
        self._exchange_buffer = scratch.view(-1)
        self.scratch, self.gradients = scratch[2], Gradients(self.layout)
        self.state = OptimizerState(self.layout, scratch[:state_arrays], state_place)

    def _read_matrix(self, part: Slice) -> torch.Tensor:
        if part.matrix_rows and (stored := part.weight.stored):
            return stored.read(part.matrix_rows)
        return part.weight.parameter.detach()

    def _write_matrix(self, part: Slice, matrix: torch.Tensor) -> None:
        if part.matrix_rows and (stored := part.weight.stored):
            stored.write(part.matrix_rows, matrix)

    def _resident_values(self, part: Slice) -> list[torch.Tensor]:
        return [weight.parameter.detach().view(-1)[within] for weight, within, _ in part.segments]

    def read(self, part: Slice) -> Staged:
        gradients, state, matrix = self.gradients.read(part), self.state.read(part.state_span), None
        if part.active_rows is None and not part.is_offloaded:
            values = self._resident_values(part)
        elif part.active_rows is None:
            values = [(matrix := self._read_matrix(part)).view(-1)]
        else:
            matrix, values = self._read_matrix(part), [self.scratch[: len(gradients)]]
            rows = values[0].view(len(part.active_rows), -1)
            torch.index_select(matrix, 0, part.active_rows, out=rows)
        pieces = [values[piece.segment][piece.within_segment] for piece in part.pieces]
        return Staged(pieces, gradients, state, matrix)

    def write(self, part: Slice, staged: Staged) -> None:
        """Put back a slice that is one process's alone. `gradients.finish_update` comes last."""
        self.state.write(part.state_span, staged.state)
        if staged.matrix is not None:
            self._write_rows(part, staged.matrix, staged.values[0])
        self.gradients.discard(part)

    def _write_rows(self, part: Slice, matrix: torch.Tensor, values: torch.Tensor) -> None:
        if part.active_rows is not None:
            matrix.index_copy_(0, part.active_rows, values.view(len(part.active_rows), -1))
        self._write_matrix(part, matrix)

    def write_as_gradients(self, part: Slice, staged: Staged) -> None:
        """Put back the state, and let the staged values replace their gradients."""
        self.state.write(part.state_span, staged.state)
        targets = [staged.gradients[piece.within_slice] for piece in part.pieces]
        internals.foreach_copy_(targets, staged.values)
        if part.is_offloaded:
            self.gradients.write(part, staged.gradients)

    def copy_gradients_to_values(self, part: Slice) -> None:
        new = self.gradients.read(part)
        if part.active_rows is not None:
            self._write_rows(part, self._read_matrix(part), new)
        elif part.is_offloaded:
            self._write_matrix(part, new)
        else:
            sources = [new[segment.within_slice] for segment in part.segments]
            internals.foreach_copy_(self._resident_values(part), sources)

    def reduce_scatter_gradients(self) -> None:
        """Each process's pieces then hold the sum of all the processes' gradients."""
        if (group := self.layout.group).size > 1:
            self.gradients.exchange(lambda part: group.reduce_scatter(part, self._exchange_buffer))

    def all_gather_gradients(self) -> None:
        """Each process gets what the others have left in their pieces of the gradients."""
        if (group := self.layout.group).size > 1:
            self.gradients.exchange(lambda part: group.gather_parts(part, self._exchange_buffer))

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
