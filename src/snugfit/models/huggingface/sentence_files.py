"""Reading and writing the files that make a folder a sentence-transformers model."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import RemoteEntryNotFoundError

from snugfit.errors import InputError, listing
from snugfit.models.sentences import SentenceSettings
from snugfit.records.run_files import SENTENCE_FILES

_MODULES, _TRANSFORMER, _MODEL, _POOLING = SENTENCE_FILES
# The older keys, which every version reads. Several modes are joined in this order.
_POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def _read(model: str, name: str) -> Any:
    """None if the model has no such file. A failed download raises, since it proves nothing."""
    path: Any = Path(model, name)
    if not os.path.isdir(model):
        try:
            path = huggingface_hub.hf_hub_download(model, name)
        except RemoteEntryNotFoundError:
            return None
        except OSError:
            # Offline, the cache may still know that the file does not exist.
            if huggingface_hub.try_to_load_from_cache(model, name) is None:
                raise
            return None
    return json.loads(Path(path).read_bytes()) if os.path.isfile(path) else None


def has_sentence_files(model: str) -> bool:
    return _read(model, _MODULES) is not None


def read_settings(model: str, hidden_size: int, *, is_decoder: bool) -> SentenceSettings:
    """A model without these files gets the pooling that sentence-transformers would give it."""
    if (modules := _read(model, _MODULES)) is None:
        mode = "lasttoken" if is_decoder else "mean"
        return SentenceSettings(hidden_size=hidden_size, pooling_modes=(mode,))
    kinds = [str(module["type"]).rpartition(".")[2] for module in modules]
    stock = all(str(module["type"]).startswith("sentence_transformers.") for module in modules)
    if not stock or kinds[:2] != ["Transformer", "Pooling"] or kinds[2:] not in ([], ["Normalize"]):
        raise InputError(
            f"{model} is made of the modules {listing(m['type'] for m in modules)}. snugfit runs "
            "only sentence-transformers' own Transformer, Pooling and Normalize."
        )
    if (pooling := _read(model, f"{modules[1]['path']}/config.json")) is None:
        raise InputError(f"{model} lacks {modules[1]['path']}/config.json, which says how to pool.")
    modes = pooling.get("pooling_mode") or [m for m, k in _POOLING_KEYS.items() if pooling.get(k)]
    modes = tuple([modes] if isinstance(modes, str) else modes or ["mean"])
    if unknown := set(modes) - _POOLING_KEYS.keys():
        raise InputError(f"{model} pools by {listing(unknown)}, which snugfit does not know.")
    transformer, about = _read(model, _TRANSFORMER) or {}, _read(model, _MODEL) or {}
    if "message" in transformer.get("modality_config", ()):
        raise InputError(f"{model} puts texts through a chat template, which --task embed cannot.")
    return SentenceSettings(
        hidden_size=hidden_size,
        pooling_modes=modes,
        include_prompt=pooling.get("include_prompt", True),
        normalize="Normalize" in kinds,
        truncate_dim=about.get("truncate_dim"),
        lower_case=bool(transformer.get("do_lower_case")),
        max_length=transformer.get("max_seq_length"),
        prompts={name: text or "" for name, text in (about.get("prompts") or {}).items()},
        default_prompt_name=about.get("default_prompt_name"),
        similarity=about.get("similarity_fn_name") or "cosine",
    )


def files_of(settings: SentenceSettings) -> dict[str, bytes]:
    modes = settings.pooling_modes
    pooling: dict[str, Any] = {"word_embedding_dimension": settings.hidden_size}
    if list(modes) == [mode for mode in _POOLING_KEYS if mode in modes]:
        pooling |= {key: mode in modes for mode, key in _POOLING_KEYS.items()}
    else:
        pooling["pooling_mode"] = modes
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    paths |= {"Normalize": "2_Normalize"} if settings.normalize else {}
    about = {"prompts": dict(settings.prompts), "default_prompt_name": settings.default_prompt_name}
    contents = {
        _MODULES: [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(paths.items())
        ],
        _TRANSFORMER: {"max_seq_length": settings.max_length, "do_lower_case": settings.lower_case},
        _MODEL: about | {"similarity_fn_name": "cosine", "truncate_dim": settings.truncate_dim},
        _POOLING: pooling | {"include_prompt": settings.include_prompt},
    }
    return {name: json.dumps(content, indent=2).encode() for name, content in contents.items()}
