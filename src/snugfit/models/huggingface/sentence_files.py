"""Reading and writing the files that make a folder a sentence-transformers model.

Each file's settings are allowed by list. Any other is refused, unless it is switched off.
"""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from snugfit.errors import InputError, listing
from snugfit.models.huggingface.dense import ACTIVATIONS
from snugfit.models.huggingface.hub import read_json
from snugfit.models.sentences import DenseSettings, SentenceSettings
from snugfit.records.run_files import SENTENCE_FILES, dense_folder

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
# The first releases named the Transformer's file after the family.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_OLDER_NORMALIZE = "sentence_transformers.models.Normalize"

# Each of these maps a setting to the values that are supported, or to None for any value.
_Supported = Mapping[str, tuple[Any, ...] | None]
_OF_MODULE = dict.fromkeys(("idx", "name", "path", "type"))
_OF_MODEL: _Supported = {
    **dict.fromkeys(("__version__", "requirements", "prompts", "default_prompt_name")),
    "truncate_dim": None,
    "model_type": ("SentenceTransformer",),
    "similarity_fn_name": ("cosine", "dot", "euclidean", "manhattan"),
}
_OF_POOLING = dict.fromkeys(
    ("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt"),
) | dict.fromkeys(_POOLING_KEYS.values())
_OF_NORMALIZE = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))
_OF_DENSE: _Supported = {
    **dict.fromkeys(("in_features", "out_features")),
    **dict.fromkeys(("bias", "use_residual"), (True, False)),
    "activation_function": tuple(ACTIVATIONS),
}
_OF_TRANSFORMER: _Supported = {
    **dict.fromkeys(("max_seq_length", "query_length", "document_length", "do_lower_case")),
    **dict.fromkeys(("modality_config", "processing_kwargs", "unpad_inputs", "backend")),
    **dict.fromkeys(("model_args", "tokenizer_args", "config_args")),
    **dict.fromkeys(("model_kwargs", "processor_kwargs", "config_kwargs")),
    "transformer_task": ("feature-extraction",),
    "module_output_name": ("token_embeddings",),
}
_OF_TEXT_MODALITY = {"method": ("forward",), "method_output_name": ("last_hidden_state",)}
_OF_PROCESSING: _Supported = {
    **dict.fromkeys(("max_length", "padding_side", "return_tensors")),
    "padding": (True, "longest"),
    "truncation": (True, "longest_first", "only_first"),
    "add_special_tokens": (True,),
}
# These choose a precision or a kernel, as snugfit does by itself, or a layer that is never read.
_OF_LOADING = dict.fromkeys(
    ("dtype", "torch_dtype", "attn_implementation", "use_safetensors", "add_pooling_layer")
)
_OF_TOKENIZER = dict.fromkeys(
    (
        *("model_max_length", "truncation_side", "padding_side", "use_fast", "legacy"),
        *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space"),
        *("add_bos_token", "add_eos_token", "pad_token", "clean_up_tokenization_spaces"),
    )
)
# sentence-transformers replaces these with its caller's.
_NEVER_READ = ("trust_remote_code", "subfolder", "token", "cache_dir", "revision")
_OFF: tuple[Any, ...] = (None, False, [], {})


def _checked(
    model: str, where: str, settings: Any, supported: _Supported, off: tuple[Any, ...] = _OFF
) -> dict[str, Any]:
    """`off` are the values that any other setting may have."""

    def is_supported(name: str, value: Any) -> bool:
        if name not in supported:
            return value in off
        return (values := supported[name]) is None or value is None or value in values

    if not isinstance(settings := settings or {}, dict):
        raise InputError(f"The {where} of {model} must be a JSON object.")
    if unknown := [name for name, value in settings.items() if not is_supported(name, value)]:
        raise InputError(
            f"{model} sets {listing(unknown)} in its {where}, and snugfit would not give the "
            "results of sentence-transformers. Choose another model, or remove that setting."
        )
    return settings


def _read(model: str, name: str, supported: _Supported) -> dict[str, Any]:
    return _checked(model, name, read_json(model, name), supported)


def _kinds(modules: Any) -> list[str]:
    return [str(module["type"]).rpartition(".")[2] for module in modules or ()]


def _inside(module: Mapping[str, Any], name: str) -> str:
    path = PurePosixPath(module.get("path") or "", name)
    if path.is_absolute() or ".." in path.parts:
        raise InputError(f"{_MODULES} names the folder {module['path']}, outside the model's own.")
    return str(path)


def read_modules(model: str) -> Any:
    return read_json(model, _MODULES)


def makes_vectors(modules: Any) -> bool:
    """A reranker has modules too, but none that pools."""
    return "Pooling" in _kinds(modules)


def pools_by_mean(model: str) -> bool:
    """Of a model that `makes_vectors`. Settings that only `--task embed` needs are not checked."""
    modules = read_modules(model)
    pooling = read_json(model, _inside(modules[_kinds(modules).index("Pooling")], "config.json"))
    return any("mean" in mode for mode in _pooling_modes(pooling or {}))


def _pooling_modes(pooling: Mapping[str, Any]) -> tuple[str, ...]:
    modes = pooling.get("pooling_mode") or [m for m, k in _POOLING_KEYS.items() if pooling.get(k)]
    return tuple([modes] if isinstance(modes, str) else modes or ["mean"])


def transformer_folder(model: str, modules: Any) -> str:
    """Where the config, the weights and the tokenizer are. The first releases used a subfolder."""
    if _kinds(modules)[:1] != ["Transformer"] or (path := _inside(modules[0], "")) == ".":
        return model
    if not os.path.isdir(model):
        others = ["*.h5", "*.msgpack", "*.onnx", "*.ot"]
        model = huggingface_hub.snapshot_download(
            model, allow_patterns=f"{path}/*", ignore_patterns=others
        )
    return str(Path(model, path))


def read_settings(model: str, config: Any) -> SentenceSettings:
    """A model without these files gets the pooling that sentence-transformers would give it."""
    if (modules := read_modules(model)) is None:
        is_decoder = (config.architectures or [""])[0].endswith("ForCausalLM")
        mode = "lasttoken" if is_decoder and getattr(config, "is_causal", True) else "mean"
        return SentenceSettings(
            hidden_size=config.get_text_config().hidden_size, pooling_modes=(mode,)
        )
    kinds = _kinds(modules)
    stock = all(str(module["type"]).startswith("sentence_transformers.") for module in modules)
    dense, normalize = modules[2:][: kinds.count("Dense")], "Normalize" in kinds
    expected = ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalize]
    if not stock or kinds != expected:
        raise InputError(
            f"{model} is made of the modules {listing(m['type'] for m in modules)}. snugfit runs "
            "only sentence-transformers' own Transformer, Pooling, Dense and Normalize, in order."
        )
    for module in modules:
        _checked(model, _MODULES, module, _OF_MODULE)
    # Under its older name, Normalize has no file, and asking the Hub for one would fail offline.
    if normalize and (os.path.isdir(model) or modules[-1]["type"] != _OLDER_NORMALIZE):
        _read(model, _inside(modules[-1], "config.json"), _OF_NORMALIZE)
    if not (pooling := _read(model, name := _inside(modules[1], "config.json"), _OF_POOLING)):
        raise InputError(f"{model} lacks {name}, which says how to pool.")
    modes = _pooling_modes(pooling)
    if unknown := set(modes) - _POOLING_KEYS.keys():
        raise InputError(f"{model} pools by {listing(unknown)}, which snugfit does not know.")
    about = _read(model, _MODEL, _OF_MODEL)
    return SentenceSettings(
        hidden_size=config.get_text_config().hidden_size,
        pooling_modes=modes,
        include_prompt=pooling.get("include_prompt", True),
        dense=tuple(
            _dense_settings(model, dense, config.get_text_config().hidden_size * len(modes))
        ),
        normalize=normalize,
        truncate_dim=about.get("truncate_dim"),
        prompts={name: text or "" for name, text in (about.get("prompts") or {}).items()},
        default_prompt_name=about.get("default_prompt_name"),
        similarity=about.get("similarity_fn_name") or "cosine",
        **_transformer_settings(model, modules[0], config),
    )


def _dense_settings(model: str, modules: Any, width: int) -> Iterator[DenseSettings]:
    """`width` is that of the pooled vector."""
    for module in modules:
        found = _read(model, name := _inside(module, "config.json"), {**_OF_DENSE, **_OF_NORMALIZE})
        given = {key: value for key, value in found.items() if key in _OF_DENSE}
        size = given.get("out_features")
        fits = given.get("in_features") == width and isinstance(size, int) and size > 0
        if not fits or None in given.values():
            raise InputError(
                f"{model} lacks a {name} that describes a Dense module for vectors of {width} "
                "numbers. Download or copy the model again."
            )
        yield DenseSettings(folder=_inside(module, ""), **given)
        width = given["out_features"]


def _transformer_settings(model: str, module: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """The fields of SentenceSettings that the Transformer module's file gives."""
    names = (_inside(module, f"sentence_{family}_config.json") for family in _FAMILIES)
    found = next(filter(None, (_read(model, name, _OF_TRANSFORMER) for name in names)), {})

    def arguments(old_name: str, new_name: str, supported: _Supported) -> dict[str, Any]:
        name = old_name if old_name in found else new_name
        # An argument that is false may switch a default off.
        given = _checked(
            model, name, found.get(name), {**supported, **dict.fromkeys(_NEVER_READ)}, ()
        )
        return {key: value for key, value in given.items() if key in supported}

    modalities = found.get("modality_config") or {}
    if "message" in modalities:
        raise InputError(f"{model} puts texts through a chat template, which --task embed cannot.")
    _checked(model, "modality_config", modalities.get("text"), _OF_TEXT_MODALITY)
    parts = dict.fromkeys(("text", "common", "audio", "image", "video", "chat_template"))
    by_part = _checked(model, "processing_kwargs", found.get("processing_kwargs"), parts)
    processing = (by_part.get("text") or {}) | (by_part.get("common") or {})
    cut = _checked(model, "processing_kwargs", processing, _OF_PROCESSING, ()).get("max_length")
    arguments("model_args", "model_kwargs", _OF_LOADING)
    tokenizer = arguments("tokenizer_args", "processor_kwargs", _OF_TOKENIZER)
    # A length that is given in the tokenizer's call overrides all the others.
    length = tokenizer.pop("model_max_length", None) or found.get("max_seq_length")
    return {
        "max_length": cut or length,
        "query_length": None if cut else found.get("query_length"),
        "document_length": None if cut else found.get("document_length"),
        "lower_case": bool(found.get("do_lower_case")),
        "truncation_side": tokenizer.pop("truncation_side", None),
        "tokenizer_arguments": tokenizer,
        "config_arguments": arguments("config_args", "config_kwargs", _plain_settings(config)),
    }


def _plain_settings(config: Any) -> _Supported:
    """Not a nested config, nor a private name such as that of an attention kernel to download."""
    names = [*config.to_dict(), *config.attribute_map]
    return dict.fromkeys(n for n in names if n[0] != "_" and n not in config.sub_configs)


def files_of(settings: SentenceSettings) -> dict[str, bytes]:
    modes = settings.pooling_modes
    pooling: dict[str, Any] = {"word_embedding_dimension": settings.hidden_size}
    if list(modes) == [mode for mode in _POOLING_KEYS if mode in modes]:
        pooling |= {key: mode in modes for mode, key in _POOLING_KEYS.items()}
    else:
        pooling["pooling_mode"] = modes
    dense = {dense_folder(number): one for number, one in enumerate(settings.dense)}
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | dict.fromkeys(dense, "Dense")
    kinds |= {f"{len(kinds)}_Normalize": "Normalize"} if settings.normalize else {}
    prompts = dict(settings.prompts)
    # Or `encode_document` would take the empty prompt of that name, and not the one for passages.
    prompts |= {"document": settings.document_prompt} if settings.document_prompt else {}
    about = {"prompts": prompts, "default_prompt_name": settings.default_prompt_name}
    about |= {"similarity_fn_name": settings.similarity}
    # Only those that are set, since older releases refuse a key that they do not know.
    optional = {
        "query_length": settings.query_length,
        "document_length": settings.document_length,
        "tokenizer_args": dict(settings.tokenizer_arguments),
        "config_args": dict(settings.config_arguments),
    }
    transformer = {"max_seq_length": settings.max_length, "do_lower_case": settings.lower_case}
    contents = {
        _MODULES: [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(kinds.items())
        ],
        _TRANSFORMER: transformer | {name: value for name, value in optional.items() if value},
        _MODEL: about | {"truncate_dim": settings.truncate_dim},
        _POOLING: pooling | {"include_prompt": settings.include_prompt},
    }
    for folder, one in dense.items():
        left_out = ["folder", *["use_residual"] * (not one.use_residual)]
        kept = {key: value for key, value in asdict(one).items() if key not in left_out}
        contents[f"{folder}/config.json"] = kept
    return {name: json.dumps(content, indent=2).encode() for name, content in contents.items()}
