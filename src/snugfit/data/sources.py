"""From what the user named to tables: files, their formats, or objects in memory."""

import glob
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.data.formats.delimited import read_delimited
from snugfit.data.formats.jsons import read_json_lines
from snugfit.data.table import Table
from snugfit.data.text import TextFile
from snugfit.errors import InputError, did_you_mean
from snugfit.options import ReadOptions


def paths_in(data: Any, *, strings_are_texts: bool = False) -> list[Path] | None:
    """The files that `data` names, or None if it holds rows itself."""
    names = data if isinstance(data, list | tuple) and data else [data]
    kinds = os.PathLike if strings_are_texts and names is data else str | os.PathLike
    if not all(isinstance(name, kinds) for name in names):
        return None
    return [path for name in names for path in _expand(Path(name).expanduser())]


def _expand(path: Path) -> list[Path]:
    # Unlike Path's methods, these answer for a name that is too long to be a file's.
    if os.path.exists(path):  # noqa: PTH110
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a pipe or a device. Save its content to a file first.")
        return [path]
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        return [Path(match) for match in matches]
    beside = glob.glob(glob.escape(str(path.parent)) + "/*")  # noqa: PTH207
    hint = did_you_mean(path.name, (Path(name).name for name in beside))
    raise InputError(f"There is no file {str(path)[:200]}.{hint}")


@dataclass
class Opened:
    table: Table
    file: TextFile | None = None


def open_file(path: Path, options: ReadOptions, expected: set[str]) -> Opened:
    file = TextFile(path, options.encoding)
    format = options.format or _find_format(file)
    if format == "jsonl":
        table = read_json_lines(file)
    else:
        table = read_delimited(file, expected, tabs_only=format == "tsv")
    table.details["encoding"] = file.encoding
    return Opened(table, file)


def _find_format(file: TextFile) -> str:
    suffix = Path(file.path.name.lower().removesuffix(".gz")).suffix
    return "jsonl" if suffix in (".jsonl", ".ndjson", ".json") else "csv"
