"""A stock model from its weight files and back, without holding its large matrices.

transformers knows how a checkpoint's keys map to a model's: prefixes, old names, tied and missing
weights. So it does the loading, but for each large matrix it is given a placeholder of one number.
The parameter that ends up with a placeholder's address is the one that the matrix belongs to.
"""

import copy
import gc
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from snugfit.engine import host
from snugfit.engine.regions import as_bytes
from snugfit.engine.weight import weight_of
from snugfit.models.huggingface.weight_files import (
    SavedTensor,
    TensorToSave,
    read_whole,
    to_save,
    write_safetensors,
)
from snugfit.system import internals

MIN_MATRIX_NUMEL = 2**16
"""A smaller matrix is not worth streaming."""
_PLACEHOLDER_VALUE = 1e30
_SAMPLED_NUMEL = 2**14

Sources = dict[torch.nn.Parameter, SavedTensor]
"""The parameters whose values are still to be read, and from where."""


class Pretrained(NamedTuple):
    model: Any
    sources: Sources
    missing: set[str]
    """The weights that transformers has filled in at random."""
    unexpected: set[str]
    """Those in the files that it found no place for."""


def open_pretrained(meta_model: Any, tensors: Mapping[str, SavedTensor]) -> Pretrained:
    """A model of the same class and config as `meta_model`, in fp32."""
    lazy = {
        key
        for key, saved in tensors.items()
        if len(saved.shape) == 2
        and saved.shape.numel() >= MIN_MATRIX_NUMEL
        and saved.dtype.is_floating_point
    }
    while True:
        state = {k: _placeholder(t) if k in lazy else read_whole(t) for k, t in tensors.items()}
        keys = {(state[key].data_ptr(), state[key].shape): key for key in lazy}
        model, report = type(meta_model).from_pretrained(
            None,
            config=copy.deepcopy(meta_model.config),
            state_dict=dict(state),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            # By default, a model on a GPU would download kernels from the Hub and run them.
            use_kernels=False,
        )
        found = {p: key for p in model.parameters() if (key := keys.get((p.data_ptr(), p.shape)))}
        others = (t for t in (*model.parameters(), *model.buffers()) if t not in found)
        if lazy <= set(found.values()) or not any(map(_comes_from_placeholder, others)):
            break
        # transformers has split, joined or transposed some matrices, so it needs their values.
        lazy = set(found.values())
        del model, state, found, others
        gc.collect()
        host.trim()
    missing = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    sources = {parameter: tensors[key] for parameter, key in found.items()}
    return Pretrained(model, sources, missing, set(report["unexpected_keys"]))


def untied_in_files(meta_model: Any, tensors: Mapping[str, SavedTensor]) -> frozenset[str]:
    """Matrices that the config ties to another, but which the files hold with their own values."""
    return frozenset(
        target
        for target, source in meta_model.all_tied_weights_keys.items()
        if {target, source} <= tensors.keys()
        and len(tensors[target].shape) == 2
        and _placeholder(tensors[target])[0, 0] != _placeholder(tensors[source])[0, 0]
    )


def usually_untied(meta_model: Any) -> frozenset[str]:
    """The same without the files. T5's later versions have a head of their own, though
    transformers makes their configs say that it is tied."""
    config = meta_model.config
    scaled = getattr(config, "scale_decoder_outputs", config.model_type not in ("mt5", "umt5"))
    return frozenset(() if scaled else {"lm_head.weight"} & meta_model.all_tied_weights_keys.keys())


def untie(meta_model: Any, keys: Collection[str]) -> None:
    for key in keys:
        module, _, name = key.rpartition(".")
        untied = torch.nn.Parameter(torch.empty_like(meta_model.get_parameter(key)))
        setattr(meta_model.get_submodule(module), name, untied)


def _placeholder(saved: SavedTensor) -> torch.Tensor:
    """Its value stands for the content, since transformers ties two weights only if they match."""
    middle = saved.shape.numel() // 2
    sample = saved.read(middle, min(middle + _SAMPLED_NUMEL, 2 * middle)).float()
    value = _PLACEHOLDER_VALUE * (2 + zlib.crc32(as_bytes(sample).numpy().data) / 2**32)
    return torch.full((), value).expand(saved.shape)


def _comes_from_placeholder(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    return bool(tensor.detach().max() >= _PLACEHOLDER_VALUE)


def save_pretrained(
    model: Any,
    folder: Path,
    state: dict[str, torch.Tensor],
    *,
    dtype: torch.dtype | None = None,
    replaced: Mapping[torch.Tensor, TensorToSave] | None = None,
) -> None:
    """As the model's own `save_pretrained`. `state` holds the parameters themselves, not copies."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype or model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    tied = model.all_tied_weights_keys
    # Unlike the stock method, this keeps Marian's position embeddings: once loaded, they train.
    state = {key: tensor for key, tensor in state.items() if state.get(tied.get(key)) is not tensor}
    tensors = {
        key: (replaced or {}).get(tensor) or to_save(tensor, dtype)
        for key, tensor in _under_original_keys(model, state, replaced or {}).items()
    }
    write_safetensors(folder / "model.safetensors", tensors)


def _under_original_keys(
    model: Any, state: dict[str, torch.Tensor], replaced: Mapping[torch.Tensor, object]
) -> dict[str, torch.Tensor]:
    """Other tools expect the checkpoint's own layout, which transformers may have changed.

    If going back needs the values of a matrix that is not at hand, the new layout is kept.
    transformers reads both.
    """
    on_meta = {
        key: torch.empty(tensor.shape, device="meta")
        for key, tensor in state.items()
        if not weight_of(tensor).is_resident or tensor in replaced
    }
    real = {id(stand_in): state[key] for key, stand_in in on_meta.items()}
    with torch.no_grad(), suppress(RuntimeError):
        original = internals.revert_weight_conversion(model, state | on_meta)
        original = {key: real.get(id(tensor), tensor) for key, tensor in original.items()}
        if not any(tensor.is_meta for tensor in original.values()):
            return original
    return state
