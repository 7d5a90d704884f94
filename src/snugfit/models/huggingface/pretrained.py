"""A stock model from its weight files and back, without holding its large matrices.

`layout.py` finds each tensor's place. transformers then ties weights and fills in missing ones, but
for each large matrix it is given a placeholder of one number.
"""

import copy
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from snugfit.engine.regions import as_bytes
from snugfit.models.huggingface.dropped_weights import keys_to_carry
from snugfit.models.huggingface.layout import Checkpoint, Layout
from snugfit.models.huggingface.weight_files import (
    SavedTensor,
    TensorToSave,
    read_whole,
    to_save,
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
    """Those in the files that it found no place for, and did not expect."""

    def in_ram(self) -> Any:
        """The model with all its values."""
        for parameter, saved in self.sources.items():
            parameter.data = read_whole(saved)
        return self.model


def open_pretrained(model: Any, files: Mapping[str, SavedTensor]) -> Pretrained:
    """Give its weights to a `model` that is on the meta device, in fp32."""
    checkpoint = Checkpoint(model, files)
    tensors, parameters = checkpoint.tensors, dict(model.named_parameters(remove_duplicate=False))
    lazy = {key for key, saved in tensors.items() if key in parameters and _is_large(saved)}
    state = {k: _placeholder(t) if k in lazy else read_whole(t) for k, t in tensors.items()}
    for converted in checkpoint.converted_whole:
        state |= converted
    # Without their values, so that transformers says which of them it did not expect.
    state |= dict.fromkeys(checkpoint.unused.values(), torch.empty(0))
    missing, unexpected = internals.load_state(model, state)
    keys = {(state[key].data_ptr(), state[key].shape): key for key in lazy}
    found = {p: key for p in model.parameters() if (key := keys.get((p.data_ptr(), p.shape)))}
    checkpoint.layout(keys_to_carry(model, checkpoint.unused)).attach(model)
    sources = {parameter: tensors[key] for parameter, key in found.items()}
    return Pretrained(model.eval(), sources, missing, unexpected)


def is_matrix(saved: SavedTensor) -> bool:
    """Or one for each expert."""
    return len(saved.shape) in (2, 3) and saved.dtype.is_floating_point


def _is_large(saved: SavedTensor) -> bool:
    return is_matrix(saved) and saved.shape.numel() >= MIN_MATRIX_NUMEL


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
    config.architectures = [type(model).__name__]
    for part in filter(None, (config, *(getattr(config, key) for key in config.sub_configs))):
        part.dtype = dtype or model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    tied, layout = model.all_tied_weights_keys, Layout.of(model)
    # Unlike the stock method, this keeps Marian's position embeddings: once loaded, they train.
    tensors = {
        key: (replaced or {}).get(tensor) or to_save(tensor, dtype)
        for key, tensor in state.items()
        if state.get(tied.get(key)) is not tensor or (layout.repeats_tied and key in layout.keys)
    }
    layout.write(model, folder / "model.safetensors", tensors)
