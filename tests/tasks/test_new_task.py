"""A task that the package does not have: its loss, its class, and one line in the table."""

import json

import numpy as np
import pytest
import transformers

import snugfit
from snugfit.data.schema import Schema, Target
from snugfit.models.head import REGRESSION
from snugfit.tasks import registry
from snugfit.tasks.loss import Loss
from snugfit.tasks.task import Scorer, Task
from tests import oracle, tiny


class Poisson(Loss):
    def targets(self, batch):
        return np.concatenate(batch.targets, dtype=np.float32)

    def terms(self, outputs, targets):
        return outputs[:, 0].exp() - targets * outputs[:, 0]


class Count(Task):
    """Poisson regression: the model predicts the logarithm of how often something happens."""

    name = kind = "count"
    loss = Poisson()
    schema, head = Schema(Target.NUMBER, label_names=("visits",)), REGRESSION
    metrics, error_metrics = ("worst_error", "loss"), ("worst_error",)
    prediction_keys = ("value",)

    def decode(self, predictions, example, decode):
        return snugfit.Prediction(value=float(np.exp(predictions[0, 0])))

    def scorer(self):
        return self.WorstError()

    class WorstError(Scorer):
        rows, loss, worst = 0, 0.0, 0.0

        def add(self, predictions, batch):
            logs, counts = predictions[:, 0], np.concatenate(batch.targets)
            self.rows += len(counts)
            self.loss += float((np.exp(logs) - counts * logs).sum())
            self.worst = max(self.worst, float(np.abs(np.exp(logs) - counts).max()))

        def scores(self):
            return {"loss": self.loss / self.rows, "worst_error": self.worst}


def visits(count, seed):
    rows = enumerate(tiny.records(count, seed, longest=12))
    return [{"text": row["text"], "day": n, "visits": 1 + 3 * (n % 3)} for n, row in rows]


def test_it_trains_validates_resumes_and_predicts(
    monkeypatch, model_folder, command, write_csv, tmp_path
):
    monkeypatch.setattr(registry, "TASKS", [*registry.TASKS, Count])
    model, out = model_folder("bert", "masked", initializer_range=0.02), tmp_path / "out"
    job = ["train", write_csv(visits(200, 0)), "--task", "count", "--model", model, "--out", out]
    job += ["--lr", 3e-3, "--max-steps", 90, "--valid-every", 30, "--dropout", 0]
    job += ["--precision", "fp32"]
    assert command(*job, "--time-limit", "0s").status == 4
    assert command(*job).status == 0

    log = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    errors = [line["valid_worst_error"] for line in log if "best" in line]
    assert len(errors) == 3
    assert json.loads((out / "run.json").read_text())["scores"]["worst_error"] == min(errors)

    rows = visits(18, 1)
    found = [answer.value for answer in snugfit.load(out, precision="fp32").predict(rows)]
    batch = oracle.padded(tiny.records(18, 1, longest=12))
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    expected = stock(batch["input_ids"], batch["attention_mask"]).logits[:, 0].exp().tolist()
    assert found == pytest.approx(expected, rel=1e-4)
    worst = np.abs(np.array(expected) - [row["visits"] for row in rows]).max()
    scores = snugfit.evaluate(out, rows, precision="fp32")
    assert scores.other["worst_error"] == pytest.approx(worst, abs=1e-3) and worst < 2


def test_an_unknown_task_is_named(command, write_csv):
    refused = command("check", write_csv(tiny.records()), "--task", "regres")
    assert refused.status == 2 and "Did you mean regress?" in refused.err
