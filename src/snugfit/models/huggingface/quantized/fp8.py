"""8-bit floats, with a scale for each block of a matrix, for each row or for the whole."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.engine.devices import device_of
from snugfit.models.huggingface.quantized.encoding import (
    Encoding,
    Parts,
    Quantization,
    QuantizedTensor,
    Tensors,
    check_settings,
    is_named,
    read_rows,
    take_part,
)
from snugfit.models.huggingface.weight_files import SavedTensor
from snugfit.system import internals

_ALLOWED = {
    "fmt": (None, "e4m3"),
    "activation_scheme": (None, "dynamic", "static"),
    "scale_fmt": (None, "float", "ue8m0"),
    "expert_dtype": (None, "fp8"),
}
_FREE = {"quant_method", "weight_block_size", "modules_to_not_convert", "ignored_layers"}
_FREE |= {"dequantize", "weight_per_tensor", "act_per_tensor"}
Block = tuple[int, int]


@dataclass(frozen=True)
class Float8(Encoding):
    """Every row has its own copy of its blocks' scales, so a tile may start at any row."""

    columns: int
    """So many of a row's numbers share a scale."""
    rounded_to: torch.dtype | None = None
    """compressed-tensors decodes to the dtype of the scales."""
    working_bytes = 12

    @classmethod
    def of(cls, block: Block | None, width: int, rounded_to: torch.dtype | None = None) -> "Float8":
        # transformers decodes only blocks of equal width, so narrower ones stand in for the rest.
        return cls(math.gcd(block[1], width) if block and block[1] < width else width, rounded_to)

    def layout(self, shape: torch.Size) -> list[tuple[int, torch.dtype]]:
        return [(shape.numel() // self.columns, torch.float32), (shape.numel(), torch.uint8)]

    def decode(self, parts: Parts, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        device = parts[0].device
        scales, codes = parts if device_of(device).has_float8 else (part.cpu() for part in parts)
        codes, scales = codes.view(torch.float8_e4m3fn).view(shape), scales.view(shape[0], -1)
        return internals.fp8_decoder()(codes, scales, self.rounded_to or dtype).to(device)


@dataclass(frozen=True, kw_only=True)
class _Float8Tensor(QuantizedTensor):
    encoding: Float8
    codes: SavedTensor
    scales: SavedTensor
    block: Block

    def parts(self, expert: int, rows: slice) -> Parts:
        (height, width), (down, across) = self.shape[-2:], _grid(self.shape, self.block)
        blocks = torch.arange(rows.start, rows.stop) // self.block[0]
        span = slice(int(blocks[0]), int(blocks[-1]) + 1)
        scales = read_rows(self.scales, across, span, expert * down)
        # Bytes are powers of two.
        scales = (scales.view(torch.float8_e8m0fnu) if scales.itemsize == 1 else scales).float()
        columns = torch.arange(0, width, self.encoding.columns) // self.block[1]
        codes = read_rows(self.codes, width, rows, expert * height)
        return [scales[blocks - span.start][:, columns].flatten(), codes.view(-1).view(torch.uint8)]


def _grid(shape: torch.Size, block: Block) -> Block:
    return -(-shape[-2] // block[0]), -(-shape[-1] // block[1])


def take_float8(
    tensors: Tensors, suffix: str, block: Block | None, *, rounds: bool = False
) -> dict[str, QuantizedTensor]:
    """A weight's key and `suffix` name its scales. They are for a `block`, a row or the whole."""
    found: dict[str, QuantizedTensor] = {}
    for key in [key for key, saved in tensors.items() if saved.dtype == torch.float8_e4m3fn]:
        codes, scales = tensors.pop(key), take_part(tensors, key + suffix)
        shape, fitting = codes.shape, None
        if len(shape) in (2, 3) and scales.dtype != torch.float8_e4m3fn:
            blocks = [*([block] if block else []), (1, shape[-1]), (shape[-2], shape[-1])]
            whole = scales.shape.numel() == shape[:-2].numel()
            fits = (b for b in blocks if scales.shape == (*shape[:-2], *_grid(shape, b)))
            fitting = blocks[-1] if whole else next(fits, None)
        if not fitting:
            raise ValueError(
                f"The shape of its {key}{suffix}, {list(scales.shape)}, does not fit a weight of "
                f"{list(shape)} with the block size in its config."
            )
        rounded_to = scales.dtype if rounds and scales.dtype.itemsize > 1 else None
        found[key] = _Float8Tensor(
            shape=shape,
            dtype=rounded_to or torch.float32,
            encoding=Float8.of(fitting, shape[-1], rounded_to),
            codes=codes,
            scales=scales,
            block=fitting,
        )
    return found


class FineGrainedFP8(Quantization):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        check_settings(settings, _ALLOWED, _FREE)
        super().__init__(settings)

    @property
    def _block(self) -> Block | None:
        block = self.settings.get("weight_block_size", (128, 128))
        return (block[0], block[1]) if block else None

    def expected(self, module: str, shape: torch.Size) -> Encoding | None:
        skipped = self.settings.get("modules_to_not_convert") or self.settings.get("ignored_layers")
        return None if is_named(module, skipped) else Float8.of(self._block, shape[-1])

    def take(self, tensors: Tensors) -> dict[str, QuantizedTensor]:
        return take_float8(tensors, "_scale_inv", self._block)

    def import_library(self) -> Any:
        return internals.fp8_decoder()
