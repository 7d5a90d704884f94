"""ROUGE-L and chrF, from the optional packages rouge-score and sacrebleu."""

import functools
import importlib.util
import sys
from typing import Any
from unittest import mock

import numpy as np
import regex

# rouge-score's own tokenizer keeps only a to z and digits, so Russian or Chinese would score 0.
# This one gives the same words for ASCII. Scripts without spaces are taken by character.
_WORD = regex.compile(
    r"(?V1)[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
    r"|[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+"
)
# rouge-score fills a table of words × words, as lists of Python integers.
_MOST_WORDS = 1500


def are_installed() -> bool:
    return all(map(importlib.util.find_spec, ("rouge_score", "sacrebleu")))


@functools.cache
def _rouge_scorer_class() -> Any:
    """Imported without NLTK, which takes 120 MiB and only serves to stem and to split sentences.

    `sys.modules` is then put back, so that other code in the process gets the real packages.
    """
    stubs = {name: mock.Mock() for name in ("nltk", "nltk.stem") if name not in sys.modules}
    with mock.patch.dict(sys.modules, stubs):
        from rouge_score.rouge_scorer import RougeScorer
    return RougeScorer


class _Words:
    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())[:_MOST_WORDS]


class TextScores:
    """Both are between 0 and 1: the mean of the rows' ROUGE-L F1, and the whole corpus's chrF."""

    def __init__(self) -> None:
        from sacrebleu.metrics.chrf import CHRF

        self._rouge, self._chrf = _rouge_scorer_class()(["rougeL"], tokenizer=_Words()), CHRF()
        self._rows, self._rouge_sum = 0, 0.0
        self._ngrams = np.zeros(3 * self._chrf.order, dtype=np.int64)

    def add(self, written: str, reference: str) -> None:
        self._rows += 1
        self._rouge_sum += self._rouge.score(reference, written)["rougeL"].fmeasure
        # These are the two halves of `corpus_score`, which would hold every reference's n-grams.
        self._ngrams += self._chrf._extract_corpus_statistics([written], [[reference]])[0]

    def scores(self) -> dict[str, float | None]:
        chrf = self._chrf._compute_score_from_stats(self._ngrams.tolist()).score
        return {"rouge_l": self._rouge_sum / self._rows, "chrf": chrf / 100}
