"""Predictions as a tidy DataFrame: a line for each observation, and a column for each variable."""

import importlib.util
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from snugfit.errors import InputError, listing
from snugfit.records.results import Prediction
from snugfit.reporting.predictions import Columns, kept_name

_SPAN_KEYS = ("label", "text", "start", "end", "score")
# A line that lacks one would otherwise turn the others into floats or objects.
_NULLABLE = {"start": "Int64", "end": "Int64", "position": "Int64", "predicted": "boolean"}


def data_frame(lines: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> Any:
    if not importlib.util.find_spec("pandas"):
        raise InputError("to_frame needs pandas: pip install pandas")
    import pandas

    rows = list(lines)
    frame = pandas.DataFrame(rows, columns=list(columns))
    for name in frame.select_dtypes(float):
        # pandas turns whole numbers into floats where one is missing, which rounds a long id.
        values = [row.get(name) for row in rows]
        if pandas.api.types.infer_dtype(pandas.Series(values, dtype=object)) == "integer":
            frame[name] = pandas.array(values)
    return frame


class Predictions(list[Prediction]):
    """A list with the answer for each input row, in order."""

    def __init__(self, answers: Iterable[Prediction], columns: Columns) -> None:
        super().__init__(answers)
        self._columns = columns

    def to_frame(self, per: str | None = None) -> Any:
        """A pandas DataFrame with a line `per` "row", "label", "span" or "word".

        By default that is a span for a tagger, a label where rows have several, a word for a masked
        language model, and otherwise a row. The column `row` is the answer's place in this list.
        """
        units = self._units()
        if (per := per or next(iter(units))) not in units:
            raise InputError(f"For these predictions, per takes {listing(units)}, not {per!r}.")
        names, keep = units[per], self._columns.keep
        kept = {name: kept_name(name, ["row", *names], keep) for name in keep}
        lines = (
            {"row": number, "skipped": answer.skipped}
            | {kept[name]: answer.kept.get(name) for name in keep}
            | line
            for number, answer in enumerate(self)
            for line in ([{}] if answer.skipped else self._lines(answer, per))
        )
        frame = data_frame(lines, ["row", *kept.values(), *names, "skipped"])
        return frame.astype({name: _NULLABLE[name] for name in names if name in _NULLABLE})

    def _units(self) -> dict[str, list[str]]:
        """The columns for each value of `per` that applies. The default comes first."""
        keys, labels, _ = self._columns
        width = max((len(answer.embedding or ()) for answer in self), default=0)
        spread: dict[str, Iterable[Any]] = {"scores": labels, "embedding": range(width)}
        row = [
            name
            for key in keys
            for name in ([f"{key}.{part}" for part in spread[key]] if key in spread else [key])
        ]
        if "spans" in keys:
            return {"span": [*_SPAN_KEYS], "word": ["position", "word", "tag"], "row": row}
        if "words" in keys:
            return {"word": ["position", "word", "completion", "score"], "row": row}
        by_label = {"label": ["label", "score", "predicted"]} if "scores" in keys else {}
        return by_label | {"row": row} if "labels" in keys else {"row": row} | by_label

    def _lines(self, answer: Prediction, per: str) -> Iterator[dict[str, Any]]:
        if per == "span":
            yield from answer.spans or ()
        elif per == "word":
            whole = {"completion": answer.completion, "score": answer.score}
            for n, word in enumerate(answer.words or ()):
                yield {"position": n, "word": word} | (
                    {"tag": answer.tags[n]} if answer.tags else whole
                )
        elif per == "label":
            chosen = [answer.label] if answer.labels is None else answer.labels
            for label, score in (answer.scores or {}).items():
                yield {"label": label, "score": score, "predicted": label in chosen}
        else:
            line = {key: getattr(answer, key) for key in self._columns.keys}
            line |= {f"scores.{label}": score for label, score in (answer.scores or {}).items()}
            yield line | {f"embedding.{n}": x for n, x in enumerate(answer.embedding or ())}
