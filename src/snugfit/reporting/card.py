"""The README.md of a trained model's folder."""

from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from snugfit.config.options import NEW_MODELS
from snugfit.reporting.summaries import effective_recipe
from snugfit.reporting.task_info import TaskInfo

_LIBRARIES = {"sentence-similarity": "sentence-transformers"}


def model_card(record: dict[str, Any], task: type[TaskInfo]) -> str:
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
        usage = ["import snugfit", "", 'snugfit.load("path/to/this/folder").predict(["some text"])']
    origin = "trained as a new" if base in NEW_MODELS else "fine-tuned from"
    metadata = ModelCardData(
        base_model=None if local or recurrent else base,
        library_name=library,
        pipeline_tag=pipeline,
        tags=["snugfit"],
    )
    lines = [
        *("---", metadata.to_yaml(), "---", ""),
        f"# A {title} {origin} {Path(base).name if local else base}",
        "",
        f"Trained with snugfit on {rows['train']:,} rows{labels}, for {record['step']:,} steps.",
        *("", "```python", *usage, "```"),
    ]
    if record["scores"]:
        lines += ["", f"## Scores on {rows['valid']:,} validation rows", *_table(record["scores"])]
    return "\n".join([*lines, "", "## Recipe", *_table(effective_recipe(record, task)), ""])


def _table(values: dict[str, Any]) -> list[str]:
    shown = {k: f"{v:.4g}" if isinstance(v, float) else v for k, v in values.items()}
    rows = (f"| {name} | {value} |" for name, value in shown.items() if value is not None)
    return ["", "| name | value |", "| --- | --- |", *rows]
