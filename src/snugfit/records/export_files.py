"""The files of an exported folder, and reading its description."""

from pathlib import Path
from typing import Any

from snugfit.config.options import TASK_OPTIONS
from snugfit.errors import InputError
from snugfit.records.run_files import Record, holds_a_run
from snugfit.system.disk import read_json

GRAPH, DESCRIPTION = "model.onnx", "snugfit-export.json"
# Version 2 added `padding` and `similarity`. Version 3 added `run`, and an embedding model's
# `normalize`, `query_length` and `document_length`.
EXPORT_VERSION = 3
_NEEDED_KEYS = {"format_version", "int8", "outputs", "max_length", "threshold"}


def holds_an_export(folder: Path) -> bool:
    """Not if `train --overwrite` has since put a run's config and tokenizer beside the graph."""
    return (folder / DESCRIPTION).is_file() and not holds_a_run(folder)


def graph_files(folder: Path) -> list[Path]:
    """A large graph keeps its weights in a file beside it."""
    return list(folder.glob(f"{GRAPH}*"))


def read_description(folder: Path) -> dict[str, Any]:
    about = read_json(folder / DESCRIPTION)
    if about.get("format_version", 0) > EXPORT_VERSION:
        raise InputError(f"{folder} was written by a newer snugfit. Upgrade snugfit to open it.")
    if not (about.keys() >= _NEEDED_KEYS and (folder / GRAPH).is_file()):
        raise InputError(
            f"The export in {folder} is unfinished or damaged: it needs {GRAPH} and a whole "
            f"{DESCRIPTION}. Export the model again."
        )
    return about


def run_to_store(kind: str, recipe: dict[str, Any], record: Record | None) -> Record:
    """The parts of run.json that `predict` and `evaluate` read. None of them is a path."""
    source = record["rows"]["sources"][0] if record else {}
    columns = {name: source[name] for name in ("columns", "width", "ignored") if name in source}
    return {
        "kind": kind,
        "recipe": {name: recipe[name] for name in ("max_length", "long", *TASK_OPTIONS)},
        "options": {"label_separator": record and record["options"].get("label_separator")},
        "rows": {"sources": [columns]},
    }
