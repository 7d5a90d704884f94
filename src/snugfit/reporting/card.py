"""The README.md of a trained model's folder."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from snugfit.config.options import NEW_MODELS
from snugfit.reporting.summaries import effective_recipe, scores_beside
from snugfit.reporting.task_info import TaskInfo

_LIBRARIES = dict.fromkeys(("sentence-similarity", "text-ranking"), "sentence-transformers")
# What can start markup, a link, an emoji or a formula, or end a table's cell or line. An underscore
# inside a word cannot.
_MARKUP = re.compile(
    r"[\\`*\[\]<>&|~$#@{}\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"
    r"|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.",
    re.IGNORECASE,
)


def _as_text(value: Any) -> str:
    """With character references, since renderers disagree on a backslash before a table's bar."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", str(value))


def model_card(
    record: dict[str, Any], task: type[TaskInfo], shown: Callable[[Any], str] = _as_text
) -> str:
    """Every text of the user's goes through `shown`, or into the code as a Python literal."""
    base, rows, recipe = record["options"]["model"], record["rows"], record["recipe"]
    title, pipeline, call = task.title, task.pipeline, task.pipeline_arguments
    if rows.get("answers"):
        call = '[{{"role": "user", "content": "some question"}}]'
    labels = f" with {rows['labels']:,} labels" if rows["labels"] else ""
    # Cards get published, so do not reveal a local path.
    local = Path(base).is_absolute()
    recurrent = record["family"] in NEW_MODELS
    usage = [
        *("from transformers import pipeline", ""),
        f'model = pipeline("{pipeline}", model="path/to/this/folder")',
        "model(" + call.format(length=f"max_length={recipe['max_length']}") + ")",
    ]
    if task.usage:
        prefix = repr(recipe["prefix"]) + " + " if recipe.get("prefix") else ""
        usage = [task.usage.format(**recipe | {"prefix": prefix})]
    library = _LIBRARIES.get(pipeline, "transformers")
    # A pipeline knows no recurrent model, nor how many labels an adapter's head has.
    if recurrent or record["options"].get("no_merge"):
        library = "snugfit" if recurrent else "peft"
        usage = ["import snugfit", "", 'snugfit.load("path/to/this/folder").predict("new.csv")']
    origin = "trained as a new" if base in NEW_MODELS else "fine-tuned from"
    metadata = ModelCardData(
        base_model=None if local or recurrent else base,
        library_name=library,
        pipeline_tag=pipeline,
        tags=["snugfit"],
    )
    lines = [
        *("---", metadata.to_yaml(), "---", ""),
        f"# A {title} {origin} {shown(Path(base).name if local else base)}",
        "",
        f"Trained with snugfit on {rows['train']:,} rows{labels}, for {record['step']:,} steps.",
        *_about_teacher(record, shown),
        *("", "```python", *usage, "```"),
    ]
    if record["scores"]:
        beside = scores_beside(record)
        lines += ["", f"## Scores on {rows['valid']:,} validation rows"]
        lines += ["", first_stage] if (first_stage := rows.get("first_stage")) else []
        lines += _table(record["scores"], beside, shown)
        lines += ["", "The baseline is a guess that ignores the text."] * ("baseline" in beside)
    if temperature := record.get("temperature"):
        lines += ["", f"The head was calibrated with a temperature of {temperature:.3g}."]
    if advice := record.get("advice"):
        lines += ["", shown(advice)]
    lines += ["", "## Recipe", *_table(effective_recipe(record, task), {}, shown)]
    return "\n".join([*lines, ""])


def _about_teacher(record: dict[str, Any], shown: Callable[[Any], str]) -> list[str]:
    if not (teacher := record["recipe"].get("teacher")):
        return []
    name = Path(teacher).name if Path(teacher).is_absolute() else teacher
    lines = [f"The rows were model-labelled by {shown(name)}, its teacher."]
    if "agreement" in record["scores"]:
        lines.append("The scores measure agreement with that teacher, and not with true labels.")
    return lines


def _table(
    values: dict[str, Any], beside: dict[str, dict[str, Any]], shown: Callable[[Any], str]
) -> list[str]:
    def cell(value: Any) -> str:
        return "" if value is None else shown(f"{value:.4g}" if isinstance(value, float) else value)

    rows = [["name", "value", *beside], ["---"] * (2 + len(beside))]
    for name, value in values.items():
        if value is not None:
            rows.append([*map(cell, (name, value, *(each.get(name) for each in beside.values())))])
    return ["", *(f"| {' | '.join(row)} |" for row in rows)]
