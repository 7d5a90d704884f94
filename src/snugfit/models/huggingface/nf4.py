"""Frozen matrices in bitsandbytes' 4-bit NormalFloat (Dettmers et al. 2023)."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.engine.devices import device_of
from snugfit.engine.regions import as_bytes
from snugfit.engine.stored import StoredWeight
from snugfit.errors import InputError
from snugfit.models.huggingface.weight_files import SavedTensor, read_into

_BLOCK = 64
# On a CPU, quantising takes some twenty bytes for each number.
_QUANTIZED_AT_ONCE = 2**18
_STATE_SUFFIX = ".quant_state.bitsandbytes__nf4"
CONFIG = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@functools.cache
def bitsandbytes() -> Any:
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise InputError('NF4 needs bitsandbytes: pip install "snugfit[nf4]".') from error
    return functional


def unquantized_modules(config: Any, name: str) -> tuple[str, ...] | None:
    """None unless the config is that of an NF4 model. Any other quantisation is refused."""
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    if any(settings.get(key) != value for key, value in CONFIG.items()):
        raise InputError(
            f"{name} is quantised in a format other than bitsandbytes' NF4, which is the only one "
            "that snugfit reads. Use the unquantised model, with --lora and --quantize nf4."
        )
    return tuple(settings.get("llm_int8_skip_modules") or ())


def is_skipped(parameter_name: str, modules: tuple[str, ...]) -> bool:
    return any(re.search(rf"(^|\.){re.escape(module)}\.", parameter_name) for module in modules)


def _dequantize(packed: torch.Tensor, absmax: torch.Tensor, numel: int, dtype: torch.dtype) -> Any:
    state = bitsandbytes().QuantState(
        absmax, torch.Size([1, numel]), blocksize=_BLOCK, quant_type="nf4", dtype=dtype
    )
    return bitsandbytes().dequantize_4bit(packed.view(-1, 1), state).view(-1)


class NF4Weight(StoredWeight):
    """A tile is each block's largest magnitude in fp32, and then two numbers in each byte."""

    @staticmethod
    def size(shape: torch.Size, dtype: torch.dtype) -> int:
        return 4 * -(-shape.numel() // _BLOCK) + -(-shape.numel() // 2)

    def view(self) -> None:
        return None

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        device = self.streamer.device if device_of(self.streamer.device).separate_memory else "cpu"
        parts = [
            bitsandbytes().quantize_4bit(
                part.to(device).float(), blocksize=_BLOCK, quant_type="nf4"
            )
            for part in values.reshape(-1).split(_QUANTIZED_AT_ONCE)
        ]
        scales = [as_bytes(state.absmax) for _, state in parts]
        return torch.cat([*scales, *(packed.view(-1) for packed, _ in parts)])

    def _decode(self, data: torch.Tensor, rows: int, dtype: torch.dtype) -> torch.Tensor:
        numel = rows * self.shape[1]
        scales = 4 * -(-numel // _BLOCK)
        absmax = data[:scales].view(torch.float32)
        return _dequantize(data[scales:], absmax, numel, dtype).view(rows, -1)


@dataclass(frozen=True)
class _QuantizedTensor:
    """It is read as its dequantised values. Quantising those again gives the same bits."""

    shape: torch.Size
    dtype: torch.dtype
    packed: SavedTensor
    state: Mapping[str, SavedTensor]

    def read(self, start: int, stop: int) -> torch.Tensor:
        state = _quant_state(self.state)
        absmax = state.absmax
        if state.nested:
            absmax = bitsandbytes().dequantize_blockwise(absmax, state.state2) + state.offset
        first, last = start // _BLOCK, -(-stop // _BLOCK)
        begin, end = first * _BLOCK, min(last * _BLOCK, self.shape.numel())
        size = 2 * self.packed.dtype.itemsize
        packed = as_bytes(self.packed.read(begin // size, -(-end // size)))
        values = _dequantize(packed, absmax[first:last].float(), end - begin, torch.float32)
        return values[start - begin : stop - begin]


def _quant_state(saved: Mapping[str, SavedTensor]) -> Any:
    state = {key: read_into(torch.empty(t.shape, dtype=t.dtype), t) for key, t in saved.items()}
    return bitsandbytes().QuantState.from_dict(state, torch.device("cpu"))


def dequantized(tensors: dict[str, SavedTensor]) -> dict[str, SavedTensor]:
    """A checkpoint that bitsandbytes wrote, as if it held plain matrices."""
    for key in [key.removesuffix(_STATE_SUFFIX) for key in tensors if key.endswith(_STATE_SUFFIX)]:
        parts = {name: tensors.pop(name) for name in list(tensors) if name.startswith(f"{key}.")}
        state = _quant_state(parts)
        if state.blocksize != _BLOCK:
            raise ValueError(f"Its NF4 blocks have {state.blocksize} numbers, and not {_BLOCK}.")
        tensors[key] = _QuantizedTensor(state.shape, state.dtype, tensors[key], parts)
    return tensors
