"""Whether a packed forward knows every setting of a model's config that could change its result.

A setting cannot if it has the default of the config's class, or if the stock code never reads it.
Published configs are full of the second kind, left there by older releases of transformers.
"""

import functools
import importlib
import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from snugfit.models.huggingface.packed.stack import Stack

# Every stack leaves these to the stock model's own layers, or they do not bear on its outputs.
_COMMON = {
    *("architectures", "dtype", "problem_type", "return_dict", "use_cache", "tie_word_embeddings"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "initializer_range", "classifier_dropout"),
    *("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"),
    *("num_hidden_layers", "num_attention_heads", "num_labels", "chunk_size_feed_forward"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
    *("summary_first_dropout", "summary_last_dropout", "hidden_dropout"),
}
# Not "longrope", whose frequencies depend on the longest row of the batch. Those of "dynamic" do so
# only past `max_position_embeddings`, and a job with a longer limit is not packed.
_ROPE_TYPES = {"default", "linear", "dynamic", "yarn", "llama3"}
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_SHARED_MODULES = ("masking_utils", "modeling_layers", "modeling_rope_utils", "utils.generic")
_READ = re.compile(r"""config(?:\(\))?(?:\.|,\s*["'])(\w+)""")


def unknown_settings(model: Any, stacks: Sequence[type[Stack]]) -> list[str]:
    if any(stack.settings is None for stack in stacks):
        return []
    config, known = model.config, _COMMON.union(*(stack.settings or () for stack in stacks))
    aliases = {field: alias for alias, field in config.attribute_map.items()}
    unknown = []
    for name, value in config.to_dict().items():
        names = {name, aliases.get(name, name)}
        is_known = names & known and _is_known_value(name, value)
        is_default = value == getattr(type(config), name, None)
        if not (is_known or is_default) and _is_read(names, type(model).__module__):
            unknown.append(name)
    return unknown


def _is_known_value(name: str, value: Any) -> bool:
    match name:
        case "rope_parameters":
            return rope_types(value) <= _ROPE_TYPES
        case "layer_types":
            return set(value or ()) <= _LAYER_TYPES
        case "classifier_pooling":
            return value in ("cls", "mean")
    return True


def rope_types(parameters: dict[str, Any] | None) -> set[str]:
    """Some models have parameters for each type of layer."""
    nested = [value for value in (parameters or {}).values() if isinstance(value, dict)]
    return {each.get("rope_type", "default") for each in nested or [parameters or {}]}


def _is_read(names: set[str], modeling_module: str) -> bool:
    try:
        return bool(names & _settings_read_by(modeling_module))
    except (OSError, ImportError):
        # Without the source, any setting may be read.
        return True


@functools.cache
def _settings_read_by(modeling_module: str) -> frozenset[str]:
    """By the source, since a trial run would miss what only long rows or training read."""
    source = _source_of(modeling_module)
    shared = (_source_of(f"transformers.{name}") for name in _SHARED_MODULES if name in source)
    return frozenset(_READ.findall("".join([source, *shared])))


def _source_of(module: str) -> str:
    return Path(inspect.getsourcefile(importlib.import_module(module)) or "").read_text("utf-8")
