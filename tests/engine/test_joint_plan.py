"""The plans of two processes on cards of different sizes. Threads stand in for the processes."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from snugfit.engine.budget import Budget
from snugfit.engine.cost import Cost
from snugfit.engine.joint_plan import plan_jointly
from snugfit.engine.plan import MemoryNeeds
from snugfit.engine.processes import owners_of
from snugfit.engine.profile import Offloadable, RowLayout
from snugfit.system.units import GIB, MIB
from snugfit.training.memory_needs import _largest_share, _most_of_one_process
from tests.engine.test_planning import FakeGpu, steady_host  # noqa: F401

pytestmark = pytest.mark.usefixtures("steady_host")
MATRIX = 256 * MIB
FROZEN = [Offloadable(str(n), MATRIX // 2, MATRIX, 0, 0, True, True) for n in range(32)]


@pytest.fixture(autouse=True)
def two_processes(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)


def plans_for(ram, vrams, more_ram=(0, 0), more_weights=(0, 0)):
    """Each process's plan, what it reads from the one copy, and its budget."""
    barrier, values = threading.Barrier(2, timeout=60), [None, None]

    def plan(rank):
        def all_gather(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        needs = MemoryNeeds(
            layout=RowLayout(padded=False, min_tokens=2**16),
            training=True,
            weights=32 * MATRIX + more_weights[rank],
            offloadable=FROZEN,
            streaming_buffers=32 * MIB,
            cost=Cost(np.array([[0, 0, 1024, 0]]), np.zeros((1, 4)), False),
            batches=[np.full(4, 512)],
            longest=np.full(4, 512),
            bookkeeping=more_ram[rank],
        )
        budget = Budget(FakeGpu(f"cuda:{rank}"), ram=ram, vram=vrams[rank], shares_ram=True)
        group = SimpleNamespace(size=2, all_gather=all_gather)
        machine = SimpleNamespace(group=group, ranks=[0, 1], all_gather=all_gather)
        return *plan_jointly(needs, budget, None, machine), budget

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(plan, range(2)))


@pytest.mark.parametrize("vrams", [("1GiB", "1GiB"), ("14GiB", "1GiB"), ("1GiB", "5GiB")])
@pytest.mark.parametrize(("ram", "is_enough"), [(9 * GIB, True), (5 * GIB, False)])
def test_the_machine_holds_one_copy_and_the_budgets_pay_for_all_of_it(vrams, ram, is_enough):
    plans, shared, budgets = zip(*plans_for(ram, vrams), strict=True)
    held = {name: place for places in shared for name, place in places.items()}
    for plan, places, budget in zip(plans, shared, budgets, strict=True):
        streamed = {name: place for name, place in plan.places.items() if place != "device"}
        assert streamed == places and places.items() <= held.items()
        assert plan.fits and plan.peaks[budget.ram] <= ram / 2
    in_ram, on_disk = (MATRIX * list(held.values()).count(place) for place in ("ram", "disk"))
    assert in_ram + on_disk > 7 * GIB and bool(on_disk) != is_enough and in_ram > 3 * GIB
    # Each process holds 400 MiB at the start, and some buffers.
    paid = sum(plan.peaks[budget.ram] for plan, budget in zip(plans, budgets, strict=True))
    assert 800 * MIB < paid - in_ram < 1000 * MIB
    assert [plan.cache_bytes for plan in plans] == [on_disk] * 2


def test_what_one_process_cannot_afford_goes_to_disk_for_both():
    (large, _, budget), (small, _, _) = plans_for(9 * GIB, ("14GiB", "1GiB"), (2 * GIB, 0))
    assert large.fits and large.peaks[budget.ram] <= budget.ram.limit
    assert not large.settings.offloaded and small.offloaded["disk"] > 3 * GIB


def test_the_least_budgets_in_a_refusal_hold_for_every_process():
    # The first lacks only RAM, and the second only VRAM.
    unequal = {"more_ram": (GIB, 0), "more_weights": (0, 300 * MIB)}
    refusals = [plan.refusal("") for plan, _, _ in plans_for("2GiB", ["700MiB"] * 2, **unequal)]
    assert str(refusals[0]) == str(refusals[1]) and "--vram 700MiB on cuda:1" in str(refusals[0])
    ram, vram = (int(n) * MIB for n in re.findall(r"works is --v?ram (\d+)MiB", str(refusals[0])))
    assert (ram, vram) == (refusals[0].min_ram_bytes, refusals[0].min_vram_bytes)
    for less_ram, less_vram in (0, 0), (66 * MIB, 0), (0, 33 * MIB):
        plans = plans_for(ram - less_ram, [vram - less_vram] * 2, **unequal)
        assert [plan.fits for plan, _, _ in plans] == [not (less_ram or less_vram)] * 2


@pytest.mark.parametrize("processes", [2, 3])
def test_a_plan_covers_any_processs_share_of_a_batch_and_not_the_whole(processes):
    random = np.random.default_rng(0)
    for _ in range(200):
        lengths = np.sort(random.geometric(0.01, 48))[::-1]
        most = _most_of_one_process(lengths, processes).sum()
        shares = [lengths[owners_of(lengths, processes) == rank].sum() for rank in range(processes)]
        assert _largest_share(lengths, processes).sum() == max(shares) <= most < lengths.sum()
