"""Integers of 4 or 8 bits with a scale for each group, which compressed-tensors decodes.

That library's `pack-quantized` is the form that is kept. It converts AWQ's tensors to it, and
GPTQ's symmetric ones are the same words, transposed.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.errors import InputError
from snugfit.models.huggingface.quantized.encoding import (
    Allowed,
    Encoding,
    Parts,
    Quantization,
    QuantizedTensor,
    Tensors,
    Unsupported,
    check_settings,
    is_named,
    read_as_saved,
    read_columns,
    read_rows,
    take_part,
)
from snugfit.models.huggingface.weight_files import SavedTensor

_WORD = 32
_AWQ_ALLOWED = {"bits": (4,), "version": (None, "gemm", "GEMM"), "format": (None, "gemm")}
_AWQ_ALLOWED |= {"zero_point": (None, True), "backend": (None, "auto", "autoawq")}
_AWQ_FREE = {"quant_method", "group_size", "modules_to_not_convert"}
# These choose among the kernels of AWQ's own layers.
_AWQ_FREE |= {"do_fuse", "fuse_max_seq_len", "modules_to_fuse", "exllama_config"}
_GPTQ_ALLOWED: Allowed = {"bits": (4, 8), "sym": (None, True), "pack_dtype": (None, "int32")}
_GPTQ_ALLOWED |= dict.fromkeys(("format", "checkpoint_format"), (None, "gptq", "gptq_v2"))
_GPTQ_FREE = {
    *("quant_method", "method", "group_size", "desc_act", "lm_head", "dynamic", "meta"),
    # These say how the weights were calibrated, or choose a kernel.
    *("damp_percent", "damp_auto_increment", "static_groups", "true_sequential", "batch_size"),
    *("dataset", "tokenizer", "pad_token_id", "model_seqlen", "model_name_or_path", "backend"),
    *("model_file_base_name", "block_name_to_quantize", "module_name_preceding_first_block"),
    *("modules_in_block_to_quantize", "modules_to_not_convert", "cache_block_outputs"),
    *("use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length"),
    "act_group_aware",
}


def library() -> Any:
    try:
        import compressed_tensors.entrypoints.convert
    except ImportError as error:
        raise InputError(
            "Weights in packed integers, as AWQ's and GPTQ's are, need compressed-tensors: "
            'pip install "snugfit[int4]".'
        ) from error
    return compressed_tensors


@dataclass(frozen=True)
class PackedIntegers(Encoding):
    bits: int
    columns: int
    """So many of a row's numbers share a scale."""
    has_zero_points: bool
    scale_dtype: torch.dtype = torch.float16
    working_bytes = 13

    @classmethod
    def of(cls, bits: int, group: int | None, width: int, *, zeros: bool) -> "PackedIntegers":
        """A group of None or -1 is the whole row."""
        return cls(bits, group if group and group > 0 else width, zeros)

    def layout(self, shape: torch.Size) -> list[tuple[int, torch.dtype]]:
        (rows, width), groups = shape, shape[1] // self.columns
        zeros = [(_words(rows, self.bits) * groups, torch.int32)] * self.has_zero_points
        codes = rows * _words(width, self.bits), torch.int32
        return [codes, *zeros, (rows * groups, self.scale_dtype)]

    @functools.cached_property
    def _scheme(self) -> Any:
        weights = {"num_bits": self.bits, "symmetric": not self.has_zero_points}
        weights |= {"group_size": self.columns}
        return library().quantization.QuantizationScheme(targets=[], weights=weights)

    def decode(self, parts: Parts, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        (codes, *zeros, scales), groups = parts, shape[1] // self.columns
        state = {"weight_packed": codes.view(shape[0], -1), "weight_shape": shape}
        state |= {"weight_scale": scales.view(-1, groups)}
        state |= {"weight_zero_point": zeros[0].view(-1, groups)} if zeros else {}
        compressor = library().compressors.PackedQuantizationCompressor
        return compressor.decompress(state, self._scheme)["weight"]


def _words(count: int, bits: int) -> int:
    return -(-count * bits // _WORD)


@dataclass(frozen=True, kw_only=True)
class _PackedTensor(QuantizedTensor):
    encoding: PackedIntegers
    codes: SavedTensor
    scales: SavedTensor
    zeros: SavedTensor | None

    def parts(self, expert: int, rows: slice) -> Parts:
        words = slice(*(_words(row, self.encoding.bits) for row in (rows.start, rows.stop)))
        spans = ((self.codes, rows), (self.zeros, words), (self.scales, rows))
        return [read_rows(saved, saved.shape[1], span).view(-1) for saved, span in spans if saved]


def _columns(saved: SavedTensor, columns: slice) -> torch.Tensor:
    return read_columns(saved, saved.shape[1], slice(0, saved.shape[0]), columns)


class _GptqTensor(_PackedTensor):
    def parts(self, expert: int, rows: slice) -> Parts:
        return [_columns(saved, rows).T.reshape(-1) for saved in (self.codes, self.scales)]


class _AwqTensor(_PackedTensor):
    def parts(self, expert: int, rows: slice) -> Parts:
        assert self.zeros
        words = slice(*(_words(row, self.encoding.bits) for row in (rows.start, rows.stop)))
        tensors = {
            "m.qweight": _columns(self.codes, words),
            "m.qzeros": _columns(self.zeros, words),
        }
        tensors["m.scales"] = _columns(self.scales, rows)
        converted = library().entrypoints.convert.AutoAWQConverter().process(tensors)
        return [converted[f"m.weight_{n}"].reshape(-1) for n in ("packed", "zero_point", "scale")]


def _tensor(
    kind: type[_PackedTensor],
    bits: int,
    shape: tuple[int, int],
    codes: SavedTensor,
    scales: SavedTensor,
    zeros: SavedTensor | None,
) -> _PackedTensor:
    columns = shape[0] * shape[1] // scales.shape.numel()
    return kind(
        shape=torch.Size(shape),
        dtype=scales.dtype,
        encoding=PackedIntegers(bits, columns, zeros is not None, scales.dtype),
        row_multiple=_WORD // bits if zeros else 1,
        codes=codes,
        scales=scales,
        zeros=zeros,
    )


def _groups(width: int, group: int | None, module: str) -> int:
    if group and group > 0 and width % group and width > group:
        raise ValueError(f"The rows of its {module} are not whole groups of {group}.")
    return max(1, width // group) if group and group > 0 else 1


def _modules_with(tensors: Tensors, name: str) -> list[str]:
    return [key.removesuffix(f".{name}") for key in tensors if key.endswith(f".{name}")]


def take_packed(
    tensors: Tensors, bits: int, group: int | None, *, symmetric: bool
) -> dict[str, QuantizedTensor]:
    """compressed-tensors' own."""
    found: dict[str, QuantizedTensor] = {}
    for module in _modules_with(tensors, "weight_packed"):
        rows, width = read_as_saved(take_part(tensors, f"{module}.weight_shape", 2)).tolist()
        groups, zeros = _groups(width, group, module), None
        codes = take_part(tensors, f"{module}.weight_packed", rows, _words(width, bits))
        scales = take_part(tensors, f"{module}.weight_scale", rows, groups)
        if not symmetric:
            zeros = take_part(tensors, f"{module}.weight_zero_point", _words(rows, bits), groups)
        found[f"{module}.weight"] = _tensor(
            _PackedTensor, bits, (rows, width), codes, scales, zeros
        )
    return found


class _Transposed(Quantization):
    # To get one tile, the whole matrix is read.
    is_quick_to_read = False

    @property
    def _bits(self) -> int:
        return self.settings["bits"]

    @property
    def _group(self) -> int | None:
        return self.settings.get("group_size", 128)

    def expected(self, module: str, shape: torch.Size) -> Encoding | None:
        if is_named(module, self.settings.get("modules_to_not_convert")):
            return None
        return PackedIntegers.of(self._bits, self._group, shape[-1], zeros=isinstance(self, AWQ))

    def import_library(self) -> Any:
        return library()


class AWQ(_Transposed):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        check_settings(settings, _AWQ_ALLOWED, _AWQ_FREE)
        super().__init__(settings)

    def take(self, tensors: Tensors) -> dict[str, QuantizedTensor]:
        found: dict[str, QuantizedTensor] = {}
        for module in _modules_with(tensors, "qweight"):
            width, words = (codes := tensors.pop(f"{module}.qweight")).shape
            rows, groups = words * _WORD // self._bits, _groups(width, self._group, module)
            scales = take_part(tensors, f"{module}.scales", groups, rows)
            zeros = take_part(tensors, f"{module}.qzeros", groups, words)
            shape = rows, width
            found[f"{module}.weight"] = _tensor(_AwqTensor, self._bits, shape, codes, scales, zeros)
        return found


class GPTQ(_Transposed):
    """Only what compressed-tensors has too: no zero points, and groups of neighbouring columns."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        check_settings(settings, _GPTQ_ALLOWED, _GPTQ_FREE)
        super().__init__(settings)
        if settings.get("desc_act") and self._group != -1 and not settings.get("static_groups"):
            raise Unsupported("desc_act = True")
        # An entry that starts with a minus only leaves modules unquantised.
        if not all(pattern.startswith("-:") for pattern in settings.get("dynamic") or ()):
            raise Unsupported(f"dynamic = {settings['dynamic']}")

    def expected(self, module: str, shape: torch.Size) -> Encoding | None:
        skipped = (f"re:{entry.removeprefix('-:')}" for entry in self.settings.get("dynamic") or ())
        return None if is_named(module, skipped) else super().expected(module, shape)

    def take(self, tensors: Tensors) -> dict[str, QuantizedTensor]:
        found: dict[str, QuantizedTensor] = {}
        for module in _modules_with(tensors, "qweight"):
            words, rows = (codes := tensors.pop(f"{module}.qweight")).shape
            width = words * _WORD // self._bits
            groups = _groups(width, self._group, module)
            scales = take_part(tensors, f"{module}.scales", groups, rows)
            self._check_plain(tensors, module, width, groups)
            # AutoGPTQ saves zeros for a layer that has no bias.
            if (bias := tensors.get(f"{module}.bias")) and not read_as_saved(bias).any():
                del tensors[f"{module}.bias"]
            shape = rows, width
            found[f"{module}.weight"] = _tensor(_GptqTensor, self._bits, shape, codes, scales, None)
        return found

    def _check_plain(self, tensors: Tensors, module: str, width: int, groups: int) -> None:
        """The first version of the format stores each zero point less one."""
        formats = (self.settings.get(name) for name in ("format", "checkpoint_format"))
        zero = 2 ** (self._bits - 1) - ("gptq_v2" not in formats)
        byte = zero | zero << 4 if self._bits == 4 else zero
        if (read_as_saved(take_part(tensors, f"{module}.qzeros")).view(torch.uint8) != byte).any():
            raise ValueError(f"Its {module}.qzeros are not those of symmetric weights.")
        if order := tensors.pop(f"{module}.g_idx", None):
            in_order = torch.arange(width) // (width // groups)
            if not torch.equal(read_as_saved(order).long(), in_order):
                raise ValueError(f"Its {module}.g_idx reorders columns, as desc_act does.")
