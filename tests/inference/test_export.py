"""An exported model in onnxruntime, against `predict`."""

import json

import numpy as np
import onnxruntime
import pytest
import transformers

import snugfit
from tests import tiny
from tests.inference.agreement import assert_export_agrees
from tests.sampling import exhaustive


def run_onnx(folder, *texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(*texts, padding=True, truncation=True, return_tensors="np")
    return onnxruntime.InferenceSession(folder / "model.onnx").run(None, dict(inputs)), inputs


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("classify", "roberta"),
        ("qa", "bert"),
        ("embed", "mpnet"),
        *exhaustive(("tag", "distilbert")),
    ],
)
def test_it_gives_predicts_answers_at_any_length_and_batch_size(
    model_folder, command, tmp_path, kind, family
):
    trained, out = tmp_path / "trained", tmp_path / "onnx"
    snugfit.train(tiny.rows_for(kind), model=model_folder(family, kind), out=trained, max_steps=1)
    assert command("export", trained, "--to", "onnx", "--out", out).status == 0
    assert b"site-packages" not in (out / "model.onnx").read_bytes()
    assert_export_agrees(trained, out, tiny.rows_for(kind, 6, longest=200))
    model = snugfit.load(
        trained, precision="fp32", **{"max_answer_length": 128} if kind == "qa" else {}
    )
    labels = json.loads((out / "snugfit-export.json").read_text())["labels"]
    for count, longest in ((1, 3), (5, 100), (16, 20)):
        rows = tiny.rows_for(kind, count, seed=count, longest=longest)
        answers = model.predict(rows)
        if kind == "qa":
            (starts, ends), inputs = run_onnx(
                out, *([row[k] for row in rows] for k in ("question", "context"))
            )
            for answer, start, end, window in zip(
                answers, starts, ends, inputs.encodings, strict=True
            ):
                inside = [n for n, part in enumerate(window.sequence_ids) if part == 1]
                _, first, last = max(
                    (start[a] + end[b], a, b) for a in inside for b in inside if a <= b
                )
                assert (answer.start, answer.end) == (
                    window.offsets[first][0],
                    window.offsets[last][1],
                )
            continue
        texts = [row.get("text") or row.get("anchor") or " ".join(row["words"]) for row in rows]
        (outputs,), _ = run_onnx(out, texts)
        for answer, own in zip(answers, outputs, strict=True):
            if kind == "tag":
                assert answer.tags == [labels[n] for n in own[1 : 1 + len(answer.tags)].argmax(1)]
            elif kind == "embed":
                np.testing.assert_allclose(answer.embedding, own, atol=1e-4)
            else:
                np.testing.assert_allclose(
                    list(answer.scores.values()), np.exp(own) / np.exp(own).sum(), atol=1e-4
                )


def test_int8_is_smaller_answers_rows_alone_and_a_wrong_export_is_not_kept(
    model_folder, monkeypatch, tmp_path
):
    folder, out = (
        model_folder("bert", hidden_size=128, intermediate_size=512, initializer_range=0.05),
        tmp_path / "onnx",
    )
    done = snugfit.export(folder, out, int8=True)
    assert (
        1e-4 < done.error < 0.2
        and done.size_bytes < (folder / "model.safetensors").stat().st_size / 2
    )
    model, rows = snugfit.load(out), tiny.records(5)
    assert model.predict(rows) == [model.predict([row])[0] for row in rows]
    assert model.evaluate(rows).loss != snugfit.evaluate(folder, rows, precision="fp32").loss
    with pytest.raises(snugfit.InputError, match="Add --overwrite"):
        snugfit.export(folder, out)
    before = (out / "model.onnx").read_bytes()
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "run", lambda *given: [-own for own in run(*given)]
    )
    with pytest.raises(snugfit.InputError, match="so it was not kept"):
        snugfit.export(folder, out, overwrite=True)
    assert (out / "model.onnx").read_bytes() == before and list(tmp_path.iterdir()) == [out]
    (out / "notes.txt").write_text("mine")
    with pytest.raises(snugfit.InputError, match="not an export's"):
        snugfit.export(folder, out, overwrite=True)


def test_what_cannot_be_exported_is_refused(model_folder, tmp_path):
    with pytest.raises(snugfit.InputError, match="is a language model"):
        snugfit.export(model_folder("gpt2", "causal"), tmp_path / "onnx")
    with pytest.raises(snugfit.InputError, match="Train it first"):
        snugfit.export(model_folder("bert", "embed"), tmp_path / "onnx")
    with pytest.raises(snugfit.BudgetError, match="The least that works"):
        snugfit.export(model_folder("bert"), tmp_path / "onnx", ram="300MiB")
