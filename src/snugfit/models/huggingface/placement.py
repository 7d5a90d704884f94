"""Which of a transformer's matrices can leave the device, and putting each weight in its place."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from snugfit.engine.activation_checkpointing import layers_of
from snugfit.engine.profile import Offloadable
from snugfit.engine.regions import MemoryRegion, Region, as_bytes, new_regions
from snugfit.engine.stored import StoredMatrix, stored_of
from snugfit.engine.streamer import Streamer, row_tiles
from snugfit.engine.tensors import reserve
from snugfit.models import layers
from snugfit.models.huggingface import nf4, pretrained
from snugfit.models.huggingface.weight_files import (
    FileTensor,
    MemoryTensor,
    SavedTensor,
    read_whole,
)

_STREAMING_OPERATIONS = {"_LinearFunctionBackward", "LookupBackward"}


class Format(NamedTuple):
    cls: type[StoredMatrix]
    dtype: torch.dtype

    @property
    def is_plain(self) -> bool:
        return self == (StoredMatrix, torch.float32)

    def size(self, shape: torch.Size) -> int:
        return self.cls.size(shape, self.dtype)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """How a model's matrices are kept. Whatever trains is in fp32."""

    stored_dtype: torch.dtype = torch.float32
    """Of the checkpoint. Frozen matrices keep it."""
    unquantized: tuple[str, ...] | None = None
    """Unless it is None, the layers' frozen matrices are in NF4, except in these modules."""
    reads_own_files: bool = True
    """Whether a frozen matrix on disk is read from the checkpoint, and not from a copy."""

    def formats(self, model: Any, *, training: bool) -> dict[str, Format]:
        """For each matrix that could be streamed, by name. Heads for labels are never streamed."""
        in_layers = {m for block in layers_of(model.base_model) for m in block.modules()}
        linear = {m.weight for m in in_layers if isinstance(m, torch.nn.Linear | Conv1D)}
        tables = {m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)}
        head = getattr(model.get_output_embeddings(), "weight", None)
        formats = {}
        for name, parameter in model.named_parameters():
            if ".lora_" in name or not (
                parameter in linear or parameter in tables or parameter is head
            ):
                continue
            frozen, skipped = not (training and parameter.requires_grad), self.unquantized
            if (
                frozen
                and parameter in linear
                and skipped is not None
                and not nf4.is_skipped(name, skipped)
            ):
                formats[name] = Format(nf4.NF4Matrix, self.stored_dtype)
            elif parameter.numel() >= pretrained.MIN_MATRIX_NUMEL:
                formats[name] = Format(StoredMatrix, self.stored_dtype if frozen else torch.float32)
        return formats


def streamable(
    model: Any, formats: Mapping[str, Format], users: Mapping[int, list[str]]
) -> dict[str, Format]:
    """Those that only our own layers read. DeBERTa, for one, uses a table of positions directly."""
    return {
        name: format
        for name, format in formats.items()
        if (used := users.get(id(model.get_parameter(name)))) and set(used) <= _STREAMING_OPERATIONS
    }


def describe(
    model: Any,
    formats: Mapping[str, Format],
    placement: Placement,
    dtype: torch.dtype,
    gradient_sizes: Mapping[str, int],
    head: tuple[torch.Tensor, int] | None,
) -> list[Offloadable]:
    """In the order to offload them in. `head` is the LM head's weight and its chunk of tokens.

    Frozen matrices come first, since they are never written. Within each kind, the embeddings are
    the cheapest to stream, and the LM head is the dearest.
    """
    multiplied = {m.weight for m in model.modules() if isinstance(m, layers.Linear)}
    matrices = []
    for name, format in formats.items():
        weight, gradient = model.get_parameter(name), 4 * gradient_sizes.get(name, 0)
        nbytes, copy = format.size(weight.shape), weight.numel() * dtype.itemsize
        if weight not in multiplied or format.dtype == dtype or format.cls is nf4.NF4Matrix:
            copy = 0
        elif dtype == torch.float32:
            # Training pays little for casting. Generation would cast every matrix for every token.
            copy = 0 if gradient_sizes else copy - nbytes
        in_own_files = placement.reads_own_files and not gradient and format.cls is StoredMatrix
        chunk = head[1] if head and head[0] is weight else None
        matrices.append(
            Offloadable(
                *(name, weight.numel(), nbytes, gradient, copy),
                *(not in_own_files, weight in multiplied, chunk),
            )
        )
    return sorted(
        matrices, key=lambda m: (bool(m.gradient_bytes), m.multiplied, bool(m.chunk_tokens))
    )


def tile_size(model: Any, formats: Mapping[str, Format], device: torch.device) -> tuple[int, int]:
    """The numbers in the largest tile, and the most bytes that any format takes for each."""
    shapes = [model.get_parameter(name).shape for name in formats]
    numel = max((row_tiles(shape, device)[0].stop * shape[1] for shape in shapes), default=0)
    return numel, max((format.dtype.itemsize for format in formats.values()), default=4)


def place_weights(
    model: Any,
    sources: pretrained.Sources,
    formats: Mapping[str, Format],
    places: Mapping[str, str],
    streamer: Streamer,
    *,
    in_place: Collection[str],
) -> None:
    """Read every weight to where it belongs. Those `in_place` stay in the checkpoint's files."""
    device, stored, plain = streamer.device, defaultdict(list), []
    for name, parameter in model.named_parameters():
        format, place = formats.get(name), places.get(name, "device")
        saved = sources.get(parameter)
        if format is None or (format.is_plain and place == "device"):
            plain.append(parameter)
        elif place == "disk" and name in in_place and _fits_buffers(saved, format):
            assert isinstance(saved, FileTensor)
            StoredMatrix(saved.shape, saved.dtype, saved.region, place, streamer).attach(parameter)
        else:
            stored[place].append((parameter, format))
    sizes = {place: [f.size(p.shape) for p, f in members] for place, members in stored.items()}
    reserve(device, [*sizes.get("device", ()), *(parameter.nbytes for parameter in plain)])
    for parameter in plain:
        if saved := sources.pop(parameter, None):
            parameter.data = read_whole(saved, device)
        else:
            parameter.data = parameter.detach().to(device).contiguous()
    for place, members in stored.items():
        regions = new_regions(place, sizes[place], device)
        for (parameter, format), region in zip(members, regions, strict=True):
            saved = sources.pop(parameter, None) or MemoryTensor(parameter)
            matrix = format.cls(parameter.shape, format.dtype, region, place, streamer)
            matrix.fill(saved.read)
            matrix.attach(parameter)
    model.to(device)


def _fits_buffers(saved: SavedTensor | None, format: Format) -> bool:
    return isinstance(saved, FileTensor) and saved.dtype.itemsize <= format.dtype.itemsize


def on_device(model: Any, names: Collection[str]) -> list[torch.nn.Parameter]:
    parameters = map(model.get_parameter, names)
    return [p for p in parameters if not (stored := stored_of(p)) or stored.place == "device"]


def offload(parameters: list[torch.nn.Parameter], place: str, streamer: Streamer) -> None:
    """Move them off the device in mid-run. If this fails, each is still whole somewhere."""

    def as_stored(parameter: torch.nn.Parameter) -> StoredMatrix:
        if stored := stored_of(parameter):
            return stored
        region: Region = MemoryRegion(as_bytes(parameter.detach()))
        return StoredMatrix(parameter.shape, parameter.dtype, region, "device", streamer)

    sizes = [matrix.size(matrix.shape, matrix.dtype) for matrix in map(as_stored, parameters)]
    for parameter, region in zip(
        parameters, new_regions(place, sizes, streamer.device), strict=True
    ):
        (matrix := as_stored(parameter)).move_to(region, place)
        matrix.attach(parameter)
