import json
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
