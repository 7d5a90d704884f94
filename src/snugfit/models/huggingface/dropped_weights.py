"""Refusing to train a checkpoint whose weights would be missing from the saved folder."""

import re
from collections.abc import Collection
from typing import Any

import transformers

from snugfit.errors import InputError, listing

_TOWER = re.compile(r"(^|[._])(vision|visual|image|audio|speech|video|multi_?modal|mm|mtp)[._]")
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


def refuse_towers(config: Any, name: str) -> None:
    """Before any weight is downloaded."""
    parts = (key for key in config.sub_configs if getattr(config, key, None) is not None)
    if towers := [key for key in parts if _TOWER.search(key)]:
        raise InputError(
            f"{name} also reads images or sound ({listing(towers)} in its config). snugfit would "
            "train and save its text part alone, so choose a model that has only that part."
        )


def refuse_dropped(model: Any, keys: Collection[str], unexpected: set[str], name: str) -> None:
    """`keys` are the checkpoint's. transformers reported the `unexpected` ones among them."""
    kept, architectures = model.state_dict().keys(), model.config.architectures or ()
    # It says nothing of some towers, nor of the layers that predict tokens further ahead.
    has_tower, depth = any(map(_TOWER.search, kept)), max(map(_layer, kept))
    hidden = {k for k in keys if (_TOWER.search(k) and not has_tower) or 0 <= depth < _layer(k)}
    is_other_task = type(model).__name__ not in architectures and all(
        hasattr(transformers, architecture) for architecture in architectures
    )

    def is_needed(key: str) -> bool:
        if _CONSTANT.search(key):
            return False
        if _TOWER.search(key):
            return True
        if _layer(key) >= 0:
            # T5 tags words with its encoder alone.
            return not (is_other_task and "decoder." in key)
        return not (is_other_task or _PRETRAINING.search(key))

    if dropped := sorted(filter(is_needed, unexpected | hidden)):
        raise InputError(
            f"{name} has weights that {type(model).__name__} does not use: {listing(dropped, 3)}. "
            "They would be missing from the trained model. If you do not need them, load the model "
            "with that class, save it with save_pretrained(), and name that folder."
        )


def _layer(key: str) -> int:
    return int(match[1]) if (match := _LAYER.search(key)) else -1
