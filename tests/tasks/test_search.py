"""An embedding model's scores against a corpus, with pytrec_eval as the oracle."""

import json
import random

import numpy as np
import pytest
import pytrec_eval
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import snugfit
from snugfit.models.sentences import SentenceSettings
from snugfit.tasks.nearest import nearest
from snugfit.tasks.search_scores import ranking_scores
from snugfit.tasks.similarity import Similarity
from tests import tiny

MEASURES = {"ndcg_at_10": "ndcg_cut_10", "mrr": "recip_rank", "recall_at_10": "recall_10"}
ROWS = tiny.rows_for("embed", 60, longest=12)
# As text, "d10" comes before "d9".
CORPUS = {f"d{n}": row["positive"] for n, row in enumerate(ROWS)} | {"empty": ""}
QUERIES = {str(n): row["anchor"] for n, row in enumerate(ROWS[:20])}
QRELS = {
    str(n): {f"d{n}": 1 + n % 3, f"d{n + 20}": n % 3, f"d{n + 40}": n % 4 - 1} for n in range(18)
} | {"18": {"d1": 0}, "19": {"d19": 1, "lost": 2}}


def trec_eval(qrels, query_ids, passage_ids, similarities):
    run = {
        query: dict(zip(passage_ids, scores.tolist(), strict=True))
        for query, scores in zip(query_ids, similarities, strict=True)
    }
    found = pytrec_eval.RelevanceEvaluator(qrels, set(MEASURES.values())).evaluate(run).values()
    means = {ours: np.mean([one[theirs] for one in found]) for ours, theirs in MEASURES.items()}
    return pytest.approx(means, abs=1e-6)


def stock_scores(folder, queries=QUERIES):
    model = SentenceTransformer(str(folder), device="cpu")
    vectors = model.encode_query([QUERIES[id] for id in queries])
    similarities = model.similarity(vectors, model.encode_document(list(CORPUS.values())))
    return trec_eval(QRELS, queries, CORPUS, similarities)


def search_scores(scores):
    return {name: scores[name] for name in MEASURES}


def write_qrels(path, queries=QRELS):
    lines = [f"{q} 0 {passage} {grade}\n" for q in queries for passage, grade in QRELS[q].items()]
    path.write_text("".join(lines))
    return path


@pytest.fixture
def texts(tmp_path):
    for name, found in {"corpus": CORPUS, "queries": QUERIES}.items():
        lines = [json.dumps({"_id": id, "text": text}) for id, text in found.items()]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    return {name: tmp_path / f"{name}.jsonl" for name in ("corpus", "queries")}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("snugfit.tasks.nearest._QUERIES_AT_ONCE", 7)
    monkeypatch.setattr("snugfit.tasks.nearest._PASSAGES_AT_ONCE", 16)
    monkeypatch.setattr("snugfit.data.text_tokens._TEXTS_AT_ONCE", 25)
    monkeypatch.setattr("snugfit.tasks.scoring_memory.ScoringMemory.rows_at_once", 20)


@pytest.mark.parametrize("name", ["dot", "euclidean", "manhattan"])
@pytest.mark.parametrize("k", [30, 1000])
def test_ties_and_grades_are_scored_as_trec_eval_scores_them(small_blocks, name, k):
    draw, ids = random.Random(0), sorted(map(str, range(200)))
    # So few different vectors make most scores ties, and many of them negative or zero.
    queries, passages = np.split(np.random.default_rng(0).integers(-1, 2, (240, 3)), [40])
    queries, passages = queries.astype(np.float32), passages.astype(np.float32)
    qrels = {
        str(n): {id: draw.randint(0, 3) for id in draw.sample([*ids, "lost"], 1 + n)}
        for n in range(40)
    }
    similarity = Similarity(SentenceSettings(hidden_size=3, similarity=name))
    found = list(nearest(np.split(queries, 4), np.split(passages, 5), similarity, k))

    matrix = similarity.matrix(torch.from_numpy(queries), torch.from_numpy(passages)).numpy()
    assert np.array_equal(found, matrix.argsort(1, kind="stable")[:, ::-1][:, :k])
    if k > len(ids):
        rankings = ([ids[number] for number in numbers] for numbers in found)
        scores = ranking_scores(zip(rankings, qrels.values(), strict=True))
        assert scores == trec_eval(qrels, qrels, ids, matrix)


@pytest.mark.parametrize(
    ("about", "pooling"),
    [
        ({"prompts": {"query": "w97 w98 ", "document": "w99 "}}, {"include_prompt": False}),
        ({"similarity_fn_name": "euclidean", "truncate_dim": 8}, {}),
    ],
    ids=["prompts", "distance"],
)
def test_evaluate_agrees_with_sentence_transformers_and_trec_eval(
    model_folder, texts, small_blocks, tmp_path, caplog, about, pooling
):
    body = modules.Transformer(str(model_folder("bert", "embed")))
    model = SentenceTransformer(modules=[body, modules.Pooling(32, **pooling)], **about)
    model.save(str(folder := tmp_path / "model"), create_model_card=False)
    scores = snugfit.evaluate(folder, write_qrels(tmp_path / "qrels"), precision="fp32", **texts)
    assert search_scores(vars(scores)) == stock_scores(folder)
    assert scores.recall_at_1 is None and "'lost'" in caplog.text
