import json
import shutil
import statistics
from collections import Counter

import pytest

import snugfit
from tests import tiny

OPTIONS = {"max_steps": 3, "lr": 1e-2, "precision": "fp32", "folds": 3}


def out_of_fold(out):
    return list(map(json.loads, (out / "out_of_fold.jsonl").read_text().splitlines()))


def test_every_row_is_predicted_once_by_the_model_that_held_it_out(model_folder, tmp_path):
    rows = [*tiny.records(36), {"text": "w1 w2", "label": "rare"}]
    rows.insert(5, {"text": "", "label": "cat"})
    run = snugfit.train(iter(rows), model=model_folder(), out=tmp_path, **OPTIONS)
    answers = out_of_fold(tmp_path)
    assert [answer["row"] for answer in answers] == [n for n in range(38) if n != 5]
    assert all(answer["input_label"] == rows[answer["row"]]["label"] for answer in answers)
    sizes = Counter((answer["fold"], answer["input_label"]) for answer in answers)
    assert {count for (_, label), count in sizes.items() if label != "rare"} == {4}

    accuracies = []
    for fold, own in enumerate(run.folds, start=1):
        held = [answer for answer in answers if answer["fold"] == fold]
        expected = snugfit.load(own.out, precision="fp32").predict([rows[a["row"]] for a in held])
        assert [answer["score"] for answer in held] == pytest.approx([a.score for a in expected])
        accuracies.append(statistics.fmean(a["label"] == a["input_label"] for a in held))
        assert json.loads((own.out / "run.json").read_text())["rows"]["train"] == 37 - len(held)
    assert run.scores["accuracy"] == pytest.approx(statistics.fmean(accuracies))
    assert run.spread["accuracy"] == pytest.approx(statistics.stdev(accuracies))


def test_it_resumes_from_the_folder_alone_and_overwrite_starts_every_fold_again(
    model_folder, write_csv, command, tmp_path
):
    data, out = write_csv(tiny.records(30)), tmp_path / "out"
    options = OPTIONS | {"model": model_folder(), "max_steps": 2}
    whole = snugfit.train(data, out=tmp_path / "whole", **options)
    assert not snugfit.train(data, out=out, time_limit="0s", **options).finished
    for _ in range(2):
        stopped = command("train", "--out", out, "--time-limit", "0s")
        assert stopped.status == 4, stopped.err
    done = command("train", "--out", out)
    assert done.status == 0 and "±" in done.out and "over 3 folds" in done.out
    assert json.loads((out / "folds.json").read_text())["scores"] == whole.scores
    assert out_of_fold(out) == out_of_fold(tmp_path / "whole")
    assert "holds another run" in command("train", "--out", out, "--folds", 4).err

    snugfit.train(data, out=out, overwrite=True, time_limit="0s", **options | {"seed": 1})
    assert not (out / "fold-2/run.json").exists() and not (out / "out_of_fold.jsonl").exists()
    assert snugfit.train(out=out).scores != whole.scores


def test_bad_uses_are_refused(model_folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for changes, message in [
        ({}, "holds something else"),
        ({"out": tmp_path / "new", "valid_size": 3}, "only one of"),
        ({"out": tmp_path / "new", "folds": 100}, "more than the 48 rows"),
        ({"out": tmp_path / "new", "fold": 4}, "--fold needs --folds of at least"),
    ]:
        with pytest.raises(snugfit.InputError, match=message):
            snugfit.train(
                tiny.records(), **OPTIONS | {"model": model_folder(), "out": tmp_path} | changes
            )


def test_overwrite_replaces_a_run_with_folds_and_folds_with_a_run(
    model_folder, write_csv, tmp_path
):
    rows = [{"text": row["text"], "row": row["label"]} for row in tiny.records(12)]
    data, out = write_csv(rows), tmp_path / "out"
    job = {"label": "row", "model": model_folder(), "out": out, "max_steps": 2, "overwrite": True}

    def names():
        return sorted(file.name for file in out.iterdir())

    snugfit.train(data, **job)
    (out / "fold-2").mkdir()
    (out / "fold-2/notes.txt").write_text("mine")
    plain = names()
    with pytest.raises(snugfit.BudgetError):
        snugfit.train(data, folds=2, ram="100MiB", **job)
    assert names() == plain

    assert not snugfit.train(data, folds=2, time_limit="0s", **job).finished
    assert len(snugfit.train(out=out).folds) == 2
    assert names() == ["fold-1", "fold-2", "folds.json", "out_of_fold.jsonl"]
    found = [(answer["row"], answer["input_row"]) for answer in out_of_fold(out)]
    assert found == [(number, row["row"]) for number, row in enumerate(rows)]
    with pytest.raises(snugfit.InputError, match="a model for each fold"):
        snugfit.load(out)
    with pytest.raises(snugfit.InputError, match="is the model in --out"):
        snugfit.train(data, **job | {"model": out / "fold-1"})

    snugfit.train(data, **job)
    assert names() == plain and [file.name for file in out.glob("fold-2/*")] == ["notes.txt"]


@pytest.mark.parametrize("chats", [False, True], ids=["texts", "chats"])
def test_preferences_without_a_prompt_column_are_answered_from_their_shared_start(
    model_folder, monkeypatch, tmp_path, chats
):
    def whole(prompt, answer):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return turns if chats else f"{prompt} {answer}"

    base = shutil.copytree(model_folder("llama", "causal"), tmp_path / "base")
    if chats:
        (base / "chat_template.jinja").write_text(
            "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
            "{% if add_generation_prompt %}assistant {% endif %}"
        )
    monkeypatch.setattr("snugfit.inference.trained_model._NEW_TOKENS", 3)
    prompts = [f"w{n} w{n + 20}" for n in range(6)]
    rows = [{"chosen": whole(p, "w100"), "rejected": whole(p, "w90")} for p in prompts]
    run = snugfit.train(rows, model=base, out=tmp_path / "out", **OPTIONS | {"folds": 2})
    answers = out_of_fold(run.out)
    assert [(a["row"], a["chosen"].strip()) for a in answers] == [(n, "w100") for n in range(6)]
    expected = [snugfit.load(fold.out, precision="fp32").predict(prompts) for fold in run.folds]
    for answer in answers:
        assert answer["completion"] == expected[answer["fold"] - 1][answer["row"]].completion
