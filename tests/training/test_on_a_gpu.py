"""Self-contained checks of the CUDA path: `pytest -m gpu`."""

import itertools
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import snugfit
from benchmarks.outside import logged_steps
from snugfit.data.splits import Order
from snugfit.engine.devices import DTYPES, Cuda, find_device
from snugfit.engine.microbatch import MemorySettings
from snugfit.system.units import MIB
from snugfit.training.learner import Learner
from snugfit.training.strategies import Accumulation
from tests import oracle, tiny

pytestmark = pytest.mark.gpu
ON_GPU = oracle.RECIPE | {"device": "cuda"}
HALF_ERRORS = {"fp16": 0.005, "bf16": 0.02}
CHARACTERS = Path(__file__).parents[1] / "models/recurrent/foreign/flair/forward.pt"


def is_simulated():
    """The simulator computes on the CPU, where the two largest tests would take minutes."""
    return find_device("cuda").torch.type != "cuda"


@pytest.mark.parametrize(
    "settings",
    [MemorySettings(4096), MemorySettings(64, 0, "ram"), MemorySettings(64, None, "disk")],
    ids=str,
)
@pytest.mark.parametrize("family", ["roberta", "modernbert", "gpt2"])
def test_the_update_is_the_plain_loops(model_folder, force_settings, tmp_path, family, settings):
    force_settings(settings)
    rows, folder = tiny.records(40), model_folder(family)
    snugfit.train(rows, model=folder, out=tmp_path / "out", **ON_GPU)
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain")
    assert tiny.update_error(tiny.weights(tmp_path / "out"), expected, tiny.weights(folder)) < 2e-3


def error_in_half_precision(model_folder, tmp_path, kind, family, precision):
    """By SGD, since Adam would turn the rounding noise of a small gradient into a full step."""
    rows, folder = tiny.rows_for(kind, 40), model_folder(family, kind, initializer_range=0.05)
    changes = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "clip": 0.1, "weight_decay": 0.0}
    options = ON_GPU | tiny.options_for(kind) | changes | {"precision": precision}
    snugfit.train(rows, model=folder, out=tmp_path / "out", **options)
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", kind, **changes)
    return tiny.update_error(tiny.weights(tmp_path / "out"), expected, tiny.weights(folder))


@pytest.mark.parametrize("precision", HALF_ERRORS)
@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        ("classify", "roberta", MemorySettings(4096)),
        ("classify", "modernbert", MemorySettings(64, 0, "ram")),
        ("classify", "gpt2", MemorySettings(64, None, "disk", half_copies=False)),
        ("classify", "deberta-v2", MemorySettings(64)),
        ("tag", "modernbert", MemorySettings(64, None, "ram")),
        ("masked", "bert", MemorySettings(64, 0, "ram", half_copies=False)),
        ("causal", "mistral", MemorySettings(64, None, "ram")),
        ("answers", "llama", MemorySettings(64, None, "ram")),
    ],
    ids=str,
)
def test_the_update_in_half_precision_is_the_plain_loops(
    model_folder, force_settings, tmp_path, kind, family, settings, precision
):
    """These take variable-length attention, if the GPU has it."""
    force_settings(settings)
    error = error_in_half_precision(model_folder, tmp_path, kind, family, precision)
    assert error < HALF_ERRORS[precision]


@pytest.mark.parametrize("precision", HALF_ERRORS)
def test_that_tolerance_catches_a_wrongly_weighted_micro_batch(
    model_folder, force_settings, monkeypatch, tmp_path, precision
):
    force_settings(MemorySettings(64))
    run, calls = Accumulation._run, itertools.count()

    def one_in_five_too_heavy(self, step, *micro_batch):
        factor = 1.25 if next(calls) % 5 == 0 else 1
        return run(self, replace(step, weight=factor * step.weight), *micro_batch)

    monkeypatch.setattr(Accumulation, "_run", one_in_five_too_heavy)
    error = error_in_half_precision(model_folder, tmp_path, "classify", "roberta", precision)
    assert error > 2 * HALF_ERRORS[precision]


@pytest.mark.exhaustive
def test_the_least_vram_holds(model_folder, tmp_path):
    model = model_folder(hidden_size=512, intermediate_size=8192, num_hidden_layers=4)
    rows = tiny.records(600, longest=200)
    options = {"model": model, "device": "cuda", "batch_size": 256, "max_steps": 3}
    if is_simulated():
        options |= {"batch_size": 4, "max_steps": 2, "valid_size": 4}
    least = snugfit.plan(rows, vram="100MiB", **options).min_vram_bytes
    torch.cuda.reset_peak_memory_stats()
    run = snugfit.train(rows, out=tmp_path, vram=least, **options)
    assert run.finished and run.peak_vram_bytes <= least
    assert torch.cuda.max_memory_reserved() <= least - 100 * MIB


@pytest.mark.parametrize(
    ("kind", "family"),
    [("tag", "modernbert"), ("masked", "bert"), ("causal", "mistral"), ("answers", "llama")],
)
def test_each_jobs_update_is_the_plain_loops(
    model_folder, force_settings, monkeypatch, tmp_path, kind, family
):
    force_settings(MemorySettings(64, None, "ram"))
    monkeypatch.setattr(Cuda, "slice_numel", 1000)
    rows, folder = tiny.rows_for(kind, 40), model_folder(family, kind)
    changes = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9}
    options = ON_GPU | tiny.options_for(kind) | changes
    snugfit.train(rows, model=folder, out=tmp_path / "out", **options)
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", kind, **changes)
    assert tiny.update_error(tiny.weights(tmp_path / "out"), expected, tiny.weights(folder)) < 2e-3


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        ("classify", {"model": "awd-lstm"}),
        ("classify", {"model": "qrnn", "task": "lm"}),
        ("tag", {"model": "bilstm-crf", "embeddings": CHARACTERS, "pool": "min"}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error:RNN module weights are not part")
def test_a_recurrent_model_ends_as_on_the_cpu(tmp_path, kind, own):
    options = ON_GPU | own | {"hidden_size": 16, "optimizer": "sgd", "lr": 0.1}
    for device in ("cpu", "cuda"):
        snugfit.train(tiny.rows_for(kind), out=tmp_path / device, **options | {"device": device})
    assert tiny.relative_error(*(tiny.weights(tmp_path / d) for d in ("cuda", "cpu"))) < 2e-3


@pytest.mark.parametrize(
    ("kind", "family"),
    [("seq2seq", "t5"), ("embed", "bert"), ("qa", "roberta"), ("preference", "llama")],
)
def test_the_other_tasks_train_and_score_as_on_the_cpu(
    model_folder, force_settings, tmp_path, kind, family
):
    force_settings(MemorySettings(64))
    rows, folder = tiny.rows_for(kind, 24, longest=12), model_folder(family, kind)
    options = ON_GPU | tiny.options_for(kind) | {"model": folder, "max_steps": 2, "valid_size": 6}
    options |= {"optimizer": "sgd", "lr": 0.01, "warmup": 0, "weight_decay": 0.0}
    runs = [
        snugfit.train(rows, out=tmp_path / name, **options | own)
        for name, own in {
            "cpu": {"device": "cpu"},
            "gpu": {},
            "half": {"precision": "auto"},
        }.items()
    ]
    expected, found, in_half = (tiny.weights(run.out) for run in runs)
    start = {
        name.removeprefix("bert." * (kind == "embed")): own
        for name, own in tiny.weights(folder).items()
    }
    assert tiny.update_error(found, expected, start) < 2e-3
    assert tiny.update_error(in_half, expected, start) < 0.1
    assert runs[1].scores == pytest.approx(runs[0].scores, rel=1e-3, abs=1e-5)


def test_a_real_out_of_memory_is_recovered_from(
    model_folder, force_settings, monkeypatch, tmp_path
):
    width, steps = (32, 2) if is_simulated() else (256, 4)
    model = model_folder(hidden_size=width, intermediate_size=16384, num_hidden_layers=2)
    options = ON_GPU | {"model": model, "batch_size": 64, "optimizer": "sgd", "max_steps": steps}
    rows, step = tiny.records(128, longest=120), Learner.step
    force_settings(MemorySettings(8192))
    snugfit.train(rows, out=tmp_path / "calm", **options)

    def squeezed(self, *given):
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + 300 * MIB
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        return step(self, *given)

    monkeypatch.setattr(Learner, "step", squeezed)
    assert snugfit.train(rows, out=tmp_path / "short", **options).recoveries > 0
    found, expected = (tiny.weights(tmp_path / name) for name in ("short", "calm"))
    assert tiny.update_error(found, expected, tiny.weights(model)) < 1e-2


@pytest.mark.real_gpu
def test_the_speed_beside_a_plain_loop_is_shown(model_folder, tmp_path, capsys):
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    folder, rows = model_folder(num_hidden_layers=6, **sizes), tiny.records(32 * 40, longest=120)
    snugfit.train(rows, model=folder, out=tmp_path, device="cuda", epochs=1, valid_size=0)
    steps = logged_steps(tmp_path)

    model = tiny.auto_class("classify").from_pretrained(folder).cuda().train()
    optimizer, ends, tokens = torch.optim.AdamW(model.parameters(), 3e-5, fused=True), [], []
    for step in range(40):
        batch = oracle.padded([rows[n] for n in Order(len(rows), 32, 0).indices(step)])
        with torch.autocast("cuda", DTYPES[find_device("cuda").best_precision()]):
            model(**{key: value.cuda() for key, value in batch.items()}).loss.backward()
        float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
        tokens.append(int(batch["attention_mask"].sum()))
    assert tokens == [step["tokens"] for step in steps]
    ratio = (ends[-1] - ends[9]) / (steps[-1]["seconds"] - steps[9]["seconds"])
    with capsys.disabled():
        print(f"\n{ratio:.2f} times a plain loop's speed on {torch.cuda.get_device_name()}")
