"""A poor run says so and names a remedy. A sound one is left in peace."""

import json
import math
import re
from contextlib import ExitStack
from dataclasses import asdict

import numpy as np
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier

import snugfit
from snugfit.config.options import TrainOptions
from snugfit.config.recipe import Recipe
from snugfit.reporting.summaries import run_summary
from snugfit.tasks.registry import task_of_kind
from snugfit.training import setup
from snugfit.training.advice import TrainingLoss, judged
from tests import tiny

THREE = {"loss": 1.03, "accuracy": 0.45, "macro_f1": 0.21, "mcc": 0.0}
MANY = {"loss": 4.34, "accuracy": 0.013, "macro_f1": 0.0, "mcc": 0.0}
RARE = {"loss": 0.1, "accuracy": 0.98, "macro_f1": 0.49, "mcc": 0.0}
SEVERAL = {"loss": 0.15, "micro_f1": 0.3}
SPANS, MEAN = {"loss": 0.35, "span_f1": 0.0}, {"loss": 2.2, "pearson": 0.0, "mae": 1.3}


def labelled(loss, accuracy, mcc, **more):
    return {"loss": loss, "accuracy": accuracy, "macro_f1": accuracy, "mcc": mcc, **more}


def said(kind, scores, baseline, training, before=None, valid=500, steps=1000, **recipe):
    task = object.__new__(task_of_kind(kind))
    task.__class__ = type("Any", (type(task),), {"available_metrics": task.metrics})
    record = {"scores": scores, "scores_uncalibrated": None, "scores_before": before, "step": steps}
    record["recipe"] = asdict(Recipe(metric=task.metrics[0], **recipe))
    record |= {"rows": {"valid": valid, "cut": 0, "read": 5000}, "own_code": {"loss_fn": None}}
    return judged(record, task, TrainingLoss(*training), baseline, 3e-5)


def perplexity(value):
    return {"loss": math.log(value), "perplexity": value}


def ranked(mrr, loss):
    return {"mrr": mrr, "loss": loss}


@pytest.mark.parametrize(
    ("run", "more"),
    [
        # Overconfident: its validation loss is above the baseline's.
        (("classify", labelled(1.2, 0.69, 0.48), THREE, (1.0, 0.1)), {}),
        # Underconfident, but right.
        (("classify", labelled(4.1, 0.8, 0.8), MANY, (4.3, 4.1)), {}),
        (("classify", labelled(0.06, 0.98, 0.45), RARE, (0.3, 0.03)), {}),
        (("classify", labelled(0.9, 0.5, 0.0), THREE, (1.0, 0.2)), {"valid": 4}),
        (("classify", {}, MANY, (0.05, 0.06)), {"valid": 0}),
        (("multi-label", {}, SEVERAL, (1.3, 0.4)), {"valid": 0, "class_weights": "balanced"}),
        (("classify", labelled(0.1, 1, 0), {"loss": 0.0, "mcc": 0.0}, (1.0, 0.1)), {}),
        (("classify", labelled(0.1, 0.97, 0.9), THREE, (0.1, 0.05), labelled(0.09, 0.98, 0.9)), {}),
        (("multi-label", {"loss": 0.09, "micro_f1": 0.52}, SEVERAL, (0.3, 0.08)), {}),
        (("tag", {"loss": 0.33, "span_f1": 0.4}, SPANS, (0.9, 0.03)), {}),
        (("regress", {"loss": 1.4, "pearson": 0.6}, MEAN, (5.0, 0.4)), {}),
        (("preference", {"loss": 0.67, "accuracy": 0.6}, {"accuracy": 0.5}, (0.69, 0.65)), {}),
        (("causal", perplexity(29), {}, (3.5, 3.5), perplexity(31)), {}),
        (("causal", {}, {}, (3.4, 3.5)), {"valid": 0}),
        (("embed", ranked(0.68, 1.0), {}, (1.0, 0.5), ranked(0.7, 1.1)), {"valid": 40}),
    ],
)
def test_a_sound_run_gets_no_advice(run, more):
    assert said(*run, **more) is None


def test_a_run_that_has_barely_learnt_is_told_the_likely_remedy():
    def remedy(*run, **more):
        finding, _, how = said(*run, **more).partition(". ")
        assert finding.startswith("The model has barely learnt")
        return how

    slow, flat = labelled(4.2, 0.3, 0.29), labelled(1.03, 0.45, 0)
    assert "--epochs" in remedy("classify", slow, MANY, (4.3, 4.2), steps=54)
    assert "too low" in remedy("classify", {}, MANY, (4.3, 4.2), valid=0, lr=1e-7)
    assert "too high" in remedy("classify", flat, THREE, (1.1, 1.03), lr=0.01)
    assert "right columns" in remedy("classify", flat, THREE, (1.1, 1.03))
    assert "Add rows" in remedy("classify", labelled(2.5, 0.37, 0.02), THREE, (1.1, 0.1))
    only_the_majority = labelled(0.08, 0.98, 0, roc_auc=0.9)
    assert "--class-weights" in remedy("classify", only_the_majority, RARE, (0.3, 0.08))
    timid = {"loss": 0.13, "micro_f1": 0.1, "roc_auc": 0.8}
    assert "--threshold auto" in remedy("multi-label", timid, SEVERAL, (0.3, 0.13))
    assert "--freeze" in remedy("tag", SPANS, SPANS, (1.0, 0.3), freeze="all")
    assert "--epochs" in remedy("regress", {"loss": 6, "pearson": 0.8}, MEAN, (9, 6), steps=20)
    assert "--epochs" in remedy("qa", {"loss": 5, "f1": 0.04}, {"f1": 0.0}, (5.5, 5), steps=20)
    assert "find-lr" in remedy("causal", perplexity(90), {}, (4.6, 4.5))


@pytest.mark.parametrize(
    ("run", "more", "expected"),
    [
        (("causal", perplexity(40), {}, (3.5, 3.6), perplexity(31)), {}, "worse.*lower --lr"),
        (("causal", perplexity(60), {}, (3.5, 0.5), perplexity(31)), {}, "worse.*Add rows"),
        (("causal", {}, {}, (3.0, 8.0)), {"valid": 0, "lr": 0.01}, "worse.*too high"),
        (("embed", ranked(0.5, 2), {}, (1, 0.9), ranked(0.7, 1)), {}, "worse.*lower --lr"),
        (("embed", ranked(0.7, 1), {}, (1, 1), ranked(0.7, 1)), {"lr": 1e-9}, "helped.*too low"),
    ],
)
def test_a_run_that_is_no_better_than_its_start_is_told_the_likely_remedy(run, more, expected):
    assert re.search(expected, said(*run, **more))


def test_the_baseline_and_the_advice_are_wherever_the_scores_are(model_folder, tmp_path, caplog):
    rows, valid = tiny.records(16, longest=8), tiny.records(40, seed=1, longest=8)
    run = snugfit.train(rows, valid=valid, model=model_folder(), out=tmp_path, max_steps=1, lr=1e-9)
    true = [row["label"] for row in valid]
    dummy = DummyClassifier().fit(true, true)
    guesses = dummy.predict(true)
    expected = {
        f"{a}_f1": metrics.f1_score(true, guesses, average=a) for a in ("macro", "weighted")
    }
    expected["loss"] = metrics.log_loss(true, dummy.predict_proba(true))
    expected["accuracy"] = accuracy = metrics.accuracy_score(true, guesses)
    assert {name: run.baseline[name] for name in expected} == pytest.approx(expected)
    assert snugfit.evaluate(tmp_path, valid).baseline == run.baseline
    assert json.loads((tmp_path / "run.json").read_text())["advice"] == run.advice
    page, card = ((tmp_path / name).read_text() for name in ("report.html", "README.md"))
    for shown in (run_summary(run), page, card):
        assert f"{accuracy:.4g}" in shown and "--lr 1e-09 is probably too low" in shown
    assert run.advice in caplog.text


def baseline_of(kind, model):
    rows = tiny.rows_for(kind, 30, longest=8)
    options = TrainOptions.of({"model": str(model), "valid": rows} | tiny.options_for(kind))
    with ExitStack() as stack:
        return rows, setup.prepare(rows, options, stack, lambda event: None).job.baseline


def test_the_baselines_of_other_tasks(model_folder):
    rows, found = baseline_of("regress", model_folder("bert"))
    values = np.array([row["label"] for row in rows])
    expected = values.var(), np.abs(values - values.mean()).mean()
    assert (found["loss"], found["mae"]) == pytest.approx(expected)

    rows, found = baseline_of("tag", model_folder("bert"))
    _, counts = np.unique([tag for row in rows for tag in row["tags"]], return_counts=True)
    assert found["accuracy"] == pytest.approx(counts.max() / counts.sum())

    rows, found = baseline_of("multi-label", model_folder("bert"))
    truths = np.array([[label in row["label"] for label in tiny.LABELS] for row in rows])
    shares = np.broadcast_to(truths.mean(0), truths.shape)
    named = (shares > 0.5) | (np.arange(3) == shares[0].argmax())
    assert found["loss"] == pytest.approx(metrics.log_loss(truths.ravel(), shares.ravel()))
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(truths, named))
    for average in ("micro", "macro", "weighted"):
        f1 = metrics.f1_score(truths, named, average=average, zero_division=0)
        assert found[f"{average}_f1"] == pytest.approx(f1)


def test_validation_rows_with_nothing_to_score_say_nothing_of_the_run():
    unscored = {"loss": None, "perplexity": None}
    assert said("masked", unscored, {}, (3.0, 1.0), before=unscored) is None
