"""The README.md of a trained model's folder."""

from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData


def model_card(record: dict[str, Any]) -> str:
    base, rows, recipe = record["options"]["model"], record["rows"], record["recipe"]
    # A card gets published, and a local path is nobody else's business.
    local = Path(base).is_absolute()
    metadata = ModelCardData(
        base_model=None if local else base,
        library_name="transformers",
        pipeline_tag="text-classification",
        tags=["snugfit"],
    )
    lines = [
        *("---", metadata.to_yaml(), "---", ""),
        f"# A classifier fine-tuned from {Path(base).name if local else base}",
        "",
        f"Trained with snugfit on {rows['train']:,} rows with {rows['labels']:,} labels, "
        f"for {record['step']:,} steps.",
        *("", "```python", "from transformers import pipeline", ""),
        'classify = pipeline("text-classification", model="path/to/this/folder")',
        f'classify("some text", truncation=True, max_length={recipe["max_length"]})',
        "```",
    ]
    if record["scores"]:
        lines += ["", f"## Scores on {rows['valid']:,} validation rows", *_table(record["scores"])]
    return "\n".join([*lines, "", "## Recipe", *_table(recipe), ""])


def _table(values: dict[str, Any]) -> list[str]:
    shown = {
        k: f"{v:.4g}" if isinstance(v, float) else v for k, v in values.items() if v is not None
    }
    return ["", "| name | value |", "| --- | --- |", *(f"| {k} | {v} |" for k, v in shown.items())]
