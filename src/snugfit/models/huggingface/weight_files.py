"""Reading and writing weight files a part at a time, so that no tensor must fit in RAM whole.

The safetensors library maps a file to read it, and needs every tensor in RAM to write one. Its
format is simple: the length of a JSON header, that header, and then the tensors' bytes.
"""

import json
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import torch
from safetensors import safe_open
from transformers.utils.hub import cached_file

from snugfit.engine import host
from snugfit.engine.regions import FileRegion, OpenFile, as_bytes
from snugfit.engine.tensors import allocate
from snugfit.engine.weight import weight_of

PART_NUMEL = 2**21
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu},
}


class SavedTensor(Protocol):
    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, start: int, stop: int) -> torch.Tensor:
        """These elements of the flattened tensor, in RAM."""


@dataclass(frozen=True)
class FileTensor:
    shape: torch.Size
    dtype: torch.dtype
    region: FileRegion

    def read(self, start: int, stop: int) -> torch.Tensor:
        values = torch.empty(stop - start, dtype=self.dtype)
        self.region.read(start * self.dtype.itemsize, values)
        return values


class MemoryTensor:
    def __init__(self, tensor: torch.Tensor, *, mapped: bool = False) -> None:
        self._flat, self._mapped = tensor.detach().reshape(-1), mapped and tensor.is_contiguous()
        self.shape, self.dtype = tensor.shape, tensor.dtype

    def read(self, start: int, stop: int) -> torch.Tensor:
        values = (part := self._flat[start:stop]).clone()
        if self._mapped:
            # Pages of a mapped file come back if another tensor shares them and needs them again.
            host.discard(part.data_ptr(), part.nbytes)
        return values


def read_into(target: torch.Tensor, saved: SavedTensor, start: int = 0) -> torch.Tensor:
    """The elements of the flattened tensor from `start` on."""
    if isinstance(saved, FileTensor) and target.is_cpu and target.dtype == saved.dtype:
        saved.region.read(start * saved.dtype.itemsize, target)
        return target
    for part in target.view(-1).split(PART_NUMEL):
        part.copy_(saved.read(start, start := start + len(part)))
    return target


def read_whole(saved: SavedTensor, device: torch.device | None = None) -> torch.Tensor:
    """Floating-point numbers are given in fp32."""
    dtype = torch.float32 if saved.dtype.is_floating_point else saved.dtype
    return read_into(allocate(saved.shape, device or torch.device("cpu"), dtype), saved)


def find_weight_files(name: str) -> list[Path]:
    """Those of a folder, or of a model on the Hub, which are downloaded unless they are cached."""
    for file in ("model.safetensors", "pytorch_model.bin"):
        if path := find_file(name, file):
            return [path]
        if index := find_file(name, f"{file}.index.json"):
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return [find_file(name, shard, required=True) or Path() for shard in sorted(shards)]
    raise OSError("It has no model.safetensors or pytorch_model.bin that could be found.")


def find_file(name: str, file: str, *, required: bool = False) -> Path | None:
    # Only a missing file may be passed over. A failed download must be reported as what it is.
    found = cached_file(name, file, _raise_exceptions_for_missing_entries=required)
    return Path(found) if found else None


def is_read_whole(path: Path) -> bool:
    """Whether reading the file holds all of it in RAM, as torch's oldest format does."""
    return path.suffix != ".safetensors" and not (host.CAN_DISCARD and zipfile.is_zipfile(path))


def open_tensors(paths: Iterable[Path]) -> dict[str, SavedTensor]:
    tensors: dict[str, SavedTensor] = {}
    for path in paths:
        if path.suffix == ".safetensors":
            tensors |= _open_safetensors(path)
        else:
            mapped = zipfile.is_zipfile(path)
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
            tensors |= {key: MemoryTensor(value, mapped=mapped) for key, value in state.items()}
    return tensors


def _open_safetensors(path: Path) -> dict[str, FileTensor]:
    # The library checks that the header is sound and agrees with the file's size.
    with safe_open(path, "pt", backend="pread"), path.open("rb") as raw:
        (size,) = struct.unpack("<Q", raw.read(8))
        header = json.loads(raw.read(size))
    header.pop("__metadata__", None)
    if unknown := {entry["dtype"] for entry in header.values()} - _DTYPES.keys():
        raise ValueError(f"It has weights of type {min(unknown)}, which snugfit cannot train.")
    file = OpenFile(path)
    return {
        key: FileTensor(
            torch.Size(entry["shape"]),
            _DTYPES[entry["dtype"]],
            FileRegion(file, 8 + size + entry["data_offsets"][0]),
        )
        for key, entry in header.items()
    }


class TensorToSave(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    parts: Callable[[], Iterable[torch.Tensor]]
    """Gives its elements in order, on any device and in any dtype."""


def to_save(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> TensorToSave:
    """A parameter or buffer wherever it is. `dtype` applies if it holds floating-point numbers.

    Checkpoints in half precision keep some vectors in fp32, such as a router's bias. So does this.
    """
    if not (dtype and tensor.is_floating_point()) or (
        tensor.ndim < 2 and not torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
    ):
        dtype = tensor.dtype
    return TensorToSave(tensor.shape, dtype, lambda: weight_of(tensor).parts(PART_NUMEL))


def as_it_is(saved: SavedTensor) -> TensorToSave:
    def parts() -> Iterator[torch.Tensor]:
        for start in range(0, count := saved.shape.numel(), PART_NUMEL):
            yield saved.read(start, min(start + PART_NUMEL, count))

    return TensorToSave(saved.shape, saved.dtype, parts)


class SafetensorsWriter:
    """Takes the tensors' elements in any order."""

    def __init__(self, file: BinaryIO, tensors: Mapping[str, tuple[torch.Size, torch.dtype]]):
        # The widest types come first, so that every tensor is aligned.
        ordered = sorted(tensors.items(), key=lambda item: -item[1][1].itemsize)
        names, offset = {dtype: name for name, dtype in _DTYPES.items()}, 0
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._places: dict[str, tuple[int, torch.dtype]] = {}
        for key, (shape, dtype) in ordered:
            self._places[key] = offset, dtype
            offsets = [offset, offset := offset + shape.numel() * dtype.itemsize]
            header[key] = {"dtype": names[dtype], "shape": list(shape), "data_offsets": offsets}
        encoded = json.dumps(header, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)
        self._file, self._start = file, file.write(struct.pack("<Q", len(encoded)) + encoded)
        self.bytes_left = offset

    def write(self, key: str, start: int, values: torch.Tensor) -> None:
        offset, dtype = self._places[key]
        self._file.seek(self._start + offset + start * dtype.itemsize)
        data = as_bytes(values.cpu().to(dtype).contiguous())
        self.bytes_left -= self._file.write(data.numpy().data)

    def write_parts(self, key: str, parts: Iterable[torch.Tensor]) -> None:
        start = 0
        for part in parts:
            self.write(key, start, part)
            start += part.numel()


@contextmanager
def safetensors_writer(
    path: Path, tensors: Mapping[str, tuple[torch.Size, torch.dtype]]
) -> Iterator[SafetensorsWriter]:
    with path.open("wb") as file:
        yield (writer := SafetensorsWriter(file, tensors))
    # A gap would read as zeros.
    assert not writer.bytes_left, f"{writer.bytes_left} bytes of {path} were not written"


def write_safetensors(path: Path, tensors: Mapping[str, TensorToSave]) -> None:
    with safetensors_writer(path, {k: (t.shape, t.dtype) for k, t in tensors.items()}) as writer:
        for key, tensor in tensors.items():
            writer.write_parts(key, tensor.parts())
