"""Gradient caching and the parameter store on a model that has nothing to do with text."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from snugfit.engine.budget import Budget
from snugfit.engine.cost import Cost
from snugfit.engine.devices import Cpu
from snugfit.engine.gradient_cache import GradientCache
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.parameters import ParameterStore
from snugfit.engine.plan import MemoryNeeds
from snugfit.engine.planner import Planner
from snugfit.engine.profile import RowLayout
from snugfit.engine.runner import Runner
from snugfit.engine.slices import TrainedWeight
from tests import oracle, tiny


def in_batch_loss(vectors):
    queries, keys = vectors.chunk(2, dim=1)
    return F.cross_entropy(queries @ keys.T, torch.arange(len(vectors)), reduction="sum")


@pytest.mark.parametrize("runs_out", [False, True])
def test_gradient_caching_gives_a_contrastive_losss_gradient_under_dropout(
    force_settings, runs_out
):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 9), torch.nn.Dropout(0.3), torch.nn.Linear(9, 6))
    inputs, lengths = torch.randn(10, 5), np.ones(10, dtype=np.int64)
    failures = [MemoryError()] * runs_out
    force_settings(MemorySettings(4))
    budget, free = (
        Budget(Cpu(), ram=None, vram=None),
        Cost(np.zeros((1, 4)), np.zeros((1, 4)), False),
    )
    layout = RowLayout(padded=False)
    needs = MemoryNeeds(layout=layout, training=True, batches=[lengths], longest=lengths, cost=free)
    runner = Runner(model, budget, Planner(needs, budget).plan())
    for attempt in runner.attempts(lengths):
        with attempt:
            model.zero_grad()
            cache = GradientCache(lambda m: model(inputs[m.rows]), budget.device)
            vectors = [cache.first_pass(m, m.number).requires_grad_() for m in attempt]
            (loss := in_batch_loss(torch.cat(vectors))).backward()
            for micro_batch in attempt:
                if failures and micro_batch.number:
                    raise failures.pop()
                cache.second_pass(micro_batch).backward(vectors[micro_batch.number].grad)
    found = oracle.gradients(model)

    model.zero_grad()
    parts = [torch.manual_seed(n) and model(inputs[m.rows]) for n, m in enumerate(attempt)]
    (expected := in_batch_loss(torch.cat(parts))).backward()
    assert (len(parts), runner.recoveries) == ((5, 1) if runs_out else (3, 0))
    assert loss.item() == pytest.approx(expected.item())
    assert tiny.relative_error(found, oracle.gradients(model)) < 1e-5


@pytest.mark.parametrize("place", ["device", "disk"])
def test_optimizer_state_is_restored_by_name_whatever_the_order_and_slices(tmp_path, place):
    shapes = {"matrix": (7, 9), "bias": (5,), "other": (3, 30), "norm": (33,)}

    def store_of(names, slice_numel):
        weights = [
            TrainedWeight(name, torch.nn.Parameter(torch.zeros(shapes[name]))) for name in names
        ]
        return ParameterStore(weights, state_arrays=2, state_place=place, slice_numel=slice_numel)

    def expected(weight, within):
        first = 1000.0 * list(shapes).index(weight.name) + torch.arange(within.start, within.stop)
        return torch.stack([first, -first])

    saved = store_of(list(shapes), 40)
    for part in saved.layout.slices:
        staged = saved.read(part)
        for weight, within, in_slice in part.segments:
            staged.state[:, in_slice] = expected(weight, within)
        saved.write(part, staged)
    index = saved.state.save(tmp_path / "state")

    loaded = store_of(["norm", "other", "matrix"], 64)
    loaded.state.load(tmp_path / "state", index)
    for part in loaded.layout.slices:
        state = loaded.read(part).state
        for weight, within, in_slice in part.segments:
            assert torch.equal(state[:, in_slice], expected(weight, within))
