"""Which files in `--out` belong to an earlier run or model. Each is known by its content.

A name alone proves nothing: users keep their own config.json, vocab.txt and report.html.
"""

import json
from pathlib import Path
from typing import Any

from snugfit.models.network import ADAPTER_FOLDER, EMBEDDINGS_FOLDER
from snugfit.results import REPORT
from snugfit.training import checkpoints

RECORD, LOG = "run.json", "metrics.jsonl"
CARDS = ("README.md", "MODEL_CARD.md")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER = ("adapter_model.safetensors", "adapter_config.json")
_TOKENIZER = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    "tokenizer_config.json",
)
_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_RECURRENT = ("vocabulary.json", "spm.model", "pooled.sqlite", EMBEDDINGS_FOLDER)
RESERVED = (
    *(RECORD, LOG, REPORT, checkpoints.FOLDER, "config.json", "generation_config.json"),
    *("model.safetensors", "model.safetensors.index.json", "adapter_config.json", *_TOKENIZER),
)
"""What every run writes, or transformers would take for part of its model."""
LORA_FILES = tuple(f"{ADAPTER_FOLDER}/{name}" for name in _ADAPTER)


def _start(path: Path, size: int = 4096) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError:
        return b""


def _json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def holds_a_run(folder: Path) -> bool:
    """Even one whose record is damaged."""
    return b'"made_by": "snugfit"' in _start(folder / RECORD) or _holds_a_checkpoint(folder)


def is_report(path: Path) -> bool:
    return b": snugfit report</title>" in _start(path)


def _holds_a_checkpoint(folder: Path) -> bool:
    return any(folder.glob(f"{checkpoints.FOLDER}/step-*/{checkpoints.STATE}"))


def earlier_files(folder: Path) -> list[Path]:
    """In an order to remove them in: what identifies others comes after them.

    The run's record comes first, so that a kill cannot leave it without its model.
    """
    is_run, config = holds_a_run(folder), _json(folder / "config.json")
    names = [RECORD] if is_run else []
    inside = folder.glob(f"{checkpoints.FOLDER}/*")
    if all(own.name.startswith(("step-", "draft", RECORD, ".")) for own in inside):
        names.append(checkpoints.FOLDER)
    if is_run or all(key in _start(folder / LOG, 300) for key in (b'"grad_norm"', b'"pieces"')):
        names.append(LOG)
    if is_report(folder / REPORT):
        names.append(REPORT)
    for place in ("", f"{ADAPTER_FOLDER}/"):
        if "peft_type" in _json(folder / place / "adapter_config.json"):
            names += [place + name for name in ("adapter_model.bin", *_ADAPTER)]
    names += _tokenizer_files(folder)
    # A run writes its fixed files before its config.
    recurrent = config.get("made_by") == "snugfit" or (is_run and not config)
    stock = "model_type" in config and not {"architectures", "transformers_version"}.isdisjoint(
        config
    )
    if recurrent:
        names += _recurrent_files(folder, config)
    if recurrent or stock:
        for weights in _WEIGHTS:
            shards = _json(folder / f"{weights}.index.json").get("weight_map") or {}
            names += [name for name in shards.values() if Path(name).name == name]
            names += [weights, f"{weights}.index.json"]
        names += ["generation_config.json", "config.json"]
    return [folder / name for name in dict.fromkeys(names) if (folder / name).exists()]


def _recurrent_files(folder: Path, config: dict[str, Any]) -> list[str]:
    words, splitter, pool, embeddings = _RECURRENT
    names = [embeddings] + [pool] * bool(config.get("pool", not config))
    if {"opening", "words"} <= _json(folder / words).keys():
        names += [splitter] * (config.get("family") != "char-lstm") + [words]
    return names


def _tokenizer_files(folder: Path) -> list[str]:
    settings = _json(folder / "tokenizer_config.json")
    if settings.keys().isdisjoint(("tokenizer_class", "model_max_length", "do_lower_case")):
        return []
    # Beside tokenizer.json, a vocabulary file is the tokenizer's only if it says the same.
    known = (_json(folder / "tokenizer.json").get("model") or {}).get("vocab")
    names = [*_SENTENCEPIECE, "bpe.codes"]
    if (listed := folder / "vocab.txt").is_file():
        lines = listed.read_text(encoding="utf-8", errors="replace").split("\n")
        names += [listed.name] * (known is None or list(known) == [own for own in lines if own])
    if (folder / "vocab.json").is_file() and known in (None, _json(folder / "vocab.json")):
        names += ["merges.txt", "vocab.json"]
    return [*names, *_TOKENIZER]
