"""The tagger's concatenated embeddings. The contextual ones are computed once and cached."""

import hashlib
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from snugfit.config.options import NEW_MODELS
from snugfit.errors import InputError
from snugfit.models.recurrent.config import read_config
from snugfit.models.recurrent.embeddings.characters import CharacterEmbedding
from snugfit.models.recurrent.embeddings.embedding import FrozenEmbedding, Sentences, batched
from snugfit.models.recurrent.embeddings.key_value_file import KeyValueFile
from snugfit.models.recurrent.embeddings.words import VECTORS_FILE, WordVectors, cached_vectors
from snugfit.models.recurrent.pickles import is_torch_file, reading_weights
from snugfit.models.recurrent.text_spec import TextModel
from snugfit.system.disk import stores_folder, writing_to
from snugfit.system.units import MIB

MIN_FREE_DISK_BYTES = 2048 * MIB
"""With less free disk than this, vectors are not cached but computed whenever they are needed."""
_BATCH_NUMEL = 2**24
_FILE_ENDINGS = (".txt", ".vec", ".bin", ".gz", ".kv", ".wv", ".gensim", ".pt")


def open_embedding(name: str) -> FrozenEmbedding:
    path = Path(name)
    if os.path.isfile(path):
        with reading_weights(path):
            from_flair = is_torch_file(path)
        if not from_flair:
            return WordVectors(cached_vectors(path))
    if os.path.exists(path / VECTORS_FILE):
        return WordVectors(path)
    config = None if name in NEW_MODELS else read_config(path)
    if config or name in NEW_MODELS or os.path.isfile(path):
        return CharacterEmbedding(TextModel.open(name, config))
    if name.endswith(_FILE_ENDINGS) and not os.path.exists(path):
        raise InputError(f"--embeddings {name}: there is no such file.")
    # Imported late, since importing transformers takes RAM from the budget.
    from snugfit.models.recurrent.embeddings.transformer import TransformerEmbedding

    return TransformerEmbedding(name)


class StackedEmbeddings:
    def __init__(self, embeddings: list[FrozenEmbedding]) -> None:
        self.embeddings = embeddings
        self._contextual = [embedding for embedding in embeddings if embedding.is_contextual]
        self.width = sum(embedding.width for embedding in embeddings)
        self.contextual_width = sum(embedding.width for embedding in self._contextual)
        self.batch_words = _BATCH_NUMEL // max(self.contextual_width, 2048)
        self.weight_bytes = sum(embedding.weight_bytes for embedding in embeddings)
        working = max(embedding.working_bytes for embedding in embeddings)
        self.working_bytes = working + 6 * self.batch_words * self.contextual_width
        self._cache: KeyValueFile | None = None

    def load(self, device: torch.device, *, use_cache: bool) -> None:
        for embedding in self.embeddings:
            embedding.load(device)
        if use_cache and self._contextual:
            digest = hashlib.sha256("".join(part.identity for part in self._contextual).encode())
            folder = stores_folder() / f"vectors-{digest.hexdigest()[:32]}"
            with writing_to(folder.parent):
                folder.mkdir(exist_ok=True)
                os.utime(folder)
            self._cache = KeyValueFile(folder / VECTORS_FILE)

    def precompute(self, sentences: Sentences, upcoming: Iterable[Sentences]) -> None:
        """Cache the missing sentences. Add `upcoming` ones, since large batches run faster."""
        cache = self._cache
        if not cache or not (missing := [s for s in sentences if not cache.has(_key(s))]):
            return
        for later in itertools.islice(upcoming, 64):
            if sum(map(len, [*missing, *later])) > self.batch_words:
                break
            missing += [sentence for sentence in later if not cache.has(_key(sentence))]
        for group in batched(missing, self.batch_words):
            if shutil.disk_usage(cache.path).free < MIN_FREE_DISK_BYTES:
                return
            encoded = (vectors.tobytes() for vectors in self._compute(group))
            cache.put(zip(map(_key, group), encoded, strict=True), replace=False)
            cache.commit()

    def _compute(self, sentences: Sentences) -> Iterator[np.ndarray]:
        """[words, width] for each sentence. Always fp16, so that caching changes no result."""
        for group in batched(sentences, self.batch_words):
            counts = np.cumsum([len(words) for words in group])
            vectors = np.empty((counts[-1], self.contextual_width), "<f2")
            with torch.no_grad():
                _concatenate(self._contextual, group, vectors)
            yield from np.split(vectors, counts[:-1])

    def embed_contextual(self, sentences: Sentences, out: np.ndarray) -> None:
        if not self._contextual:
            return
        offsets, missing = np.cumsum([0, *map(len, sentences)]), []

        def write(row: int, vectors: np.ndarray) -> None:
            # torch converts fp16 to fp32 many times faster than numpy.
            target = torch.from_numpy(out[offsets[row] : offsets[row + 1]])
            target.copy_(torch.from_numpy(vectors).view(len(target), -1))

        for row, words in enumerate(sentences):
            if found := self._cache and self._cache.get(_key(words)):
                write(row, np.frombuffer(bytearray(found), "<f2"))
            else:
                missing.append(row)
        computed = self._compute([sentences[row] for row in missing])
        for row, vectors in zip(missing, computed, strict=True):
            write(row, vectors)

    def embed_static(self, sentences: Sentences, out: np.ndarray) -> None:
        _concatenate([part for part in self.embeddings if not part.is_contextual], sentences, out)


def _concatenate(embeddings: list[FrozenEmbedding], sentences: Sentences, out: np.ndarray) -> None:
    start = 0
    for embedding in embeddings:
        embedding.embed(sentences, out[:, start : (start := start + embedding.width)])


def _key(words: list[str]) -> bytes:
    return hashlib.sha256(ascii(words).encode()).digest()[:16]
