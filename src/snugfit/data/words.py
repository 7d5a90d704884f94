"""Splitting a sentence into words for tagging."""

import itertools
import re
from collections.abc import Iterable

import regex

from snugfit.data import limits

_LETTER = r"[\w--\p{Han}\p{Hiragana}\p{Katakana}]"
_WORD = regex.compile(
    rf"https?://\S*[\w/]|[@#]?{_LETTER}+(?:(?:[-.@]|(?<=\d)[,:](?=\d)){_LETTER}+)*"
    rf"|(?<=\w)['\u2019](?:s|re|ve|ll|d|m|t)\b|(?=\S)\X",
    regex.V1,
)


def split_words(text: str) -> list[str]:
    """Split as tagged corpora do: punctuation is separate, and URLs and numbers stay whole."""
    return within_limit(match[0] for match in _WORD.finditer(text))


def cuts_a_word(text: str, *edges: int) -> bool:
    return any(edge and re.fullmatch(r"\w\w", text[edge - 1 : edge + 1]) for edge in edges)


def within_limit(words: Iterable[str]) -> list[str]:
    """Raise as soon as the limit is passed, before a huge row can fill RAM."""
    taken = list(itertools.islice(words, limits.SENTENCE_WORDS + 1))
    if len(taken) > limits.SENTENCE_WORDS:
        remedy = "Split it into several rows."
        raise limits.exceeded("The sentence", limits.SENTENCE_WORDS, "words", remedy)
    return taken
