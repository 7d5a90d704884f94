"""The files in which sentence-transformers keeps a CrossEncoder's settings, such as its activation.

Older releases keep those in config.json, which is saved anyway.
"""

import json

from snugfit.errors import InputError, listing
from snugfit.models.huggingface.hub import loading_from
from snugfit.models.huggingface.weight_files import find_file

_MODULES, _TRANSFORMER = "modules.json", "sentence_bert_config.json"
_MODEL = "config_sentence_transformers.json"
# These describe a plain classifier of pairs, and change nothing about how a pair is read.
_PLAIN = {"transformer_task", "modality_config", "module_output_name", "max_seq_length"}


def cross_encoder_files(name: str) -> dict[str, bytes]:
    """None of them, if the model is no CrossEncoder."""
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
    return files
