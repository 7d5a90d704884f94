"""ROUGE-L, and chrF from the optional package sacrebleu.

ROUGE-L is computed here, since importing rouge-score also imports NLTK, which takes 120 MiB.
"""

import importlib.util

import numpy as np
import regex

# rouge-score's tokenizer keeps only a to z and digits, so Russian or Chinese would score 0.
# This one gives the same words for ASCII. Scripts without spaces are taken by character.
_WORD = regex.compile(
    r"(?V1)[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
    r"|[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+"
)
# Comparing two texts takes words × words bits.
_MOST_WORDS = 1500


def are_installed() -> bool:
    return importlib.util.find_spec("sacrebleu") is not None


def _common_subsequence_length(first: list[str], second: list[str]) -> int:
    """The length of the longest one, by the bit-vector method of Crochemore and others (2001).

    `flat` is a row of the usual table: bit n is clear where the length grows at `first[n]`.
    """
    places: dict[str, int] = {}
    for place, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << place
    flat = every_place = (1 << len(first)) - 1
    for word in second:
        matches = flat & places.get(word, 0)
        flat = ((flat + matches) | (flat - matches)) & every_place
    return len(first) - flat.bit_count()


def rouge_l(written: str, reference: str) -> float:
    """The F1 of the two texts' longest common subsequence of words."""
    words, wanted = (_WORD.findall(text.lower())[:_MOST_WORDS] for text in (written, reference))
    if not (common := _common_subsequence_length(words, wanted)):
        return 0.0
    precision, recall = common / len(words), common / len(wanted)
    return 2 * precision * recall / (precision + recall)


class TextScores:
    """Both are between 0 and 1: the mean of the rows' ROUGE-L F1, and the whole corpus's chrF."""

    def __init__(self) -> None:
        from sacrebleu.metrics.chrf import CHRF

        self._chrf = CHRF()
        self._rows, self._rouge_sum = 0, 0.0
        self._ngrams = np.zeros(3 * self._chrf.order, dtype=np.int64)

    def add(self, written: str, reference: str) -> None:
        self._rows += 1
        self._rouge_sum += rouge_l(written, reference)
        # These are the two halves of `corpus_score`, which would hold every reference's n-grams.
        self._ngrams += self._chrf._extract_corpus_statistics([written], [[reference]])[0]

    def scores(self) -> dict[str, float | None]:
        chrf = self._chrf._compute_score_from_stats(self._ngrams.tolist()).score
        return {"rouge_l": self._rouge_sum / self._rows, "chrf": chrf / 100}
