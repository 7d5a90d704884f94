"""A dataset with one folder per class and one text file per row."""

import os
from collections.abc import Iterator
from pathlib import Path

from snugfit.data import limits
from snugfit.data.table import Cells, Table, Unreadable
from snugfit.data.text import TextFile
from snugfit.errors import InputError, listing

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}


def visible_names(folder: Path) -> list[str]:
    names = os.listdir(folder)  # noqa: PTH208
    return sorted(n for n in names if n[0] != "." and n.lower() not in _SYSTEM_FILES)


def read_folder(folder: Path, encoding: str | None, *, keep_line_ends: bool) -> Table:
    """`keep_line_ends` is for a model whose answers are offsets into the user's own text."""
    names = list(_files_below(folder, depth=0))
    if nested := sorted({name.split("/")[0] for name in names if name.count("/") > 1}):
        raise InputError(
            f"There are folders inside {listing(nested)}. Name the folder that holds a folder of "
            "text files for each class."
        )
    records = enumerate(_read(folder, name, encoding, keep_line_ends) for name in names)
    columns = ["text", "label", "file"]
    return Table("folder", columns, records, unit="file", names=names, roles={"place": 2})


def _files_below(folder: Path, depth: int) -> Iterator[str]:
    for name in visible_names(folder):
        if depth < 2 and (folder / name).is_dir():
            yield from (f"{name}/{inner}" for inner in _files_below(folder / name, depth + 1))
        else:
            yield name


def _read(
    folder: Path, name: str, encoding: str | None, keep_line_ends: bool
) -> Cells | Unreadable:
    parts, size = [], 0
    try:
        for part in TextFile(folder / name, encoding).parts(2**16):
            parts.append(part)
            if (size := size + len(part)) > limits.CELL_CHARACTERS:
                break
    except (InputError, OSError, EOFError):
        return Unreadable("is not a text file, or needs an --encoding")
    text = "".join(parts) if keep_line_ends else "".join(parts).replace("\r\n", "\n")
    return [text.removesuffix("\n"), name.rpartition("/")[0], name]
