"""Parquet, a few rows at a time."""

import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from snugfit.data import limits
from snugfit.data.formats.objects import with_class_names
from snugfit.data.table import Record, Table
from snugfit.errors import InputError

_BATCH_BYTES = 2**20


def read_parquet(path: Path) -> Table:
    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=_BATCH_BYTES, pre_buffer=False)
        about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    except (pyarrow.ArrowException, ValueError) as error:
        raise InputError(f"It is not a valid Parquet file: {error}") from error
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    row_bytes = max((g.total_byte_size // g.num_rows for g in groups if g.num_rows), default=0)
    if row_bytes > limits.PARQUET_BYTES_A_ROW:
        raise limits.exceeded("A row", limits.PARQUET_BYTES_A_ROW, "bytes")
    limits.check_width(len(file.schema_arrow.names))

    def records() -> Iterator[Record]:
        number = 0
        size = min(256, max(1, _BATCH_BYTES // max(row_bytes, 1)))
        try:
            with file:
                for batch in file.iter_batches(size, use_threads=False):
                    for cells in zip(*(c.to_pylist() for c in batch.columns), strict=True):
                        yield (number := number + 1), cells
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise InputError(f"It is damaged after row {number}: {error}") from error

    table = Table("parquet", file.schema_arrow.names, records(), unit="row")
    return with_class_names(table, about.get("info", {}).get("features", {}))
