"""Validation must not flatter: not by rows that were trained on, nor by a lucky choice."""

import itertools
import json
from contextlib import ExitStack

import pytest

import snugfit
from snugfit.config.options import TrainOptions
from snugfit.config.recipe import Recipe
from snugfit.reporting.summaries import run_summary
from snugfit.training import setup
from snugfit.training.progress import Progress
from tests import tiny

QUICK = {"max_steps": 2, "batch_size": 8, "precision": "fp32", "device": "cpu"}


def sides(rows, model, key, **options):
    """The key's values in the training rows, and in the validation rows."""
    with ExitStack() as stack:
        given = TrainOptions.of({"model": str(model), **options})
        job = setup.prepare(rows, given, stack, lambda event: None).job
        indices = job.train.store.row_indices()
        return [{rows[n][key] for n in indices[split.rows]} for split in (job.train, job.valid)]


def test_rows_with_one_source_stay_on_one_side(model_folder):
    rows = [{"source": f"w{n % 20} w5", "target": f"w{n}"} for n in range(80)]
    model = model_folder("t5", "seq2seq")
    train, valid = sides(rows, model, "source", task="seq2seq")
    assert len(valid) == 2 and not train & valid
    train, valid = sides(rows, model, "source", task="seq2seq", split_by_row=True)
    assert train & valid


def test_questions_about_one_context_stay_on_one_side(model_folder):
    rows = [
        {"question": f"w{n} w3", "context": f"w{100 + n % 20} w7 w8", "answer": "w7"}
        for n in range(80)
    ]
    train, valid = sides(rows, model_folder("bert", "qa"), "context", task="qa")
    assert len(valid) == 2 and not train & valid


@pytest.mark.parametrize("options", [{}, {"folds": 3, "fold": 2}])
def test_rows_with_one_value_of_group_stay_on_one_side(model_folder, options):
    rows = [row | {"author": f"author {n % 16}"} for n, row in enumerate(tiny.records(80))]
    named = {"text": "text", "label": "label", "group": "author"}
    train, valid = sides(rows, model_folder(), "author", **named, **options)
    assert valid and not train & valid


def test_a_group_that_cannot_be_kept_apart_is_refused(model_folder):
    rows = [row | {"author": "one"} for row in tiny.records(40)]
    named = {"text": "text", "label": "label", "group": "author"}
    for options, cause in (
        ({}, "one group of 40 rows"),
        ({"folds": 2}, "--folds 2 is too many"),
        ({"valid": rows[:5]}, "5 validation rows have a value of --group author"),
    ):
        with pytest.raises(snugfit.InputError, match=cause):
            sides(rows, model_folder(), "author", **named, **options)


def test_the_scores_before_training_are_those_of_the_first_model(model_folder, command, tmp_path):
    rows, start = tiny.rows_for("answers", 40, longest=12), model_folder("llama", "causal")
    (train := tmp_path / "train.json").write_text(json.dumps(rows[:28]))
    (valid := tmp_path / "valid.json").write_text(json.dumps(rows[28:]))
    done = command(
        *("train", train, "--valid", valid, "--model", start, "--out", out := tmp_path / "out"),
        *("--max-steps", 2, "--lr", 0.01, "--warmup", 0, "--precision", "fp32", "--task", "lm"),
    )
    record = json.loads((out / "run.json").read_text())
    before = snugfit.evaluate(start, valid, precision="fp32").loss
    assert record["scores_before"]["loss"] == pytest.approx(before, rel=1e-4)
    assert record["scores"]["loss"] != pytest.approx(before, rel=1e-2)
    assert f"loss {before:.4f}" in done.out + done.err
    assert f"{before:.4g} before training" in (out / "report.html").read_text()
    assert snugfit.train(out=out).scores_before == record["scores_before"]


def test_a_new_head_has_no_scores_before_and_a_trained_one_keeps_them_on_resuming(
    model_folder, tmp_path
):
    rows = tiny.records(40, longest=12)
    base = model_folder("bert", "masked")
    new = snugfit.train(rows, model=base, out=tmp_path / "a", valid_size=4, **QUICK)
    assert new.scores_before is None
    stopped = snugfit.train(rows, model=new.out, out=tmp_path / "b", time_limit="0.001s", **QUICK)
    assert not stopped.finished and stopped.scores_before == pytest.approx(new.scores)
    assert snugfit.train(rows, out=stopped.out).scores_before == stopped.scores_before


@pytest.mark.parametrize(
    ("options", "kept_step"),
    [({"valid_size": 9}, 3), ({"valid_size": 10}, 1), ({"valid_size": 9, "patience": 5}, 1)],
)
def test_too_few_validation_rows_do_not_choose_the_weights(
    model_folder, tmp_path, options, kept_step
):
    falling = itertools.count(step=-1.0)
    options = options | {"metrics": {"luck": lambda *given: next(falling)}, "metric": "luck"}
    run = snugfit.train(tiny.records(40), model=model_folder(), out=tmp_path, **options)
    assert (run.best_step, run.steps, run.keeps_best) == (kept_step, 3, kept_step == 1)
    for text in (run_summary(run), (tmp_path / "report.html").read_text()):
        assert ("too few validation rows" in text) == (kept_step == 3)


def test_a_tie_goes_to_the_later_weights():
    progress = Progress()
    for progress.step in (1, 2):
        progress.record({"loss": 0.0, "mrr": 1.0}, {}, Recipe(metric="mrr"), ())
    assert progress.best_step == 2
