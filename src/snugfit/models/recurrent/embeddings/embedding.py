"""What the tagger asks of any frozen embedding."""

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
    in_context = True
    """Whether a word's vector depends on its sentence. Such vectors are stored and pooled."""
    identity = ""
    """Once loaded, a digest of all that decides its vectors."""

    @abstractmethod
    def load(self, device: torch.device) -> None: ...

    @abstractmethod
    def embed(self, sentences: Sentences, out: np.ndarray) -> None:
        """Fill a row of `out` for each word."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...


def digest_of(model: torch.nn.Module, *settings: object) -> str:
    digest = hashlib.sha256(ascii(settings).encode())
    for parameter in model.parameters():
        digest.update(parameter.detach().contiguous().numpy().data)
    return digest.hexdigest()


def groups(sentences: Sentences, most_words: int, most_rows: int = 512) -> Iterator[Sentences]:
    """A longer sentence goes alone."""
    start = words = 0
    for stop, sentence in enumerate(sentences):
        if stop > start and (words + len(sentence) > most_words or stop - start == most_rows):
            yield sentences[start:stop]
            start, words = stop, 0
        words += len(sentence)
    if start < len(sentences):
        yield sentences[start:]
