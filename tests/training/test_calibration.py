"""`--calibrate` changes the saved head's scale, and nothing else about a run."""

import json

import numpy as np
import pytest
import torch
import transformers
from scipy.optimize import minimize_scalar

import snugfit
from snugfit.engine.microbatch import MemorySettings
from snugfit.tasks.confidence import fit_temperature
from snugfit.training import checkpointer
from snugfit.training.progress import Progress
from tests import tiny

CPU = {"device": "cpu", "precision": "fp32"}
QUICK = CPU | {"max_steps": 2, "batch_size": 8, "valid_every": 1, "lr": 3e-4, "warmup": 0}
slow = pytest.mark.exhaustive


@pytest.mark.parametrize("scale", [0.1, 5])
def test_the_temperature_gives_the_least_loss(scale):
    random = np.random.default_rng(0)
    targets = random.integers(4, size=200)
    logits = scale * (random.normal(size=(200, 4)) + np.eye(4)[targets])

    def loss(temperature):
        return torch.nn.functional.cross_entropy(
            torch.tensor(logits / temperature), torch.tensor(targets)
        ).item()

    found = fit_temperature([(logits[:70], targets[:70]), (logits[70:], targets[70:])])
    assert found == pytest.approx(minimize_scalar(loss, bounds=(0.01, 100)).x, rel=1e-3)


def test_a_few_rows_without_a_mistake_do_not_make_the_model_certain():
    temperature = fit_temperature([(np.array([[1.0, 0.0]] * 8), np.zeros(8, dtype=int))])
    assert 1 / (1 + np.exp(-1 / temperature)) == pytest.approx(9 / 10, abs=1e-4)


@pytest.fixture
def first_is_best(monkeypatch):
    monkeypatch.setattr("snugfit.training.progress._rank", lambda scores, *_: (0, -scores["step"]))
    record = Progress.record

    def with_step(self, scores, *others):
        scores["step"] = self.step
        return record(self, scores, *others)

    monkeypatch.setattr(Progress, "record", with_step)


@pytest.mark.checks_folder
@pytest.mark.parametrize(
    ("family", "kind", "options", "how"),
    [
        ("bert", "classify", {"lora": 2}, "first is best"),
        ("roberta", "tag", {"max_length": 8}, "resumed"),
        pytest.param("bert", "classify", {"lora": 2}, "resumed", marks=slow),
        pytest.param("bert", "classify", {"lora": 2, "no_merge": True}, "", marks=slow),
        pytest.param("roberta", "classify", {}, "first is best", marks=slow),
        pytest.param("roberta", "classify", {}, "streamed", marks=slow),
        pytest.param("bert", "classify", {"precision": "bf16"}, "", marks=slow),
        pytest.param("bert", "multi-label", {}, "", marks=slow),
        pytest.param("bert", "multi-label", {"threshold": "auto"}, "", marks=slow),
        pytest.param("modernbert", "classify", {"freeze": "all"}, "", marks=slow),
        pytest.param("llama", "classify", {}, "", marks=slow),
        pytest.param("bart", "classify", {}, "", marks=slow),
    ],
)
def test_only_the_head_is_divided_and_the_saved_model_has_the_scores(
    model_folder, tmp_path, request, family, kind, options, how
):
    if how == "first is best":
        request.getfixturevalue("first_is_best")
    if how == "streamed":
        request.getfixturevalue("small_tiles")
        request.getfixturevalue("force_settings")(MemorySettings(64, offloaded=9, on_disk=4))
    rows, valid = (tiny.rows_for(kind, 16, seed, longest=10) for seed in (0, 1))
    options = QUICK | tiny.options_for(kind) | options | {"model": model_folder(family, kind)}
    plain = snugfit.train(rows, valid=valid, out=tmp_path / "plain", **options)
    options |= {"valid": valid, "out": tmp_path / "out", "calibrate": True}
    run = snugfit.train(rows, time_limit="0s" if how == "resumed" else None, **options)
    while not run.finished:
        run = snugfit.train(rows, time_limit="0s", **options)

    assert (run.best_step, run.scores_uncalibrated) == (plain.best_step, plain.scores)
    assert run.best_step == 1 or how != "first is best"
    assert run.scores["loss"] < plain.scores["loss"] and abs(run.temperature - 1) > 0.01
    saved = snugfit.evaluate(run.out, valid, precision=options["precision"])
    for name in ("loss", "ece", "accuracy"):
        assert getattr(saved, name) == pytest.approx(run.scores[name], abs=1e-4)
    if not options.get("no_merge"):
        before, after = tiny.weights(plain.out), tiny.weights(run.out)
        changed = [name for name in before if not torch.equal(before[name], after[name])]
        assert len({name.rpartition(".")[0] for name in changed}) == 1
        for name in changed:
            torch.testing.assert_close(after[name], before[name] / run.temperature)
    if kind == "classify" and options["precision"] == "fp32" and not options.get("no_merge"):
        (stock,) = transformers.pipeline("text-classification", str(run.out))("w1 w2 w3")
        (ours,) = snugfit.load(run.out, **CPU).predict(["w1 w2 w3"])
        assert (stock["label"], stock["score"]) == (ours.label, pytest.approx(ours.score, abs=1e-5))


@slow
@pytest.mark.checks_folder
@pytest.mark.parametrize("model", ["awd-lstm", "one output"])
def test_other_heads_are_calibrated(model_folder, tmp_path, model):
    rows, valid = (tiny.records(16, seed, longest=10) for seed in (0, 1))
    options = {"model": model, "hidden_size": 16, "layers": 1}
    if model == "one output":
        options = {"model": model_folder("bert", "regress")}
        for row in (*rows, *valid):
            row["label"] = int(row["label"] == "cat")
    run = snugfit.train(rows, valid=valid, out=tmp_path, calibrate=True, **QUICK, **options)
    assert snugfit.evaluate(tmp_path, valid, **CPU).loss == pytest.approx(run.scores["loss"], 1e-4)
    assert run.scores["loss"] < run.scores_uncalibrated["loss"]


@slow
def test_each_fold_has_its_own_temperature(model_folder, tmp_path):
    rows = tiny.records(24, longest=8)
    run = snugfit.train(rows, model=model_folder(), out=tmp_path, folds=2, calibrate=True, **QUICK)
    lines = map(json.loads, (tmp_path / "out_of_fold.jsonl").read_text().splitlines())
    loss = np.mean([-np.log(line["scores"][line["input_label"]]) for line in lines])
    assert loss == pytest.approx(run.scores["loss"], rel=1e-4)
    assert run.scores["loss"] < run.scores_uncalibrated["loss"] and run.baseline["accuracy"]


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("regress", {}, "--calibrate needs --task classify or tag"),
        ("tag", {"model": "bilstm-crf"}, "without a CRF"),
        ("classify", {"valid_size": 0}, "--calibrate needs validation rows"),
    ],
)
def test_it_is_refused_where_it_cannot_work(model_folder, tmp_path, kind, options, cause):
    options = {"model": model_folder(), "out": tmp_path} | tiny.options_for(kind) | options
    with pytest.raises(snugfit.InputError, match=cause):
        snugfit.train(tiny.rows_for(kind, 16), calibrate=True, **options)


@slow
def test_a_head_that_does_not_end_in_its_linear_layer_is_refused(
    model_folder, tmp_path, monkeypatch
):
    check = checkpointer.check_head

    def with_tanh(network, *others):
        network.module.classifier.register_forward_hook(lambda *given: (20 * given[2]).tanh())
        check(network, *others)

    monkeypatch.setattr(checkpointer, "check_head", with_tanh)
    with pytest.raises(snugfit.InputError, match="ends in a linear layer"):
        snugfit.train(tiny.records(), model=model_folder("bert"), out=tmp_path, calibrate=True)


@slow
@pytest.mark.checks_folder
@pytest.mark.parametrize("kind", ["classify", "tag"])
def test_a_student_is_calibrated_on_true_labels_alone(model_folder, tmp_path, kind):
    rows, valid = (tiny.rows_for(kind, 16, seed, longest=10) for seed in (0, 1))
    unlabelled = [{key: row[key] for key in row.keys() - {"label", "tags"}} for row in rows]
    options = QUICK | {"model": model_folder("roberta", kind), "out": tmp_path / "out"}
    teacher = snugfit.train(rows, valid=valid, **options | {"out": tmp_path / "teacher"}).out
    with pytest.raises(snugfit.InputError, match="a label in every validation row"):
        snugfit.train(unlabelled, teacher=teacher, calibrate=True, **options)
    run = snugfit.train(unlabelled, valid=valid, teacher=teacher, calibrate=True, **options)
    assert run.baseline["accuracy"] and run.scores["loss"] < run.scores_uncalibrated["loss"]
    assert snugfit.evaluate(run.out, valid, **CPU).loss == pytest.approx(run.scores["loss"], 1e-4)
