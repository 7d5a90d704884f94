"""`--hard-negatives`, with sentence-transformers' own ranking as the oracle."""

import json

import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import snugfit
from snugfit.data import bm25
from snugfit.training.learner import Learner
from tests import oracle, tiny

ROWS = tiny.rows_for("embed", 40, longest=9)
QUERIES, PASSAGES = ([row[key] for row in ROWS] for key in ("anchor", "positive"))
# Four of the twelve queries have two positives, and two queries share each of those passages.
PAIRS = [(n, n) for n in range(12)] + [(n, n + 3) for n in range(4)]
TABLE = [{"query": QUERIES[query], "positive": PASSAGES[passage]} for query, passage in PAIRS]
CORPUS = PASSAGES + QUERIES[:12]
RECIPE = oracle.RECIPE | {"max_steps": 2, "warmup": 0, "batch_size": 8}
PROMPTS = {"query": "w97 w98 ", "document": "w99 "}


@pytest.fixture(scope="module")
def embedder(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    body = modules.Transformer(str(model_folder("bert", "embed")))
    parts = [body, modules.Pooling(32, "mean", include_prompt=False)]
    SentenceTransformer(modules=parts, prompts=PROMPTS).save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def reranker(model_folder):
    return {"model": model_folder("bert", "regress"), "task": "rerank"}


@pytest.fixture
def qrels(tmp_path):
    """Each passage is there twice. So is a text for each query, as in ArguAna."""
    corpus = {f"d{n}": text for n, text in enumerate(PASSAGES)} | {"empty": ""}
    corpus |= {f"twin{n}": text.replace(" ", "  ") for n, text in enumerate(PASSAGES)}
    corpus |= {f"q{n}": text for n, text in enumerate(QUERIES[:12])}
    files = {name: tmp_path / f"{name}.tsv" for name in ("data", "corpus", "queries")}
    files["corpus"].write_text("".join(f"{id}\t{text}\n" for id, text in corpus.items()))
    files["queries"].write_text("".join(f"{n}\t{text}\n" for n, text in enumerate(QUERIES)))
    files["data"].write_text("".join(f"{query} 0 d{passage} 1\n" for query, passage in PAIRS))
    return files


@pytest.fixture
def jobs(monkeypatch):
    """The job of each run, with the texts of its splits as they are at its first step."""
    found, step = [], Learner.step

    def recorded(self, *given):
        if not found or found[-1][0] is not self.job:
            found.append((self.job, texts_of(self.job.train), texts_of(self.job.valid)))
        return step(self, *given)

    monkeypatch.setattr(Learner, "step", recorded)
    return found


def texts_of(split):
    """Each row's texts without their prompts, and then its grade if it has one."""
    if not split:
        return []
    batch, rows = split.batch(range(len(split))), []
    for text, target in zip(tiny.tokenizer().batch_decode(batch.ids), batch.targets, strict=True):
        texts = [part.replace("<s>", "").strip() for part in text.split("</s>")[:-1]]
        for prompt in PROMPTS.values():
            texts = [text.removeprefix(prompt) for text in texts]
        rows.append([*texts, *target.tolist()])
    return rows


def paired_with(query):
    return {query} | {row["positive"] for row in TABLE if row["query"] == query}


def assert_drawn_from_the_best(mined, query, ranking, per_positive):
    allowed = [passage for passage in ranking if passage not in paired_with(query)]
    count = per_positive * (len(paired_with(query)) - 1)
    assert len(mined) == len({*mined}) == count and {*mined} <= {*allowed[: 4 * count]}


def test_it_trains_as_on_rows_that_list_the_models_best_passages(
    embedder, qrels, jobs, tmp_path, monkeypatch
):
    monkeypatch.setattr("snugfit.training.mining._TEXTS_AT_ONCE", 25)
    monkeypatch.setattr("snugfit.tasks.nearest._PASSAGES_AT_ONCE", 16)
    mined = snugfit.train(**qrels, **RECIPE, model=embedder, out=tmp_path / "a", hard_negatives=2)
    ((_, rows, _),), stock = jobs, SentenceTransformer(str(embedder), device="cpu")
    assert [row[:2] for row in rows] == [[*row.values()] for row in TABLE]
    scores = stock.similarity(stock.encode_query(QUERIES[:12]), stock.encode_document(CORPUS))
    for query, order in zip(QUERIES, scores.argsort(descending=True), strict=False):
        negatives = [text for row in rows if row[0] == query for text in row[2:]]
        assert_drawn_from_the_best(negatives, query, [CORPUS[n] for n in order], 2)

    rows = [{"query": row[0], "positive": row[1], "negatives": row[2:]} for row in rows]
    listed = snugfit.train(rows, **RECIPE, model=embedder, out=tmp_path / "b")
    assert tiny.update_error(*map(tiny.weights, (mined.out, listed.out, embedder))) < 1e-4


def test_without_a_corpus_only_training_passages_are_mined(embedder, jobs, tmp_path):
    """A positive is known even from a row that --max-rows leaves out."""
    recipe = RECIPE | {"max_steps": 1, "valid_size": 2, "max_rows": 13, "seed": 1, "batch_size": 2}
    snugfit.train(iter(TABLE), **recipe, model=embedder, out=tmp_path / "out", hard_negatives=12)
    ((_, train, valid),) = jobs
    passages, read = {row[1] for row in train}, [row[:2] for row in train + valid]
    # So many negatives take every passage that is allowed, once.
    for query, _, *negatives in train:
        assert sorted(negatives) == sorted(passages - paired_with(query))
    assert {len(row) for row in valid} == {2} and {row[1] for row in valid} - passages
    assert any([q, p] not in read for q, *_ in train for p in passages & paired_with(q))


def test_a_stopped_run_goes_on_with_the_same_negatives(embedder, qrels, tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.training.mining._TEXTS_AT_ONCE", 30)
    job = RECIPE | qrels | {"model": embedder, "hard_negatives": 2, "lr": 0.01}
    unbroken, out = snugfit.train(**job, out=tmp_path / "unbroken"), tmp_path / "out"
    predicted, predict = [], Learner.predict
    monkeypatch.setattr(
        Learner, "predict", lambda *given: predicted.append(len(given[1].ids)) or predict(*given)
    )
    # The first two stop in the middle of mining, and the third after a step.
    assert [snugfit.train(**job, out=out, time_limit="0s").step for _ in range(3)] == [0, 0, 1]

    corpus = qrels["corpus"].read_text()
    qrels["corpus"].write_text(corpus + "new\tw1 w2 w3\n")
    with pytest.raises(snugfit.InputError, match=r"another run.*(corpus|negatives)"):
        snugfit.train(**job, out=out)
    qrels["corpus"].write_text(corpus)
    stored = out / "snugfit-checkpoint/negatives.npz"
    stored.rename(tmp_path / "kept")
    with pytest.raises(snugfit.InputError, match=r"negatives\.npz .* damaged or missing"):
        snugfit.train(**job, out=out)
    (tmp_path / "kept").rename(stored)

    assert snugfit.train(**job, out=out).finished and predicted == [12, 30, 22]
    assert tiny.same_bits(tiny.weights(out), tiny.weights(unbroken.out))


def test_a_reranker_gets_negatives_from_bm25s_best(reranker, qrels, jobs, tmp_path, monkeypatch):
    """By default, since these qrels have none. A resumed run does not search again."""
    monkeypatch.setattr("snugfit.data.negatives._BM25_BYTES", bm25.search_bytes(QUERIES[:5], 15))
    snugfit.train(**qrels, **RECIPE, **reranker, out=tmp_path / "out", time_limit="0s")
    ((job, rows, _),) = jobs
    assert job.recipe.hard_negatives == 3 and len({*map(tuple, rows)}) == 4 * len(TABLE)
    assert rows[::4] == [[*row.values(), 1] for row in TABLE]
    # Of equal scores, BM25 prefers the passage whose id sorts first.
    texts = dict(line.split("\t") for line in qrels["corpus"].read_text().splitlines())
    corpus = [texts[id] for id in sorted(texts) if id[0] in "dq"]
    for query, order in zip(QUERIES, bm25.search(QUERIES[:12], corpus, 50), strict=False):
        negatives = [passage for asked, passage, grade in rows if (asked, grade) == (query, 0)]
        assert_drawn_from_the_best(negatives, query, [corpus[n] for n in order], 3)

    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "another cache"))
    monkeypatch.setattr(bm25, "search", None)
    assert snugfit.train(out=tmp_path / "out").finished and jobs[1][1] == rows


def test_a_rerankers_validation_passages_are_never_trained_on(reranker, jobs, tmp_path):
    valid = [{"query": QUERIES[n], "positive": PASSAGES[n]} for n in (20, 21)]
    recipe = RECIPE | {"max_steps": 1, "valid": valid, "valid_size": None, "hard_negatives": 20}
    snugfit.train(TABLE, **recipe, **reranker, out=tmp_path / "out")
    ((_, train, held_out),) = jobs
    for rows, queries, passages in (
        (train, QUERIES[:12], PASSAGES[:12]),
        (held_out, QUERIES[20:22], PASSAGES[:12] + PASSAGES[20:22]),
    ):
        # So many negatives take every passage that is allowed, once.
        assert sorted(row[:2] for row in rows) == sorted([q, p] for q in queries for p in passages)
    assert [row[:2] for row in train if row[2]] == [[*row.values()] for row in TABLE]
    record = json.loads((tmp_path / "out/run.json").read_text())
    assert record["rows"]["negatives"]["mined"] == 12 * 12 - len(TABLE)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (tiny.records(12), {"task": "embed"}, "not texts with labels"),
        ([row | {"score": n / 4} for n, row in enumerate(TABLE)], {"task": "embed"}, "with scores"),
        ([row | {"query": "w1"} for row in TABLE], {}, "nothing to mine"),
        (TABLE, {"hard_negatives": None, "corpus": "corpus.tsv"}, "Nothing would read --corpus"),
    ],
    ids=["labels", "scores", "one query", "unused corpus"],
)
def test_what_cannot_be_mined_is_refused(embedder, qrels, monkeypatch, rows, options, message):
    monkeypatch.chdir(qrels["corpus"].parent)
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.plan(rows, model=embedder, valid_size=0, **{"hard_negatives": 1} | options)
