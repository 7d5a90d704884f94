"""JSON Lines."""

import json
from typing import Any

from snugfit.data.table import Table, Unreadable, table_of_objects
from snugfit.data.text import TextFile


def read_json_lines(file: TextFile) -> Table:
    return table_of_objects("jsonl", ((number, _parse(line)) for number, line in file.lines()))


def _parse(line: str) -> Any:
    if not line.strip():
        return None
    try:
        return json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return Unreadable("is not valid JSON")
