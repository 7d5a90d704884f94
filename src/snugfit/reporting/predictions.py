"""Predictions as JSON Lines or CSV."""

import csv
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import IO, Any

from snugfit.results import Prediction

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_WORDS_AT_ONCE = 5000
# Some readers end a line at these, and no encoding can write half a surrogate pair.
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


def _kept_name(column: str, keys: Sequence[str]) -> str:
    """`--keep label` must not replace the predicted label."""
    clashes = column in (*keys, "skipped") or column.startswith("scores.")
    return f"input_{column}" if clashes else column


def _kept(prediction: Prediction) -> dict[str, Any]:
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in prediction.kept.items()
    }


def write_json_lines(predictions: Iterable[Prediction], file: IO[str], keys: Sequence[str]) -> None:
    for prediction in predictions:
        line = {_kept_name(name, keys): value for name, value in _kept(prediction).items()}
        line |= {key: getattr(prediction, key) for key in keys}
        if prediction.skipped is not None:
            line["skipped"] = prediction.skipped
        # A long row's answer is written in parts, and never held as one string.
        long = len(prediction.words or ()) > _WORDS_AT_ONCE
        for part in _ENCODER.iterencode(line) if long else [_ENCODER.encode(line)]:
            file.write(_UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", part))
        file.write("\n")


def write_csv(
    predictions: Iterable[Prediction],
    file: IO[str],
    keys: Sequence[str],
    labels: Sequence[str],
    keep: Sequence[str],
) -> None:
    """Each label's score gets a column, and a list is written as JSON."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    plain, scored = [key for key in keys if key != "scores"], labels if "scores" in keys else ()
    names = [*(_kept_name(name, keys) for name in keep), *plain]
    writer.writerow(map(_as_text, [*names, *(f"scores.{label}" for label in scored), "skipped"]))
    for p in predictions:
        answers = (getattr(p, key) for key in plain)
        cells = [
            *map(_kept(p).get, keep),
            *(json.dumps(a, ensure_ascii=False) if isinstance(a, list) else a for a in answers),
            *map((p.scores or {}).get, scored),
        ]
        writer.writerow(map(_as_text, [*cells, p.skipped]))


def _as_text(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    if cell is None or isinstance(cell, int | float):
        return cell
    text = str(cell)
    risky = re.match(r"\s*[-=+@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]", text)
    return "'" + text if risky and not re.fullmatch(r"[-+]\d+(\.\d+)?", text) else text
