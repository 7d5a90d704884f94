"""Word vectors, which stay on disk and are looked up a word at a time."""

import functools
import hashlib
import itertools
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from snugfit.errors import InputError
from snugfit.models.recurrent.embeddings.embedding import FrozenEmbedding, Sentences
from snugfit.models.recurrent.embeddings.key_value_file import KeyValueFile
from snugfit.models.recurrent.embeddings.vector_files import read_vectors
from snugfit.models.recurrent.pickles import reading_weights
from snugfit.system.disk import build_once, stores_folder

VECTORS_FILE = "vectors.sqlite"
_WIDTH_KEY = b"\xff width"  # Invalid UTF-8, so that it cannot clash with a word.


class WordVectors(FrozenEmbedding):
    is_contextual = False

    def __init__(self, folder: Path) -> None:
        self._table = KeyValueFile(folder / VECTORS_FILE, read_only=True)
        self.width = int(self._table.get(_WIDTH_KEY) or 0)
        self._vector = functools.lru_cache(2048)(self._find)
        self.working_bytes = 2048 * 4 * self.width

    def load(self, device: torch.device) -> None:
        """There is nothing to load."""

    def _find(self, word: str) -> np.ndarray | float:
        lower = word.lower()
        for spelling in (word, lower, re.sub(r"\d", "#", lower), re.sub(r"\d", "0", lower)):
            if found := self._table.get(spelling.encode(errors="surrogatepass")):
                return np.frombuffer(found, "<f4")
        return 0.0

    def embed(self, sentences: Sentences, out: np.ndarray) -> None:
        for row, word in enumerate(itertools.chain(*sentences)):
            out[row] = self._vector(word)

    def save(self, folder: Path) -> None:
        shutil.copyfile(self._table.path, folder / VECTORS_FILE)


def cached_vectors(path: Path) -> Path:
    """Convert a file of word vectors to SQLite, once, and return its folder in the cache."""
    digest = hashlib.sha256()
    with reading_weights(path):
        for part in (path, *(Path(f"{path}.{name}.npy") for name in ("vectors", "syn0"))):
            if part is path or part.exists():
                with part.open("rb") as content:
                    digest.update(hashlib.file_digest(content, "sha256").digest())
    folder = stores_folder() / f"words-{digest.hexdigest()[:32]}"
    build_once(folder, lambda draft: _convert(path, draft / VECTORS_FILE))
    return folder


def _convert(path: Path, target: Path) -> None:
    def pairs() -> Iterator[tuple[bytes, bytes]]:
        width = 0
        with reading_weights(path):
            for word, vector in read_vectors(path):
                width = len(vector)
                yield word, vector.astype("<f4").tobytes()
        if not width:
            raise InputError(f"{path} holds no word vectors.")
        yield _WIDTH_KEY, str(width).encode()

    table = KeyValueFile(target)
    table.put(pairs(), replace=False)
    table.commit()
