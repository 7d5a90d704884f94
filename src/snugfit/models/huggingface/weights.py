"""A transformer's weights: their place (device, RAM or disk), their precision and their bytes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from snugfit.engine import host
from snugfit.engine.activation_checkpointing import layers_of
from snugfit.engine.devices import device_of
from snugfit.engine.profile import HalfPrecision, Offloadable
from snugfit.engine.regions import Region, new_regions
from snugfit.engine.shared_weights import SharedWeights
from snugfit.engine.stored import StoredWeight
from snugfit.engine.streamer import Streamer, row_tiles
from snugfit.engine.tensors import reserve
from snugfit.engine.weight import Allocate, weight_of
from snugfit.models.experts import Experts, matrices_in
from snugfit.models.huggingface.assembled import AssembledTensor
from snugfit.models.huggingface.frozen_format import FrozenFormat
from snugfit.models.huggingface.grown_tables import GrownTable
from snugfit.models.huggingface.matrices import Matrix
from snugfit.models.huggingface.pretrained import Sources
from snugfit.models.huggingface.quantized.stored import EncodedRows, QuantizedWeight, decoding_bytes
from snugfit.models.huggingface.trained_weights import users_of_parameters
from snugfit.models.huggingface.weight_files import (
    FileTensor,
    MemoryTensor,
    SavedTensor,
    read_whole,
)
from snugfit.models.layers import Linear
from snugfit.models.lm_head import ChunkedLMHead
from snugfit.models.weights import NetworkWeights
from snugfit.system import internals

_IN_FP32 = FrozenFormat()


class TransformerWeights(NetworkWeights):
    _module: Any

    def __init__(
        self,
        model: Any,
        device: torch.device,
        frozen_format: FrozenFormat = _IN_FP32,
        streamable: Sequence[Matrix] = (),
    ) -> None:
        super().__init__(model)
        self.frozen_format, self._device = frozen_format, device
        self.dtype = self._parameter_dtype = model.dtype
        self._linears: list[Linear | Experts] = []
        self._lm_head: ChunkedLMHead | None = None
        self._stream(streamable)

    def _stream(self, matrices: Sequence[Matrix]) -> None:
        self.matrices, device = matrices, self._device
        shapes = [matrix.parameter.shape for matrix in matrices]
        self._tile_numel = max((row_tiles(s, device)[0].stop * s[-1] for s in shapes), default=0)
        self._itemsize = max((-(-m.nbytes // m.parameter.numel()) for m in matrices), default=4)
        self.streamer = Streamer(device, self._tile_numel, self._itemsize)

    def find_streamable(self, matrices: Sequence[Matrix], trace: Callable[[], Any]) -> None:
        """`trace` runs the stock forward, to show which matrices only their own layers read."""
        frozen = [matrix.parameter for matrix in matrices if not matrix.parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        users = users_of_parameters(trace())
        for parameter in frozen:
            parameter.requires_grad_(False)
        self._stream([matrix for matrix in matrices if matrix.is_streamed_in(users)])

    def begin_pass(self) -> None:
        self.streamer.begin_pass()

    # Precision.

    def multiply_in(self, dtype: torch.dtype, lm_head: ChunkedLMHead | None) -> None:
        """Do matrix products in `dtype`, over weights that stay as they are.

        Call this once the fast paths are verified, and before asking what the weights take.
        """
        self._lm_head = lm_head
        if dtype != self.dtype:
            linears = (m for m in self._module.modules() if isinstance(m, Linear | Experts))
            self._linears = [layer for layer in linears if not layer.is_never_half]
            self._switch_to(dtype)
            if lm_head:
                lm_head.multiply_in(dtype)

    def _switch_to(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        for layer in self._linears:
            layer.half_dtype = dtype if dtype != self._parameter_dtype else None

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == self._module.dtype:
            return nullcontext()
        # A graph that used a cached cast would go on reading it after it is freed.
        return torch.autocast(self._device.type, self.dtype, cache_enabled=False)

    @contextmanager
    def in_fp32(self) -> Iterator[None]:
        before = self.dtype
        self._switch_to(self._parameter_dtype)
        try:
            yield
        finally:
            self._switch_to(before)

    def _linear_parameters(self) -> list[torch.Tensor]:
        found = (p for layer in self._linears for p in layer.parameters(recurse=False))
        return list(dict.fromkeys(found))

    def keep_half_copies(self, allocate: Allocate) -> None:
        for layer in self._linears:
            for weight in map(weight_of, matrices_in(layer)):
                if (values := weight.view()) is None or values.dtype == self.dtype:
                    continue
                if weight.half_copy is None:
                    weight.half_copy = allocate(values.shape, self.dtype).copy_(values)
                if isinstance(layer, Linear) and layer.bias is not None:
                    weight_of(layer.bias).half_copy = layer.bias.detach().to(self.dtype)

    def refresh_half_copies(self) -> None:
        copies, values = [], []
        for parameter in self._linear_parameters():
            if parameter.requires_grad and (copy := weight_of(parameter).half_copy) is not None:
                copies.append(copy)
                values.append(parameter.detach())
        if copies:
            internals.foreach_copy_(copies, values)

    # What the planner needs to know.

    def nbytes(self) -> int:
        return super().nbytes() - sum(m.parameter.nbytes - m.nbytes for m in self.matrices)

    def offloadable(self) -> list[Offloadable]:
        """In the order to offload them in.

        Frozen matrices come first, since they are never written. Within each kind, the embeddings
        are the cheapest to stream, and the LM head is the dearest.
        """
        gradients, lm_head = self._gradient_bytes(), self._lm_head
        chunks = {lm_head.layer.weight: lm_head.chunk_tokens} if lm_head else {}
        blocks = enumerate(layers_of(self._module.base_model))
        block_of = {p: number for number, block in blocks for p in block.parameters()}
        described = [
            Offloadable(
                name=matrix.name,
                numel=matrix.parameter.numel(),
                nbytes=matrix.nbytes,
                gradient_bytes=gradients.get(matrix.name, 0),
                half_copy_bytes=_copy_bytes(matrix, self.dtype, training=bool(self.trained)),
                copied_to_disk=not matrix.read_from_checkpoint,
                multiplied=matrix.multiplied,
                chunk_tokens=chunks.get(matrix.parameter),
                block=block_of.get(matrix.parameter),
            )
            for matrix in self.matrices
        ]
        described.sort(key=lambda m: (bool(m.gradient_bytes), m.multiplied, bool(m.chunk_tokens)))
        return described

    def _gradient_bytes(self) -> dict[str, int]:
        return {weight.name: 4 * weight.size for weight in self.trained}

    def bytes_to_offload(self) -> int:
        gradients = self._gradient_bytes()
        return sum(m.nbytes + gradients.get(m.name, 0) for m in self._on_device())

    def streaming_bytes(self) -> tuple[int, int]:
        tile = 4 * self._tile_numel
        # Even a matrix in the products' precision is cast to be saved, or to redo an overflow.
        casting = tile * any(matrix.is_compact for matrix in self.matrices)
        encoded = {(m.encoding, m.parameter.shape) for m in self.matrices if m.encoding}
        casting += max((decoding_bytes(*each, self._device) for each in encoded), default=0)
        trains = bool({w.name for w in self.trained} & {matrix.name for matrix in self.matrices})
        return casting, 2 * self._tile_numel * self._itemsize + tile * (trains + (not casting))

    def half_precision_needs(self) -> HalfPrecision:
        matrices, lm_head = self.matrices, self._lm_head
        cast = (weight for layer in self._linears for weight in matrices_in(layer))
        sizes = {weight: weight.numel() * self.dtype.itemsize for weight in cast}
        copies = sum(matrix.half_copy_bytes for matrix in self.offloadable())
        copies += sum(map(sizes.__getitem__, sizes.keys() - {m.parameter for m in matrices}))
        # The LM head and the compact matrices are cast by tiles, in buffers of their own.
        by_tiles: set[torch.Tensor] = {m.parameter for m in matrices if m.is_compact}
        by_tiles |= {lm_head.layer.weight} if lm_head else set()
        # Experts are cast one at a time.
        numel = max((weight.shape[-2:].numel() for weight in sizes.keys() - by_tiles), default=0)
        workspace = numel * self.dtype.itemsize
        products = device_of(self._device).products(self.dtype)
        if not products.compiles_kernels:
            return HalfPrecision(copies, workspace)
        # The head has two shapes, since its last tile is shorter.
        shapes = products.count_kernel_shapes(self._module) + bool(lm_head)
        tiles = self._count_tile_shapes(lm_head)
        if any(m.encoding or (m.is_compact and m.dtype != self.dtype) for m in matrices):
            shapes, tiles = shapes + tiles, 0
        return HalfPrecision(copies, workspace + products.workspace_bytes, shapes, tiles)

    def _count_tile_shapes(self, lm_head: ChunkedLMHead | None) -> int:
        """The LM head is left out, since it is always multiplied by tiles."""
        weights = {matrix.parameter for matrix in self.matrices if matrix.multiplied}
        shapes = {weight.shape[-2:] for weight in weights - {lm_head and lm_head.layer.weight}}
        tiles = {(s, rows.stop - rows.start) for s in shapes for rows in row_tiles(s, self._device)}
        return sum(rows < shape[0] for shape, rows in tiles)

    # Moving the weights.

    def load(
        self, sources: Sources, places: Mapping[str, str], shared: SharedWeights, *, upcast: bool
    ) -> None:
        """Read every weight into its place. With `upcast`, those on the device become fp32."""
        copied: dict[str, list[Matrix]] = defaultdict(list)
        plain = dict.fromkeys(self._module.parameters())
        for matrix in self.matrices:
            place, saved = places[matrix.name], sources.get(matrix.parameter)
            upcasts = upcast and _copy_bytes(matrix, torch.float32, training=False)
            if place == "device" and (upcasts or not matrix.is_compact):
                continue
            del plain[matrix.parameter]
            stays = place == "disk" and matrix.read_from_checkpoint
            if matrix.name in shared.regions:
                continue
            if stays and matrix.encoding:
                in_files = _encoded(saved).region(self._device)
                self._new_weight(matrix, in_files, place).attach(matrix.parameter)
            elif stays and isinstance(saved, FileTensor | AssembledTensor | GrownTable):
                stored = StoredWeight(saved.shape, saved.dtype, saved.region, place, self.streamer)
                stored.attach(matrix.parameter)
            else:
                copied[place].append(matrix)
        reserve(self._device, [*(p.nbytes for p in plain), *(m.nbytes for m in copied["device"])])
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
        self._load_shared(sources, places, shared)
        self._module.to(self._device)

    def _load_shared(
        self, sources: Sources, places: Mapping[str, str], shared: SharedWeights
    ) -> None:
        self._shared, matrices = shared, {matrix.name: matrix for matrix in self.matrices}
        for name, region in shared.regions.items():
            matrix, place = matrices[name], places[name]
            if name in shared.written_by_others:
                sources.pop(matrix.parameter, None)
                self._new_weight(matrix, region, place).attach(matrix.parameter)
            else:
                self._store(matrix, region, place, sources)
        shared.wait_for_writers()

    def _on_device(self) -> list[Matrix]:
        return [m for m in self.matrices if weight_of(m.parameter).place == "device"]

    def offload(self, place: str) -> None:
        """If this fails, each matrix is still whole somewhere."""
        for parameter in self._linear_parameters():
            weight_of(parameter).half_copy = None
        for matrix, region in self._with_regions(self._on_device(), place):
            if isinstance(weight := weight_of(matrix.parameter), StoredWeight):
                weight.move_to(region, place)
            else:
                self._store(matrix, region, place, {})

    def _with_regions(self, matrices: list[Matrix], place: str) -> list[tuple[Matrix, Region]]:
        regions = new_regions(place, [matrix.nbytes for matrix in matrices], self._device)
        return list(zip(matrices, regions, strict=True))

    def _new_weight(self, matrix: Matrix, region: Region, place: str) -> StoredWeight:
        if matrix.encoding:
            return QuantizedWeight(
                matrix.parameter.shape, matrix.encoding, region, place, self.streamer
            )
        return StoredWeight(matrix.parameter.shape, matrix.dtype, region, place, self.streamer)

    def _store(self, matrix: Matrix, region: Region, place: str, sources: Sources) -> None:
        parameter, stored = matrix.parameter, self._new_weight(matrix, region, place)
        saved = sources.pop(parameter, None) or MemoryTensor(parameter)
        if isinstance(stored, QuantizedWeight) and not self.frozen_format.quantizes:
            stored.copy_from(_encoded(saved))
        else:
            stored.fill(saved.read)
        stored.attach(parameter)
        # glibc reuses few of the tiles that this has freed, so they would add up over the matrices.
        host.trim()


def _encoded(saved: SavedTensor | None) -> EncodedRows:
    rows = saved and EncodedRows.of(saved)
    assert rows, "`FrozenFormat.with_files` found it in these same files."
    return rows


def _copy_bytes(matrix: Matrix, dtype: torch.dtype, *, training: bool) -> int:
    """What it adds to keep the matrix in the products' precision, and not cast it for each."""
    if not matrix.multiplied or matrix.encoding or matrix.dtype == dtype:
        return 0
    if dtype != torch.float32:
        return matrix.parameter.numel() * dtype.itemsize
    # Training pays little for casting, but generation would cast every matrix for every token.
    # An fp32 copy replaces the stored matrix.
    return 0 if training else matrix.parameter.nbytes - matrix.nbytes
