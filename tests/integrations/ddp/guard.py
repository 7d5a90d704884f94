"""A plain loop with Guard, as each process runs it."""

import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import default_collate

import snugfit
from snugfit import LostProcessError
from tests.integrations.ddp import common
from tests.integrations.ddp.common import Oracle, Reductions, features, is_last, model_for, slow


def own(rows):
    """The last process gets the most."""
    start = 2 * dist.get_rank()
    return rows[start:] if is_last() else rows[start : start + 2]


def guarded(model, **settings):
    ddp = DistributedDataParallel(model, **settings)
    optimizer = torch.optim.SGD(ddp.parameters(), common.RATE)
    return snugfit.Guard(ddp, optimizer), ddp, optimizer


def summed_loss(model, batch):
    logits, labels = model(**batch)["logits"], batch["labels"]
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum"), (
        labels >= 0
    ).sum()


@pytest.mark.parametrize("loss", ["the model's", slow("summed"), slow("through DDP")])
def test_the_processes_batches_count_as_one(fail_in_last_process, loss):
    model, rows, collate = model_for("bert", "tag"), features("tag", 18), common.collator("tag")
    oracle, losses = Oracle(model).train([collate(rows[:9]), collate(rows[9:])]), []
    guard, ddp, optimizer = guarded(model)
    loss_fn = {"summed": summed_loss, "through DDP": lambda _, batch: summed_loss(ddp, batch)}
    weight = model.classifier.weight
    # Once a micro-batch has left a gradient, which the retry must not count again.
    left = fail_in_last_process([MemoryError()], lambda: losses and weight.grad.any())
    with Reductions() as reductions:
        for step in (rows[:9], rows[9:]):
            losses.append(guard.backward(collate(own(step)), loss_fn=loss_fn.get(loss)).item())
            optimizer.step()
    oracle.check(model)
    assert not left
    assert reductions.sizes == [model.num_parameters()] * 2
    assert losses == pytest.approx(oracle.losses, rel=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        slow({"find_unused_parameters": True}),
        slow({"static_graph": True, "gradient_as_bucket_view": True}),
    ],
)
@pytest.mark.parametrize("syncs", [False, True])
def test_accumulation_reduces_when_ddp_would(settings, syncs):
    model, rows = common.WithBranches(), common.rows_with_branches(16)
    oracle = Oracle(model).train([rows], lambda m, rows: 2 * m(**default_collate(rows))["loss"])
    guard, ddp, optimizer = guarded(model, **settings)
    with Reductions() as reductions:
        with nullcontext() if syncs else ddp.no_sync():
            guard.backward(default_collate(own(rows[:8])))
        guard.backward(default_collate(own(rows[8:])), accumulate=True)
    optimizer.step()
    oracle.check(model)
    assert model.unused.weight.grad is None
    assert reductions.sizes == [30] * (1 + syncs)


def test_a_hook_sees_the_reduced_gradient_and_weights_beside_the_model_train():
    def loss_with(head):
        def loss_fn(model, batch):
            logits = head(model(**batch)["logits"])
            return F.cross_entropy(logits, batch["labels"], reduction="sum"), len(logits)

        return loss_fn

    def made(seed):
        model = common.WithBranches()
        torch.manual_seed(seed)
        return torch.nn.ModuleList([model, torch.nn.Linear(3, 3)])

    both, oracle, rows = made(dist.get_rank()), Oracle(made(0)), common.rows_with_branches(8)
    for model, _ in (both, oracle.model):
        model.common.weight.register_hook(torch.tanh)
    oracle.train([default_collate(rows)], lambda m, batch: loss_with(m[1])(m[0], batch)[0] / 8)
    optimizer = torch.optim.SGD(both.parameters(), common.RATE)
    guard = snugfit.Guard(DistributedDataParallel(both[0]), optimizer)
    guard.backward(default_collate(own(rows)), loss_fn=loss_with(both[1]))
    optimizer.step()
    oracle.check(both)


@pytest.mark.parametrize("retries", [False, True])
def test_a_contrastive_loss_may_gather_the_others_rows(fail_in_last_process, retries):
    from torch.distributed.nn.functional import all_gather

    def contrastive(vectors):
        return -(vectors[0::2] @ vectors[1::2].T).log_softmax(1).diagonal().mean()

    def loss_fn(vectors, batch):
        calls.append(1)
        return contrastive(torch.cat(all_gather(vectors)))

    model, rows, calls = (
        common.WithBranches(),
        common.rows_with_branches(4 * dist.get_world_size()),
        [],
    )
    oracle = Oracle(model)
    oracle.train([default_collate(rows)], lambda m, batch: contrastive(m(**batch)["logits"]))
    guard, _, optimizer = guarded(model)
    fail_in_last_process([MemoryError()] * retries, lambda: calls)
    batch = default_collate(rows[4 * dist.get_rank() :][:4])
    guard.backward(batch, encode=lambda m, batch: m(**batch)["logits"], loss_fn=loss_fn)
    optimizer.step()
    oracle.check(model)
    assert len(calls) == 1 + retries


def test_a_loop_that_accelerate_has_prepared():
    model, rows, accelerator = (
        common.WithBranches(),
        common.rows_with_branches(8),
        Accelerator(cpu=True),
    )
    oracle = Oracle(model).train([default_collate(rows)], lambda m, batch: m(**batch)["loss"])
    ddp, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), common.RATE))
    guard = snugfit.Guard(ddp, optimizer)
    guard.backward(batch := default_collate(own(rows)))
    optimizer.step()
    oracle.check(model)
    if is_last():
        assert torch.allclose(guard.forward(batch), model(**batch)["logits"])


def test_accelerates_optimizer_brings_its_loss_scale():
    model, rows = common.WithBranches(), common.rows_with_branches(8)
    oracle = Oracle(model).train([default_collate(rows)], lambda m, batch: m(**batch)["loss"])
    Accelerator(cpu=True)
    optimizer = AcceleratedOptimizer(
        torch.optim.SGD(model.parameters(), common.RATE), scaler=torch.amp.GradScaler("cpu")
    )
    snugfit.Guard(DistributedDataParallel(model), optimizer).backward(default_collate(own(rows)))
    optimizer.step()
    oracle.check(model)


def test_gradients_that_accelerate_accumulates_are_not_dropped():
    model, batch = common.WithBranches(), default_collate(common.rows_with_branches(4))
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    ddp, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    guard = snugfit.Guard(ddp, optimizer)
    with accelerator.accumulate(ddp):
        guard.backward(batch)
    with accelerator.accumulate(ddp), pytest.raises(snugfit.InputError, match="would drop"):
        guard.backward(batch)


@pytest.mark.parametrize("late", [False, True])
def test_a_process_that_fails_tells_the_others_and_all_can_go_on(
    monkeypatch, fail_in_last_process, late
):
    model, rows = common.WithBranches(), common.rows_with_branches(8)
    oracle = Oracle(model).train([default_collate(rows)], lambda m, batch: m(**batch)["loss"])
    guard, _, optimizer = guarded(model)
    fail_in_last_process([KeyError("the cause")], lambda: model.common.weight.grad.any())
    if late:
        monkeypatch.setattr("snugfit.integrations.replicas._SECONDS_TO_BE_HEARD", 0)
        time.sleep(0 if is_last() else 1)
    with pytest.raises(KeyError if is_last() else LostProcessError, match="the cause"):
        guard.backward(default_collate(own(rows)))
    guard.backward(default_collate(own(rows)))
    optimizer.step()
    oracle.check(model)


def test_what_would_leave_the_processes_out_of_step_is_refused_by_name():
    batch = default_collate(common.rows_with_branches(4))
    guard, ddp, _ = guarded(model := common.WithBranches())
    with (
        pytest.raises(snugfit.InputError, match="no_sync"),
        ddp.no_sync() if is_last() else nullcontext(),
    ):
        guard.backward(batch)
    with pytest.raises(snugfit.InputError, match=r"calls torch\.distributed"):
        guard.backward(batch, loss_fn=lambda *given: dist.barrier() or summed_loss(*given))
    with pytest.raises(snugfit.InputError, match="join"), ddp.join():
        guard.backward(batch)
    with pytest.raises(snugfit.InputError, match="inside another module"):
        snugfit.Guard(torch.nn.Sequential(ddp))
    ddp.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(snugfit.InputError, match="communication hook"):
        snugfit.Guard(ddp)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["rare.bias"])
    with pytest.raises(snugfit.InputError, match=r"ignores.*rare\.bias"):
        guarded(model)


def test_a_model_without_ddp_is_warned_of(caplog):
    model = common.WithBranches()
    snugfit.Guard(model, torch.optim.SGD(model.parameters()))
    assert "keeps its own gradients" in caplog.text


@pytest.mark.exhaustive
def test_sharding_is_refused_by_name():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with pytest.raises(snugfit.InputError, match="FSDP"):
        snugfit.Guard(fully_shard(common.WithBranches(), mesh=mesh))
    with pytest.raises(snugfit.InputError, match="tensor parallelism"):
        snugfit.Guard(parallelize_module(torch.nn.Linear(4, 6), mesh, ColwiseParallel()))
    ddp = DistributedDataParallel(common.WithBranches())
    with pytest.raises(snugfit.InputError, match="ZeroRedundancyOptimizer"):
        snugfit.Guard(ddp, ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD))
