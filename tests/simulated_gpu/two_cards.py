"""A machine with two simulated GPUs: each process that snugfit starts installs its own.

cuda:0 is an Ampere and cuda:1 a Turing. The processes last from one job to the next, since starting
them takes far longer than a tiny job. There is no NCCL, so gradients pass through RAM over Gloo.
"""

import functools
import gc
import types
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import torch

from snugfit.engine import devices, worker, workers
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.planner import Planner
from snugfit.engine.processes import ProcessGroup
from snugfit.system import launch
from snugfit.training.learner import Learner
from tests.simulated_gpu import graphs
from tests.simulated_gpu.simulator import install

ARCHITECTURES = "ampere", "turing"


class Card(NamedTuple):
    capacity: int | None = None
    """Without a CUDA context. None is the architecture's own."""
    settings: MemorySettings | None = None
    """To force on the planner. Every matrix can then be offloaded."""


class TwoCards:
    """Stands in for `Workers`."""

    def __init__(self):
        self._start, self._workers = workers.Workers, None

    def __call__(self, names):
        assert names == ["cuda:0", "cuda:1"]
        return self

    are_open = True

    def run(self, *arguments, **options):
        if not (self._workers and self._workers.are_open):
            code = f"import {__name__}, snugfit.engine.worker; {__name__}.main()"
            with mock.patch.object(workers, "_ARGUMENTS", ("-P", "-c", code)):
                self._workers = self._start(["cuda:0", "cuda:1"])
        return self._workers.run(*arguments, **options)

    def close(self):
        """Only `stop` ends them."""

    def stop(self):
        if self._workers:
            self._workers.close()

    def insert(self, *cards, patches=None):
        """Empty cards for the next jobs. `patches` has new values by their dotted names."""
        self.run(_insert, cards, patches or {}, handlers=[])

    def facts(self):
        """For each card, since it was inserted."""
        return self.run(_facts, handlers=[])


# The rest runs in those processes.

_here = types.SimpleNamespace(patches=ExitStack(), asked=set(), replays=0, loss_scale=None)


def _insert(supervisor, cards, patches):
    _here.patches.close()
    supervisor.kept.clear()
    gc.collect()
    gc.freeze()
    _here.simulator.reset()
    _here.asked, _here.replays = set(), 0
    card, memory = cards[launch.rank()], _here.simulator.memory
    if card.capacity:
        memory.context, memory.capacity = 0, card.capacity
    patches["snugfit.engine.budget._SYSTEM_MARGIN"] = 0
    if any(one.settings for one in cards):
        patches["snugfit.models.huggingface.pretrained.MIN_MATRIX_NUMEL"] = 65
    for name, value in patches.items():
        _here.patches.enter_context(mock.patch(name, value))
    if card.settings:
        forced = mock.patch.object(Planner, "_candidates", lambda self: iter([card.settings]))
        _here.patches.enter_context(forced)


def _facts(supervisor):
    own = {"asked": _here.asked, "replays": _here.replays, "loss_scale": _here.loss_scale}
    own["peak"] = _here.simulator.memory.max_reserved
    return [types.SimpleNamespace(**facts) for facts in ProcessGroup.launched().all_gather(own)]


def main():
    _here.simulator = install(ARCHITECTURES[launch.rank()])
    torch.cuda.device_count = lambda: 2
    initialize, replay, step = devices.Cuda.__init__, graphs.CUDAGraph.replay, Learner.step

    @functools.wraps(initialize)
    def noting_the_name(self, name):
        _here.asked |= {name} if name.startswith("cuda") else set()
        initialize(self, name)

    def counted(self):
        _here.replays += 1
        replay(self)

    def noting_the_scale(self, batch, lr, progress, position):
        result = step(self, batch, lr, progress, position)
        _here.loss_scale = progress.loss_scale
        return result

    devices.Cuda.__init__, graphs.CUDAGraph.replay = noting_the_name, counted
    Learner.step = noting_the_scale
    worker.main()
