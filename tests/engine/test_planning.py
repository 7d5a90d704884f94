import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch
from snugfit.engine import host
from snugfit.engine.budget import Budget
from snugfit.engine.cost import AllocationCounter, Cost, fit_cost, probe_lengths
from snugfit.engine.devices import Cpu, Cuda
from snugfit.engine.microbatch import MemorySettings, split
from snugfit.engine.monitor import between_layers
from snugfit.engine.plan import MemoryNeeds
from snugfit.engine.planner import Planner
from snugfit.engine.profile import RowLayout
from snugfit.errors import InputError
from snugfit.models.network import FastPaths
from snugfit.system.units import GIB, MIB, parse_duration, parse_size
from tests import tiny


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GiB", 2 * GIB),
        ("1500M", 1500 * MIB),
        ("2GB", 2 * 10**9),
        ("80%", 800),
        ("1.5 g", 1.5 * GIB),
    ],
)
def test_sizes(text, size):
    assert parse_size(text, total=1000, option="--ram") == size


@pytest.mark.parametrize("text", ["", "8", "-1G", "120%", "lots"])
def test_what_is_not_a_size(text):
    with pytest.raises(InputError):
        parse_size(text, total=1000, option="--ram")


def test_durations():
    assert [parse_duration(text, option="") for text in ("90m", "1h30m", "45")] == [5400, 5400, 45]


@pytest.mark.parametrize("limit", ["memory.limit_in_bytes", "memory.max", "memory.high"])
def test_a_containers_limit_counts_and_its_file_cache_does_not(monkeypatch, tmp_path, limit):
    controller = "memory" if limit == "memory.limit_in_bytes" else ""
    _, usage, prefix = host._CGROUP_FILES[controller]
    (group := tmp_path / controller / "pod").mkdir(parents=True)
    for name in ("memory.max", "memory.high"):
        (group / name).write_text("max\n")
    (group / limit).write_text("1000\n")
    (group / usage).write_text("700\n")
    (group / "memory.stat").write_text(f"{prefix}active_file 50\n{prefix}inactive_file 150\n")
    (tmp_path / "own").write_text(f"0:{controller}:/pod/job\n")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_PROCESS_CGROUPS", tmp_path / "own")
    assert (host.total(), host.available()) == (1000, 500)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1), st.integers(0, 1000), st.booleans())
def test_micro_batches_cover_each_row_once_and_keep_to_their_size(lengths, most, padded):
    micro_batches = split(np.array(lengths), MemorySettings(most), RowLayout(padded), Cpu())
    assert sorted(row for micro_batch in micro_batches for row in micro_batch.rows) == list(
        range(len(lengths))
    )
    for micro_batch in micro_batches:
        own = [lengths[row] for row in micro_batch.rows]
        assert own == sorted(own, reverse=True)
        assert micro_batch.tokens == (len(own) * own[0] if padded else sum(own))
        assert micro_batch.tokens <= most or len(own) == 1


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["roberta", "modernbert", "deberta-v2"])
def test_probe_lengths_without_weights_predict_a_large_real_micro_batch(
    model_folder, family, checkpointing
):
    spec, cpu = tiny.spec(model_folder(family), Recipe()), torch.device("cpu")
    empty = spec.build_without_weights(cpu, torch.float32, FastPaths())
    real = spec.build(cpu, torch.float32, FastPaths())
    for weight in real.weights.trained:
        weight.accumulate_in(torch.zeros(weight.size))

    def work(network, lengths):
        network.module.train()
        network(Batch(network.dummy_rows(lengths)), checkpointing=checkpointing).sum().backward()

    probes = probe_lengths(128, cpu)
    how = {"padded": not real.packed, "seen_products": set()}
    cost = fit_cost(empty.module, lambda n: work(empty, n), probes, **how)
    lengths = [128, 127, 126, 60, 59, 20]
    with AllocationCounter() as tally, between_layers(real.module, tally.mark):
        work(real, lengths)
    assert cost.peak(lengths) == pytest.approx(max(tally.held) + max(tally.allocated), rel=0.1)


class FakeGpu(Cuda):
    def used(self):
        return 500 * MIB

    def available(self):
        return 15 * GIB

    def total(self):
        return 16 * GIB

    def release(self):
        pass


def plan_for(device, **budgets):
    def cost(a_token):
        return Cost(np.array([[0, 0, a_token, 0]]), np.array([[0, 0, a_token / 10, 0]]), False)

    needs = MemoryNeeds(
        layout=RowLayout(padded=False),
        weights=400 * MIB,
        training=True,
        gradients=400 * MIB,
        optimizer_state=800 * MIB,
        cost=cost(MIB / 2),
        checkpointed_cost=cost(MIB / 10),
        inference_cost=cost(0),
        batches=[np.full(16, 512)],
        longest=np.full(16, 512),
    )
    budget = Budget(device, **{"ram": None, "vram": None} | budgets)
    return Planner(needs, budget).plan(), budget


@pytest.fixture
def steady_host(monkeypatch):
    for name, size in {"resident": 400 * MIB, "available": 30 * GIB, "lifetime_peak": 0}.items():
        monkeypatch.setattr(host, name, lambda size=size: size)
    monkeypatch.setattr(host, "resident_in_children", lambda: 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


def test_memory_is_saved_in_the_cheapest_way_first(steady_host):
    candidates = [
        plan_for(Cpu(), ram=f"{size}MiB")[0].settings for size in (8000, 2800, 1700, 1400)
    ]
    assert [settings.optimizer_state for settings in candidates[:3]] == ["device", "device", "disk"]
    assert candidates[0].micro_batch_tokens == 2048 > candidates[1].micro_batch_tokens
    assert not any(settings.checkpoints(512) for settings in candidates[:3])
    assert candidates[3].optimizer_state == "disk" and candidates[3].checkpoints(512)


def test_the_stated_minimum_fits_and_little_less_does_not(steady_host):
    refused, budget = plan_for(Cpu(), ram="500MiB")
    least = refused.minimums[budget.ram]
    assert not refused.fits and refused.refusal("").min_ram_bytes == least
    assert plan_for(Cpu(), ram=least)[0].fits and not plan_for(Cpu(), ram=least - 33 * MIB)[0].fits


def test_optimizer_state_leaves_a_gpu_for_ram_and_then_for_disk(steady_host):
    budgets = [{}, {"vram": "2000MiB"}, {"vram": "2000MiB", "ram": "1GiB"}]
    plans = [plan_for(FakeGpu("cuda:0"), **sizes) for sizes in budgets]
    assert [plan.settings.optimizer_state for plan, _ in plans] == ["device", "ram", "disk"]
    assert all(plan.peaks[pool] <= pool.limit for plan, budget in plans for pool in budget.pools)
    refused, _ = plan_for(FakeGpu("cuda:0"), vram="1GiB")
    assert "--vram" in str(refused.refusal("")) and "--ram" not in str(refused.refusal(""))
