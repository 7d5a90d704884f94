"""bitsandbytes' 4-bit formats, NF4 and FP4 (Dettmers et al. 2023)."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.engine.regions import as_bytes
from snugfit.errors import InputError
from snugfit.models.huggingface.quantized.encoding import (
    Encoding,
    Parts,
    Quantization,
    QuantizedTensor,
    Tensors,
    check_settings,
    is_named,
    read_as_saved,
    take_part,
)
from snugfit.models.huggingface.weight_files import SavedTensor

_BLOCK = 64
# On a CPU, quantising takes some twenty bytes for each number.
_QUANTIZED_AT_ONCE = 2**18
_STATE = ".quant_state.bitsandbytes__"
_ALLOWED = {
    "load_in_8bit": (None, False),
    "load_in_4bit": (True,),
    "bnb_4bit_quant_type": ("nf4", "fp4", None),
}
# The files say what these say, or they matter only to 8 bits or to bitsandbytes' own layers.
_FREE = {
    *("quant_method", "_load_in_4bit", "bnb_4bit_use_double_quant", "bnb_4bit_quant_storage"),
    *("bnb_4bit_compute_dtype", "llm_int8_skip_modules", "llm_int8_threshold"),
    *("llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight"),
}


def _library() -> Any:
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise InputError('NF4 and FP4 need bitsandbytes: pip install "snugfit[nf4]".') from error
    return functional


@dataclass(frozen=True)
class FourBits(Encoding):
    """Each block's largest magnitude in fp32, and then two numbers in each byte."""

    kind: str
    block: int = _BLOCK
    rounded_to: torch.dtype | None = None
    """bitsandbytes decodes a checkpoint's matrix to the dtype that it was quantised from."""
    working_bytes, is_one_kernel = 4, True

    def layout(self, shape: torch.Size) -> list[tuple[int, torch.dtype]]:
        numel = shape.numel()
        return [(-(-numel // self.block), torch.float32), (-(-numel // 2), torch.uint8)]

    def decode(self, parts: Parts, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        (absmax, packed), flat = parts, torch.Size([1, shape.numel()])
        state = _library().QuantState(
            absmax, flat, blocksize=self.block, quant_type=self.kind, dtype=self.rounded_to or dtype
        )
        return _library().dequantize_4bit(packed.view(-1, 1), state).view(shape)

    def encode(self, values: torch.Tensor, device: torch.device | str) -> Parts:
        results = [
            _library().quantize_4bit(
                part.to(device).float(), blocksize=self.block, quant_type=self.kind
            )
            for part in values.reshape(-1).split(_QUANTIZED_AT_ONCE)
        ]
        scales = torch.cat([state.absmax for _, state in results])
        return [scales, torch.cat([packed.view(-1) for packed, _ in results])]


@dataclass(frozen=True, kw_only=True)
class _FourBitTensor(QuantizedTensor):
    encoding: FourBits
    packed: SavedTensor
    state: Mapping[str, Any]
    """The settings and the other tensors, under the names that `QuantState` gives them."""

    def parts(self, expert: int, rows: slice) -> Parts:
        start, stop = rows.start * self.shape[1], rows.stop * self.shape[1]
        saved_block, block = self.state["blocksize"], self.encoding.block
        first = start // saved_block
        # A long block could straddle two tiles, so it is kept as several with the same scale.
        scales = self._scales(first, -(-stop // saved_block)).repeat_interleave(
            saved_block // block
        )
        scales = scales[(start - first * saved_block) // block :][: -(-(stop - start) // block)]
        size = 2 * self.packed.dtype.itemsize
        packed = as_bytes(self.packed.read(start // size, -(-stop // size)))
        return [scales, packed[: -(-(stop - start) // 2)]]

    def _scales(self, start: int, stop: int) -> torch.Tensor:
        state = self.state
        if "nested_absmax" not in state:
            return state["absmax"].read(start, stop).float()
        block, dtype = state["nested_blocksize"], getattr(torch, state["nested_dtype"])
        first = start // block
        nested = _library().QuantState(
            state["nested_absmax"].read(first, -(-stop // block)),
            code=read_as_saved(state["nested_quant_map"]),
            blocksize=block,
            dtype=dtype,
        )
        scales = _library().dequantize_blockwise(state["absmax"].read(first * block, stop), nested)
        scales += torch.tensor(state["nested_offset"], dtype=dtype)
        return scales[start - first * block :].float()


class BitsAndBytes(Quantization):
    """Over a checkpoint of plain matrices, it quantises them as they load."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        check_settings(settings, _ALLOWED, _FREE)
        super().__init__(settings)

    @property
    def kind(self) -> str:
        return self.settings.get("bnb_4bit_quant_type") or "fp4"

    @property
    def is_nf4(self) -> bool:
        return self.kind == "nf4"

    def expected(self, module: str, shape: torch.Size) -> Encoding | None:
        # transformers quantises no experts with bitsandbytes, so peft could not repeat our result.
        is_skipped = len(shape) > 2 or is_named(module, self.settings.get("llm_int8_skip_modules"))
        return None if is_skipped else FourBits(self.kind)

    def take(self, tensors: Tensors) -> dict[str, QuantizedTensor]:
        return dict(_take(tensors, key) for key in list(tensors) if _STATE in key)

    def import_library(self) -> Any:
        return _library()


def _take(tensors: Tensors, state_key: str) -> tuple[str, QuantizedTensor]:
    key = state_key.partition(_STATE)[0]
    state = json.loads(read_as_saved(tensors.pop(state_key)).numpy().tobytes())
    shape, dtype = torch.Size(state["shape"]), getattr(torch, state["dtype"])
    if len(shape) != 2:
        raise ValueError(f"Its {key} is quantised, but is not a matrix.")
    state["absmax"] = take_part(tensors, f"{key}.absmax", -(-shape.numel() // state["blocksize"]))
    # bitsandbytes decodes by `quant_type` alone.
    take_part(tensors, f"{key}.quant_map")
    for name in ("nested_absmax", "nested_quant_map") if "nested_offset" in state else ():
        state[name] = take_part(tensors, f"{key}.{name}")
    block = min(state["blocksize"], _BLOCK)
    return key, _FourBitTensor(
        shape=shape,
        dtype=dtype,
        encoding=FourBits(state["quant_type"], block, dtype),
        row_multiple=block // math.gcd(block, shape[1]),
        packed=take_part(tensors, key),
        state=state,
    )


NF4 = BitsAndBytes(
    {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
)
"""What `--quantize nf4` does."""
