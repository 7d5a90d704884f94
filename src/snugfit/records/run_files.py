"""The names of the files in a run's folder, and reading the run's record."""

import json
from pathlib import Path
from typing import Any

from snugfit.config.recipe import Recipe
from snugfit.errors import InputError
from snugfit.system.disk import read_json

RECORD, LOG, REPORT = "run.json", "metrics.jsonl", "report.html"
FOLDS, OUT_OF_FOLD = "folds.json", "out_of_fold.jsonl"
CARDS = ("README.md", "MODEL_CARD.md")
ADAPTER_FOLDER = "adapter"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
ADAPTER_MODEL_CONFIG = "adapted_model_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_MODEL_CONFIG)
SENTENCE_FILES = (
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    "1_Pooling/config.json",
)
DENSE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "chat_template.json",
)
VOCABULARY, SENTENCEPIECE = "vocabulary.json", "spm.model"
EMBEDDINGS_FOLDER, POOLED_VECTORS = "snugfit-embeddings", "pooled.sqlite"
CHECKPOINT_FOLDER = "snugfit-checkpoint"
CHECKPOINT_STATE, OPTIMIZER_STATE = "state.json", "moments.bin"
CARRIED_STATE, REFERENCE_OUTPUTS = "carried.safetensors", "reference.npz"
MINED_NEGATIVES, MINING_VECTORS = "negatives.npz", "negatives.vectors"

# Each version only adds keys: 2 those of tasks other than classifying, 3 more of `plan`, `rows`
# and `recipe`, and 4 those of grouped splits, `scores_before`, `baseline` and `model_files`.
RECORD_VERSION = 4
# Of folds.json. Version 2 added `scores_before`, and keeps related rows in one fold.
FOLDS_VERSION = 2
_NEEDED_KEYS = {"format_version", "finished", "task", "data", "options", "recipe", "plan", "rows"}

Record = dict[str, Any]


def dense_folder(number: int) -> str:
    """Of an embedding model's Dense modules, counted from 0. They follow two other modules."""
    return f"{number + 2}_Dense"


def _record_in(folder: Path) -> Record | None:
    try:
        record = json.loads((folder / RECORD).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return None
    if not isinstance(record, dict) or record.get("made_by") != "snugfit":
        return None
    if record.get("format_version", 0) > RECORD_VERSION:
        raise InputError(f"{folder} was written by a newer snugfit. Upgrade snugfit to open it.")
    return {"kind": record["task"]} | record if record.keys() >= _NEEDED_KEYS else None


def read_record(folder: Path) -> Record | None:
    """The folder's run.json if it is ours and undamaged, or else the copy with the checkpoint."""
    return _record_in(folder) or _record_in(folder / CHECKPOINT_FOLDER)


def read_folds(folder: Path, *, even_if_older: bool = False) -> Record | None:
    """The folder's folds.json, if it holds a cross-validation."""
    summary = read_json(folder / FOLDS)
    if summary.get("made_by") != "snugfit":
        return None
    if summary["format_version"] > FOLDS_VERSION:
        raise InputError(f"{folder} was written by a newer snugfit. Upgrade snugfit to open it.")
    # Earlier releases could leave both a run and folds in a folder. The later one is meant.
    has_both = not even_if_older and (folder / RECORD).exists() and holds_a_run(folder)
    if has_both and (folder / RECORD).stat().st_mtime > (folder / FOLDS).stat().st_mtime:
        return None
    return summary


def stored_recipe(record: Record) -> Recipe:
    # Before version 4 every split was by row, and a run must go on with the split that it had.
    stored = {"split_by_row": True} | record["recipe"]
    return Recipe(**stored | {name: tuple(v) for name, v in stored.items() if isinstance(v, list)})


def start_of(path: Path, size: int = 4096) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError:
        return b""


def holds_a_run(folder: Path) -> bool:
    """Even one whose record is damaged."""
    has_checkpoint = any(folder.glob(f"{CHECKPOINT_FOLDER}/step-*/{CHECKPOINT_STATE}"))
    return has_checkpoint or b'"made_by": "snugfit"' in start_of(folder / RECORD)


def record_warning(folder: Path) -> str | None:
    if _record_in(folder) or not holds_a_run(folder):
        return None
    if read_record(folder):
        return f"{folder / RECORD} is damaged or missing, so its copy in the checkpoint is used."
    return (
        f"{folder / RECORD} is damaged or missing, so the run's options, such as --max-length, "
        "are not known."
    )
