"""Putting a transformer's weights on the device, in RAM or on disk, and what that takes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from snugfit.engine import host
from snugfit.engine.profile import Offloadable
from snugfit.engine.regions import Region, new_regions
from snugfit.engine.slices import Weight
from snugfit.engine.stored import StoredMatrix, stored_of
from snugfit.engine.streamer import Streamer, row_tiles
from snugfit.engine.tensors import reserve
from snugfit.models.huggingface.matrices import FrozenFormat, Matrix
from snugfit.models.huggingface.pretrained import Sources
from snugfit.models.huggingface.weight_files import FileTensor, MemoryTensor, read_whole
from snugfit.models.lm_head import ChunkedLMHead


class Placement:
    def __init__(
        self, matrices: Sequence[Matrix], frozen_format: FrozenFormat, device: torch.device
    ) -> None:
        self.matrices, self.frozen_format, self._device = matrices, frozen_format, device
        shapes = [matrix.parameter.shape for matrix in matrices]
        self._tile_numel = max((row_tiles(s, device)[0].stop * s[1] for s in shapes), default=0)
        self._itemsize = max((matrix.dtype.itemsize for matrix in matrices), default=4)
        self.streamer = Streamer(device, self._tile_numel, self._itemsize)

    # What the planner needs to know.

    def offloadable(
        self, dtype: torch.dtype, weights: Sequence[Weight], lm_head: ChunkedLMHead | None
    ) -> list[Offloadable]:
        """In the order to offload them in, for products in `dtype`.

        Frozen matrices come first, since they are never written. Within each kind, the embeddings
        are the cheapest to stream, and the LM head is the dearest.
        """
        gradients = {weight.name: 4 * weight.size for weight in weights}
        chunks = {lm_head.layer.weight: lm_head.chunk_tokens} if lm_head else {}
        described = [
            Offloadable(
                name=matrix.name,
                numel=matrix.parameter.numel(),
                nbytes=matrix.nbytes,
                gradient_bytes=gradients.get(matrix.name, 0),
                half_copy_bytes=_copy_bytes(matrix, dtype, training=bool(weights)),
                copied_to_disk=not matrix.in_own_files,
                multiplied=matrix.multiplied,
                chunk_tokens=chunks.get(matrix.parameter),
            )
            for matrix in self.matrices
        ]
        described.sort(key=lambda m: (bool(m.gradient_bytes), m.multiplied, bool(m.chunk_tokens)))
        return described

    def buffer_bytes(self, weights: Sequence[Weight]) -> tuple[int, int]:
        """For casting compact matrices, and what offloading adds to that."""
        tile = 4 * self._tile_numel
        # Even a matrix in the products' precision is cast to be saved, or to redo an overflow.
        casting = tile * any(matrix.is_compact for matrix in self.matrices)
        # bitsandbytes makes a new tensor for each tile, while the one before is still in use.
        casting += tile * any(matrix.quantized for matrix in self.matrices)
        trains = bool({w.name for w in weights} & {matrix.name for matrix in self.matrices})
        return casting, 2 * self._tile_numel * self._itemsize + tile * (trains + (not casting))

    def count_tile_shapes(self, lm_head: ChunkedLMHead | None) -> int:
        """The LM head is left out, since it is always multiplied by tiles."""
        weights = {matrix.parameter for matrix in self.matrices if matrix.multiplied}
        shapes = {weight.shape for weight in weights - {lm_head and lm_head.layer.weight}}
        tiles = {(s, rows.stop - rows.start) for s in shapes for rows in row_tiles(s, self._device)}
        return sum(rows < shape[0] for shape, rows in tiles)

    # Moving the weights.

    def load(
        self, model: Any, sources: Sources, places: Mapping[str, str], *, upcast: bool
    ) -> None:
        """Read every weight into its place. With `upcast`, those on the device become fp32."""
        copied: dict[str, list[Matrix]] = defaultdict(list)
        plain = dict.fromkeys(model.parameters())
        for matrix in self.matrices:
            place, saved = places[matrix.name], sources.get(matrix.parameter)
            upcasts = upcast and _copy_bytes(matrix, torch.float32, training=False)
            if place == "device" and (upcasts or not matrix.is_compact):
                continue
            del plain[matrix.parameter]
            if place == "disk" and matrix.in_own_files and isinstance(saved, FileTensor):
                stored = StoredMatrix(saved.shape, saved.dtype, saved.region, place, self.streamer)
                stored.attach(matrix.parameter)
            else:
                copied[place].append(matrix)
        reserve(self._device, (tensor.nbytes for tensor in (*plain, *copied["device"])))
        for parameter in plain:
            saved = sources.pop(parameter, None)
            parameter.data = (
                read_whole(saved, self._device)
                if saved
                else parameter.detach().to(self._device).contiguous()
            )
        for place, matrices in copied.items():
            for matrix, region in self._with_regions(matrices, place):
                self._store(matrix, region, place, sources)
        model.to(self._device)

    def on_device(self) -> list[Matrix]:
        stored = ((matrix, stored_of(matrix.parameter)) for matrix in self.matrices)
        return [matrix for matrix, kept in stored if not kept or kept.place == "device"]

    def offload(self, place: str) -> None:
        """Everything that is on the device. If this fails, each matrix is still whole somewhere."""
        for matrix, region in self._with_regions(self.on_device(), place):
            if stored := stored_of(matrix.parameter):
                stored.move_to(region, place)
            else:
                self._store(matrix, region, place, {})

    def _with_regions(self, matrices: list[Matrix], place: str) -> list[tuple[Matrix, Region]]:
        regions = new_regions(place, [matrix.nbytes for matrix in matrices], self._device)
        return list(zip(matrices, regions, strict=True))

    def _store(self, matrix: Matrix, region: Region, place: str, sources: Sources) -> None:
        parameter = matrix.parameter
        stored = matrix.stored_class(parameter.shape, matrix.dtype, region, place, self.streamer)
        stored.fill((sources.pop(parameter, None) or MemoryTensor(parameter)).read)
        stored.attach(parameter)
        # glibc reuses few of the tiles that this has freed, so they would add up over the matrices.
        host.trim()


def _copy_bytes(matrix: Matrix, dtype: torch.dtype, *, training: bool) -> int:
    """What it adds to keep the matrix in the products' precision, and not cast it for each."""
    if not matrix.multiplied or matrix.quantized or matrix.dtype == dtype:
        return 0
    if dtype != torch.float32:
        return matrix.parameter.numel() * dtype.itemsize
    # Training pays little for casting, but generation would cast every matrix for every token.
    # An fp32 copy replaces the stored matrix.
    return 0 if training else matrix.parameter.nbytes - matrix.nbytes
