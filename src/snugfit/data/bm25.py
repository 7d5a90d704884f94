"""BM25 over a corpus of any size. Only the queries and their best passages so far are in RAM."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import regex

from snugfit.data.encoders.tokenizer import split_long_text
from snugfit.data.spool import Spool
from snugfit.system.units import MIB

# Lucene's formula, with its default settings.
_K1, _B = 1.2, 0.75
_CHUNK_POSTINGS, _CHUNK_PASSAGES = 2**18, 2**15
_CHUNK_BYTES, _QUERY_CHARACTER_BYTES = 32 * MIB, 32
# These scripts put no spaces between words, so each character counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_ASCII_SPACES = str.maketrans({n: " " for n in range(128) if not chr(n).isalnum()})


class _Chunk(NamedTuple):
    """Some passages' postings: each says how often a word of the queries is in a passage."""

    lengths: np.ndarray
    """Each passage's number of words."""
    words: np.ndarray
    passages: np.ndarray
    counts: np.ndarray


def words_of(text: str) -> list[str]:
    text = text.casefold()
    return text.translate(_ASCII_SPACES).split() if text.isascii() else _WORD.findall(text)


def search_bytes(queries: Sequence[str], k: int) -> int:
    """The most RAM that `search` takes."""
    return _CHUNK_BYTES + _QUERY_CHARACTER_BYTES * sum(map(len, queries)) + 16 * k * len(queries)


def search(queries: Sequence[str], passages: Iterable[str], k: int) -> np.ndarray:
    """[queries, k]: the numbers of each query's best passages, the best first.

    Of equal scores the earlier passage wins. There are fewer columns if there are fewer passages.
    """
    vocabulary: dict[str, int] = {}
    asked = [
        array("i", [vocabulary.setdefault(word, len(vocabulary)) for word in words_of(query)])
        for query in queries
    ]
    # A word's weight depends on the whole corpus, so the postings wait on disk until it is read.
    chunks = Spool(_chunks(passages, vocabulary))
    frequencies, total, length = np.zeros(len(vocabulary)), 0, 0
    for chunk in chunks:
        frequencies += np.bincount(chunk.words, minlength=len(vocabulary))
        total, length = total + len(chunk.lengths), length + int(chunk.lengths.sum())
    idf = np.log1p((total - frequencies + 0.5) / (frequencies + 0.5))

    best = np.zeros((len(queries), min(k, total)), dtype=np.int64)
    best_scores, first = np.full(best.shape, -1.0), 0
    for chunk in chunks if best.size else ():
        damping = _K1 * (1 - _B + _B * chunk.lengths * (total / max(length, 1)))
        weights = idf[chunk.words] * chunk.counts / (chunk.counts + damping[chunk.passages])
        starts = np.searchsorted(chunk.words, np.arange(len(vocabulary) + 1)).tolist()
        for query, words in enumerate(asked):
            scores = np.zeros(len(chunk.lengths))
            for word in words:
                postings = slice(starts[word], starts[word + 1])
                scores[chunk.passages[postings]] += weights[postings]
            better = np.flatnonzero(scores > best_scores[query, -1])
            scores = np.concatenate([best_scores[query], scores[better]])
            kept = np.argsort(-scores, kind="stable")[: best.shape[1]]
            best[query] = np.concatenate([best[query], first + better])[kept]
            best_scores[query] = scores[kept]
        first += len(chunk.lengths)
    return best


def _chunks(passages: Iterable[str], vocabulary: dict[str, int]) -> Iterator[_Chunk]:
    lengths, postings = array("i"), array("i")

    def in_order_of_words() -> _Chunk:
        table = np.array(postings, dtype=np.int32).reshape(-1, 3)
        return _Chunk(np.array(lengths), *table[table[:, 0].argsort(kind="stable")].T)

    for passage in passages:
        counts: Counter[int | None] = Counter()
        for part in split_long_text(passage):
            counts.update(map(vocabulary.get, words_of(part)))
        for word, count in counts.items():
            if word is not None:
                postings.extend((word, len(lengths), count))
        lengths.append(counts.total())
        if len(postings) >= 3 * _CHUNK_POSTINGS or len(lengths) == _CHUNK_PASSAGES:
            yield in_order_of_words()
            del lengths[:], postings[:]
    if lengths:
        yield in_order_of_words()
