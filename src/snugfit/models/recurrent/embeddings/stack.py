"""Embeddings side by side. Those that depend on the sentence are computed once, and stored."""

import hashlib
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from snugfit.disk import stores_folder, writing_to
from snugfit.errors import InputError
from snugfit.models.recurrent.config import read_config
from snugfit.models.recurrent.embeddings.characters import CharacterStates
from snugfit.models.recurrent.embeddings.embedding import FrozenEmbedding, Sentences, groups
from snugfit.models.recurrent.embeddings.key_value_file import KeyValueFile
from snugfit.models.recurrent.embeddings.words import VECTORS_FILE, WordVectors, converted
from snugfit.models.recurrent.pickles import is_torch_file, reading_weights
from snugfit.models.recurrent.text_spec import TextModel
from snugfit.options import NEW_MODELS
from snugfit.units import MIB

LEFT_FREE_BYTES = 2048 * MIB
"""Of the disk. Vectors that would take these are computed again when they are needed."""
_GROUP_NUMBERS = 2**24
_FILE_ENDINGS = (".txt", ".vec", ".bin", ".gz", ".kv", ".wv", ".gensim", ".pt")


def open_embedding(name: str) -> FrozenEmbedding:
    path = Path(name)
    if os.path.isfile(path):
        with reading_weights(path):
            from_flair = is_torch_file(path)
        if not from_flair:
            return WordVectors(converted(path))
    if os.path.exists(path / VECTORS_FILE):
        return WordVectors(path)
    config = None if name in NEW_MODELS else read_config(path)
    if config or name in NEW_MODELS or os.path.isfile(path):
        return CharacterStates(TextModel.open(name, config))
    if name.endswith(_FILE_ENDINGS) and not os.path.exists(path):
        raise InputError(f"--embeddings {name}: there is no such file.")
    # Late, since transformers adds to the budget.
    from snugfit.models.recurrent.embeddings.transformer import TransformerStates

    return TransformerStates(name)


class Stack:
    def __init__(self, embeddings: list[FrozenEmbedding]) -> None:
        self.embeddings = embeddings
        self._in_context = [embedding for embedding in embeddings if embedding.in_context]
        self.width = sum(embedding.width for embedding in embeddings)
        self.context_width = sum(embedding.width for embedding in self._in_context)
        """A word's first numbers, which depend on its sentence."""
        self.group_words = _GROUP_NUMBERS // max(self.context_width, 2048)
        self.weight_bytes = sum(embedding.weight_bytes for embedding in embeddings)
        working = max(embedding.working_bytes for embedding in embeddings)
        self.working_bytes = working + 6 * self.group_words * self.context_width
        self._store: KeyValueFile | None = None

    def load(self, device: torch.device, *, stores: bool) -> None:
        for embedding in self.embeddings:
            embedding.load(device)
        if stores and self._in_context:
            digest = hashlib.sha256("".join(own.identity for own in self._in_context).encode())
            folder = stores_folder() / f"vectors-{digest.hexdigest()[:32]}"
            with writing_to(folder.parent):
                folder.mkdir(exist_ok=True)
                os.utime(folder)
            self._store = KeyValueFile(folder / VECTORS_FILE)

    def foresee(self, sentences: Sentences, coming: Iterable[Sentences]) -> None:
        """Store what is missing, with enough of what is `coming` for large matrix products."""
        store = self._store

        def missing(among: Sentences) -> Sentences:
            return [words for words in among if store and not store.has(_key(words))]

        if not store or not (needed := list(missing(sentences))):
            return
        for later in itertools.islice(coming, 64):
            if sum(map(len, [*needed, *later])) > self.group_words:
                break
            needed += missing(later)
        for group in groups(needed, self.group_words):
            if shutil.disk_usage(store.path).free < LEFT_FREE_BYTES:
                return
            vectors = (own.tobytes() for own in self._computed(group))
            store.put(zip(map(_key, group), vectors, strict=True), replace=False)
            store.commit()

    def _computed(self, sentences: Sentences) -> Iterator[np.ndarray]:
        """In 16 bits, whether they are stored or not."""
        for group in groups(sentences, self.group_words):
            counts = np.cumsum([len(words) for words in group])
            vectors = np.empty((counts[-1], self.context_width), "<f2")
            with torch.no_grad():
                _side_by_side(self._in_context, group, vectors)
            yield from np.split(vectors, counts[:-1])

    def in_context(self, sentences: Sentences, out: np.ndarray) -> None:
        if not self._in_context:
            return
        edges, missing = np.cumsum([0, *map(len, sentences)]), []

        def place(row: int, vectors: np.ndarray) -> None:
            # torch widens 16-bit numbers many times faster than numpy.
            target = torch.from_numpy(out[edges[row] : edges[row + 1]])
            target.copy_(torch.from_numpy(vectors).view(len(target), -1))

        for row, words in enumerate(sentences):
            if found := self._store and self._store.get(_key(words)):
                place(row, np.frombuffer(bytearray(found), "<f2"))
            else:
                missing.append(row)
        computed = self._computed([sentences[row] for row in missing])
        for row, vectors in zip(missing, computed, strict=True):
            place(row, vectors)

    def out_of_context(self, sentences: Sentences, out: np.ndarray) -> None:
        _side_by_side([own for own in self.embeddings if not own.in_context], sentences, out)


def _side_by_side(embeddings: list[FrozenEmbedding], sentences: Sentences, out: np.ndarray) -> None:
    start = 0
    for embedding in embeddings:
        embedding.embed(sentences, out[:, start : (start := start + embedding.width)])


def _key(words: list[str]) -> bytes:
    return hashlib.sha256(ascii(words).encode()).digest()[:16]
