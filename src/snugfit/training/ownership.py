"""Which files in `--out` belong to an earlier run or model. Each is known by its content.

A name alone proves nothing: users keep their own config.json, vocab.txt and report.html.
"""

import re
from pathlib import Path
from typing import Any

from snugfit.records import run_files
from snugfit.records.run_files import (
    ADAPTER_FOLDER,
    CHECKPOINT_FOLDER,
    FOLDS,
    LOG,
    MINED_NEGATIVES,
    MINING_VECTORS,
    OUT_OF_FOLD,
    RECORD,
    REFERENCE_OUTPUTS,
    REPORT,
    holds_a_run,
    start_of,
)
from snugfit.system.disk import read_json

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER = ("generation_config.json", *reversed(run_files.ADAPTER_FILES))
_TOKENIZER = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("chat_template.json", "tokenizer_config.json"),
)
_SENTENCEPIECE = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("source.spm", "target.spm"),
)
_TEMPLATES = "additional_chat_templates"
RESERVED = (
    *(RECORD, LOG, REPORT, CHECKPOINT_FOLDER, "config.json", "generation_config.json"),
    *("model.safetensors", "model.safetensors.index.json", "adapter_config.json", *_TOKENIZER),
)
"""What every run writes, or transformers would take for part of its model."""
LORA_FILES = (*_ADAPTER, *(f"{ADAPTER_FOLDER}/{name}" for name in _ADAPTER))


def is_report(path: Path) -> bool:
    return b": snugfit report</title>" in start_of(path)


def holds_folds(folder: Path) -> bool:
    return b'"made_by": "snugfit"' in start_of(folder / FOLDS)


def fold_folders(folder: Path) -> list[Path]:
    return [path for path in folder.glob("fold-*") if path.name[5:].isdecimal() and path.is_dir()]


def earlier_files(folder: Path) -> list[Path]:
    """In an order to remove them in: what identifies others comes after them.

    The run's record comes first, so that a kill cannot leave it without its model.
    """
    is_run, config = holds_a_run(folder), read_json(folder / "config.json")
    names = [RECORD] if is_run else []
    inside = folder.glob(f"{CHECKPOINT_FOLDER}/*")
    ours = "step-", "draft", ".", RECORD, REFERENCE_OUTPUTS, MINED_NEGATIVES, MINING_VECTORS
    if all(path.name.startswith(ours) for path in inside):
        names.append(CHECKPOINT_FOLDER)
    if is_run or all(key in start_of(folder / LOG, 300) for key in (b'"grad_norm"', b'"pieces"')):
        names.append(LOG)
    if is_report(folder / REPORT):
        names.append(REPORT)
    for place in ("", f"{ADAPTER_FOLDER}/"):
        if "peft_type" in read_json(folder / place / "adapter_config.json"):
            names += [place + name for name in ("adapter_model.bin", *_ADAPTER)]
    if b'"sentence_transformers.' in start_of(folder / run_files.SENTENCE_FILES[0]):
        names += [*_dense_files(folder), *reversed(run_files.SENTENCE_FILES)]
    names += [name for name in run_files.PROCESSOR_FILES if _is_of_a_processor(folder / name)]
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
            shards = read_json(folder / f"{weights}.index.json").get("weight_map") or {}
            names += [name for name in shards.values() if Path(name).name == name]
            names += [weights, f"{weights}.index.json"]
        names += ["generation_config.json", "config.json"]
    if holds_folds(folder) or re.match(rb'{"row": \d+, "fold": ', start_of(folder / OUT_OF_FOLD)):
        names.append(OUT_OF_FOLD)
    names += [FOLDS] * holds_folds(folder)
    return [folder / name for name in dict.fromkeys(names) if (folder / name).exists()]


def _is_of_a_processor(file: Path) -> bool:
    endings = "processor_class", "processor_type", "extractor_type", "chat_template"
    return any(key.endswith(endings) for key in read_json(file))


def _dense_files(folder: Path) -> list[str]:
    listed = start_of(folder / run_files.SENTENCE_FILES[0], 2**16).decode(errors="replace")
    places = re.findall(r'"path":\s*"(\d+_Dense)"', listed)
    return [f"{p}/{name}" for p in places for name in (*run_files.DENSE_WEIGHTS, "config.json")]


def _recurrent_files(folder: Path, config: dict[str, Any]) -> list[str]:
    names = [run_files.EMBEDDINGS_FOLDER]
    if config.get("pool", not config):
        names.append(run_files.POOLED_VECTORS)
    if {"opening", "words"} <= read_json(folder / run_files.VOCABULARY).keys():
        names += [run_files.SENTENCEPIECE] * (config.get("family") != "char-lstm")
        names.append(run_files.VOCABULARY)
    return names


def _tokenizer_files(folder: Path) -> list[str]:
    settings = read_json(folder / "tokenizer_config.json")
    if settings.keys().isdisjoint(("tokenizer_class", "model_max_length", "do_lower_case")):
        return []
    tokenizer = read_json(folder / "tokenizer.json")
    known = (tokenizer.get("model") or {}).get("vocab")
    added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}

    def agrees(ids: dict[str, Any]) -> bool:
        """Beside tokenizer.json, a vocabulary file is the tokenizer's only if it says the same."""
        if not isinstance(known, dict):
            return known is None
        return bool(ids) and all(n in (known.get(t), added.get(t)) for t, n in ids.items())

    names = [*_SENTENCEPIECE, "bpe.codes"]
    names += [f"{_TEMPLATES}/{file.name}" for file in folder.glob(f"{_TEMPLATES}/*.jinja")]
    if (listed := folder / "vocab.txt").is_file():
        lines = listed.read_text(encoding="utf-8", errors="replace").split("\n")
        names += [listed.name] * agrees({line: n for n, line in enumerate(lines) if line})
    if (folder / "vocab.json").is_file() and agrees(read_json(folder / "vocab.json")):
        names += ["merges.txt", "target_vocab.json", "vocab.json"]
    return [*names, *_TOKENIZER]
