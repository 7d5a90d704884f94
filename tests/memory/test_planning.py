import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.data.batches import Batch
from snugfit.errors import InputError
from snugfit.memory import host
from snugfit.memory.budget import Budget
from snugfit.memory.cost import Cost, Tally, fit_cost, tiny_probes
from snugfit.memory.devices import Cpu, Cuda
from snugfit.memory.pieces import Layout, Rung, split
from snugfit.memory.plan import Demand, Planner
from snugfit.memory.watch import between_layers
from snugfit.models.network import Setup, Shortcuts
from snugfit.models.transformer.pretrained import Pretrained
from snugfit.recipe import Recipe
from snugfit.units import GIB, MIB, parse_duration, parse_size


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


@pytest.mark.parametrize("version", [1, 2])
def test_a_containers_limit_counts_and_its_file_cache_does_not(monkeypatch, tmp_path, version):
    controller = "memory" if version == 1 else ""
    limit, usage, prefix = host._CGROUP_FILES[controller]
    (group := tmp_path / controller / "pod").mkdir(parents=True)
    (group / limit).write_text("1000\n")
    (group / usage).write_text("700\n")
    (group / "memory.stat").write_text(f"{prefix}active_file 50\n{prefix}inactive_file 150\n")
    (tmp_path / "own").write_text(f"0:{controller}:/pod/job\n")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    assert (host.total(), host.available()) == (1000, 500)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1), st.integers(0, 1000), st.booleans())
def test_pieces_cover_each_row_once_and_keep_to_their_size(lengths, most, padded):
    pieces = split(np.array(lengths), Rung(most), Layout(padded), Cpu())
    assert sorted(row for piece in pieces for row in piece.rows) == list(range(len(lengths)))
    for piece in pieces:
        own = [lengths[row] for row in piece.rows]
        assert own == sorted(own, reverse=True)
        assert piece.tokens == (len(own) * own[0] if padded else sum(own))
        assert piece.tokens <= most or len(own) == 1


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["roberta", "modernbert", "deberta-v2"])
def test_tiny_probes_on_a_stand_in_predict_a_large_real_piece(model_folder, family, recompute):
    model, cpu = Pretrained(str(model_folder(family))), torch.device("cpu")
    setup = Setup(np.array([0, 5, 6, 2]), 128, Recipe(), np.arange(9))
    stand_in = model.stand_in(cpu, torch.float32, setup, Shortcuts())
    real = model.load(cpu, torch.float32, setup, Shortcuts())
    for weight in real.weights:
        weight.accumulate_in(torch.zeros(weight.size))

    def work(network, lengths):
        network.module.train()
        network(Batch(network.made_up_rows(lengths)), recompute=recompute).sum().backward()

    probes = tiny_probes(128, cpu)
    how = {"padded": not real.packed, "multiplied": set()}
    cost = fit_cost(stand_in.module, lambda n: work(stand_in, n), probes, **how)
    lengths = [128, 127, 126, 60, 59, 20]
    with Tally() as tally, between_layers(real.module, tally.mark):
        work(real, lengths)
    assert cost.peak(lengths) == pytest.approx(max(tally.held) + max(tally.allocated), rel=0.1)


class FakeCard(Cuda):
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

    demand = Demand(
        layout=Layout(padded=False),
        weights=400 * MIB,
        loading=0,
        gradients=400 * MIB,
        moments=800 * MIB,
        cost=cost(MIB / 2),
        recomputed_cost=cost(MIB / 10),
        inference_cost=cost(0),
        batches=[np.full(16, 512)],
        longest=np.full(16, 512),
    )
    budget = Budget(device, **{"ram": None, "vram": None} | budgets)
    return Planner(demand, budget).plan(), budget


@pytest.fixture
def steady_host(monkeypatch):
    for name, size in {"resident": 400 * MIB, "available": 30 * GIB, "lifetime_peak": 0}.items():
        monkeypatch.setattr(host, name, lambda size=size: size)
    monkeypatch.setattr(host, "resident_in_children", lambda: 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


def test_the_ladder_is_climbed_down_cheapest_first(steady_host):
    rungs = [plan_for(Cpu(), ram=f"{size}MiB")[0].rung for size in (8000, 2800, 1700, 1400)]
    assert [rung.moments for rung in rungs[:3]] == ["device", "device", "disk"]
    assert rungs[0].piece_tokens == 2048 > rungs[1].piece_tokens
    assert not any(rung.recomputes(512) for rung in rungs[:3])
    assert rungs[3].moments == "disk" and rungs[3].recomputes(512)


def test_the_stated_minimum_fits_and_little_less_does_not(steady_host):
    refused, budget = plan_for(Cpu(), ram="500MiB")
    least = refused.minimums[budget.ram]
    assert not refused.fits and refused.refusal("").min_ram_bytes == least
    assert plan_for(Cpu(), ram=least)[0].fits and not plan_for(Cpu(), ram=least - 33 * MIB)[0].fits


def test_moments_leave_a_card_for_ram_and_then_for_disk(steady_host):
    budgets = [{}, {"vram": "2000MiB"}, {"vram": "2000MiB", "ram": "1GiB"}]
    plans = [plan_for(FakeCard("cuda:0"), **sizes) for sizes in budgets]
    assert [plan.rung.moments for plan, _ in plans] == ["device", "ram", "disk"]
    assert all(plan.peaks[pool] <= pool.limit for plan, budget in plans for pool in budget.pools)
    refused, _ = plan_for(FakeCard("cuda:0"), vram="1GiB")
    assert "--vram" in str(refused.refusal("")) and "--ram" not in str(refused.refusal(""))
