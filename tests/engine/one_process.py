"""One process of a team: runs the jobs in a JSON file, with the faults that each asks for."""

import json
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import snugfit
from snugfit import launch
from snugfit.models.recurrent.classifier import _ChunkedPass
from snugfit.training.learner import Learner
from tests import faults


def short_on_the_way_back():
    """Once, after the processes have exchanged what they encoded."""
    send_back, failures = _ChunkedPass.backward, [MemoryError()]

    def failing(reading, gradient):
        if failures:
            raise failures.pop()
        send_back(reading, gradient)

    return mock.patch.object(_ChunkedPass, "backward", failing)


SHORTAGES = {"memory": lambda: faults.FailingOperation(100), "way back": short_on_the_way_back}


def main():
    step = Learner.step
    for job in json.loads(Path(sys.argv[1]).read_text()):
        fault, rank = job.pop("fault", None), job.pop("rank", 1)

        def faulty(self, batch, lr, progress, position, fault=fault, rank=rank):
            due = launch.rank() == rank and progress.step == 2
            if due and fault in ("SIGKILL", "SIGTERM"):
                os.kill(os.getpid(), getattr(signal, fault))
            with SHORTAGES[fault]() if due and fault in SHORTAGES else nullcontext():
                return step(self, batch, lr, progress, position)

        Learner.step = faulty
        run = snugfit.train(**job)
        print(json.dumps({"step": run.step, "recoveries": run.recoveries}), flush=True)


if __name__ == "__main__":
    main()
