"""Steps that are replayed as CUDA graphs: `pytest -m gpu`."""

import json

import pytest
import torch

import snugfit
from snugfit.engine import graphs
from snugfit.engine.graphs import BucketGraphs
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.optimizer import Optimizer
from snugfit.tasks.crossentropy import CrossEntropy
from snugfit.training.learner import Learner
from snugfit.training.objective import Objective
from tests import oracle, tiny
from tests.sampling import exhaustive
from tests.simulated_gpu.operations import Operations
from tests.training.test_on_a_gpu import is_simulated

pytestmark = pytest.mark.gpu
SGD = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "clip": 0.1}
ON_GPU = oracle.RECIPE | {"device": "cuda", "max_steps": 7}
OFF = "CUDA graphs are off"


@pytest.fixture
def replays(monkeypatch):
    """For each step, how many graphs it has replayed, the checks of new ones included."""
    counts, step, replay = [0], Learner.step, torch.cuda.CUDAGraph.replay

    def counted(graph):
        counts[-1] += 1
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    monkeypatch.setattr(Learner, "step", lambda *given: counts.append(0) or step(*given))
    return counts


@pytest.fixture
def train(model_folder, force_settings, tmp_path):
    """Rows of at most 8 words, so that seven steps meet only one or two buckets."""
    force_settings(MemorySettings(4096))

    def run(kind="classify", family="roberta", out="out", rows=None, **changes):
        rows, folder = rows or tiny.rows_for(kind, 48, longest=8), model_folder(family, kind)
        options = ON_GPU | tiny.options_for(kind) | changes
        return snugfit.train(rows, model=folder, out=tmp_path / out, **options)

    return run


@pytest.fixture
def error_of(model_folder, tmp_path):
    def measure(run, kind="classify", family="roberta", **changes):
        rows, folder = tiny.rows_for(kind, 48, longest=8), model_folder(family, kind)
        changes = {"max_steps": ON_GPU["max_steps"]} | changes
        expected = oracle.plain_loop(folder, rows, tmp_path / "plain", kind, **changes)
        return tiny.update_error(tiny.weights(run.out), expected, tiny.weights(folder))

    return measure


@pytest.mark.parametrize(
    ("kind", "family", "changes"),
    [
        ("pairs", "bert", {"class_weights": {"cat": 5}, "label_smoothing": 0.1}),
        ("multi-label", "gpt2", SGD),
        ("causal", "mistral", {}),
        ("regress", "modernbert mean", {}),
        ("tag", "distilbert", {}),
        ("masked", "roberta", {"optimizer": "lamb", "layer_decay": 0.5}),
        ("answers", "qwen3", {"label_smoothing": 0.2}),
    ],
    ids=str,
)
def test_replayed_steps_make_the_plain_loops_update(
    train, error_of, replays, caplog, kind, family, changes
):
    assert error_of(train(kind, family, **changes), kind, family, **changes) < 2e-3
    # Seven updates, and at least one bucket's check and two of its steps.
    assert sum(replays[1:]) >= 7 + 3 and OFF not in caplog.text


@pytest.mark.parametrize(
    ("kind", "family", "changes"),
    [
        ("classify", "roberta", {"dropout": 0.0}),
        ("classify", "roberta", {"dropout": 0.2, "unfreeze_every": 2}),
        ("answers", "llama", {"lora": 4, "lora_dropout": 0.1}),
        *exhaustive(
            ("answers", "llama", {"lora": 4, "dora": True}),
            ("answers", "llama", {"lora": 4, "lora_modules": "embed_tokens,lm_head"}),
        ),
    ],
    ids=str,
)
def test_replayed_and_eager_steps_give_the_same_weights_in_half_precision(
    train, model_folder, replays, monkeypatch, caplog, kind, family, changes
):
    changes = changes | SGD | {"precision": "auto", "valid_size": 6, "max_steps": 9}
    replayed = train(kind, family, **changes)
    assert max(replays) > 1 and OFF not in caplog.text
    replays.clear()
    monkeypatch.setattr(graphs, "_CAPTURE_AFTER", 10**6)
    monkeypatch.setattr(Learner, "capture_update", lambda learner: None)
    eager = train(kind, family, "eager", **changes)
    assert not any(replays)
    weights = map(tiny.weights, (replayed.out, eager.out, model_folder(family, kind)))
    # A real GPU's kernels add in another order from run to run.
    assert tiny.update_error(*weights) <= (0 if is_simulated() else 0.02)
    assert replayed.scores == pytest.approx(eager.scores, rel=0.02)


def test_no_two_replays_share_a_dropout_mask(train, replays):
    """Every step has the same rows, and the weights stay as they are."""
    rows = [{"text": "w1 w2 w3 w4", "label": label} for label in tiny.LABELS]
    same = {"rows": rows, "batch_size": 3, "lr": 1e-30, "precision": "auto", "max_steps": 9}
    losses = {}
    for dropout in (0.0, 0.3):
        log = (train(out=str(dropout), dropout=dropout, **same).out / "metrics.jsonl").read_text()
        losses[dropout] = [round(json.loads(line)["loss"], 4) for line in log.splitlines()]
    assert replays[-1] == 2
    assert len(set(losses[0.0])) == 1 and len(set(losses[0.3])) == 9


def test_a_replayed_step_costs_the_host_few_calls_and_one_wait(simulator, train, monkeypatch):
    step, costs = Learner.step, []

    def counted(*given):
        waits = simulator.waits
        with Operations() as operations:
            result = step(*given)
        costs.append((operations.counts.total(), simulator.waits - waits))
        return result

    monkeypatch.setattr(Learner, "step", counted)
    train(precision="auto", dropout=0.1)
    (eager, _), (calls, waits) = costs[0], min(costs)
    assert calls <= 40 < eager and waits == 1


def test_fp16_changes_its_loss_scale_under_a_graph(train, error_of, replays, monkeypatch, caplog):
    """The scale doubles at every step, so replays overflow and are redone."""
    monkeypatch.setattr("snugfit.training.learner._STEPS_TO_DOUBLE_SCALE", 1)
    assert error_of(train(precision="fp16", **SGD), **SGD) < 0.01
    assert max(replays[-3:]) > 2 and OFF not in caplog.text


def test_a_step_that_is_redone_in_fp32_captures_nothing(train, replays, monkeypatch, caplog):
    """The forward pass overflows in the very step that makes its bucket recur."""
    run = BucketGraphs.run

    def overflowing(self, inputs):
        loss = run(self, inputs)
        return loss * torch.inf if self._recurring and "overflows" not in caplog.text else loss

    monkeypatch.setattr(BucketGraphs, "run", overflowing)
    train(precision="fp16", dropout=0.1)
    assert "overflows in fp16" in caplog.text and OFF not in caplog.text and replays[-1] > 1


def read_a_value(monkeypatch):
    terms = CrossEntropy.terms

    def reading(self, outputs, targets):
        assert outputs.sum().item() < 1e9
        return terms(self, outputs, targets)

    monkeypatch.setattr(CrossEntropy, "terms", reading)


def record_other_work(monkeypatch):
    terms = CrossEntropy.terms
    monkeypatch.setattr(
        CrossEntropy,
        "terms",
        lambda *given: terms(*given) * (1 + torch.cuda.is_current_stream_capturing()),
    )


def freeze_the_rate(monkeypatch):
    update_slice = Optimizer._update_slice

    def frozen(self, *given):
        if torch.cuda.is_current_stream_capturing():
            self._scalars.tensors.lr.zero_()
        return update_slice(self, *given)

    monkeypatch.setattr(Optimizer, "_update_slice", frozen)


def run_out_of_memory(monkeypatch):
    monkeypatch.setattr("snugfit.engine.plan.MemoryNeeds.graph_pool_bytes", lambda *given: 0)
    initialize = BucketGraphs.__init__
    monkeypatch.setattr(
        BucketGraphs, "__init__", lambda *given, pool_bytes: initialize(*given, pool_bytes=2**45)
    )


@pytest.mark.parametrize(
    "plant", [read_a_value, record_other_work, freeze_the_rate, run_out_of_memory]
)
def test_any_failure_leaves_the_run_eager_and_right(
    train, error_of, replays, monkeypatch, caplog, plant
):
    plant(monkeypatch)
    # A rate that drops nothing still draws random numbers, which a failed capture can break.
    assert error_of(train(dropout=1e-9)) < 2e-3
    assert caplog.text.count(OFF) == 1 and replays[-1] <= 1


def test_running_out_of_memory_frees_the_graphs_and_they_come_back(
    train, error_of, replays, monkeypatch, caplog
):
    prepare, failures = Objective.prepare_bucket, [torch.OutOfMemoryError()]

    def failing_once(*given):
        if len(replays) > 6 and failures:
            raise failures.pop()
        return prepare(*given)

    monkeypatch.setattr(Objective, "prepare_bucket", failing_once)
    run = train(max_steps=20, **SGD)
    assert run.recoveries == 1 and error_of(run, max_steps=20, **SGD) < 2e-3
    assert not any(replays[7:13]) and any(replays[13:])
    assert caplog.text.count("without CUDA graphs") == 1


def test_a_run_that_is_resumed_ends_as_an_unbroken_one(train, model_folder, replays, monkeypatch):
    options = {"precision": "auto", "dropout": 0.1, "max_steps": 9}
    unbroken, step = train(out="unbroken", **options), Learner.step

    def interrupted(learner, batch, lr, progress, position):
        if progress.step == 5:
            raise snugfit.errors.Interrupted
        return step(learner, batch, lr, progress, position)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", interrupted)
        assert train(**options).step == 5
    weights = map(tiny.weights, (train(**options).out, unbroken.out, model_folder()))
    assert tiny.update_error(*weights) <= (0 if is_simulated() else 0.05)
    assert replays[-1]


def test_graphs_are_in_the_plan_and_the_run_stays_inside_it(model_folder, replays, tmp_path):
    folder = model_folder("llama", "causal", hidden_size=64, intermediate_size=4096)
    rows, job = tiny.rows_for("answers", 48, longest=20), {"model": folder, "task": "lm"}
    job |= {"device": "cuda", "batch_size": 24, "max_steps": 6, "valid_size": 8}
    least = snugfit.plan(rows, vram="100MiB", **job)
    assert not least.graph_tokens and "graphs" not in least.memory
    budget = least.min_vram_bytes + 320 * 2**20
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run = snugfit.train(rows, out=tmp_path, vram=budget, **job)
    plan = json.loads((tmp_path / "run.json").read_text())["plan"]
    assert plan["graph_tokens"] and max(replays) > 1 and not run.recoveries
    assert torch.cuda.max_memory_reserved() <= plan["peak_vram_bytes"] - plan["memory"]["process"]


def test_the_plan_gives_an_lm_head_larger_chunks_if_there_is_room(train, error_of, monkeypatch):
    monkeypatch.setattr("snugfit.models.lm_head._CHUNK_NUMEL", 200 * 7)
    chunks, step = [], Learner.step
    monkeypatch.setattr(
        Learner,
        "step",
        lambda self, *given: chunks.append(self.network.lm_head.chunk_tokens) or step(self, *given),
    )
    assert error_of(train("causal", "gpt2"), "causal", "gpt2") < 2e-3
    assert chunks[0] == 128
