"""The files in which sentence-transformers keeps a CrossEncoder's settings, such as its activation.

Older releases keep those in config.json, which is saved anyway.
"""

import json
from contextlib import suppress
from typing import Any

from snugfit.errors import InputError, listing
from snugfit.models.huggingface.hub import loading_from
from snugfit.models.huggingface.weight_files import find_file

_MODULES, _TRANSFORMER = "modules.json", "sentence_bert_config.json"
_MODEL = "config_sentence_transformers.json"
# These describe a plain classifier of pairs, and change nothing about how a pair is read.
_PLAIN = {"transformer_task", "modality_config", "module_output_name", "max_seq_length"}
DEFAULT_ACTIVATION = "Sigmoid"
_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh")


def files_of(name: str, max_length: int | None = None) -> dict[str, bytes]:
    """None of them, if the model is no CrossEncoder. `max_length` replaces their own."""
    with loading_from(name):
        if not find_file(name, _MODULES):
            return {}
        paths = {file: find_file(name, file) for file in (_MODULES, _TRANSFORMER, _MODEL)}
        files = {file: path.read_bytes() for file, path in paths.items() if path}
        modules, transformer, about = (json.loads(files.get(file, "{}")) for file in paths)
    if about.get("model_type") != "CrossEncoder":
        return {}
    unknown = [key for key, value in transformer.items() if value and key not in _PLAIN]
    unknown += [module["type"] for module in modules[1:]]
    unknown += ["default_prompt_name"] * bool(about.get("default_prompt_name"))
    unknown += ["message"] * ("message" in transformer.get("modality_config", ()))
    if unknown:
        raise InputError(
            f"{name} is a CrossEncoder with {listing(unknown)}, which snugfit does not apply. "
            "Train it with sentence-transformers."
        )
    if max_length and transformer.get("max_seq_length"):
        transformer["max_seq_length"] = max_length
        files[_TRANSFORMER] = json.dumps(transformer, indent=2).encode()
    return files


def saved_length(name: str) -> int | None:
    return json.loads(files_of(name).get(_TRANSFORMER, "{}")).get("max_seq_length")


def named_activation(name: str, config: Any) -> str | None:
    """As sentence-transformers saved it, such as torch.nn.modules.linear.Identity."""
    with suppress(OSError, ValueError, AttributeError):
        path = find_file(name, _MODULES) and find_file(name, _MODEL)
        if path and (named := json.loads(path.read_bytes()).get("activation_fn")):
            return named
    newer = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    return newer or getattr(config, "sbert_ce_default_activation_function", None)


def activation(name: str, config: Any) -> str:
    """The name of its class in torch.nn. It is never imported, since a file named it."""
    named = str(named_activation(name, config) or f"torch.nn.{DEFAULT_ACTIVATION}")
    if not named.startswith("torch.nn.") or named.rpartition(".")[2] not in _ACTIVATIONS:
        raise InputError(
            f"{name} gives its scores through {named}, but snugfit applies only "
            f"{listing(_ACTIVATIONS)}. Use it with sentence-transformers."
        )
    return named.rpartition(".")[2]


def set_activation(config: Any, activation: str) -> None:
    """Under the key of each release of sentence-transformers."""
    config.sbert_ce_default_activation_function = path = f"torch.nn.{activation}"
    settings = getattr(config, "sentence_transformers", None) or {}
    config.sentence_transformers = settings | {"activation_fn": path}
