"""Which method a config names, and a quantised checkpoint as if it held plain weights."""

import re
from typing import Any

from snugfit.errors import InputError, listing
from snugfit.models.huggingface.quantized.bnb import BitsAndBytes
from snugfit.models.huggingface.quantized.compressed import CompressedTensors
from snugfit.models.huggingface.quantized.encoding import Quantization, Tensors, Unsupported
from snugfit.models.huggingface.quantized.fp8 import FineGrainedFP8
from snugfit.models.huggingface.quantized.integers import AWQ, GPTQ
from snugfit.models.huggingface.quantized.mxfp4 import MXFP4

_METHODS: dict[str, type[Quantization]] = {
    "bitsandbytes": BitsAndBytes,
    "fp8": FineGrainedFP8,
    "mxfp4": MXFP4,
    "compressed-tensors": CompressedTensors,
    "awq": AWQ,
    "gptq": GPTQ,
}
_REMEDY = "Use the unquantised model. With --lora, --quantize nf4 keeps that in 4 bits."
# As in transformers' dequantised models, activations and the cache of keys are never rounded.
_OF_ACTIVATIONS = re.compile(r"(activation|\.[kvq]|\.kv)_scale$")
_OF_WEIGHTS = re.compile(r"(_scale_inv|\.(weight_scale|weight_packed|qweight|scales|absmax))$")


def take_quantization(config: Any, name: str) -> Quantization | None:
    """It is removed from the config, since transformers must build a plain model and save one."""
    parts = [config, *(getattr(config, key, None) for key in config.sub_configs)]
    found = [vars(part).pop("quantization_config", None) for part in parts if part is not None]
    if not (settings := next(filter(None, found), None)):
        return None
    # The first checkpoints of bitsandbytes named no method.
    method = settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else None)
    if method not in _METHODS:
        raise InputError(
            f"{name} is quantised with {method or 'a method that its config does not name'}. "
            f"snugfit reads only {listing(_METHODS)}. {_REMEDY}"
        )
    try:
        return _METHODS[method](settings)
    except Unsupported as setting:
        raise InputError(
            f"{name} is quantised with {method} and has {setting} in its quantization_config, "
            f"which snugfit cannot decode. {_REMEDY}"
        ) from None


def decoded(tensors: Tensors, quantization: Quantization | None) -> Tensors:
    """Each quantised weight is one `QuantizedTensor`, and its scales have no keys of their own."""
    plain = dict(tensors)
    weights = quantization.take(plain) if quantization else {}
    modules = {key.removesuffix(".weight") for key in weights}
    for key, saved in list(plain.items()):
        module, _, name = key.rpartition(".")
        if (weights and _OF_ACTIVATIONS.search(key)) or (
            module in modules and name == "input_scale"
        ):
            del plain[key]
            continue
        # Read as plain numbers, a code would give wrong results, and so would a scale left out.
        is_code = saved.dtype.itemsize == 1 and (saved.dtype.is_floating_point or name == "weight")
        is_scale = name != "bias" if module in modules else quantization and _OF_WEIGHTS.search(key)
        if is_code or is_scale:
            raise ValueError(f"Its {key} is quantised in a way that its config does not describe.")
    return plain | weights
