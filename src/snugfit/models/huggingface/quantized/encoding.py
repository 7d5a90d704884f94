"""What the formats share: a tile's bytes, a quantised tensor in a checkpoint, and its settings."""

import fnmatch
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from snugfit.models.huggingface.weight_files import SavedTensor, read_into

_READ_AT_ONCE = 2**18
Parts = list[torch.Tensor]
"""A tile's codes, its scales and so on. Each is flat, and the widest dtype comes first."""
Tensors = dict[str, SavedTensor]
Allowed = dict[str, tuple[Any, ...]]


class Encoding(ABC):
    """How a tile of a matrix's rows is kept. A tile has all its scales, so it decodes alone."""

    working_bytes: ClassVar[int]
    """What decoding takes for each number of a tile, while the tile before is still in use."""
    is_one_kernel: ClassVar[bool] = False
    """Whether decoding makes no tensor but its result."""

    @abstractmethod
    def layout(self, shape: torch.Size) -> list[tuple[int, torch.dtype]]:
        """The length and the dtype of each part."""

    @abstractmethod
    def decode(self, parts: Parts, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        """A new tensor on the parts' device, in `dtype` unless the format decodes to another."""

    def of_rows(self, parts: Parts, width: int, rows: slice) -> Parts:
        """Some of a tile's rows, from a multiple of 64."""
        starts, stops = (self.layout(torch.Size([n, width])) for n in (rows.start, rows.stop))
        return [part[a:b] for part, (a, _), (b, _) in zip(parts, starts, stops, strict=True)]

    def encode(self, values: torch.Tensor, device: torch.device | str) -> Parts:
        raise NotImplementedError(f"{type(self).__name__} is only read from checkpoints.")

    def size(self, shape: torch.Size) -> int:
        matrix = torch.Size([shape[:-1].numel(), shape[-1]])
        return sum(length * dtype.itemsize for length, dtype in self.layout(matrix))


@dataclass(frozen=True, kw_only=True)
class QuantizedTensor(ABC):
    """A `SavedTensor` that is read as its decoded values, or else as the parts of a tile."""

    shape: torch.Size
    dtype: torch.dtype
    """It holds the decoded values exactly."""
    encoding: Encoding
    row_multiple: int = 1
    """A tile starts at a multiple of this."""

    @abstractmethod
    def parts(self, expert: int, rows: slice) -> Parts:
        """These rows of one expert. A plain matrix is expert 0."""

    def read(self, start: int, stop: int) -> torch.Tensor:
        (height, width), step = self.shape[-2:], self.row_multiple
        values, position = torch.empty(stop - start, dtype=self.dtype), start
        while position < stop:
            expert, offset = divmod(position, height * width)
            last = min(offset + stop - position, height * width)
            rows = slice(
                offset // width // step * step, min(height, -(-last // (width * step)) * step)
            )
            shape, skipped = torch.Size([rows.stop - rows.start, width]), rows.start * width
            tile = self.encoding.decode(self.parts(expert, rows), shape, self.dtype).flatten()
            values[position - start :][: last - offset] = tile[offset - skipped : last - skipped]
            position += last - offset
        return values


@dataclass(frozen=True)
class Quantization(ABC):
    """A model's `quantization_config`. One that is not understood raises `Unsupported`."""

    settings: Mapping[str, Any]
    is_quick_to_read: ClassVar[bool] = True
    """Whether tiles come from the checkpoint quickly enough to do without a copy on disk."""

    @property
    def is_nf4(self) -> bool:
        """Whether it is what `--quantize nf4` asks for."""
        return False

    @abstractmethod
    def expected(self, module: str, shape: torch.Size) -> Encoding | None:
        """For a plan from the config alone: the encoding of a matrix, or of experts, in a block."""

    @abstractmethod
    def take(self, tensors: Tensors) -> dict[str, QuantizedTensor]:
        """Remove every part of each quantised weight, and give those under the weights' keys."""

    @abstractmethod
    def import_library(self) -> Any:
        """The one that decodes. It takes memory, which a plan must find in the process."""


class Unsupported(Exception):
    """Its text names a setting of a `quantization_config`."""


def check_settings(
    settings: Mapping[str, Any], allowed: Mapping[str, Collection[Any]], free: Collection[str]
) -> None:
    """A setting is one of its `allowed` values, is `free` to be anything, or else must be off."""
    for name, value in (dict.fromkeys(allowed) | dict(settings)).items():
        if name not in free and value not in allowed.get(name, (None, False, [], {})):
            raise Unsupported(f"{name} = {value}")


def is_named(module: str, patterns: Iterable[str] | None) -> bool:
    """Whether a list of modules to skip has this one, or one that holds it."""
    return any(
        re.match(pattern.removeprefix("re:"), module)
        if pattern.startswith("re:")
        else fnmatch.fnmatchcase(f".{module}.", f"*.{pattern}.*")
        for pattern in patterns or ()
    )


def take_part(tensors: Tensors, key: str, *shape: int) -> SavedTensor:
    """If a shape is given, the part must have it."""
    if key not in tensors:
        raise ValueError(f"It has no {key}, which a quantised weight needs.")
    if shape and tensors[key].shape != shape:
        raise ValueError(f"Its {key} has the shape {list(tensors[key].shape)}, not {list(shape)}.")
    return tensors.pop(key)


def read_as_saved(saved: SavedTensor) -> torch.Tensor:
    return read_into(torch.empty(saved.shape, dtype=saved.dtype), saved)


def read_rows(saved: SavedTensor, width: int, rows: slice, first: int = 0) -> torch.Tensor:
    """Of the tensor as a matrix of this width. The rows count from `first`."""
    return saved.read((first + rows.start) * width, (first + rows.stop) * width).view(-1, width)


def read_columns(saved: SavedTensor, width: int, rows: slice, columns: slice) -> torch.Tensor:
    """For a format that saves a matrix transposed. Only a few whole rows are held at a time."""
    block = torch.empty(rows.stop - rows.start, columns.stop - columns.start, dtype=saved.dtype)
    step = max(1, _READ_AT_ONCE // width)
    for start, part in zip(range(rows.start, rows.stop, step), block.split(step), strict=True):
        part.copy_(read_rows(saved, width, slice(0, len(part)), start)[:, columns])
    return block
