"""A reranker against the stock model, sentence-transformers' CrossEncoder and pytrec_eval."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import pytrec_eval
import torch
from sentence_transformers import CrossEncoder

import snugfit
from snugfit.config.options import ReadOptions
from snugfit.data.reader import Reader
from snugfit.data.schema import GRADED_PAIRS
from snugfit.models.huggingface.exportable import Exportable
from snugfit.models.registry import open_model
from tests import oracle, tiny
from tests.tasks.test_search import CORPUS, MEASURES, QRELS, QUERIES, write_qrels

CPU = {"device": "cpu", "precision": "fp32"}


def graded_pairs():
    """Four queries, whose rows are mixed. The last has no relevant passage."""
    rows = tiny.rows_for("pairs", 56, longest=12)
    grades = np.random.default_rng(0).choice([0, 0, 0, 1, 2, 3], len(rows)).tolist()
    return [
        {"query": f"w{n % 4} w9", "passage": f"w{n} {row['text']}", "label": grade * (n % 4 < 3)}
        for n, (row, grade) in enumerate(zip(rows, grades, strict=True))
    ]


def texts(rows):
    return [(row["query"], row["passage"]) for row in rows]


def trec_scores(qrels, run):
    by_query = pytrec_eval.RelevanceEvaluator(qrels, set(MEASURES.values())).evaluate(run)
    return {ours: np.mean([q[name] for q in by_query.values()]) for ours, name in MEASURES.items()}


def same_scores(folder, rows):
    expected = CrossEncoder(str(folder), device="cpu").predict(texts(rows))
    found = [answer.score for answer in snugfit.load(folder, **CPU).predict(texts(rows))]
    assert found == pytest.approx(expected.tolist(), abs=1e-5)
    return found


@pytest.fixture(scope="module")
def published(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    start = str(model_folder("bert", "regress", initializer_range=0.5))
    model = CrossEncoder(start, activation_fn=torch.nn.Identity(), device="cpu")
    model.config.problem_type = None
    model.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def search_files(tmp_path):
    for name, found in {"corpus": CORPUS, "queries": QUERIES}.items():
        (tmp_path / f"{name}.tsv").write_text("".join(f"{k}\t{v}\n" for k, v in found.items()))
    return {name: tmp_path / f"{name}.tsv" for name in ("corpus", "queries")}


def test_it_trains_as_a_plain_loop_and_keeps_its_head_and_activation(
    published, force_settings, tmp_path
):
    force_settings(oracle.SETTINGS["small micro-batches"])
    rows, tokenizer = graded_pairs(), tiny.tokenizer(types=True)
    options = oracle.RECIPE | {"model": published, "task": "rerank", "out": tmp_path}
    assert not snugfit.train(rows, time_limit=0, **options).finished
    assert snugfit.train(rows, **options).finished

    def loss(model, batch, step):
        logits = model(**tokenizer(texts(batch), padding=True, return_tensors="pt")).logits
        targets = logits.new_tensor([row["label"] / 3 for row in batch])
        return torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0], targets)

    expected = oracle.plain_loop(published, rows, tmp_path / "plain", "regress", loss=loss)
    assert tiny.update_error(tiny.weights(tmp_path), expected, tiny.weights(published)) < 2e-3
    same_scores(tmp_path, rows)
    assert Exportable(open_model(str(tmp_path)), tokenizer).about()["activation"] == "identity"


def test_a_new_head_gives_probabilities_and_cuts_pairs_as_it_was_trained(model_folder, tmp_path):
    rows, options = graded_pairs(), {"max_steps": 2, "max_length": 9, "valid_size": 0.3}
    model = model_folder("bert", "masked", initializer_range=0.5)
    run = snugfit.train(rows, model=model, task="rerank", out=tmp_path, **options, **CPU)
    assert all(0 < score < 1 for score in same_scores(tmp_path, rows))
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["rows"]["valid"], record["rows"]["overlap"]) == (14, 0)
    assert record["recipe"]["metric"] == "ndcg_at_10" in run.scores


def test_a_published_reranker_is_scored_by_query_as_pytrec_eval_does(published):
    rows, qrels, run = graded_pairs(), {}, {}
    for n, (row, score) in enumerate(zip(rows, same_scores(published, rows), strict=True)):
        qrels.setdefault(row["query"], {})[str(n)] = row["label"]
        run.setdefault(row["query"], {})[str(n)] = score
    # A repeated pair is ranked once.
    scores = snugfit.evaluate(published, rows + rows[:9], **CPU)
    assert {name: (vars(scores) | scores.other)[name] for name in MEASURES} == pytest.approx(
        trec_scores(qrels, run)
    )


def test_an_activation_that_is_not_known_is_refused(published, tmp_path):
    file = shutil.copytree(published, tmp_path / "model") / "config_sentence_transformers.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"activation_fn": "my.Identity"}))
    with pytest.raises(snugfit.InputError, match=r"through my\.Identity"):
        snugfit.load(file.parent, **CPU)


def read(records, **how):
    reader = Reader(records, ReadOptions(), GRADED_PAIRS, **how)
    return [(row.text, row.pair, row.value) for row in reader]


def passages(*texts):
    return [{"docid": text, "title": "", "text": text} for text in texts]


@pytest.mark.parametrize(
    "records",
    [
        [{"query": "q", "passage": p, "label": n} for p, n in {"a": 1, "b": 0, "c": -1}.items()],
        [{"query": "q", "text": p, "relevant": p == "a"} for p in "abc"],
        [{"text": "q", "text_pair": p, "label": int(p == "a")} for p in "abc"],
        [{"anchor": "q", "positive": "a", "negative_1": "b", "negative_2": "c"}],
        [{"query": "q", "pos": ["a"], "neg": ["b", "a", "c", "b"]}],
        [{"query": "q", "docs": ["a", "b", "c"], "labels": [1, 0, 0]}],
        [{"query": "q", "documents": ["a", "b", "c"], "scores": [1.0, 0.0, 0.0]}],
        [{"query": "q", "positive_passages": passages("a"), "negative_passages": passages(*"bc")}],
        [{"question": "q", "positive_ctxs": passages("a"), "hard_negative_ctxs": passages(*"bc")}],
    ],
    ids=lambda records: ",".join(records[0]),
)
def test_every_layout_gives_the_same_pairs(records):
    assert read(records) == [("q", "a", 1), ("q", "b", 0), ("q", "c", 0)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"query": "q", "docs": ["a", "b"], "labels": [1]}, "one grade for each passage"),
        ({"query": "q", "passage": "a", "score": -7.25}, "grade below 0"),
        ({"text": "a", "label": 1}, "a query and a passage"),
    ],
)
def test_rows_that_would_be_misread_are_refused(record, message):
    with pytest.raises(snugfit.InputError, match=message):
        read([record])


def plain_bm25(query, corpus, depth):
    """Lucene's formula. A tie goes to the earlier id."""
    documents = {id: corpus[id].split() for id in sorted(corpus)}
    mean_length = np.mean([len(words) for words in documents.values()])

    def term(word, words):
        holders, count = sum(word in other for other in documents.values()), words.count(word)
        idf = math.log(1 + (len(documents) - holders + 0.5) / (holders + 0.5))
        return idf * count / (count + 1.2 * (0.25 + 0.75 * len(words) / mean_length))

    scores = {id: sum(term(w, words) for w in query.split()) for id, words in documents.items()}
    return sorted(documents, key=lambda id: -round(scores[id], 9))[:depth]


def reranked(folder, queries, depth):
    """pytrec_eval's scores for CrossEncoder's order of BM25's candidates."""
    candidates = {id: plain_bm25(QUERIES[id], CORPUS, depth) for id in queries}
    pairs = [(QUERIES[query], CORPUS[id]) for query, ids in candidates.items() for id in ids]
    scores = iter(CrossEncoder(str(folder), device="cpu").predict(pairs, batch_size=512).tolist())
    run = {query: {id: next(scores) for id in ids} for query, ids in candidates.items()}
    in_order = {q: {id: -rank for rank, id in enumerate(ids)} for q, ids in candidates.items()}
    recalls = pytrec_eval.RelevanceEvaluator(QRELS, {"set_recall"}).evaluate(run).values()
    return trec_scores(QRELS, run) | {
        "bm25_ndcg_at_10": trec_scores(QRELS, in_order)["ndcg_at_10"],
        "bm25_recall": np.mean([query["set_recall"] for query in recalls]),
    }


@pytest.mark.parametrize("depth", [12, None])
def test_bm25s_candidates_are_reranked_as_pytrec_eval_scores_them(
    published, search_files, depth, monkeypatch, tmp_path
):
    monkeypatch.setattr("snugfit.data.candidates._QUERIES_AT_ONCE", 4)
    queries = list(QRELS)[-6:]
    qrels = write_qrels(tmp_path / "qrels.txt", queries)
    files = {"report": tmp_path / "report.html", "mistakes": tmp_path / "mistakes.jsonl"}
    scores = snugfit.evaluate(published, qrels, candidates=depth, **search_files, **files, **CPU)
    expected = reranked(published, queries, depth or 100)
    assert {name: (vars(scores) | scores.other)[name] for name in expected} == pytest.approx(
        expected
    )
    assert f"reranks its best {depth or 61} of 61 passages" in files["report"].read_text()
    mistakes = list(map(json.loads, files["mistakes"].read_text().splitlines()))
    assert mistakes
    for mistake in mistakes:
        query, passage = re.fullmatch("query (.*), passage (.*)", mistake["place"]).groups()
        assert (mistake["text"], mistake["text_pair"]) == (QUERIES[query], CORPUS[passage])
        assert (mistake["true"] == "relevant") == (QRELS[query].get(passage, 0) > 0)


def test_a_run_on_qrels_is_validated_on_candidates_and_resumes_with_them(
    published, search_files, tmp_path
):
    train, valid, out = list(QRELS)[:14], list(QRELS)[14:], tmp_path / "out"
    options = {"valid": write_qrels(tmp_path / "valid.txt", valid), "candidates": 12, "out": out}
    options |= {"model": published, "max_steps": 2, "lr": 4e-4} | search_files | CPU
    assert not snugfit.train(
        write_qrels(tmp_path / "q.txt", train), time_limit=0, **options
    ).finished
    with pytest.raises(snugfit.InputError, match=r"--candidates 5 \(it was 12\)"):
        snugfit.train(out=out, candidates=5)
    run = snugfit.train(out=out)
    for scores, folder in ((run.scores_before, published), (run.scores, out)):
        assert scores == pytest.approx(reranked(folder, valid, 12) | {"loss": scores["loss"]})
    for name in ("README.md", "report.html"):
        assert "For each of 6 queries, the model reranks its best 12" in (out / name).read_text()


def test_triplets_keep_a_rerankers_head_unless_the_task_is_embed(published, model_folder, tmp_path):
    rows = [{"query": f"w{n}", "positive": f"w{n} w9", "negative": f"w{n + 20}"} for n in range(6)]
    assert snugfit.check(rows, model=published).task == "rerank"
    assert snugfit.check(rows, model=model_folder("bert", "regress"), task="embed").task == "embed"
    snugfit.train(rows, model=published, out=tmp_path, max_steps=1, warmup=1, **CPU)
    assert tiny.same_bits(tiny.weights(tmp_path), tiny.weights(published))


@pytest.mark.parametrize(("task", "key"), [("rerank", "score"), ("regress", "value")])
def test_task_says_what_a_single_output_means(published, model_folder, task, key):
    folder = published if task == "regress" else model_folder("bert", "regress")
    model = snugfit.load(folder, task=task, text="a", text_pair="b", **CPU)
    (answer,) = model.predict([{"a": "w1", "b": "w2"}])
    logit = CrossEncoder(str(folder)).predict([("w1", "w2")])
    assert getattr(answer, key) == pytest.approx(logit[0], abs=1e-5)
