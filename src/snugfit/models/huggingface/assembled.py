"""A tensor that is put together from boxes of a checkpoint's tensors, as stacked experts are.

transformers' own conversions run on these in place of tensors. That moves no values, and leaves a
record of where each value lies, by which a tensor is read and saved a part at a time.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from snugfit.engine.regions import FileRegion, as_bytes
from snugfit.models.huggingface.weight_files import PART_NUMEL, SavedTensor, read_into

Index = tuple[int, ...]


class _Box(NamedTuple):
    """A strided view of the checkpoint's tensor `key`, and its corner in the assembled one."""

    key: str
    offset: int
    corner: Index
    sizes: Index
    strides: Index

    def within(self, corner: Sequence[int], sizes: Sequence[int]) -> "_Box | None":
        """Its part of another box, with its corner counted from that box's."""
        offset, starts, lengths = self.offset, [], []
        for axis, (first, size) in enumerate(zip(corner, sizes, strict=True)):
            start = max(first, self.corner[axis])
            stop = min(first + size, self.corner[axis] + self.sizes[axis])
            if start >= stop:
                return None
            offset += (start - self.corner[axis]) * self.strides[axis]
            starts.append(start - first)
            lengths.append(stop - start)
        return _Box(self.key, offset, tuple(starts), tuple(lengths), self.strides)


class _View(NamedTuple):
    """`values` stand for a strided view of the tensor `key`. Its axes are in that one's order."""

    key: str
    offset: int
    strides: Index
    values: torch.Tensor

    @property
    def span(self) -> int:
        return 1 + sum((n - 1) * s for n, s in zip(self.values.shape, self.strides, strict=True))

    @property
    def has_gaps(self) -> bool:
        return self.span != self.values.numel()

    def cut(self, is_small: Callable[["_View"], bool]) -> Iterator["_View"]:
        """Into halves, until each part `is_small`."""
        if is_small(self):
            yield self
            return
        axis = next(axis for axis, size in enumerate(self.values.shape) if size > 1)
        first, second = self.values.chunk(2, axis)
        middle = self.offset + first.shape[axis] * self.strides[axis]
        yield from _View(self.key, self.offset, self.strides, first).cut(is_small)
        yield from _View(self.key, middle, self.strides, second).cut(is_small)


@dataclass(frozen=True, eq=False)
class Assembly:
    """It has the few methods of a tensor that it can follow. Any other raises."""

    shape: torch.Size
    boxes: tuple[_Box, ...]

    @classmethod
    def of(cls, key: str, shape: torch.Size) -> "Assembly":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(shape, (_Box(key, 0, (0,) * len(shape), tuple(shape), strides),))

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(box.key for box in self.boxes))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        method = getattr(cls, function.__name__, None)
        return method(*arguments, **options or {}) if method else NotImplemented

    def contiguous(self) -> "Assembly":
        return self

    def _with_axes(self, change: Callable[[Index, int], Index]) -> "Assembly":
        """`change` gets a number for each axis, and the number for an axis that is new."""
        boxes = (
            _Box(key, offset, change(corner, 0), change(sizes, 1), change(strides, 0))
            for key, offset, corner, sizes, strides in self.boxes
        )
        return Assembly(torch.Size(change(tuple(self.shape), 1)), tuple(boxes))

    def transpose(self, dim0: int, dim1: int) -> "Assembly":
        order = list(range(len(self.shape)))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self._with_axes(lambda numbers, _: tuple(numbers[axis] for axis in order))

    def unsqueeze(self, dim: int) -> "Assembly":
        dim %= len(self.shape) + 1
        return self._with_axes(lambda numbers, new: (*numbers[:dim], new, *numbers[dim:]))

    def split(self, split_size_or_sections: int | Sequence[int], dim: int = 0) -> list["Assembly"]:
        stand_in: Any = torch.empty(self.shape, device="meta")
        corner, parts = [0] * len(self.shape), []
        for part in stand_in.split(split_size_or_sections, dim):
            boxes = (box.within(corner, part.shape) for box in self.boxes)
            parts.append(Assembly(part.shape, tuple(filter(None, boxes))))
            corner[dim] += part.shape[dim]
        return parts

    def chunk(self, chunks: int, dim: int = 0) -> list["Assembly"]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    @staticmethod
    def cat(tensors: Sequence["Assembly"], dim: int = 0) -> "Assembly":
        shape, boxes = list(tensors[0].shape), []
        shape[dim] = 0
        for tensor in tensors:
            others = list(tensor.shape)
            others[dim] = shape[dim]
            if others != shape:
                raise ValueError(f"The shape of {tensor.keys[0]} differs from its neighbours'.")
            for box in tensor.boxes:
                corner = list(box.corner)
                corner[dim] += shape[dim]
                boxes.append(box._replace(corner=tuple(corner)))
            shape[dim] += tensor.shape[dim]
        return Assembly(torch.Size(shape), tuple(boxes))

    @staticmethod
    def stack(tensors: Sequence["Assembly"], dim: int = 0) -> "Assembly":
        return Assembly.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)

    def _views(self, start: int, flat: torch.Tensor) -> Iterator[_View]:
        """`flat` stands for the elements from `start` on."""
        done = 0
        for corner, sizes in _boxes_of_range(self.shape, start, start + len(flat)):
            block = flat[done : (done := done + math.prod(sizes))].view(sizes)
            for box in filter(None, (box.within(corner, sizes) for box in self.boxes)):
                spans = zip(box.corner, box.sizes, strict=True)
                values = block[tuple(slice(first, first + size) for first, size in spans)]
                order = sorted(range(len(sizes)), key=lambda axis: -box.strides[axis])
                strides = tuple(box.strides[axis] for axis in order)
                yield _View(box.key, box.offset, strides, values.permute(order))

    def gather(self, tensors: Mapping[str, SavedTensor], start: int, out: torch.Tensor) -> None:
        for view in self._views(start, out):
            if view.values.is_contiguous() and not view.has_gaps:
                read_into(view.values, tensors[view.key], view.offset)
                continue
            for part in view.cut(lambda part: part.span <= PART_NUMEL):
                read = tensors[part.key].read(part.offset, part.offset + part.span).contiguous()
                part.values.copy_(read.as_strided(part.values.shape, part.strides))

    def scatter(self, parts: Iterable[torch.Tensor]) -> Iterator[tuple[str, int, torch.Tensor]]:
        """For its elements in order: runs of the checkpoint's tensors, each with its start."""
        start = 0
        for part in parts:
            for view in self._views(start, part.cpu().reshape(-1)):
                runs = view.cut(lambda run: not run.has_gaps)
                yield from ((run.key, run.offset, run.values) for run in runs)
            start += part.numel()


def _boxes_of_range(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[Index, Index]]:
    """The corners and sizes of the boxes that these elements of a flattened tensor fill."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        corner = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(n for n, s in enumerate(strides) if start % s == 0 and s <= stop - start)
        count = min((stop - start) // strides[axis], shape[axis] - corner[axis])
        yield corner, (*[1] * axis, count, *shape[axis + 1 :])
        start += count * strides[axis]


class RowRun(NamedTuple):
    """`height` rows of a saved tensor, from `source_start`, that are the rows from `start` on."""

    saved: SavedTensor
    source_start: int
    start: int
    height: int


class AssembledTensor:
    def __init__(self, assembly: Assembly, tensors: Mapping[str, SavedTensor]) -> None:
        self._assembly, self.shape = assembly, assembly.shape
        self._tensors = {key: tensors[key] for key in assembly.keys}
        dtypes = {saved.dtype for saved in self._tensors.values()}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self.read_into(torch.empty(stop - start, dtype=self.dtype), start)

    def read_into(self, target: torch.Tensor, start: int) -> torch.Tensor:
        self._assembly.gather(self._tensors, start, target.view(-1))
        return target

    def row_runs(self) -> list[RowRun]:
        """All its rows in order. Empty unless each is a whole row of one of the saved tensors."""
        strides, width, runs = Assembly.of("", self.shape).boxes[0].strides, self.shape[-1], []
        for key, offset, corner, sizes, saved_strides in self._assembly.boxes:
            saved, axes = self._tensors[key], [n for n, size in enumerate(sizes) if size > 1]
            is_run = all(saved_strides[n] == strides[n] == math.prod(sizes[n + 1 :]) for n in axes)
            if not (is_run and sizes[-1] == saved.shape[-1] == width):
                return []
            start = sum(n * stride for n, stride in zip(corner, strides, strict=True))
            runs.append(RowRun(saved, offset // width, start // width, math.prod(sizes[:-1])))
        return sorted(runs, key=lambda run: run.start)

    @property
    def region(self) -> FileRegion:
        """For a frozen weight that stays in the checkpoint's files."""
        return FileRegion(ComputedFile(self.dtype, self.read_into), 0)


@dataclass(frozen=True)
class ComputedFile:
    """The bytes of a tensor that no file holds as it is."""

    dtype: torch.dtype
    read_into: Callable[[torch.Tensor, int], torch.Tensor]

    def read(self, offset: int, out: torch.Tensor) -> None:
        dtype = self.dtype
        self.read_into(as_bytes(out).view(dtype), offset // dtype.itemsize)

    def write(self, offset: int, values: torch.Tensor) -> None:
        raise TypeError("A checkpoint's own files are only read.")
