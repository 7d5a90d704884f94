import json

import pandas as pd
import pytest
import torch
import transformers

import snugfit
from tests import tiny

LEARNS = {"lr": 3e-3, "batch_size": 16, "epochs": 6, "precision": "fp32"}


@pytest.mark.parametrize("family", ["roberta", "modernbert mean", "gpt2"])
def test_it_learns_and_a_stock_pipeline_agrees(model_folder, tmp_path, capsys, family):
    folder, test = model_folder(family, initializer_range=0.02), tiny.records(30, seed=1)
    capsys.readouterr()
    state = torch.get_rng_state()
    run = snugfit.train(pd.DataFrame(tiny.records(200)), model=folder, out=tmp_path, **LEARNS)
    assert capsys.readouterr().out == "" and torch.equal(state, torch.get_rng_state())
    assert run.finished and snugfit.evaluate(tmp_path, test).accuracy > 0.85

    texts = [row["text"] for row in test]
    ours = snugfit.load(tmp_path, precision="fp32").predict(texts)
    stock = transformers.pipeline("text-classification", str(tmp_path), device="cpu")(texts)
    assert [answer.label for answer in ours] == [answer["label"] for answer in stock]
    assert [answer.score for answer in ours] == pytest.approx([a["score"] for a in stock], abs=1e-4)
    assert "text-classification" in (tmp_path / "README.md").read_text()


def test_patience_stops_and_the_best_weights_stay(model_folder, tmp_path):
    # Validation contradicts training, so learning only makes it worse.
    valid = [row | {"label": tiny.LABELS[(n + 1) % 3]} for n, row in enumerate(tiny.records(12, 1))]
    run = snugfit.train(
        tiny.records(200),
        model=model_folder(initializer_range=0.02),
        out=tmp_path,
        **LEARNS | {"valid": valid, "valid_every": 8, "metric": "loss", "patience": 2},
    )
    assert run.finished and run.step == run.best_step + 16 < run.steps
    kept = snugfit.evaluate(tmp_path, valid, precision="fp32")
    assert kept.loss == pytest.approx(run.scores["loss"], rel=1e-5)


def test_a_trained_folder_trains_on_with_other_labels(model_folder, tmp_path):
    snugfit.train(tiny.records(), model=model_folder(), out=tmp_path / "first", max_steps=1)
    rows = [(row["text"], [10, 9][n % 2]) for n, row in enumerate(tiny.records())]
    snugfit.train(rows, model=tmp_path / "first", out=tmp_path / "second", max_steps=1, text=0)
    assert snugfit.load(tmp_path / "second").labels == ["9", "10"]


def test_a_column_marks_validation_rows_and_cuts_are_counted(model_folder, tmp_path):
    rows = [row | {"split": "dev" if n < 5 else "train"} for n, row in enumerate(tiny.records())]
    options = {"valid_column": "split", "max_length": 12, "max_steps": 1}
    snugfit.train(rows, model=model_folder(), out=tmp_path, **options)
    counts = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert (counts["train"], counts["valid"]) == (43, 5)
    assert counts["cut"] == sum(len(row["text"].split()) > 10 for row in rows)


def test_a_model_without_a_head_does_not_predict(tmp_path):
    tiny.model("bert", transformers.AutoModel).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(snugfit.InputError, match="Train it first"):
        snugfit.load(tmp_path)
