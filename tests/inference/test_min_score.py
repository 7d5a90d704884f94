"""`--min-score` withholds the answers that are less sure, and `evaluate` says what that costs."""

import csv
import json

import numpy as np
import openpyxl
import pytest

import snugfit
from snugfit.tasks.confidence import CoverageCurve
from tests import tiny

CPU = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def sure(model_folder):
    """A model's folder, rows, its answers without a least score, and their median score."""
    rows = tiny.records(21, longest=8)
    answers = snugfit.load(folder := model_folder("bert"), **CPU).predict(rows)
    low, high = sorted(answer.score for answer in answers)[9:11]
    return folder, rows, answers, (low + high) / 2


def test_an_unsure_label_is_null_and_evaluate_scores_the_rest(sure):
    folder, rows, answers, least = sure
    model = snugfit.load(folder, min_score=least, **CPU)
    found = model.predict(rows)
    assert [a.label for a in found] == [a.label if a.score >= least else None for a in answers]
    assert [a.scores for a in found] == [a.scores for a in answers]
    assert model.predict(rows, min_score=0) == answers
    assert found.to_frame()["label"].isna().sum() == 10
    right = [a.label == row["label"] for a, row in zip(found, rows, strict=True) if a.label]
    scores = model.evaluate(rows)
    assert (scores.coverage, scores.covered_accuracy) == pytest.approx((11 / 21, np.mean(right)))


@pytest.mark.parametrize(
    "name",
    ["a.csv", *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("a.jsonl", "a.xlsx"))],
)
def test_every_format_leaves_the_label_empty(sure, command, write_csv, tmp_path, name):
    folder, rows, answers, least = sure
    options = "--min-score", least, "--precision", "fp32", "--out", (out := tmp_path / name)
    assert command("predict", folder, write_csv(rows), *options).status == 0
    if name == "a.xlsx":
        labels = [row[0] for row in openpyxl.load_workbook(out).active.values][1:]
    else:
        lines = out.read_text(encoding="utf-8-sig").splitlines()
        found = csv.DictReader(lines) if name == "a.csv" else map(json.loads, lines)
        labels = [line["label"] or None for line in found]
    assert labels == [a.label if a.score >= least else None for a in answers]


@pytest.mark.exhaustive
def test_a_stopped_prediction_starts_again_with_another_min_score(sure, write_csv):
    folder, rows, *_ = sure
    paths, models = [write_csv(rows)], (snugfit.load(folder, min_score=x) for x in (0.4, 0.5))
    assert len({model._predictor.identity(paths, ()) for model in models}) == 2


def test_a_tagger_withholds_unsure_words_and_their_spans(model_folder):
    rows, model = tiny.rows_for("tag", 6, longest=12), snugfit.load(model_folder("bert", "tag"))
    answers = model.predict(rows)
    least = float(np.median([span["score"] for answer in answers for span in answer.spans]))
    found, scores = model.predict(rows, min_score=least), model.evaluate(rows, min_score=least)
    tags = [tag for answer in found for tag in answer.tags]
    assert 0 < scores.coverage == pytest.approx(np.mean([tag is not None for tag in tags]))
    spans = [span for answer in found for span in answer.spans]
    assert spans and all(span["score"] >= least for span in spans)


@pytest.mark.exhaustive
def test_an_unsure_answer_to_a_question_is_null(model_folder):
    model = snugfit.load(model_folder("bert", "qa"), min_score=0.99)
    (found,) = model.predict([{"question": "w1", "context": "w2 w3 w4"}])
    assert (found.answer, found.start, found.end) == (None, None, None) and 0 < found.score < 0.99


def test_it_is_refused_where_it_means_nothing(model_folder):
    with pytest.raises(snugfit.InputError, match="--min-score is a probability"):
        snugfit.load(model_folder("bert"), min_score=80)
    with pytest.raises(snugfit.InputError, match="--min-score does not apply to a regression"):
        snugfit.load(model_folder("bert", "regress"), min_score=0.5)


def test_each_point_of_the_curve_is_what_its_min_score_gives():
    random, curve = np.random.default_rng(0), CoverageCurve()
    scores = 1 - random.random(3000) ** 4
    is_right = random.random(3000) < scores
    for part in np.array_split(np.arange(3000), 4):
        curve.add(scores[part], is_right[part])
    points = curve.points()
    assert len(points) > 40 and points[0][1] == 1
    for least, coverage, accuracy in points:
        kept = scores >= float(f"{least:g}")
        assert (coverage, accuracy) == pytest.approx((kept.mean(), is_right[kept].mean()))
