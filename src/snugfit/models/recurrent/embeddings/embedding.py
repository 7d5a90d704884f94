"""The interface between the tagger and its frozen embeddings."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

Sentences = Sequence[list[str]]


class FrozenEmbedding(ABC):
    width: int
    weight_bytes = 0
    working_bytes = 0
    is_contextual = True
    """Whether a word's vector depends on its sentence. Only those are cached and pooled."""
    identity = ""
    """Set by `load`: a hash of the weights and settings, which names the cache."""

    @abstractmethod
    def load(self, device: torch.device) -> None: ...

    @abstractmethod
    def embed(self, sentences: Sentences, out: np.ndarray) -> None:
        """Write each word's vector into `out`, which is [words, width]."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...


def model_digest(model: torch.nn.Module, *settings: object) -> str:
    digest = hashlib.sha256(ascii(settings).encode())
    for parameter in model.parameters():
        digest.update(parameter.detach().contiguous().numpy().data)
    return digest.hexdigest()


def batched(sentences: Sentences, max_words: int, max_rows: int = 512) -> Iterator[Sentences]:
    """Consecutive batches of sentences. A sentence over `max_words` is a batch by itself."""
    start = words = 0
    for stop, sentence in enumerate(sentences):
        if stop > start and (words + len(sentence) > max_words or stop - start == max_rows):
            yield sentences[start:stop]
            start, words = stop, 0
        words += len(sentence)
    if start < len(sentences):
        yield sentences[start:]
