"""Data that Python hands over: a DataFrame, a Dataset, a dict of columns or any iterable."""

from collections.abc import Iterable, Mapping
from typing import Any

from snugfit.data.table import Table, table_of_objects
from snugfit.errors import InputError


def read_objects(data: Any) -> Table:
    if hasattr(data, "itertuples"):
        return _read_frame(data)
    if isinstance(data, Mapping):
        data = _rows_of_columns(data)
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise InputError(
            f"Cannot read a {type(data).__name__}. Give a path, a DataFrame, a Dataset or records."
        )
    # A missing item is a row with nothing in it, not a blank line.
    items = (float("nan") if item is None else item for item in data)
    return table_of_objects("records", enumerate(items, start=1), unit="row")


def _read_frame(frame: Any) -> Table:
    def rows() -> Iterable[Any]:
        for start in range(0, len(frame), 4096):
            part = frame.iloc[start : start + 4096].astype(object)
            yield from part.where(part.notna(), None).itertuples(index=False, name=None)

    columns = [str(name) for name in frame.columns]
    return Table("DataFrame", columns, enumerate(rows(), start=1), unit="row")


def _rows_of_columns(columns: Mapping[Any, Any]) -> Iterable[dict[Any, Any]]:
    lengths = {len(c) if hasattr(c, "__len__") and not isinstance(c, str) else -1
               for c in columns.values()}  # fmt: skip
    if len(lengths) > 1 or -1 in lengths:
        raise InputError(
            "A dict must hold columns of one length. For a single row, or one split of a "
            'data set, give [row] or data["train"].'
        )
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
