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
_MAX_LINE_BYTES = 2**20
_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
_ROWS_AT_ONCE = 4096


def read_vectors(path: Path) -> Pairs:
    """Yield (word, vector). Words are not decoded, so a wrongly encoded one does no harm."""
    file: Any = gzip.open(path) if path.suffix == ".gz" else path.open("rb")  # noqa: SIM115
    with file:
        start = file.peek(4)
        if start.startswith(_FASTTEXT_MAGIC):
            raise InputError(f"{path} is a whole fastText model. Give its .vec file.")
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError(f"{path} is in UTF-16. Save it as UTF-8.")
        is_pickle = start.startswith(b"\x80")
        yield from _read_gensim(path) if is_pickle else _read_text_or_binary(file, path)


def _read_text_or_binary(file: Any, path: Path) -> Pairs:
    first = file.readline(_MAX_LINE_BYTES).removeprefix(codecs.BOM_UTF8)
    header = first.split()
    if len(header) != 2 or not all(map(bytes.isdigit, header)):
        width = len(first.strip(b"\r\n").rstrip().split(b" ")) - 1  # GloVe has no header.
        yield from _read_text(file, path, [first], width)
        return
    count, width = map(int, header)
    second = file.readline(_MAX_LINE_BYTES)
    file.seek(-len(second), 1)
    is_text, found = _parse_line(second, width) is not None, 0
    for pair in _read_text(file, path, [b""], width) if is_text else _read_binary(file, width):
        found += 1
        yield pair
    if found < count:
        raise InputError(f"{path} is cut short: it has {found:,} of its {count:,} words.")


def _parse_line(line: bytes, width: int) -> tuple[bytes, np.ndarray] | None:
    # Split from the right, and only at ASCII spaces: the word itself may contain spaces.
    word, *numbers = line.rstrip(b" \r\n").rsplit(b" ", width)
    try:
        vector = np.array(numbers, dtype=np.float32)
    except ValueError:
        return None
    return (word, vector) if len(vector) == width > 0 and np.isfinite(vector).all() else None


def _read_text(file: IO[bytes], path: Path, first_lines: list[bytes], width: int) -> Pairs:
    lines = itertools.chain(first_lines, iter(lambda: file.readline(_MAX_LINE_BYTES), b""))
    for number, line in enumerate(lines, start=1):
        if pair := _parse_line(line, width):
            yield pair
        elif line.strip():
            raise InputError(
                f"{path}, line {number}: expected a word and {width or 'its'} numbers between "
                f"spaces, but found {line[:60].decode(errors='replace')!r}."
            )


def _read_binary(file: Any, width: int) -> Pairs:
    while word := b"".join(itertools.takewhile(b" ".__ne__, iter(lambda: file.read(1), b""))):
        if len(numbers := file.read(4 * width)) == 4 * width:
            yield word.lstrip(b"\n"), np.frombuffer(numbers, "<f4")


def _read_gensim(path: Path) -> Pairs:
    saved = read_pickle(path).state
    words = saved.get("index_to_key") or saved.get("index2word") or saved["index2entity"]
    name = "vectors" if "vectors" in {*saved, *saved.get("__numpys", ())} else "syn0"
    pickled = None if name in saved.get("__numpys", ()) else as_floats(saved[name])
    for start in range(0, len(words), _ROWS_AT_ONCE):
        # Map the file again for each slice: pages that stay mapped count against the RAM budget.
        whole = np.load(f"{path}.{name}.npy", mmap_mode="r") if pickled is None else pickled
        part = slice(start, start + _ROWS_AT_ONCE)
        keys = (str(word).encode(errors="surrogatepass") for word in words[part])
        yield from zip(keys, whole[part], strict=True)
