"""compressed-tensors' checkpoints, as llm-compressor writes them: fp8 or packed integers."""

from collections.abc import Mapping
from typing import Any

import torch

from snugfit.models.huggingface.quantized import integers
from snugfit.models.huggingface.quantized.encoding import (
    Allowed,
    Encoding,
    Quantization,
    QuantizedTensor,
    Tensors,
    Unsupported,
    check_settings,
    is_named,
)
from snugfit.models.huggingface.quantized.fp8 import Block, Float8, take_float8
from snugfit.system import internals

_FLOATS, _INTEGERS = ("float-quantized", "naive-quantized"), ("pack-quantized",)
_ALLOWED = {"format": _FLOATS + _INTEGERS, "quantization_status": ("compressed", "frozen")}
_FREE = {"quant_method", "version", "config_groups", "ignore", "global_compression_ratio"}
_FREE |= {"kv_cache_scheme"}
_FREE_IN_GROUP = {"targets", "weights", "input_activations", "output_activations"}
_FREE_IN_WEIGHTS = {"group_size", "block_structure", "observer", "observer_kwargs", "zp_dtype"}
# With these, only calibration took the columns in another order.
_IN_ORDER: Allowed = {"actorder": (None, False, "weight", "static")}
_FLOAT_WEIGHTS = _IN_ORDER | {"type": ("float",), "num_bits": (8,), "symmetric": (True,)}
_FLOAT_WEIGHTS |= {"strategy": ("tensor", "channel", "block")}
_INTEGER_WEIGHTS = _IN_ORDER | {"type": ("int",), "num_bits": (4, 8), "symmetric": (True, False)}
_INTEGER_WEIGHTS |= {"strategy": ("channel", "group")}


class CompressedTensors(Quantization):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        check_settings(settings, _ALLOWED, _FREE)
        super().__init__(settings)
        if len(groups := settings.get("config_groups") or {}) != 1:
            raise Unsupported(f"{len(groups)} config_groups")
        check_settings(self._group, {"format": (None, settings["format"])}, _FREE_IN_GROUP)
        allowed = _FLOAT_WEIGHTS if self._has_floats else _INTEGER_WEIGHTS
        check_settings(self._weights, allowed, _FREE_IN_WEIGHTS)

    @property
    def _has_floats(self) -> bool:
        return self.settings["format"] in _FLOATS

    @property
    def _group(self) -> Mapping[str, Any]:
        return next(iter(self.settings["config_groups"].values()))

    @property
    def _weights(self) -> Mapping[str, Any]:
        return self._group.get("weights") or {}

    @property
    def _block(self) -> Block | None:
        block = self._weights.get("block_structure")
        return (block[0], block[1]) if block else None

    def expected(self, module: str, shape: torch.Size) -> Encoding | None:
        weights, targets = self._weights, self._group.get("targets") or ["Linear"]
        is_target = "Linear" in targets or is_named(module, targets)
        if not is_target or is_named(module, self.settings.get("ignore")):
            return None
        if self._has_floats:
            return Float8.of(self._block, shape[-1])
        return integers.PackedIntegers.of(
            weights["num_bits"],
            weights.get("group_size"),
            shape[-1],
            zeros=not weights["symmetric"],
        )

    def take(self, tensors: Tensors) -> dict[str, QuantizedTensor]:
        if self._has_floats:
            return take_float8(tensors, "_scale", self._block, rounds=True)
        bits, group = self._weights["num_bits"], self._weights.get("group_size")
        return integers.take_packed(tensors, bits, group, symmetric=self._weights["symmetric"])

    def import_library(self) -> Any:
        return internals.fp8_decoder() if self._has_floats else integers.library()
