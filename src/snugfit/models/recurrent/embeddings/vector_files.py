"""Reading word vectors, a word at a time: GloVe, word2vec, fastText text and gensim."""

import codecs
import gzip
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from snugfit.errors import InputError
from snugfit.models.recurrent.pickles import as_floats, read_pickle

Pairs = Iterator[tuple[bytes, np.ndarray]]
_LONGEST_LINE = 2**20
_FASTTEXT_MODEL = (793712314).to_bytes(4, "little")
_ROWS_AT_ONCE = 4096


def read_vectors(path: Path) -> Pairs:
    """Words stay the bytes that the file has."""
    file: Any = gzip.open(path) if path.suffix == ".gz" else path.open("rb")  # noqa: SIM115
    with file:
        start = file.peek(4)
        if start.startswith(_FASTTEXT_MODEL):
            raise InputError(f"{path} is a whole fastText model. Give its .vec file.")
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError(f"{path} is in UTF-16. Save it as UTF-8.")
        yield from _gensim(path) if start.startswith(b"\x80") else _listed(file, path)


def _listed(file: Any, path: Path) -> Pairs:
    first = file.readline(_LONGEST_LINE).removeprefix(codecs.BOM_UTF8)
    header = first.split()
    if len(header) != 2 or not all(map(bytes.isdigit, header)):
        yield from _text(file, path, [first], len(first.strip(b"\r\n").rstrip().split(b" ")) - 1)
        return
    count, width = map(int, header)
    second = file.readline(_LONGEST_LINE)
    file.seek(-len(second), 1)
    pairs = _text(file, path, [b""], width) if _parsed(second, width) else _binary(file, width)
    found = 0
    for pair in pairs:
        found += 1
        yield pair
    if found < count:
        raise InputError(f"{path} is cut short: it has {found:,} of its {count:,} words.")


def _parsed(line: bytes, width: int) -> tuple[bytes, np.ndarray] | None:
    # From the right and at ASCII spaces only, since a word may hold any space.
    word, *numbers = line.rstrip(b" \r\n").rsplit(b" ", width)
    try:
        vector = np.array(numbers, dtype=np.float32)
    except ValueError:
        return None
    return (word, vector) if len(vector) == width > 0 and np.isfinite(vector).all() else None


def _text(file: IO[bytes], path: Path, read: list[bytes], width: int) -> Pairs:
    lines = itertools.chain(read, iter(lambda: file.readline(_LONGEST_LINE), b""))
    for number, line in enumerate(lines, start=1):
        if pair := _parsed(line, width):
            yield pair
        elif line.strip():
            raise InputError(
                f"{path}, line {number}: expected a word and {width or 'its'} numbers between "
                f"spaces, but found {line[:60].decode(errors='replace')!r}."
            )


def _binary(file: Any, width: int) -> Pairs:
    while word := b"".join(itertools.takewhile(b" ".__ne__, iter(lambda: file.read(1), b""))):
        if len(numbers := file.read(4 * width)) == 4 * width:
            yield word.lstrip(b"\n"), np.frombuffer(numbers, "<f4")


def _gensim(path: Path) -> Pairs:
    saved = read_pickle(path).state
    words = saved.get("index_to_key") or saved.get("index2word") or saved["index2entity"]
    name = "vectors" if "vectors" in {*saved, *saved.get("__numpys", ())} else "syn0"
    inside = None if name in saved.get("__numpys", ()) else as_floats(saved[name])
    for start in range(0, len(words), _ROWS_AT_ONCE):
        # Mapped anew for each part, since mapped pages count against the budget.
        whole = np.load(f"{path}.{name}.npy", mmap_mode="r") if inside is None else inside
        part = slice(start, start + _ROWS_AT_ONCE)
        keys = (str(word).encode(errors="surrogatepass") for word in words[part])
        yield from zip(keys, whole[part], strict=True)
