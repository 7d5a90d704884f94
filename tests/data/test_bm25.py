"""The streamed BM25 against the formula, written out for a corpus that is all in RAM."""

import math
import random

import pytest

from snugfit.data import bm25


def plain_scores(query, passages):
    passages = [passage.split() for passage in passages]
    mean = sum(map(len, passages)) / len(passages)
    scores = [0.0] * len(passages)
    for word in query.split():
        having = sum(word in passage for passage in passages)
        idf = math.log(1 + (len(passages) - having + 0.5) / (having + 0.5))
        for number, passage in enumerate(passages):
            count = passage.count(word)
            scores[number] += idf * count / (count + 1.2 * (0.25 + 0.75 * len(passage) / mean))
    return scores


@pytest.mark.parametrize("chunk", [7, 10**6])
def test_it_finds_the_formulas_best_passages_however_the_corpus_is_cut(monkeypatch, chunk):
    monkeypatch.setattr(bm25, "_CHUNK_POSTINGS", chunk)
    draw = random.Random(0)
    texts = [
        " ".join(f"w{draw.randrange(40)}" for _ in range(draw.randrange(12))) for _ in range(130)
    ]
    queries, passages = [*texts[:10], "unknown"], texts[10:]
    for query, found in zip(queries, bm25.search(queries, iter(passages), 15), strict=True):
        scores = plain_scores(query, passages)
        assert len(set(found)) == 15
        assert [scores[n] for n in found] == pytest.approx(sorted(scores, reverse=True)[:15])


def test_a_small_corpus_is_ranked_whole_and_ties_keep_its_order():
    assert bm25.search(["b", "z"], ["a", "", "B!", "b"], 10).tolist() == [
        [2, 3, 0, 1],
        [0, 1, 2, 3],
    ]
    assert bm25.search(["a"], [], 10).shape == (1, 0)


def test_words_in_other_scripts():
    assert bm25.words_of("Größe, x_1 किताब 東京2020") == [
        "grösse",
        "x",
        "1",
        "किताब",
        "東",
        "京",
        "2020",
    ]
    assert bm25.words_of("Size, x_1") == ["size", "x", "1"]
