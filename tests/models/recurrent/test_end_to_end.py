"""The recurrent families as users meet them."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import snugfit
from snugfit.config.recipe import Recipe
from snugfit.data.encoders import marks
from snugfit.models.recurrent.embeddings.characters import CharacterEmbedding
from snugfit.training.schedule import first_beta
from tests import tiny
from tests.models.recurrent.test_foreign_files import embedded

FLAIR = Path(__file__).with_name("foreign") / "flair"
SMALL = {"hidden_size": 16, "layers": 2, "batch_size": 12, "device": "cpu"}
TAGGER = {"model": "bilstm-crf", "hidden_size": 16, "batch_size": 8, "device": "cpu"}


def steps_of(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "lr" in line]


def test_a_language_model_and_then_a_classifier_that_unfreezes_in_stages(tmp_path):
    rows, lm, out = tiny.records(120, longest=12), tmp_path / "lm", tmp_path / "classifier"
    first = snugfit.train(
        iter(rows), model="awd-lstm", task="lm", out=lm, max_length=10, lr=0.03, **SMALL
    )
    words = json.loads((lm / "vocabulary.json").read_text())["words"]
    assert first.scores["perplexity"] < len(words) / 2
    assert snugfit.evaluate(lm, rows).perplexity < len(words) / 2
    alone, *_ = snugfit.load(lm, max_new_tokens=5).predict(["w1 w2"])
    assert alone == snugfit.load(lm, max_new_tokens=5).predict(["w1 w2", "w40 w41 w42 w43"])[0]

    run = snugfit.train(rows, model=lm, out=out, batch_size=12, device="cpu")
    rates = np.array([step["lr"] for step in steps_of(out)])
    assert [stage.max() for stage in np.split(rates, [9, 18, 27])] == pytest.approx(
        [2e-2, 1e-2, 5e-3, 1e-3]
    )
    # Chance is a third. The 12 validation rows alone would pass or fail by luck.
    assert snugfit.evaluate(run.out, rows).accuracy > 0.5
    assert "snugfit.load" in (out / "README.md").read_text()

    snugfit.train(
        rows, model=lm, out=out, max_steps=4, unfreeze_every=2, valid_size=0, overwrite=True
    )
    before, after = tiny.weights(lm), tiny.weights(out)
    changed = {
        key.split(".")[2] for key in before if "body" in key and not before[key].equal(after[key])
    }
    assert changed == {"1"}


@pytest.mark.parametrize(
    "options",
    [
        [
            "--model",
            "awd-lstm",
            "--layers",
            1,
            "--hidden-size",
            401,
            "--vocabulary-size",
            40,
            "--backward",
        ],
        [
            "--model",
            "bilstm-crf",
            "--hidden-size",
            4,
            "--embeddings",
            FLAIR / "forward.pt",
            "--pool",
            "max",
        ],
    ],
)
def test_a_new_models_run_resumes_and_is_repeated(command, tmp_path, options):
    rows = tiny.rows_for("tag" if "bilstm-crf" in options else "classify", longest=4)
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = ["train", data, "--out", tmp_path / "out", "--max-steps", 2, *options]
    assert command(*job, "--time-limit", "0s").status == 4
    assert command("train", "--out", tmp_path / "out").status == 0
    assert "already finished" in command(*job).err
    assert command("check", data, *options[:2]).status == 0
    assert command("plan", data, *options).status == 0


def test_one_cycle_dips_the_first_beta():
    recipe = Recipe(schedule="one-cycle", warmup=0.3, betas=(0.8, 0.99), beta_dip=0.125)
    assert [first_beta(recipe, step, 100) for step in (0, 15, 30, 99)] == pytest.approx(
        [0.8, 0.75, 0.7, 0.8], abs=1e-3
    )


@pytest.mark.parametrize("kind", ["classify", "multi-label", "regress", "pairs"])
def test_a_forward_and_a_backward_model_form_an_ensemble(tmp_path, kind):
    rows, folders = tiny.rows_for(kind, 36), [tmp_path / "forward", tmp_path / "backward"]
    for backward, out in enumerate(folders):
        options = SMALL | tiny.options_for(kind) | {"backward": bool(backward), "max_steps": 6}
        snugfit.train(rows, model="qrnn", out=out, **options)

    def numbers(model):
        return np.array(
            [[*a.scores.values()] if a.scores else a.value for a in model.predict(rows)]
        )

    both = snugfit.load(folders[0], ensemble=folders[1])
    separate = [numbers(snugfit.load(folder)) for folder in folders]
    assert not np.allclose(*separate)
    assert np.allclose(numbers(both), np.mean(separate, axis=0), atol=1e-6)
    if kind == "classify":
        true = [tiny.LABELS.index(row["label"]) for row in rows]
        expected = -np.log(numbers(both)[np.arange(36), true]).mean()
        assert both.evaluate(iter(rows)).loss == pytest.approx(expected, rel=1e-4)


def test_a_taggers_folder_holds_all_its_embeddings(tmp_path, model_folder):
    sources = shutil.copytree(FLAIR, tmp_path / "sources")
    shutil.copytree(model_folder("bert"), sources / "bert")
    lines = (f"w{n} {int(n % 3 == 0)} {int(n % 3 == 1)} {int(n % 3 == 2)}" for n in range(90))
    (sources / "glove.txt").write_text("\n".join(lines))
    embeddings = [sources / name for name in ("glove.txt", "forward.pt", "bert")]
    rows = [
        {"words": r["words"], "tags": [t[0] + "T" for t in r["tags"]]}
        for r in tiny.rows_for("tag", 90, longest=9)
    ]
    options = TAGGER | {"optimizer": "adamw", "lr": 1e-2, "dropout": 0, "epochs": 8}
    run = snugfit.train(rows, out=tmp_path / "out", embeddings=embeddings, pool="min", **options)
    assert run.scores["accuracy"] > 0.9
    shutil.rmtree(sources)
    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    table, model = Path(moved, "pooled.sqlite").read_bytes(), snugfit.load(moved)
    texts = ["w3 w4 w5", "", "w3 " * 300 + "x" * 2000, "w5 w3"]
    answers = model.predict(texts)
    assert answers[0].tags == ["BT", "IT", "OT"]
    assert [len(answer.tags) for answer in answers] == [3, 0, 301, 2]
    assert answers[3].spans[0]["score"] == pytest.approx(
        model.predict(texts[3:])[0].spans[0]["score"], abs=1e-3
    )
    assert model.evaluate(rows).accuracy > 0.9
    assert Path(moved, "pooled.sqlite").read_bytes() == table
    assert (
        snugfit.train(rows, model=moved, out=tmp_path / "more", max_steps=1).scores["accuracy"]
        > 0.9
    )


def test_a_frozen_transformer_gives_its_last_layer_at_first_tokens(model_folder):
    folder, sentences = model_folder("roberta"), [["w5", "w6", "w7"], ["w9"]]
    stock, tokenizer = transformers.AutoModel.from_pretrained(folder), tiny.tokenizer()
    inputs = (tokenizer(" ".join(words), return_tensors="pt") for words in sentences)
    expected = torch.cat([stock(**encoded)[0][0, 1:-1] for encoded in inputs]).detach()
    assert np.allclose(embedded(folder, sentences), expected, atol=1e-5)


@pytest.mark.parametrize("disk_is_full", [False, True])
def test_frozen_embeddings_are_computed_once_if_the_disk_has_room(
    tmp_path, monkeypatch, disk_is_full
):
    embed, seen = CharacterEmbedding.embed, []
    monkeypatch.setattr(
        CharacterEmbedding, "embed", lambda self, s, out: seen.extend(s) or embed(self, s, out)
    )
    # The saved model has no cache, so its check would embed a few rows again.
    monkeypatch.setattr("snugfit.training.folder_check.FolderCheck.run", lambda *given: None)
    rows = tiny.rows_for("tag", 30)
    options = TAGGER | {"embeddings": FLAIR / "forward.pt", "epochs": 3, "valid_size": 4}
    if disk_is_full:
        with monkeypatch.context() as full:
            full.setattr("snugfit.models.recurrent.embeddings.stack.MIN_FREE_DISK_BYTES", 2**62)
            snugfit.train(rows, out=tmp_path / "recomputed", **options)
        assert len(seen) >= 90
        seen.clear()
    snugfit.train(rows, out=tmp_path / "stored", **options)
    assert len(seen) == 30
    if disk_is_full:
        assert (
            tiny.relative_error(*(tiny.weights(tmp_path / n) for n in ("stored", "recomputed")))
            < 1e-4
        )


def test_a_plan_counts_frozen_embeddings_in_one_epoch_only(monkeypatch):
    embed, seen = CharacterEmbedding.embed, []
    monkeypatch.setattr(
        CharacterEmbedding, "embed", lambda self, s, out: seen.extend(s) or embed(self, s, out)
    )
    # On this clock, embedding a sentence takes a second and nothing else takes any time.
    monkeypatch.setattr(
        "snugfit.training.forecast.time", SimpleNamespace(perf_counter=lambda: len(seen))
    )
    options = TAGGER | {"embeddings": FLAIR / "forward.pt", "epochs": 50, "valid_size": 0}
    assert 20 < snugfit.plan(tiny.rows_for("tag", 40), **options).seconds < 80


def test_the_taggers_recipe_ends_when_its_learning_rate_is_below_the_minimum(tmp_path):
    options = TAGGER | {"embeddings": FLAIR / "word2vec.txt", "valid_size": 2, "min_delta": 9}
    run = snugfit.train(tiny.rows_for("tag", 10, longest=4), out=tmp_path, **options)
    assert run.finished and run.step == 1 + 3 * 10
    assert steps_of(tmp_path)[-1]["lr"] == pytest.approx(0.1 / 2**9)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The NASA man", "xxmaj the xxup nasa man"),
        ("I love Köln, ÉTÉ", "i love xxmaj köln, xxup été"),
        ("no!!!! so so so good", "no xxrep 4 ! xxwrep 3 so good"),
    ],
)
def test_capitals_and_repeats_become_marks(text, expected):
    assert marks.marked(text) == expected
    assert marks.unmarked(expected) == text.replace("I ", "i ")


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("tag", ["--model", "bilstm-crf"], "needs --embeddings"),
        ("tag", ["--model", "awd-lstm"], "cannot do --task tag"),
        ("tag", ["--model", "bilstm-crf", "--embeddings", "glove.txt"], "no such file"),
        ("tag", ["--model", "bilstm-crf", "--embeddings", "char-lstm"], "already trained"),
        (
            "tag",
            ["--model", "bilstm-crf", "--embeddings", FLAIR / "old.kv", "--pool", "min"],
            "--pool needs",
        ),
        ("tag", ["--model", "bilstm-crf", "--pool-capitalised"], "needs --pool"),
        ("tag", ["--model", "bilstm-crf", "--class-weights", "balanced"], "does not apply"),
        ("classify", ["--model", "bilstm-crf"], "cannot do --task classify"),
        ("classify", ["--model", "char-lstm"], "Give --task lm"),
        ("classify", ["--model", "qrnn", "--lora", 4], "does not apply to qrnn"),
        ("classify", ["--model", "qrnn", "--precision", "bf16"], "run in fp32"),
        ("classify", ["--model", "qrnn", "--vocabulary-size", 5], "Raise --vocabulary-size"),
        (
            "classify",
            ["--model", FLAIR.with_name("awd_lstm"), "--hidden-size", 99],
            "is fixed by",
        ),
        (
            "classify",
            ["--model", FLAIR / "forward.pt", "--task", "lm", "--backward"],
            "is fixed by",
        ),
        ("classify", ["--model", FLAIR / "word2vec.txt"], "not a file of weights"),
        ("answers", ["--model", "awd-lstm", "--task", "lm"], "cannot learn to write answers"),
    ],
)
def test_mistakes_are_explained(command, tmp_path, kind, options, cause):
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, tiny.rows_for(kind))))
    outcome = command("train", data, "--out", tmp_path / "out", *options)
    assert outcome.status == 2 and cause in outcome.err


def test_a_model_too_large_is_refused_before_it_is_made():
    forecast = snugfit.plan(
        tiny.records(), model="awd-lstm", hidden_size=1500, ram="200MiB", device="cpu"
    )
    assert not forecast.fits and forecast.memory["weights"] > 100 * 2**20


def test_a_classifiers_minimum_budget_does_not_grow_with_its_documents():
    def activations(words):
        rows = [
            {"text": " ".join(tiny.WORDS[:100] * words), "label": label} for label in tiny.LABELS
        ]
        options = SMALL | {"max_length": 10**6, "ram": "1MiB"}
        return snugfit.plan(rows, model="awd-lstm", **options).memory["activations"]

    assert activations(200) == activations(2)
