"""Each recurrent job against a plain loop: split, recomputed, out of memory, and resumed."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import snugfit
from snugfit.data.encoders.characters import Characters
from snugfit.data.encoders.subwords import Subwords
from snugfit.data.splits import Order
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.planner import Planner
from snugfit.models.recurrent.body import DropoutRates
from snugfit.models.recurrent.vocabulary import read_vocabulary
from snugfit.training.learner import Learner
from tests import faults, tiny
from tests.models.recurrent import plain
from tests.models.recurrent.test_foreign_files import embedded

CHARACTERS = str(Path(__file__).with_name("foreign") / "flair/backward.pt")
SMALL = {"hidden_size": 8, "layers": 2}
JOBS = {
    "awd-lstm": ("classify", SMALL),
    "qrnn": ("classify", SMALL | {"backward": True}),
    "awd-lstm lm": ("lm", SMALL),
    "qrnn lm": ("lm", SMALL),
    "char-lstm": ("lm", SMALL),
    "bilstm-crf": ("tag", {"hidden_size": 6, "embeddings": CHARACTERS, "pool": "mean"}),
}
SETTINGS = {
    "whole": MemorySettings(4096, retained_tokens=10**6),
    "split": MemorySettings(140, retained_tokens=300),
    "rows": MemorySettings(1),
}
PLAIN = {"optimizer": "sgd", "lr": 0.1, "clip": 0.5, "weight_decay": 0, "schedule": "constant"}
PLAIN |= {"warmup": 0, "dropout": 0, "unfreeze_every": 0, "layer_decay": 1}


@pytest.fixture
def job(request, tmp_path, force_settings, monkeypatch):
    """A function that trains five steps from the same saved model. An epoch has three steps."""
    (task, shape), family = JOBS[request.param], request.param.split()[0]
    rows = tiny.rows_for("tag", 12, longest=4) if task == "tag" else tiny.records(12, longest=100)
    options = {"task": task, "batch_size": 4, "valid_size": 0, "device": "cpu"}
    if task == "lm":
        rows, options = tiny.records(9, longest=12), options | {"max_length": 9}
    elif task == "classify":
        options["label_smoothing"] = 0.1
    monkeypatch.setattr(Planner, "_retaining_what_fits", lambda self, settings: settings)
    start = tmp_path / "start"
    snugfit.train(rows, model=family, out=start, max_steps=1, **options, **shape)

    def train(settings, name="out", **changes):
        force_settings(SETTINGS[settings])
        given = options | {"max_steps": 5} | changes
        return snugfit.train(rows, model=start, out=tmp_path / name, **given)

    train.rows, train.start, train.task, train.family = rows, start, task, family
    return train


def _weights(run):
    return {key: v for key, v in tiny.weights(run.out).items() if v.is_floating_point()}


def _tokenizer(job):
    kind = Characters if job.family == "char-lstm" else Subwords
    return kind(read_vocabulary(job.start, job.family), 1400)


def _classifier_losses(job, weights):
    tokens = _tokenizer(job)
    stride = -1 if job.family == "qrnn" else 1
    for step in range(5):
        rows = [job.rows[position] for position in Order(12, 4, 0).indices(step)]
        ids = [(tokens.before + tokens.encode([row["text"]])[0])[::stride] for row in rows]
        targets = torch.tensor([tiny.LABELS.index(row["label"]) for row in rows])
        yield F.cross_entropy(
            plain.classifier_logits(weights, ids, True), targets, label_smoothing=0.1
        )


def _language_losses(job, weights):
    tokens = _tokenizer(job)
    ids = [token for row in job.rows for token in tokens.before + tokens.encode([row["text"]])[0]]
    blocks = [ids[start : start + 10] for start in range(0, len(ids) - 1, 9)]
    steps = -(-len(blocks) // 4)
    for step in range(5):
        if step % steps == 0:
            states = [{} for _ in range(4)]
        yield plain.language_loss(
            weights, blocks[step % steps :: steps], states, job.family != "char-lstm"
        )


def _tagger_losses(job, weights):
    names = ["B-X", "I-X", "E-X", "S-X", "O"]
    for step in range(5):
        if step % 3 == 0:
            seen = {}
        rows, loss = [job.rows[position] for position in Order(12, 4, 0).indices(step)], 0
        vectors = [
            torch.tensor(embedded(CHARACTERS, [row["words"]])).half().double() for row in rows
        ]
        for word, vector in zip(
            [w for row in rows for w in row["words"]], torch.cat(vectors), strict=True
        ):
            seen.setdefault(word, []).append(vector)
        for row, contextual in zip(rows, vectors, strict=True):
            pooled = torch.stack([torch.stack(seen[word]).mean(0) for word in row["words"]])
            scores = plain.tagger_scores(weights, torch.cat([contextual, pooled], 1))
            tags, paths = ["O", *row["tags"], "O"], list(plain.valid_paths(names, len(contextual)))
            true = tuple(
                4 if tag == "O" else [[2, 1], [3, 0]][tag == "B-X" or before == "O"][after == "I-X"]
                for before, tag, after in zip(tags, tags[1:], tags[2:], strict=False)
            )
            totals = plain.path_scores(scores, weights["head.transitions"], paths)
            loss -= totals.log_softmax(0)[paths.index(true)]
        yield loss / sum(map(len, vectors))


@pytest.mark.parametrize("job", JOBS, indirect=True)
def test_every_setting_gives_the_plain_loops_weights(job):
    start = tiny.weights(job.start)
    losses = {"classify": _classifier_losses, "lm": _language_losses, "tag": _tagger_losses}
    weights = plain.trainable(start)
    expected = plain.train_with_sgd(
        weights, losses[job.task](job, weights), PLAIN["lr"], PLAIN["clip"]
    )
    start = {key: start[key] for key in expected}
    for settings in SETTINGS:
        assert tiny.update_error(_weights(job(settings, settings, **PLAIN)), expected, start) < 1e-3


@pytest.mark.parametrize("job", JOBS, indirect=True)
def test_a_run_that_stops_at_every_step_ends_with_the_same_bits(job):
    unbroken = job("split", "unbroken", valid_size=2, valid_every=2, metric="loss")
    runs = (
        job("split", valid_size=2, valid_every=2, metric="loss", time_limit="0s") for _ in range(12)
    )
    invocations, run = next((n, run) for n, run in enumerate(runs, 1) if run.finished)
    assert invocations >= 5
    assert tiny.same_bits(_weights(run), _weights(unbroken))
    assert run.scores == unbroken.scores
    assert _losses(run) == _losses(unbroken)


def _losses(run):
    lines = map(json.loads, (run.out / "metrics.jsonl").read_text().splitlines())
    return [line.get("loss", line.get("valid_loss")) for line in lines]


@pytest.mark.parametrize("job", ["awd-lstm", "qrnn lm", "bilstm-crf"], indirect=True)
def test_running_out_of_memory_anywhere_in_a_step_changes_nothing(job, monkeypatch):
    step, counted = Learner.step, faults.FailingOperation()

    def run(name, fault):
        def watched(self, batch, lr, progress, position):
            with fault if progress.step == 1 else nullcontext():
                return step(self, batch, lr, progress, position)

        monkeypatch.setattr(Learner, "step", watched)
        monkeypatch.setenv("SNUGFIT_CACHE", str(job.start.with_name(f"cache {name}")))
        return job("split", name, **PLAIN, max_steps=3)

    expected = _weights(run("no fault", counted))
    start = {key: tiny.weights(job.start)[key] for key in expected}
    for fraction in (0.01, 0.2, 0.4, 0.55, 0.8, 0.999):
        recovered = run(str(fraction), faults.FailingOperation(int(fraction * counted.seen)))
        assert recovered.recoveries == 1
        assert tiny.update_error(_weights(recovered), expected, start) < 1e-3


@pytest.mark.parametrize("job", ["awd-lstm", "qrnn"], indirect=True)
def test_recomputed_chunks_draw_the_same_dropout(job, monkeypatch):
    monkeypatch.setitem(SETTINGS, "recomputed", MemorySettings(4096))
    kept, recomputed = (
        _weights(job(settings, settings, **PLAIN | {"dropout": 0.3}))
        for settings in ("whole", "recomputed")
    )
    assert tiny.same_bits(kept, recomputed)
    assert not tiny.same_bits(kept, _weights(job("whole", **PLAIN)))


@pytest.mark.parametrize("job", ["awd-lstm", "qrnn lm"], indirect=True)
def test_a_steps_micro_batches_share_its_weight_and_embedding_masks(job, monkeypatch):
    rates = DropoutRates(embedding=0.3, weight=0.3)
    monkeypatch.setattr("snugfit.models.recurrent.text_spec.dropout_rates", lambda *_: rates)
    whole, split = (_weights(job(settings, settings, **PLAIN)) for settings in ("whole", "rows"))
    assert (
        tiny.update_error(split, whole, {key: tiny.weights(job.start)[key] for key in whole}) < 1e-3
    )
