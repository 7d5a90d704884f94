"""These cases run in every process of a launch, which `test_ddp.py` starts."""

import os
from pathlib import Path

import accelerate
import pytest
import torch.distributed as dist

from snugfit.engine.devices import Cpu
from snugfit.engine.monitor import MemoryMonitor

pytest.register_assert_rewrite("tests.integrations.ddp.common")


@pytest.fixture(scope="session", autouse=True)
def process_group():
    accelerate.PartialState(cpu=True, backend="gloo")
    assert dist.get_world_size() > 1
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def small_micro_batches(monkeypatch):
    """Of another size in each process."""
    monkeypatch.setattr(Cpu, "max_micro_batch_tokens", 40 + 30 * dist.get_rank())


@pytest.fixture
def shared_folder():
    return Path(os.environ["SHARED_FOLDER"])


@pytest.fixture
def fail_in_last_process(monkeypatch):
    """Raise the errors there, inside micro-batches and once `when()`. Returns those not raised."""

    def fail(errors, when):
        left, check = (
            list(errors) * (dist.get_rank() == dist.get_world_size() - 1),
            MemoryMonitor.check,
        )

        def failing_check(monitor):
            if left and when():
                raise left.pop()
            check(monitor)

        monkeypatch.setattr(MemoryMonitor, "check", failing_check)
        return left

    return fail
