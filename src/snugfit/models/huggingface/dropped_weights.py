"""A checkpoint's tensors that the model does not use: carried along, dropped or refused."""

import re
from collections.abc import Mapping
from typing import Any

import transformers

from snugfit.errors import InputError, listing
from snugfit.models.huggingface.wrappers import TOWER, towers_of

_LAYER = re.compile(r"(?:^|\.)(?:layers?|blocks?|h)\.(\d+)\.")
# Old checkpoints hold constants that the model computes, and T5's hold a table that nothing reads.
_CONSTANT = re.compile(
    r"(inv_freq|_cached|_ids|masked_bias|causal_mask|\.version|_float_tensor|embed_positions(\.\w+)?"
    r"|(attn|attention)\.bias|EncDecAttention\.relative_attention_bias\.weight)$"
)
# Poolers, the heads of pretraining, and copies of tied tables.
_PRETRAINING = re.compile(
    r"pool|cls|head|predict|classif|vocab_|summary|lm_loss|embed|shared|^decoder\.(weight|bias)$"
)


def keys_to_carry(model: Any, unused: Mapping[str, str]) -> list[str]:
    """Such as towers, and layers that predict tokens further ahead. `unused` gives new names."""
    return [key for key, name in unused.items() if _is_needed(model, name)]


def refuse_misread(model: Any, unexpected: set[str], name: str) -> None:
    """A tensor inside a layer that the model runs, such as a bias or a scale, would change it."""
    layers = {key.rpartition(".")[0] for key in model.state_dict()} - {""}
    layers |= {layer.removeprefix(f"{model.base_model_prefix}.") for layer in layers}
    inside = (key for key in unexpected if key.rpartition(".")[0] in layers)
    if misread := sorted(key for key in inside if _is_needed(model, key)):
        raise InputError(
            f"{name} has weights that {type(model).__name__} does not use: {listing(misread, 3)}. "
            "They belong to layers that it runs, so its config does not fit its files. If you do "
            "not need them, load the model with that class, save it with save_pretrained(), and "
            "name that folder."
        )


def _is_needed(model: Any, key: str) -> bool:
    if TOWER.search(key) or not set(towers_of(model)).isdisjoint(key.split(".")):
        return True
    if _CONSTANT.search(key):
        return False
    architectures = model.config.architectures or ()
    is_other_task = type(model).__name__ not in architectures and all(
        hasattr(transformers, architecture) for architecture in architectures
    )
    if _LAYER.search(key):
        # T5 tags words with its encoder alone.
        return not (is_other_task and "decoder." in key)
    return not (is_other_task or _PRETRAINING.search(key))
