"""Comparing texts: ROUGE-L, chrF, and the F1 of an answer.

They are computed here, since rouge-score imports NLTK, which takes 120 MiB, and since it and
sacrebleu keep tables of a reference, which may be huge. These keep tables of the written text only.
"""

import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import regex

_UNSPACED = r"[[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Tibetan}\p{lb=SA}]--[\p{P}\p{S}]]"
"""A letter of a script without spaces between its words. SA has Thai, Lao, Khmer and Burmese."""
# rouge-score's tokenizer keeps only a to z and digits, so Russian or Chinese would score 0.
# This one gives the same words for ASCII. Scripts without spaces are taken by character.
_WORD = regex.compile(rf"(?V1){_UNSPACED}|[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+")
_ANSWER_WORD = regex.compile(rf"(?V1){_UNSPACED}|[\S--{_UNSPACED}]+")
_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ANY_PUNCTUATION = regex.compile(r"\p{P}")
# A letter, or a punctuation mark such as 。, that text in the Latin script does not have.
_OTHER_SCRIPT = regex.compile(r"[^\P{L}\p{Latin}\p{Common}]|[^\P{P}\x00-\xff\u2000-\u206f]")
_CHRF_LONGEST, _CHRF_BETA = 6, 2
_WITHOUT_SPACES = {code: None for code in range(0x3001) if chr(code).isspace()}


def _words(text: str) -> Iterator[str]:
    return (match[0].lower() for match in _WORD.finditer(text))


def _common_subsequence(first: list[str], second: Iterable[str]) -> tuple[int, int]:
    """The length of the longest one, and that of `second`.

    This is the bit-vector method of Crochemore and others (2001). `flat` is a row of the usual
    table: bit n is clear where the length grows at `first[n]`.
    """
    places: dict[str, int] = {}
    for place, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << place
    flat = every_place = (1 << len(first)) - 1
    length = 0
    for word in second:
        matches, length = flat & places.get(word, 0), length + 1
        flat = ((flat + matches) | (flat - matches)) & every_place
    return len(first) - flat.bit_count(), length


def rouge_l(written: str, reference: str) -> float:
    """The F1 of the two texts' longest common subsequence of words."""
    words = list(_words(written))
    common, wanted = _common_subsequence(words, _words(reference))
    if not common:
        return 0.0
    precision, recall = common / len(words), common / wanted
    return 2 * precision * recall / (precision + recall)


def answer_words(text: str) -> list[str]:
    """By SQuAD's rules for the Latin script, and by MLQA's for any other.

    MLQA also drops punctuation outside ASCII, and takes each Chinese character as a word.
    """
    text = text.lower().translate(_ASCII_PUNCTUATION)
    if _OTHER_SCRIPT.search(text):
        text = _ANY_PUNCTUATION.sub("", text)
    return _ANSWER_WORD.findall(re.sub(r"\b(a|an|the)\b", " ", text))


def answer_f1(guess: list[str], truth: list[str]) -> float:
    if not guess or not truth:
        return float(guess == truth)
    return 2 * (Counter(guess) & Counter(truth)).total() / (len(guess) + len(truth))


def _ngrams(text: str, size: int) -> Iterator[str]:
    return (text[start : start + size] for start in range(len(text) - size + 1))


def _chrf_counts(written: str, reference: str) -> np.ndarray:
    """For each size of character n-gram: how many are written, are wanted, and are both."""
    written, reference = (text.translate(_WITHOUT_SPACES) for text in (written, reference))
    counts = []
    for size in range(1, _CHRF_LONGEST + 1):
        ours, wanted = Counter(_ngrams(written, size)), max(len(reference) - size + 1, 0)
        theirs = Counter(filter(ours.__contains__, _ngrams(reference, size)))
        counts.append([ours.total() if wanted else 0, wanted, (ours & theirs).total()])
    return np.array(counts)


def _chrf(counts: np.ndarray) -> float:
    """The F-score of the mean precision and recall, over the sizes that both texts have."""
    written, wanted, both = counts[counts[:, :2].all(1)].T
    if not both.any():
        return 0.0
    precision, recall = float((both / written).mean()), float((both / wanted).mean())
    return (1 + _CHRF_BETA**2) * precision * recall / (_CHRF_BETA**2 * precision + recall)


class TextScores:
    """Both are between 0 and 1: the mean of the rows' ROUGE-L F1, and the whole corpus's chrF."""

    def __init__(self) -> None:
        self._rows, self._rouge_sum = 0, 0.0
        self._counts = np.zeros((_CHRF_LONGEST, 3), dtype=np.int64)

    def add(self, written: str, *references: str) -> None:
        """Each score takes the reference that is best by that score."""
        self._rows += 1
        self._rouge_sum += max(rouge_l(written, reference) for reference in references)
        self._counts += max((_chrf_counts(written, text) for text in references), key=_chrf)

    def scores(self) -> dict[str, float | None]:
        if not self._rows:
            return dict.fromkeys(("rouge_l", "chrf"))
        return {"rouge_l": self._rouge_sum / self._rows, "chrf": _chrf(self._counts)}
