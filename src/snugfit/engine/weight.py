"""The one interface through which a parameter's values are read and its gradient is added to.

`weight_of(parameter)` gives it, wherever the values are and whatever their format. A matrix is read
in tiles, which are spans of its rows. The kinds that are not plain tensors are in `stored.py`.
A 3-D weight of experts counts as one matrix, with each expert's rows after the one before's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F

from snugfit.engine.streamer import row_tiles

ALL_ROWS = slice(None)
Tiles = Iterable[tuple[slice, torch.Tensor]]
"""Each span of rows with its values on the device, which the next tile may overwrite."""
Allocate = Callable[[torch.Size, torch.dtype], torch.Tensor]


class Weight(ABC):
    place: str
    """device, ram or disk."""
    is_resident: bool
    """Whether the parameter itself holds the values, so that any operation can be given it."""
    half_copy: torch.Tensor | None
    """The values in the precision of the products. Without it, each product casts them anew."""

    @abstractmethod
    def view(self) -> torch.Tensor | None:
        """All the values as they are kept, if that is as one tensor on the device."""

    def whole(self, dtype: torch.dtype) -> torch.Tensor | None:
        """All the values, if they are on the device in this dtype. Nothing is cast or copied."""
        values = self.half_copy
        if values is None or values.dtype != dtype:
            values = self.view()
        return values if values is not None and values.dtype == dtype else None

    @abstractmethod
    def tiles(self, dtype: torch.dtype) -> Tiles:
        """As few as possible."""

    @abstractmethod
    def small_tiles(self, dtype: torch.dtype, buffer: torch.Tensor | None = None) -> Tiles:
        """Those of `row_tiles`. They may be cast into `buffer`, which has room for the first."""

    @abstractmethod
    def of_expert(self, expert: int, dtype: torch.dtype) -> Tiles:
        """One expert's tiles. Their spans count from its own first row."""

    @abstractmethod
    def parts(self, numel: int) -> Iterable[torch.Tensor]:
        """The elements in order and unrounded, in tiles or `numel` at a time. For saving."""

    @abstractmethod
    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        """These rows of a table."""

    @abstractmethod
    def gradient_spans(self) -> Iterable[slice]:
        """Spans for `adding_to_gradient` that cover all the rows, as few as possible."""

    @abstractmethod
    def expert_gradient_spans(self) -> Iterable[slice]:
        """The same for the first expert's rows."""

    @abstractmethod
    def adding_to_gradient(self, rows: slice) -> AbstractContextManager[torch.Tensor]:
        """Gives these rows of the gradient on the device, to be changed in place."""

    @abstractmethod
    def index_add_to_gradient(self, rows: torch.Tensor, values: torch.Tensor) -> None:
        """`gradient[rows] += values`, where rows may repeat. Without a gradient it does nothing."""


class ResidentWeight(Weight):
    """A plain tensor on the device. No method reads a value or replaces a buffer.

    What lasts is kept on the parameter, and this object is made anew for each use. So a user's
    parameter stays as it is, and no reference cycle delays the freeing of a model.
    """

    place, is_resident = "device", True

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = parameter

    def _keep(self, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is None:
            vars(self._parameter).pop(name, None)
        else:
            vars(self._parameter)[name] = tensor

    @property
    def half_copy(self) -> torch.Tensor | None:
        return vars(self._parameter).get("half_copy")

    @half_copy.setter
    def half_copy(self, copy: torch.Tensor | None) -> None:
        self._keep("half_copy", copy)

    @property
    def gradient(self) -> torch.Tensor | None:
        """`grad`, unless only some of a table's rows train: torch refuses a smaller `grad`."""
        return vars(self._parameter).get("row_gradient", self._parameter.grad)

    @gradient.setter
    def gradient(self, gradient: torch.Tensor | None) -> None:
        is_whole = gradient is not None and gradient.shape == self._parameter.shape
        self._parameter.grad = gradient if is_whole else None
        self._keep("row_gradient", None if is_whole else gradient)

    def view(self) -> torch.Tensor:
        return self._parameter.detach()

    def to(self, dtype: torch.dtype) -> torch.Tensor:
        """All the values, cast now unless there is a copy in this dtype."""
        copy = self.half_copy
        return copy if copy is not None and copy.dtype == dtype else self.view().to(dtype)

    def tiles(self, dtype: torch.dtype) -> Tiles:
        return [(ALL_ROWS, self.to(dtype))]

    def small_tiles(
        self, dtype: torch.dtype, buffer: torch.Tensor | None = None
    ) -> Iterator[tuple[slice, torch.Tensor]]:
        values = self.view() if (whole := self.whole(dtype)) is None else whole
        for rows in row_tiles(values.shape, values.device):
            tile = values.flatten(0, -2)[rows]
            if buffer is None or tile.dtype == dtype:
                yield rows, tile.to(dtype)
            else:
                yield rows, buffer[: len(tile)].copy_(tile)

    def of_expert(self, expert: int, dtype: torch.dtype) -> Tiles:
        values = self.view() if (whole := self.whole(dtype)) is None else whole
        return [(ALL_ROWS, values[expert].to(dtype))]

    def parts(self, numel: int) -> Iterable[torch.Tensor]:
        return self.view().reshape(-1).split(numel)

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        return F.embedding(ids, self._parameter)

    def gradient_spans(self) -> Iterable[slice]:
        return [ALL_ROWS]

    def expert_gradient_spans(self) -> Iterable[slice]:
        return [slice(0, self._parameter.shape[1])]

    def adding_to_gradient(self, rows: slice) -> AbstractContextManager[torch.Tensor]:
        gradient = self.gradient
        assert gradient is not None
        return nullcontext(gradient.flatten(0, -2)[rows])

    def index_add_to_gradient(self, rows: torch.Tensor, values: torch.Tensor) -> None:
        if (gradient := self.gradient) is not None:
            gradient.index_add_(0, rows, values)


def weight_of(parameter: torch.Tensor) -> Weight:
    """Ask anew for each use, since a weight may leave the device in the middle of a run."""
    return vars(parameter).get("stored") or ResidentWeight(parameter)
