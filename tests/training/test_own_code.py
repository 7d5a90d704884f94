"""The user's own loss, metrics, callbacks and loaded model, in our loop."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from sklearn.metrics import balanced_accuracy_score

import snugfit
from snugfit.engine.microbatch import MemorySettings
from tests import oracle, tiny


def focal(outputs, targets):
    losses = F.cross_entropy(outputs, targets, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


LOSSES = {
    "regress": lambda outputs, targets: F.huber_loss(outputs, targets, reduction="none", delta=0.2),
    "multi-label": lambda outputs, targets: (outputs.sigmoid() - targets).square(),
}


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("classify", "bert"),
        ("tag", "bert"),
        ("regress", "bert"),
        ("multi-label", "bert"),
        ("causal", "gpt2"),
    ],
)
def test_a_loss_fn_gives_the_plain_loops_update(
    model_folder, force_settings, tmp_path, kind, family
):
    force_settings(MemorySettings(64))
    rows, folder, loss_fn = (
        tiny.rows_for(kind, 40),
        model_folder(family, kind),
        LOSSES.get(kind, focal),
    )
    options = oracle.RECIPE | tiny.options_for(kind) | {"clip": 0.05}
    snugfit.train(rows, model=folder, out=tmp_path / "out", loss_fn=loss_fn, **options)

    def loss(model, own, step):
        batch = oracle.stock_batch(
            kind, own, transformers.AutoTokenizer.from_pretrained(folder), step
        )
        labels, logits = batch.pop("labels"), model(**batch).logits
        if kind == "causal":
            logits, labels = logits[:, :-1], labels[:, 1:]
        if kind in LOSSES:
            return loss_fn(logits.squeeze(1), labels).mean()
        return loss_fn(logits[labels >= 0], labels[labels >= 0]).mean()

    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", kind, loss=loss, clip=0.05)
    assert tiny.update_error(tiny.weights(tmp_path / "out"), expected, tiny.weights(folder)) < 1e-3


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (F.cross_entropy, "a loss for each target"),
        (
            lambda outputs, targets: focal(outputs - outputs.mean(0), targets),
            "when other rows are beside it",
        ),
    ],
)
def test_a_loss_that_cannot_be_split_is_refused(model_folder, tmp_path, loss_fn, message):
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.train(tiny.records(), model=model_folder(), out=tmp_path, loss_fn=loss_fn)


def test_a_metric_picks_the_best_weights(model_folder, tmp_path):
    def badness(predictions, targets):
        return -balanced_accuracy_score(targets, predictions)

    valid, events = tiny.records(31, seed=1), []
    options = {"lr": 3e-3, "max_steps": 72, "valid_every": 9, "batch_size": 16, "precision": "fp32"}
    options |= {"metrics": {"badness": badness}, "metric": "badness", "callbacks": [events.append]}
    run = snugfit.train(
        tiny.records(200),
        model=model_folder(initializer_range=0.02),
        out=tmp_path,
        valid=valid,
        **options,
    )
    scores = [event.scores["badness"] for event in events if isinstance(event, snugfit.Validated)]
    assert run.scores["badness"] == max(scores) > scores[-1]
    batch = oracle.padded(valid)
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)(
        **batch
    ).logits
    assert run.scores["badness"] == pytest.approx(badness(logits.argmax(1), batch["labels"]))
    again = snugfit.evaluate(tmp_path, valid, metrics={"badness": badness}, precision="fp32")
    assert again.other == {"badness": run.scores["badness"]}


def test_a_callback_ends_the_run_where_a_plain_loop_would_break(
    model_folder, monkeypatch, tmp_path
):
    rows, folder, events = tiny.records(40), model_folder("bert"), []

    def at_step_four(event):
        return isinstance(event, snugfit.Stepped) and event.step == 4

    options = oracle.RECIPE | {"valid_size": None, "valid": rows[:6], "valid_every": 99}
    run = snugfit.train(
        rows, model=folder, out=tmp_path / "out", callbacks=[events.append, at_step_four], **options
    )
    assert (run.finished, run.step, run.steps, run.best_step) == (True, 4, 6, 4)
    kinds = [type(event).__name__ for event in events]
    assert kinds[kinds.index("Started") :] == ["Started", *["Stepped"] * 4, "Validated"]
    monkeypatch.setattr(oracle, "range", lambda steps: range(4), raising=False)
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain")
    assert tiny.update_error(tiny.weights(tmp_path / "out"), expected, tiny.weights(folder)) < 1e-3


def test_a_callback_that_raises_loses_nothing_and_resuming_asks_for_the_code(
    model_folder, write_csv, command, tmp_path
):
    def failing(event):
        if isinstance(event, snugfit.Stepped) and event.step == 2:
            raise KeyError("pruned")

    data, out = write_csv(tiny.records(40)), tmp_path / "out"
    code = {"loss_fn": focal, "metrics": {"one": lambda *_: 1}}
    options = oracle.RECIPE | {"model": model_folder()} | code
    with pytest.raises(KeyError, match="pruned"):
        snugfit.train(data, out=out, callbacks=[failing], **options)
    assert json.loads((out / "run.json").read_text())["step"] == 2
    refused = command("train", "--out", out)
    assert refused.status == 2
    assert "give them again: loss_fn= (focal), metrics= ('one'), callbacks=" in refused.err
    assert snugfit.train(out=out, callbacks=[], **code).finished
    snugfit.train(data, out=tmp_path / "whole", **options)
    assert tiny.same_bits(tiny.weights(out), tiny.weights(tmp_path / "whole"))


def test_a_loaded_model_trains_and_resumes_as_its_folder_would(model_folder, tmp_path):
    folder, rows = model_folder("bert"), tiny.records(40)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = oracle.RECIPE | {"out": tmp_path / "out"}
    assert (
        snugfit.train(rows, model=model, tokenizer=tokenizer, time_limit="0s", **options).step == 1
    )
    assert snugfit.train(rows, model=(model, tokenizer), **options).finished
    snugfit.train(rows, model=folder, **options | {"out": tmp_path / "named"})
    assert tiny.same_bits(tiny.weights(tmp_path / "out"), tiny.weights(tmp_path / "named"))
    assert torch.equal(model.classifier.weight, tiny.weights(folder)["classifier.weight"])

    model.__class__ = type("Mine", (type(model),), {"__module__": __name__})
    with pytest.raises(snugfit.InputError, match="Mine has code of its own"):
        snugfit.plan(rows, model=model, tokenizer=tokenizer)


def test_a_trainers_option_gets_our_name(command, write_csv):
    with pytest.raises(snugfit.InputError, match=r"learning_rate\. snugfit calls it lr\."):
        snugfit.train(tiny.records(), learning_rate=1e-4)
    refused = command("train", write_csv(tiny.records()), "--num_train_epochs=2")
    assert refused.status == 2 and "snugfit calls it --epochs." in refused.err
