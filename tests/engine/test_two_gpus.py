"""`--device cuda:0,cuda:1` on two simulated GPUs of different sizes, against one CPU."""

import os
import re
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import snugfit
from benchmarks.outside import high_water_mark
from snugfit.engine import nccl
from snugfit.engine.budget import Budget
from snugfit.engine.devices import find_device
from snugfit.engine.microbatch import MemorySettings
from snugfit.reporting.summaries import start_summary
from snugfit.system.units import MIB
from tests import tiny
from tests.engine.test_processes import RECIPE, assert_as_if_alone, chats_with_lora
from tests.engine.test_several_devices import stored, workers_of
from tests.sampling import exhaustive
from tests.simulated_gpu import library
from tests.simulated_gpu.two_cards import Card, TwoCards

pytestmark = pytest.mark.skipif(
    bool(library.why_unavailable() or sys.platform != "linux"), reason="needs the simulated GPU"
)
BOTH = {"device": "cuda:0,cuda:1"}
ALL = 10**6
# The small one has no room for CUDA graphs.
LARGE, SMALL = Card(), Card(128 * MIB)
STREAMING = SMALL._replace(settings=MemorySettings(64, optimizer_state="ram", offloaded=ALL))
BY_BLOCKS = SMALL._replace(settings=MemorySettings(16, offloaded=5, block_major=True))
SGD = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "clip": 0.1, "weight_decay": 0.0}
SMALL_TILES = {f"snugfit.engine.devices.Cuda.{name}_numel": 2**19 for name in ("tile", "slice")}


@pytest.fixture(scope="module")
def processes():
    library.build()
    yield (cards := TwoCards())
    cards.stop()


@pytest.fixture
def machine(processes, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("snugfit.engine.workers.Workers", processes)
    return processes


@pytest.fixture
def job_of(model_folder, tmp_path):
    def job(kind, family, **sizes):
        is_chat = kind == "chats"
        kind = "causal" if is_chat else kind
        model = model_folder(family, "causal" if kind == "preference" else kind, **sizes)
        own = {"data": tiny.rows_for(kind, 40), "model": model, "out": tmp_path / "out"}
        own |= {"max_steps": 5, "device": "cpu"} | (chats_with_lora(tmp_path) if is_chat else {})
        return RECIPE | tiny.options_for(kind) | own

    return job


def plans(job):
    return stored(job["out"])["plan"]["by_device"]


def test_each_card_has_its_own_plan_and_keeps_it_when_the_run_resumes(machine, job_of):
    job, events = job_of("classify", "roberta") | {"max_steps": 8}, []
    machine.insert(LARGE, STREAMING)
    run = snugfit.train(**job | {"device": "all"}, time_limit="0s", callbacks=events.append)
    first = plans(job)
    assert [(p["moments"], bool(p["graph_tokens"]), p["offloaded"]["ram"] > 0) for p in first] == [
        ("device", True, False),
        ("ram", False, True),
    ]
    summary = start_summary(next(e for e in events if isinstance(e, snugfit.Started)))
    assert re.search(r"Plan 0 .*CUDA graphs.*\nPlan 1 .*optimizer state in RAM", summary)
    assert "Streamed 1" in summary and not run.finished

    # Left to itself, the second card would now keep everything.
    machine.insert(LARGE._replace(settings=MemorySettings(4096)), SMALL)
    assert snugfit.train(**job | {"device": None}, callbacks=[]).finished
    kept = "moments", "piece_tokens", "offloaded"
    assert [[p[k] for k in kept] for p in plans(job)] == [[p[k] for k in kept] for p in first]
    large, small = machine.facts()
    assert (large.asked, small.asked) == ({"cuda:0"}, {"cuda:1"})
    assert large.replays > small.replays == 0 and small.peak <= SMALL.capacity
    assert_as_if_alone(job)


@pytest.mark.parametrize(
    ("kind", "family", "cards"),
    exhaustive(
        ("classify", "roberta", (LARGE, LARGE)),
        ("classify", "roberta", (SMALL, LARGE)),
        ("tag", "bert", (LARGE, SMALL)),
        ("chats", "llama", (LARGE, SMALL)),
        ("embed", "bert", (LARGE, STREAMING)),
        ("preference", "llama", (STREAMING, LARGE)),
        ("causal", "llama", (LARGE, BY_BLOCKS)),
        ("masked", "bert", (BY_BLOCKS, BY_BLOCKS)),
    ),
)
def test_the_weights_after_five_steps_are_one_processs(machine, job_of, kind, family, cards):
    job = job_of(kind, family)
    machine.insert(*cards)
    snugfit.train(**job | BOTH)
    for card, plan, facts in zip(cards, plans(job), machine.facts(), strict=True):
        replays = card is LARGE and kind not in ("embed", "preference")
        assert bool(facts.replays) == bool(plan["graph_tokens"]) == replays
        assert plan["block_major"] == (card is BY_BLOCKS)
    assert_as_if_alone(job)


@pytest.mark.exhaustive
def test_a_turing_and_an_ampere_agree_on_fp16_and_on_its_loss_scale(machine, job_of, tmp_path):
    job = job_of("classify", "roberta", initializer_range=0.05) | SGD
    # So large a scale overflows, which only one of the cards may see.
    machine.insert(LARGE, SMALL, patches={"snugfit.training.learner._FIRST_LOSS_SCALE": 2.0**26})
    snugfit.train(**job | BOTH | {"precision": None})
    assert [plan["precision"] for plan in plans(job)] == ["fp16", "fp16"]
    large, small = machine.facts()
    assert 1 < large.loss_scale == small.loss_scale < 2**26
    alone = snugfit.train(**job | {"out": tmp_path / "alone"})
    found, expected = tiny.weights(job["out"]), tiny.weights(alone.out)
    assert tiny.update_error(found, expected, tiny.weights(job["model"])) < 0.01


@pytest.mark.exhaustive
def test_predictions_and_scores_are_one_devices(machine, model_folder):
    rows, folder = tiny.records(150), model_folder()
    machine.insert(STREAMING, STREAMING._replace(settings=MemorySettings(64, offloaded=5)))
    one, two = (snugfit.load(folder, device=name, precision="fp32") for name in ("cpu", "all"))
    assert len(shared_copies(psutil.Process())["ram"]) == 1
    found, expected = (model.predict([row["text"] for row in rows]) for model in (two, one))
    assert [answer.label for answer in found] == [answer.label for answer in expected]
    assert [a.score for a in found] == pytest.approx([a.score for a in expected], abs=1e-5)
    assert two.evaluate(rows).loss == pytest.approx(one.evaluate(rows).loss, abs=1e-5)


def shared_copies(supervisor):
    """From outside: the bytes of each nameless file of weights, by its place and inode.

    In RAM that is the proportional set size, summed over the processes.
    """
    copies = {"ram": {}, "disk": {}}
    for process in workers_of(supervisor):
        maps = Path(f"/proc/{process.pid}/smaps").read_text()
        for inode, size in re.findall(r"(\d+) +/memfd:snugfit.*?\nPss: +(\d+)", maps, re.DOTALL):
            copies["ram"][inode] = copies["ram"].get(inode, 0) + 1024 * int(size)
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            if re.fullmatch(r".*/cache\d*/#\d+ \(deleted\)", os.path.realpath(link)):
                copies["disk"][link.stat().st_ino] = 512 * link.stat().st_blocks
    return copies


def train_and_look(job, look=shared_copies):
    seen = []

    def at_a_step(event):
        if isinstance(event, snugfit.Stepped) and event.step == 2:
            seen.append(look(psutil.Process()))

    snugfit.train(**job, callbacks=at_a_step)
    return seen[0]


@pytest.mark.parametrize(
    ("first", "second", "quantize"),
    [((9, 0), (ALL, 0), None), *exhaustive(((9, 5), (ALL, 6), "nf4"), ((0, 0), (ALL, 0), None))],
)
def test_streamed_frozen_weights_are_held_once(machine, job_of, first, second, quantize):
    job = job_of("chats", "llama", hidden_size=64, intermediate_size=256) | SGD
    job |= {"quantize": quantize, "max_steps": 2, "batch_size": 4}
    settings = (MemorySettings(64, offloaded=n, on_disk=on_disk) for n, on_disk in (first, second))
    machine.insert(*(Card(settings=one) for one in settings))
    copies, (_, streams_all) = train_and_look(job | BOTH), plans(job)
    expected = streams_all["offloaded"]
    if quantize:
        # The table is not quantised, so it is read from the model's own file.
        expected["disk"] -= tiny.weights(job["model"])["model.embed_tokens.weight"].nbytes
    for place, sizes in copies.items():
        assert len(sizes) == bool(expected[place])
        # Each matrix takes whole pages.
        padding = sum(sizes.values()) - expected[place]
        assert 0 <= padding <= 4096 * streams_all["offloaded_matrices"]
    machine.insert(LARGE, LARGE)
    assert shared_copies(psutil.Process()) == {"ram": {}, "disk": {}}
    assert_as_if_alone(job)


def held_in_all(supervisor):
    """The shared weights' bytes, and the workers' high-water marks with those counted once."""
    (shared,) = shared_copies(supervisor)["ram"].values()
    return shared, sum(map(high_water_mark, workers_of(supervisor))) - shared


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_peak_of_ram_counts_the_streamed_weights_once(machine, job_of, precision):
    sizes = {"hidden_size": 512, "intermediate_size": 8192, "num_hidden_layers": 5}
    job = job_of("causal", "llama", initializer_range=0.02, **sizes) | BOTH
    job |= {"data": tiny.rows_for("causal", 4, longest=4), "max_length": 8, "valid_size": 1}
    job |= {"lora": 4, "max_steps": 2, "batch_size": 2, "no_merge": True}
    # New processes, whose marks are this job's.
    machine.stop()
    machine.insert(SMALL, SMALL, patches=SMALL_TILES)
    shared, held = train_and_look(job | {"precision": precision, "ram": "8GiB"}, held_in_all)
    streamed = [plan["offloaded"]["ram"] for plan in plans(job)]
    assert streamed == pytest.approx([shared] * 2, rel=0.01) and shared > 128 * MIB
    for_supervisor = 8192 * MIB - sum(plan["ram_bytes"] for plan in plans(job))
    reported = stored(job["out"])["peak_ram_bytes"] - for_supervisor
    planned = sum(plan["peak_ram_bytes"] for plan in plans(job))
    assert reported == pytest.approx(held, abs=shared / 4)
    # A simulated card's memory is RAM too, which no plan counts. In bf16 its kernels take more.
    on_cards = sum(facts.peak for facts in machine.facts())
    assert precision == "bf16" or held <= planned + on_cards


@pytest.mark.exhaustive
def test_a_card_that_is_too_small_stops_both_and_the_least_budgets_then_work(machine, job_of):
    # Only the second has a CUDA context, and so needs more.
    job, cards = job_of("classify", "roberta") | BOTH, (Card(4096 * MIB), LARGE)
    machine.insert(*cards)
    forecast = snugfit.plan(**job, vram="200MiB")
    assert not forecast.fits and "--vram 200MiB" in forecast.refusal
    with pytest.raises(snugfit.BudgetError) as caught:
        snugfit.train(**job, ram="900MiB", vram="200MiB")
    ram, vram = re.findall(r"works is --v?ram (\d+MiB)", str(caught.value))
    machine.insert(*cards)
    assert snugfit.train(**job, ram=ram, vram=vram).finished
    assert 300 * MIB + machine.facts()[1].peak <= caught.value.min_vram_bytes


@pytest.mark.exhaustive
def test_a_tracker_selects_no_gpu(machine, job_of):
    pytest.importorskip("tensorboard")
    machine.insert(LARGE, SMALL, patches={"torch.cuda.set_device": None})
    run = snugfit.train(**job_of("classify", "roberta") | BOTH, log_to="tensorboard")
    assert run.finished and any((run.out / "tensorboard").iterdir())


@pytest.mark.exhaustive
def test_both_cards_find_the_outputs_of_a_teacher_that_ran_on_one(machine, job_of, model_folder):
    job = job_of("classify", "roberta") | {"teacher": model_folder("bert"), "precision": None}
    machine.insert(LARGE, SMALL)
    assert snugfit.train(**job | BOTH).finished


@pytest.mark.gpu
@pytest.mark.parametrize(("device", "count"), [(None, 1), ("cuda:0", 0)])
def test_a_job_on_one_card_mentions_the_idle_one(model_folder, monkeypatch, caplog, device, count):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    snugfit.load(model_folder(), device=device)
    assert caplog.text.count("This job uses 1 of 2 GPUs. --device all uses them all.") == count


@pytest.mark.gpu
def test_what_nccl_takes_is_measured_and_a_bad_connection_is_explained(simulator, monkeypatch):
    def exchange(received, sent, group, async_op):
        simulator.memory.context += 900 * MIB
        if group == "sound":
            received.copy_(torch.arange(2.0)[:, None].expand_as(sent))
        return mock.Mock()

    gpu = find_device("cuda")
    monkeypatch.setattr(nccl, "dist", mock.Mock(all_to_all_single=exchange))
    nccl.dist.get_world_size.return_value, nccl.dist.get_rank.return_value = 2, 0
    gpu.largest_context += nccl.connect("sound", gpu.torch)
    assert Budget(gpu, ram=None, vram="2GiB").vram.held_at_start >= 1200 * MIB
    with pytest.raises(snugfit.InputError, match="NCCL_P2P_DISABLE"):
        nccl.connect("broken", gpu.torch)


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_real_cards_end_with_one_processs_weights(job_of):
    snugfit.train(**(job := job_of("classify", "roberta")) | {"device": "all"})
    assert_as_if_alone(job)
