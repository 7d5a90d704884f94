"""Exact search by a running top k. RAM holds one block of passages and one of queries."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from snugfit.data.spool import Spool
from snugfit.system.units import MIB
from snugfit.tasks.similarity import Similarity

_QUERIES_AT_ONCE, _PASSAGES_AT_ONCE, _PASSAGE_BLOCK_BYTES = 128, 8192, 4 * MIB
_NUMBER_BITS = 32
_NO_PASSAGE = np.iinfo(np.int64).min


def nearest(
    queries: Iterable[np.ndarray], passages: Iterable[np.ndarray], similarity: Similarity, k: int
) -> Iterator[np.ndarray]:
    """For each query, the numbers of its `k` most similar passages, the best first.

    Both come as batches of the model's vectors. Of equal scores, the later passage wins.
    """
    width = similarity.settings.width
    blocks = Spool(_blocks(queries, _QUERIES_AT_ONCE, similarity))
    best = Spool(np.full((len(block), k), _NO_PASSAGE) for block in blocks)
    first = 0
    for vectors in _blocks(passages, _passages_at_once(width), similarity):
        scores = (similarity.matrix(*map(torch.from_numpy, (block, vectors))) for block in blocks)
        best = Spool(_merged(*pair, first) for pair in zip(best, scores, strict=True))
        first += len(vectors)
    for block in best:
        for keys in np.sort(block)[:, ::-1]:
            yield keys[keys != _NO_PASSAGE] % 2**_NUMBER_BITS


def nearest_bytes(width: int, k: int) -> int:
    """The most RAM that `nearest` takes, however many queries and passages there are."""
    passages = _passages_at_once(width)
    # A block's vectors are held as batches, joined and normalised, while the last block's remain.
    return 16 * width * passages + _QUERIES_AT_ONCE * (16 * passages + 32 * k + 16 * width)


def _passages_at_once(width: int) -> int:
    return max(1, min(_PASSAGES_AT_ONCE, _PASSAGE_BLOCK_BYTES // (4 * width)))


def _blocks(
    batches: Iterable[np.ndarray], size: int, similarity: Similarity
) -> Iterator[np.ndarray]:
    """Of `size` vectors each, as `Similarity.matrix` takes them."""
    parts: list[np.ndarray] = []
    for batch in batches:
        parts.append(similarity.of_predictions(batch))
        while sum(map(len, parts)) >= size:
            block, rest = np.split(np.concatenate(parts), [size])
            parts = [rest]
            yield block
    if sum(map(len, parts)):
        yield np.concatenate(parts)


def _merged(best: np.ndarray, scores: torch.Tensor, first: int) -> np.ndarray:
    """`best` has each query's keys, the lowest first. `first` is the first passage's number.

    A key has a score in its high bits and a passage's number in its low bits, so that comparing
    two keys also breaks a tie.
    """
    for keys, ordered in zip(best, _as_integers(scores.float().numpy()), strict=True):
        if len(better := np.flatnonzero(ordered >= int(keys[0]) >> _NUMBER_BITS)):
            new = ordered[better].astype(np.int64) << _NUMBER_BITS | first + better
            keys[:] = np.partition(np.concatenate([keys, new]), len(new))[len(new) :]
    return best


def _as_integers(scores: np.ndarray) -> np.ndarray:
    """In the same order as the floats, whose bits are a sign and a magnitude."""
    magnitudes = np.abs(scores).view(np.int32)
    return np.where(scores < 0, -magnitudes, magnitudes)
