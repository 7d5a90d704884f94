"""Encoding words as characters, for a model that has no fixed vocabulary."""

import itertools
from collections.abc import Sequence

import numpy as np

from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.row import Row


class WholeWords(Tokenizer):
    """A token is a word, and its id is its length."""

    def __init__(self, max_length: int) -> None:
        super().__init__(max_length, [], [])

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [[len(word) for word in text.split()] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        raise TypeError("These ids are word lengths, and cannot be decoded.")

    def _definition(self) -> str:
        return "whole words"


class SpellingEncoder(Encoder):
    def identity(self) -> str:
        return "spelling"

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        examples = []
        for row in rows:
            words = row.words or []
            characters = list(map(ord, "".join(words)))
            lengths = list(map(len, words)) or [0]
            positions = range(len(words))
            examples.append(Example(row, lengths, positions=positions, characters=characters))
        return examples


def words_of(lengths: np.ndarray, characters: np.ndarray) -> list[str]:
    text, bounds = "".join(map(chr, characters.tolist())), [0, *lengths.cumsum().tolist()]
    return [text[start:stop] for start, stop in itertools.pairwise(bounds)]
