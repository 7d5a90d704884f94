"""`--task embed` against sentence-transformers' models and losses."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

import snugfit
from snugfit.engine.microbatch import MemorySettings
from snugfit.models.huggingface.embedding_network import EmbeddingNetwork
from snugfit.tasks.contrastive import cosent
from snugfit.tasks.embed import Partners
from snugfit.training.learner import Learner
from tests import oracle, tiny

PAIRS = tiny.rows_for("embed", 40)
TRIPLETS = [row | {"negative": f"w195 {row['anchor']}"} for row in PAIRS]
SCORED = [
    {"sentence1": row["anchor"], "sentence2": row["positive"], "score": n % 5 * 1.25}
    for n, row in enumerate(PAIRS)
]
PROMPTS = {"query": "w97 w98 ", "document": "w99 "}


@pytest.fixture
def sentence_model(model_folder, tmp_path):
    def save(family="bert", mode="mean", *more, prompts=None, about=(), **pooling):
        body = modules.Transformer(str(model_folder(family, "embed")), max_seq_length=30)
        parts = [body, modules.Pooling(32, mode, **pooling), *more]
        SentenceTransformer(modules=parts, prompts=prompts, **dict(about)).save(
            str(tmp_path / "base"), create_model_card=False
        )
        return tmp_path / "base"

    return save


def theirs(folder, loss_class):
    """Their loss on their own tokenizing and pooling, around the plain loop's model."""
    wrapper = SentenceTransformer(str(folder), device="cpu")

    def loss(model, rows, step):
        wrapper[0].model = model
        names = [name for name in rows[0] if name != "score"]
        prompts = [wrapper.prompts["query" if n == "anchor" else "document"] for n in names]
        features = [
            wrapper.preprocess([row[name] for row in rows], prompt=prompt or None)
            for name, prompt in zip(names, prompts, strict=True)
        ]
        return loss_class(wrapper)(features, torch.tensor([row.get("score", 0) for row in rows]))

    return loss


@pytest.mark.parametrize(
    ("family", "mode", "rows", "settings", "more"),
    [
        ("bert", "mean", PAIRS, "whole", {}),
        ("bert", "cls", TRIPLETS, "recomputed", {"prompts": PROMPTS}),
        ("bert", "mean", TRIPLETS, "streamed", {"prompts": PROMPTS, "include_prompt": False}),
        ("distilbert", ("max", "mean_sqrt_len_tokens"), SCORED, "small micro-batches", {}),
        ("modernbert", "weightedmean", PAIRS, "small micro-batches", {}),
        ("qwen3", "lasttoken", PAIRS, "small micro-batches", {}),
        ("mpnet", "mean", SCORED, "streamed", {}),
    ],
    ids=lambda value: f"{len(value[0])} columns" if isinstance(value, list) else str(value),
)
def test_the_update_and_the_vectors_are_sentence_transformers(
    trained, sentence_model, tmp_path, family, mode, rows, settings, more
):
    folder = sentence_model(family, mode, *[modules.Normalize()] * (mode == "cls"), **more)
    found = trained(folder, rows, settings, task="embed")
    loss = theirs(
        folder, losses.CoSENTLoss if rows is SCORED else losses.MultipleNegativesRankingLoss
    )
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", "embed", loss=loss)
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 1e-3

    saved, texts = SentenceTransformer(str(tmp_path / "out")), [row["anchor"] for row in PAIRS[:9]]
    for name in (None, "query"):
        model = snugfit.load(tmp_path / "out", prompt_name=name, precision="fp32")
        vectors = [answer.embedding for answer in model.predict(texts)]
        np.testing.assert_allclose(vectors, saved.encode(texts, prompt_name=name), atol=2e-4)
    assert saved[1].get_config_dict() == SentenceTransformer(str(folder))[1].get_config_dict()


@pytest.mark.parametrize("retained", [0, 200, 10**4])
def test_dropout_is_replayed(trained, sentence_model, monkeypatch, tmp_path, retained):
    """The stock model runs each micro-batch once, from the random state of our first pass."""
    folder, call, passes = sentence_model("mpnet"), EmbeddingNetwork.__call__, {}

    def recorded(network, batch, **how):
        if network.module.training:
            state = torch.get_rng_state()
            passes.setdefault(bytes(state.numpy()), (state, batch, []))[2].append(1)
        return call(network, batch, **how)

    def step(self, *given, original=Learner.step):
        passes.clear()
        return original(self, *given)

    monkeypatch.setattr(EmbeddingNetwork, "__call__", recorded)
    monkeypatch.setattr(Learner, "step", step)
    monkeypatch.setattr("snugfit.models.dropout.dropout", F.dropout)
    monkeypatch.setattr(
        "snugfit.engine.planner.Planner._retaining_what_fits", lambda self, own: own
    )
    changes = {"max_steps": 1, "warmup": 0, "optimizer": "sgd", "lr": 0.1}
    found = trained(
        folder, PAIRS, MemorySettings(64, retained_tokens=retained), dropout=0.1, **changes
    )
    assert {len(calls) for *_, calls in passes.values()} == {0: {2}, 200: {1, 2}, 10**4: {1}}[
        retained
    ]

    def loss(model, rows, step):
        vectors = {}
        for state, batch, _ in passes.values():
            torch.set_rng_state(state)
            inputs = tiny.tokenizer().pad(
                {"input_ids": [ids.tolist() for ids in batch.ids]}, return_tensors="pt"
            )
            hidden = model.float().train()(**inputs).last_hidden_state
            for (row, place, _), own, ids in zip(
                batch.extras["texts"], hidden, batch.ids, strict=True
            ):
                vectors[row, place] = own[: len(ids)].mean(0)
        sides = [torch.stack([vectors[row, place] for row in range(len(rows))]) for place in (0, 1)]
        return losses.MultipleNegativesRankingLoss(None).compute_loss_from_embeddings(sides, None)

    expected = oracle.plain_loop(folder, PAIRS, tmp_path / "plain", "embed", loss=loss, **changes)
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 1e-3


def one_anchor_at_a_time(folder, negatives_of):
    """Their loss for each row by itself, with exactly these negatives."""
    of_rows = theirs(folder, losses.MultipleNegativesRankingLoss)

    def loss(model, rows, step):
        pairs = ({key: row[key] for key in ("anchor", "positive")} for row in rows)
        alone = (pair | dict(enumerate(negatives_of(pair, rows))) for pair in pairs)
        return sum(of_rows(model, [row], step) for row in alone) / len(rows)

    return loss


@pytest.mark.parametrize("prompts", [None, PROMPTS], ids=["plain", "prompts"])
def test_no_known_positive_is_a_negative(trained, sentence_model, tmp_path, prompts):
    """Not even if the row that says so is in another batch."""
    rows = [
        {"anchor": PAIRS[n % 9]["anchor"], "positive": PAIRS[n % 7]["positive"]}
        | {"negative": PAIRS[n % 11]["positive"] if n % 4 else PAIRS[n % 9]["anchor"]}
        for n in range(24)
    ]

    def negatives_of(row, batch):
        right = {row["anchor"], *(r["positive"] for r in rows if r["anchor"] == row["anchor"])}
        return [r[key] for key in ("positive", "negative") for r in batch if r[key] not in right]

    folder, changes = sentence_model(prompts=prompts), {"max_steps": 2, "warmup": 0}
    changes["batch_size"] = 6
    found = trained(folder, rows, "small micro-batches", task="embed", **changes)
    loss = one_anchor_at_a_time(folder, negatives_of)
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", "embed", loss=loss, **changes)
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 1e-3


def test_a_labelled_text_is_paired_with_another_of_its_label(
    trained, sentence_model, monkeypatch, tmp_path
):
    rows, drawn, added_to = tiny.records(40, longest=20), {}, Partners.added_to
    # These texts have two labels each.
    rows += [rows[n] | {"label": rows[n + 1]["label"]} for n in range(9)]
    labels = {row["text"]: {r["label"] for r in rows if r["text"] == row["text"]} for row in rows}

    def recorded(self, batch, step):
        paired = added_to(self, batch, step)
        texts = tiny.tokenizer().batch_decode(paired.sequences().ids, skip_special_tokens=True)
        drawn[step] = [
            {"anchor": a, "positive": b} for a, b in zip(texts[::2], texts[1::2], strict=True)
        ]
        return paired

    monkeypatch.setattr(Partners, "added_to", recorded)
    folder, changes = sentence_model(), {"max_steps": 2, "warmup": 0}
    found = trained(folder, rows, "small micro-batches", task="embed", **changes)
    for first, second in (row.values() for pairs in drawn.values() for row in pairs):
        assert first != second and labels[first] & labels[second]
    of_pairs = one_anchor_at_a_time(
        folder,
        lambda row, rows: [
            r["positive"] for r in rows if not labels[r["positive"]] & labels[row["anchor"]]
        ],
    )
    expected = oracle.plain_loop(
        folder,
        rows,
        tmp_path / "plain",
        "embed",
        loss=lambda m, _, n: of_pairs(m, drawn[n], n),
        **changes,
    )
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 1e-3


def test_each_kind_of_file_gets_its_own_scores(sentence_model, monkeypatch):
    monkeypatch.setattr("snugfit.tasks.contrastive.CHUNK_SCORES", 500)
    monkeypatch.setattr("snugfit.tasks.scoring_memory.ScoringMemory.rows_at_once", 7)
    folder = sentence_model()
    model, stock = snugfit.load(folder, precision="fp32"), SentenceTransformer(str(folder))

    def vectors(rows, *names):
        return stock.encode([row[n] for n in names for row in rows], normalize_embeddings=True)

    def assert_ranks(scores, similarities, right):
        ranks = 1 + np.take_along_axis(right, (-similarities).argsort(1), 1).argmax(1)
        expected = [(1 / ranks).mean(), (ranks == 1).mean(), (ranks <= 10).mean()]
        assert [scores.mrr, scores.recall_at_1, scores.recall_at_10] == pytest.approx(expected)

    similarities = vectors(TRIPLETS, "anchor") @ vectors(TRIPLETS, "positive", "negative").T
    assert_ranks(scores := model.evaluate(TRIPLETS * 2), similarities, np.eye(40, 80))
    loss = F.cross_entropy(20 * torch.tensor(similarities), torch.arange(40))
    assert scores.loss == pytest.approx(loss.item(), rel=1e-3)

    # One pair has no wrong candidate, so any model would rank it perfectly.
    assert model.evaluate(PAIRS[:1]).mrr is None and model.evaluate(TRIPLETS[:1]).mrr > 0

    labelled = tiny.records(30)
    labels, own = np.array([row["label"] for row in labelled]), vectors(labelled, "text")
    assert_ranks(model.evaluate(labelled), own @ own.T - 9 * np.eye(30), labels[:, None] == labels)

    cosines = (vectors(SCORED, "sentence1") * vectors(SCORED, "sentence2")).sum(1)
    expected = spearmanr(cosines, [row["score"] for row in SCORED]).statistic
    assert model.evaluate(SCORED).spearman == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["dot", "euclidean", "manhattan"])
def test_scores_use_the_models_similarity_and_its_shorter_vectors(sentence_model, name):
    folder = sentence_model(about={"similarity_fn_name": name, "truncate_dim": 20})
    model, stock = snugfit.load(folder, precision="fp32"), SentenceTransformer(str(folder))
    sides = [stock.encode([row[key] for row in PAIRS]) for key in ("anchor", "positive")]
    matrix, scores = stock.similarity(*sides), model.evaluate(PAIRS)
    ranks = (matrix >= matrix.diag()[:, None]).sum(1)
    assert scores.mrr == pytest.approx((1 / ranks).mean().item())
    assert scores.loss == pytest.approx(F.cross_entropy(matrix, torch.arange(40)).item(), rel=1e-3)
    expected = spearmanr(matrix.diag(), [row["score"] for row in SCORED]).statistic
    assert model.evaluate(SCORED).spearman == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "rows"),
    [("dot", PAIRS), ("manhattan", TRIPLETS), ("euclidean", SCORED)],
    ids=["dot", "manhattan", "euclidean"],
)
def test_the_models_similarity_is_trained_with_and_saved(
    trained, sentence_model, tmp_path, name, rows
):
    def loss_class(stock):
        if rows is SCORED:
            return losses.CoSENTLoss(stock, scale=1, similarity_fct=stock.similarity_pairwise)
        return losses.MultipleNegativesRankingLoss(stock, scale=1, similarity_fct=stock.similarity)

    folder, changes = (
        sentence_model(about={"similarity_fn_name": name}),
        {"max_steps": 2, "warmup": 0},
    )
    found = trained(folder, rows, "whole", task="embed", **changes)
    loss = theirs(folder, loss_class)
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", "embed", loss=loss, **changes)
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 1e-3
    assert SentenceTransformer(str(tmp_path / "out")).similarity_fn_name == name


def test_large_dot_products_do_not_overflow_the_loss():
    similarities = torch.tensor([900.0, -700.0, 400.0], requires_grad=True)
    (loss := cosent(similarities, np.array([1, 0, 2]))).backward()
    assert loss.item() == pytest.approx(500)
    assert similarities.grad.tolist() == pytest.approx([1, 0, -1], abs=1e-3)


def test_a_plain_encoder_becomes_a_sentence_model_and_overwrite_removes_its_files(
    model_folder, tmp_path
):
    options = {
        "model": model_folder("roberta", "masked"),
        "out": tmp_path,
        "max_steps": 2,
        "overwrite": True,
    }
    snugfit.train(SCORED, task="embed", lora=2, lr=1e-2, **options)
    assert json.loads((tmp_path / "run.json").read_text())["recipe"]["metric"] == "spearman"
    (answer,) = snugfit.load(tmp_path, precision="fp32").predict(["w1 w2"])
    np.testing.assert_allclose(
        answer.embedding, SentenceTransformer(str(tmp_path)).encode("w1 w2"), atol=1e-4
    )
    snugfit.train(tiny.records(), **options)
    assert not (tmp_path / "modules.json").exists() and not (tmp_path / "1_Pooling").exists()


def test_a_module_that_would_be_dropped_is_refused(sentence_model, tmp_path):
    folder = sentence_model("bert", "mean", modules.LayerNorm(32))
    with pytest.raises(snugfit.InputError, match="is made of the modules"):
        snugfit.train(PAIRS, model=folder, out=tmp_path / "out")
