"""An embedding model's scores against a corpus, with pytrec_eval as the oracle."""

import json
import random
from contextlib import ExitStack

import numpy as np
import pytest
import pytrec_eval
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import snugfit
from snugfit.config.options import TrainOptions
from snugfit.errors import InputError
from snugfit.models.sentences import SentenceSettings
from snugfit.records.run_files import OUT_OF_FOLD
from snugfit.tasks.nearest import nearest
from snugfit.tasks.search_scores import ranking_scores
from snugfit.tasks.similarity import Similarity
from snugfit.training.setup import prepare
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


def test_a_run_validates_against_the_corpus_and_resumes_only_with_the_same_one(
    model_folder, texts, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    held, model, out = list(QRELS)[14:], model_folder("bert", "embed"), tmp_path / "out"
    options = {name: path.name for name, path in texts.items()}
    options |= {"model": model, "valid": write_qrels(tmp_path / "valid", held), "out": out}
    options |= {"precision": "fp32", "batch_size": 8, "max_steps": 2, "lr": 1e-2}
    qrels = write_qrels(tmp_path / "qrels", list(QRELS)[:14])
    assert not snugfit.train(qrels, time_limit="0s", **options).finished

    monkeypatch.chdir(model)
    corpus = texts["corpus"].read_text()
    texts["corpus"].write_text(corpus + '\n{"_id": "new", "text": "w1"}')
    with pytest.raises(InputError, match="its corpus, or the judgments that validate it"):
        snugfit.train(out=out)
    texts["corpus"].write_text(corpus)
    run = snugfit.train(out=out)
    assert search_scores(run.scores) == stock_scores(out, held)
    # This model has no sentence-transformers files.
    before = snugfit.evaluate(model, options["valid"], precision="fp32", **texts)
    assert search_scores(vars(before)) == stock_scores(model, held)
    assert before.ndcg_at_10 != run.scores["ndcg_at_10"]
    assert json.loads((out / "run.json").read_text())["recipe"]["metric"] == "ndcg_at_10"


def test_validation_holds_out_whole_queries(model_folder, texts, tmp_path):
    options = TrainOptions.of({"model": model_folder("bert", "embed"), "valid_size": 8, **texts})
    with ExitStack() as stack:
        job = prepare(write_qrels(tmp_path / "qrels"), options, stack, lambda event: None).job
        train, valid = (set(s.store.text_keys()[s.rows, 0]) for s in (job.train, job.valid))
    assert not train & valid and len(job.valid) > len(valid) == len(job.search.queries)
    assert len(job.search.passages) == len(CORPUS)


@pytest.mark.exhaustive
def test_each_fold_is_scored_against_the_corpus(model_folder, texts, tmp_path):
    qrels, out = write_qrels(tmp_path / "qrels", list(QRELS)[:18]), tmp_path / "out"
    options = {"model": model_folder("bert", "embed"), "max_steps": 1, "precision": "fp32"}
    run = snugfit.train(qrels, folds=2, out=out, **options, **texts)
    judged = qrels.read_text().splitlines()
    answers = list(map(json.loads, (out / OUT_OF_FOLD).read_text().splitlines()))
    for number, fold in enumerate(run.folds, start=1):
        held = {judged[line["row"]].split()[0] for line in answers if line["fold"] == number}
        assert search_scores(fold.scores) == stock_scores(fold.out, held)
