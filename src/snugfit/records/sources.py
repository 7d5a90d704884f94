"""The record of how each data file was read, as `check` and run.json hold it."""

from collections.abc import Iterable, Mapping
from typing import Any


def unused_names(sources: Iterable[Mapping[str, Any]]) -> list[str]:
    """The columns and nested keys that nothing reads, in any of these files."""
    return list(dict.fromkeys(name for source in sources for name in source.get("unused", ())))
