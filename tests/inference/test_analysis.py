"""Scores by label, thresholds, declared labels, the table of mistakes and `evaluate`'s report."""

import csv
import json

import numpy as np
import pytest
from seqeval.metrics import classification_report
from sklearn.metrics import f1_score, precision_recall_fscore_support

import snugfit
from tests import tiny

FP32 = {"precision": "fp32"}


def truths_and_guesses(kind, rows, answers):
    if kind == "classify":
        return [row["label"] for row in rows], [answer.label for answer in answers]
    sides = [row["label"] for row in rows], [answer.labels for answer in answers]
    return (np.array([[name in own for name in tiny.LABELS] for own in side]) for side in sides)


@pytest.mark.parametrize("kind", ["classify", "multi-label"])
def test_scores_by_label_are_scikit_learns(model_folder, kind):
    problem = {"problem_type": "multi_label_classification"} if kind == "multi-label" else {}
    model, rows = (
        snugfit.load(model_folder("bert", kind, **problem), **FP32),
        tiny.rows_for(kind, 50),
    )
    true, guessed = truths_and_guesses(kind, rows, model.predict(rows))
    scores = model.evaluate(rows)
    expected = np.column_stack(precision_recall_fscore_support(true, guessed, zero_division=0))
    assert list(scores.by_label) == tiny.LABELS
    np.testing.assert_allclose([list(own.values()) for own in scores.by_label.values()], expected)
    assert scores.weighted_f1 == pytest.approx(f1_score(true, guessed, average="weighted"))


def test_a_taggers_are_seqevals_and_its_mistakes_name_the_word(model_folder, command, tmp_path):
    tags, rows = ["B-X", "I-X", "B-Y", "I-Y", "O"], tiny.rows_for("tag", 30)
    rows = [row | {"tags": [tags[int(word[1:]) % 5] for word in row["words"]]} for row in rows]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    snugfit.train(
        data,
        model=model_folder("bert", "masked"),
        out=tmp_path / "out",
        max_steps=9,
        lr=1e-2,
        **FP32,
    )
    guessed = [answer.tags for answer in snugfit.load(tmp_path / "out", **FP32).predict(rows)]
    files = ["--mistakes", tmp_path / "wrong.jsonl", "--report", tmp_path / "page.html"]
    done = command("evaluate", tmp_path / "out", data, "--json", "--precision", "fp32", *files)
    expected = classification_report([row["tags"] for row in rows], guessed, output_dict=True)
    by_label = json.loads(done.out)["by_label"]
    assert list(by_label) == ["X", "Y"]
    for label, own in by_label.items():
        assert list(own.values()) == pytest.approx(list(expected[label].values()))
    found = map(json.loads, (tmp_path / "wrong.jsonl").read_text().splitlines())
    assert [(m["place"], m["word"], m["true"], m["predicted"]) for m in found] == [
        (f"line {number}", word, true, guess)
        for number, (row, own) in enumerate(zip(rows, guessed, strict=True), start=1)
        for word, true, guess in zip(row["words"], row["tags"], own, strict=True)
        if true != guess
    ]
    assert "Scores by type of span" in (tmp_path / "page.html").read_text()


def test_every_mistake_is_written_whole_and_as_text(model_folder, write_csv, command, tmp_path):
    rows = [row | {"text": "=<b> " + row["text"] * 9} for row in tiny.records(90)]
    rows.insert(3, {"text": "w1", "label": ""})
    data, folder = write_csv(rows), model_folder("bert")
    answers = snugfit.load(folder, **FP32).predict(rows)
    files = ["--mistakes", tmp_path / "wrong.csv", "--report", tmp_path / "page.html"]
    # The second time, the token store is found in the cache.
    for _ in range(2):
        done = command("evaluate", folder, data, "--precision", "fp32", *files)
        assert done.status == 0 and "precision  recall" in done.out
        with (tmp_path / "wrong.csv").open(encoding="utf-8-sig") as file:
            found = [list(line.values())[:4] for line in csv.DictReader(file)]
        assert len(found) > 30 and found == [
            [f"line {number}", "'" + row["text"], row["label"], answer.label]
            for number, (row, answer) in enumerate(zip(rows, answers, strict=True), start=2)
            if row["label"] not in ("", answer.label)
        ]
    page = (tmp_path / "page.html").read_text()
    assert "Scored on 90 rows of rows.csv, with 1 skipped" in page and "=&lt;b&gt;" in page
    assert "is the input" in command("evaluate", folder, data, "--mistakes", data).err


@pytest.mark.parametrize(
    ("kind", "family"), [("qa", "bert"), ("seq2seq", "t5"), ("regress", "bert")]
)
def test_other_tasks_have_mistakes_too(model_folder, tmp_path, kind, family):
    rows, path = tiny.rows_for(kind, 6), tmp_path / "wrong.jsonl"
    model = snugfit.load(model_folder(family, kind), max_new_tokens=4, **FP32)
    model.evaluate(rows, mistakes=path, report=tmp_path / "page.html")
    found = [json.loads(line)["predicted"] for line in path.read_text().splitlines()]
    key = {"qa": "answer", "seq2seq": "completion", "regress": "value"}[kind]
    assert found == pytest.approx([getattr(answer, key) for answer in model.predict(rows)])
    assert rows[0][next(iter(rows[0]))] in (tmp_path / "page.html").read_text()


def test_a_threshold_is_fitted_stored_and_used(model_folder, tmp_path):
    rows, valid = tiny.rows_for("multi-label"), tiny.rows_for("multi-label", 60, seed=1)
    options = {"model": model_folder("bert"), "out": tmp_path, "max_steps": 2, **FP32}
    run = snugfit.train(rows, valid=valid, threshold="auto", **options)
    threshold, answers = run.scores["threshold"], snugfit.load(tmp_path, **FP32).predict(valid)
    true, guessed = truths_and_guesses("multi-label", valid, answers)
    probabilities = np.array([list(answer.scores.values()) for answer in answers])
    assert threshold != 0.5 and np.array_equal(guessed, probabilities > threshold)
    best = max(f1_score(true, probabilities > n / 1000, average="micro") for n in range(1, 1000, 9))
    assert run.scores["micro_f1"] == pytest.approx(f1_score(true, guessed, average="micro"))
    assert run.scores["micro_f1"] >= best
    fixed = snugfit.evaluate(tmp_path, valid, threshold=0.7, **FP32)
    assert fixed.micro_f1 == pytest.approx(f1_score(true, probabilities > 0.7, average="micro"))
    with pytest.raises(snugfit.InputError, match="--threshold needs rows with several labels"):
        snugfit.train(tiny.records(), threshold=0.3, overwrite=True, **options)
    with pytest.raises(snugfit.InputError, match="between 0 and 1"):
        snugfit.load(tmp_path, threshold=30)


def test_declared_labels_keep_their_order_and_need_no_training_row(
    model_folder, write_csv, command, tmp_path
):
    valid = write_csv([*tiny.records(6), {"text": "w5", "label": "fish"}], "valid.csv")
    job = [
        "train",
        write_csv(tiny.records()),
        "--valid",
        valid,
        "--model",
        model_folder(),
        "--max-steps",
        2,
    ]
    job += ["--out", tmp_path / "out"]
    assert "declare every label with --labels" in command(*job).err
    assert "'bird' is not among --labels" in command(*job, "--labels", "dog,fish,cat").err
    done = command(*job, "--labels", "dog,fish,cat,bird", "--time-limit", "0s")
    assert done.status == 4 and "'fish', which no training row has" in done.err
    assert "holds another run" in command(*job, "--labels", "fish,dog,cat,bird").err
    assert command("train", "--out", tmp_path / "out").status == 0
    assert snugfit.load(tmp_path / "out").labels == ["dog", "fish", "cat", "bird"]
