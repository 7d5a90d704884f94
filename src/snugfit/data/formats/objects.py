"""In-memory data: a DataFrame, a Dataset, a dict of columns or any iterable."""

from collections.abc import Iterable, Mapping, Sized
from itertools import count
from typing import Any

from snugfit.data.messages import is_turn
from snugfit.data.schema import Target
from snugfit.data.table import Table, Unreadable, table_of_objects
from snugfit.errors import InputError


def read_objects(data: Any, target: Target | None) -> Table:
    if target is Target.ANSWER and isinstance(data, list) and data and all(map(is_turn, data)):
        # A single chat, which a transformers pipeline also accepts.
        data = [data]
    if hasattr(data, "itertuples"):
        return _read_frame(data)
    if isinstance(data, Mapping) and data.keys() == {"version", "data"}:
        # SQuAD's file, after json.load.
        data = data["data"]
    if isinstance(data, Mapping):
        data = _rows_of_columns(data)
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise InputError(
            f"Cannot read a {type(data).__name__}. Give a path, a DataFrame, a Dataset or records."
        )
    # None would mean a blank line. Use NaN, so that the item is still an (empty) row.
    items = (float("nan") if item is None else item for item in data)
    if target is Target.TAGS:
        items = ({"words": item} if _is_sentence(item) else item for item in items)
    table = table_of_objects("records", enumerate(items, start=1), unit="row")
    describe = getattr(getattr(data, "features", None), "to_dict", dict)
    return with_class_names(table, describe())


def _is_sentence(item: Any) -> bool:
    """Whether this is a list of words. A tuple of strings is a row of columns instead."""
    return isinstance(item, list) and all(isinstance(w, str) and " " not in w for w in item)


def with_class_names(table: Table, features: dict[str, Any]) -> Table:
    """Replace the ids in a Hugging Face ClassLabel column with names, and -1 with None."""
    table.from_arrow = bool(features) or table.format == "parquet"
    names = {}
    for column, name in enumerate(table.columns):
        feature = features.get(name)
        feature = feature.get("feature", feature) if isinstance(feature, dict) else None
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            names[column] = dict(enumerate(feature["names"]))

    def named(column: int, cell: Any) -> Any:
        if column not in names:
            return cell
        name_of = names[column].get
        return [*map(name_of, cell)] if isinstance(cell, list) else name_of(cell)

    if names:
        table.records = (
            (number, cells if isinstance(cells, Unreadable) else [*map(named, count(), cells)])
            for number, cells in table.records
        )
    return table


def _read_frame(frame: Any) -> Table:
    def rows() -> Iterable[Any]:
        for start in range(0, len(frame), 4096):
            part = frame.iloc[start : start + 4096].astype(object)
            yield from part.where(part.notna(), None).itertuples(index=False, name=None)

    columns = [str(name) for name in frame.columns]
    return Table("DataFrame", columns, enumerate(rows(), start=1), unit="row")


def _rows_of_columns(columns: Mapping[Any, Any]) -> Iterable[dict[Any, Any]]:
    lengths = {
        len(column) if isinstance(column, Sized) and not isinstance(column, str) else -1
        for column in columns.values()
    }
    if len(lengths) > 1 or -1 in lengths:
        raise InputError(
            "A dict must hold columns of equal length. For a single row, or one split of a "
            'data set, give [row] or data["train"].'
        )
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
