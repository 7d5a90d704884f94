"""gpt-oss's experts in MXFP4: 4-bit floats, of which every 32 share a power of two.

The files hold each expert's matrix as [out, in], and the model holds it as [in, out]. So a tile of
the model's rows is some of the files' columns.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.models.huggingface.quantized.encoding import (
    Encoding,
    Parts,
    Quantization,
    QuantizedTensor,
    Tensors,
    check_settings,
    is_named,
    read_columns,
    take_part,
)
from snugfit.models.huggingface.weight_files import SavedTensor

_BLOCK, _BLOCK_BYTES = 32, 16


def _library() -> Any:
    from transformers.integrations import mxfp4

    return mxfp4


@dataclass(frozen=True)
class _Blocks(Encoding):
    working_bytes = 12

    def layout(self, shape: torch.Size) -> list[tuple[int, torch.dtype]]:
        return [(shape.numel() // 2, torch.uint8), (shape.numel() // _BLOCK, torch.uint8)]

    def of_rows(self, parts: Parts, width: int, rows: slice) -> Parts:
        return [
            part.view(width, -1)[:, rows.start // n : rows.stop // n].flatten()
            for part, n in zip(parts, (2, _BLOCK), strict=True)
        ]

    def decode(self, parts: Parts, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        blocks, scales = (
            parts[0].view(1, shape[1], -1, _BLOCK_BYTES),
            parts[1].view(1, shape[1], -1),
        )
        # bf16 holds every value, and takes half the memory. In fp16 a scale could underflow.
        values = _library().convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16)
        return values[0]


@dataclass(frozen=True, kw_only=True)
class _BlockTensor(QuantizedTensor):
    blocks: SavedTensor
    scales: SavedTensor

    def parts(self, expert: int, rows: slice) -> Parts:
        _, height, width = self.shape
        lines = slice(expert * width, (expert + 1) * width)
        return [
            read_columns(saved, height // n, lines, slice(rows.start // n, rows.stop // n)).view(-1)
            for saved, n in ((self.blocks, 2), (self.scales, _BLOCK))
        ]


class MXFP4(Quantization):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        check_settings(settings, {}, {"quant_method", "modules_to_not_convert", "dequantize"})
        super().__init__(settings)

    def expected(self, module: str, shape: torch.Size) -> Encoding | None:
        is_skipped = is_named(module, self.settings.get("modules_to_not_convert"))
        return _Blocks() if len(shape) == 3 and not is_skipped else None

    def take(self, tensors: Tensors) -> dict[str, QuantizedTensor]:
        found: dict[str, QuantizedTensor] = {}
        for key in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
            blocks = tensors.pop(f"{key}_blocks")
            scales = take_part(tensors, f"{key}_scales", *blocks.shape[:-1])
            if blocks.shape[3:] != (_BLOCK_BYTES,) or {blocks.dtype, scales.dtype} != {torch.uint8}:
                raise ValueError(f"Its {key}_blocks does not hold experts in blocks of {_BLOCK}.")
            experts, width, count, _ = blocks.shape
            found[key] = _BlockTensor(
                shape=torch.Size([experts, count * _BLOCK, width]),
                dtype=torch.bfloat16,
                encoding=_Blocks(),
                row_multiple=_BLOCK,
                blocks=blocks,
                scales=scales,
            )
        return found

    def import_library(self) -> Any:
        return _library()
