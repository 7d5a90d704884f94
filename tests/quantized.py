"""Tiny quantised checkpoints in their published layouts, and the plain models they stand for."""

import functools
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import families

SIZES = {"hidden_size": 128, "intermediate_size": 192}
_PROJECTION = re.compile(r"^(?!.*vis).*layers\.\d+\..*(_proj|\.w\d)\.weight$")


def _in_float8(weight, block):
    """The codes, and each block's scale. The last blocks may be short."""
    rows, columns = (
        torch.arange(size) // step for size, step in zip(weight.shape, block, strict=True)
    )
    scales = weight.abs().max() / 448 * (1 + torch.rand(rows[-1] + 1, columns[-1] + 1))
    return (weight / scales[rows][:, columns]).to(torch.float8_e4m3fn), scales


def _fp8_blocks(module, weight, block=(32, 64)):
    codes, scales = _in_float8(weight, block)
    return {f"{module}.weight": codes, f"{module}.weight_scale_inv": scales}


def _fp8_tensors(module, weight):
    codes, scales = _in_float8(weight, weight.shape)
    tensors = {f"{module}.weight": codes, f"{module}.weight_scale_inv": scales.bfloat16().view(())}
    return tensors | {f"{module}.activation_scale": torch.tensor(0.3).bfloat16()}


def _fp8_rows(module, weight):
    codes, scales = _in_float8(weight, (1, weight.shape[1]))
    return {f"{module}.weight": codes, f"{module}.weight_scale": scales.bfloat16()}


def _pack(numbers, bits=4):
    """Neighbours in a row go into one word, the first into its lowest bits."""
    shifts = torch.arange(0, 32, bits)
    return (numbers.long().unflatten(1, (-1, len(shifts))) << shifts).sum(2).to(torch.int32)


def _integers(module, weight, kind, bits=4):
    """In groups of 32. `.plain` holds the values that they stand for."""
    (rows, width), middle = weight.shape, 2 ** (bits - 1)
    scales = (weight.abs().max() / middle * (1 + torch.rand(rows, width // 32))).half()
    zeros = (
        torch.randint(16, scales.shape)
        if kind in ("awq", "zeros")
        else torch.full(scales.shape, middle)
    )
    each_scale, each_zero = (part.repeat_interleave(32, 1) for part in (scales, zeros))
    codes = (weight / each_scale + each_zero).round().clamp(0, 2 * middle - 1)
    tensors = {"plain": (codes - each_zero).half() * each_scale}
    if kind == "awq":
        order = torch.arange(rows).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        tensors |= {"qweight": _pack(codes[order].T), "qzeros": _pack(zeros[order].T)}
        tensors["scales"] = scales.T
    elif kind == "gptq":
        tensors |= {"qweight": _pack(codes, bits).T, "qzeros": _pack(zeros.T - 1, bits)}
        tensors |= {"scales": scales.T, "g_idx": torch.arange(width, dtype=torch.int32) // 32}
    else:
        tensors |= {"weight_packed": _pack(codes), "weight_scale": scales}
        tensors |= {"weight_shape": torch.tensor(weight.shape)}
        tensors |= {"weight_zero_point": _pack(zeros.T).T} if kind == "zeros" else {}
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def _compressed(form, **weights):
    group = {"targets": ["Linear"], "weights": {"dynamic": False, "symmetric": True} | weights}
    settings = {"quant_method": "compressed-tensors", "format": form, "ignore": ["lm_head"]}
    return settings | {"config_groups": {"group_0": group}, "quantization_status": "compressed"}


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
_GPTQ = {"quant_method": "gptq", "group_size": 32, "sym": True, "desc_act": False}
FORMATS = {
    "fp8 blocks": (_FP8 | {"weight_block_size": [32, 64]}, _fp8_blocks),
    "fp8 short blocks": (
        _FP8 | {"weight_block_size": [128, 128]},
        functools.partial(_fp8_blocks, block=(128, 128)),
    ),
    "fp8 tensors": (
        _FP8 | {"activation_scheme": "static", "weight_block_size": None},
        _fp8_tensors,
    ),
    "fp8 rows": (
        _compressed("float-quantized", type="float", num_bits=8, strategy="channel"),
        _fp8_rows,
    ),
    "int4": (_compressed("pack-quantized", **_INT4), functools.partial(_integers, kind="own")),
    "int4 zeros": (
        _compressed("pack-quantized", **_INT4, symmetric=False),
        functools.partial(_integers, kind="zeros"),
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True},
        functools.partial(_integers, kind="awq"),
    ),
    "gptq": (_GPTQ | {"bits": 4}, functools.partial(_integers, kind="gptq")),
    "gptq 8": (_GPTQ | {"bits": 8}, functools.partial(_integers, kind="gptq", bits=8)),
}
FOUR_BITS = {
    "nf4": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]},
    "fp4": {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"},
    "nf4 head": {"bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": ["o_proj"]},
}


def change(folder, tensors=None, **config):
    if tensors:
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def save(form, family, folder, **changes):
    """Returns the stock model in fp32, with the values that the format stands for."""
    if form.startswith(("int4", "awq", "gptq", "fp8 rows")):
        pytest.importorskip("compressed_tensors")
    sizes = SIZES | ({"moe_intermediate_size": 64} if "moe" in family else {}) | changes
    families.save(family, folder, torch.bfloat16, **sizes)
    auto, tensors = families.auto_class(family), load_file(folder / "model.safetensors")
    load = functools.partial(auto.from_pretrained, folder, attn_implementation="eager")
    if form in FOUR_BITS:
        plain = load(dtype=torch.float32)
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **FOUR_BITS[form])
        model = load(quantization_config=config, device_map="cpu", dtype=torch.bfloat16)
        model.save_pretrained(folder)
        plain.load_state_dict(model.dequantize(torch.float32).state_dict())
        return plain
    if form == "mxfp4":
        for key in [
            key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            experts, inputs, outputs = tensors.pop(key).shape
            shape = experts, outputs, inputs // 32
            tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(118, 123, shape, dtype=torch.uint8)
        skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
        change(
            folder,
            tensors,
            quantization_config={"quant_method": form, "modules_to_not_convert": skipped},
        )
        return load(
            dtype=torch.float32, quantization_config=transformers.Mxfp4Config(dequantize=True)
        )
    (settings, quantize), twin = FORMATS[form], dict(tensors)
    for key in list(filter(_PROJECTION.match, tensors)):
        module = key.removesuffix(".weight")
        tensors |= (parts := quantize(module, tensors.pop(key).float()))
        twin[key] = tensors.pop(f"{module}.plain", None)
        if form == "fp8 short blocks":
            codes, scales = parts.values()
            scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
            twin[key] = codes.float() * scales[: len(codes), : codes.shape[1]]
    if all(tensor is not None for tensor in twin.values()):
        # transformers decodes AWQ and GPTQ only through gptqmodel, and short blocks only on a GPU.
        change(folder, twin)
        plain = load(dtype=torch.float32)
        change(folder, tensors, quantization_config=settings)
        return plain
    change(folder, tensors, quantization_config=settings)
    kind = (
        transformers.CompressedTensorsConfig
        if "format" in settings
        else transformers.FineGrainedFP8Config
    )
    return load(dtype=torch.float32, quantization_config=kind(dequantize=True))
