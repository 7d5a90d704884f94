"""Predictions as JSON Lines or CSV."""

import csv
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import IO, Any

from snugfit.results import Prediction

_OWN_KEYS = ("label", "score", "scores", "skipped")


def _kept_name(column: str) -> str:
    """`--keep label` must not replace the predicted label."""
    clashes = column in _OWN_KEYS or column.startswith("scores.")
    return f"input_{column}" if clashes else column


def _kept(prediction: Prediction) -> dict[str, Any]:
    return {
        _kept_name(name): None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in prediction.kept.items()
    }


def write_json_lines(predictions: Iterable[Prediction], file: IO[str]) -> None:
    for prediction in predictions:
        line = _kept(prediction) | {key: getattr(prediction, key) for key in _OWN_KEYS}
        if prediction.skipped is None:
            del line["skipped"]
        text = json.dumps(line, ensure_ascii=False, default=str)
        # Some readers end a line at these, and no encoding can write half a surrogate pair.
        escaped = re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda m: f"\\u{ord(m[0]):04x}", text)
        file.write(escaped + "\n")


def write_csv(
    predictions: Iterable[Prediction], file: IO[str], labels: Sequence[str], keep: Sequence[str]
) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    scores = [f"scores.{label}" for label in labels]
    writer.writerow(map(_as_text, [*map(_kept_name, keep), "label", "score", *scores, "skipped"]))
    for p in predictions:
        kept = _kept(p)
        shares = [(p.scores or {}).get(label) for label in labels]
        cells = [*(kept.get(_kept_name(name)) for name in keep), p.label, p.score, *shares]
        writer.writerow(map(_as_text, [*cells, p.skipped]))


def _as_text(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    if cell is None or isinstance(cell, int | float):
        return cell
    text = str(cell)
    risky = re.match(r"\s*[-=+@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]", text)
    return "'" + text if risky and not re.fullmatch(r"[-+]\d+(\.\d+)?", text) else text
