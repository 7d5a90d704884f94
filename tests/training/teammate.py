"""One process of a team: runs the jobs in a JSON file, with the faults that each asks for."""

import json
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import snugfit
from snugfit import launch
from snugfit.training.learner import Learner
from tests import faults


def main():
    step = Learner.step
    for job in json.loads(Path(sys.argv[1]).read_text()):
        fault, rank = job.pop("fault", None), job.pop("rank", 1)

        def faulty(self, batch, lr, progress, turn, fault=fault, rank=rank):
            due = launch.rank() == rank and progress.step == 2
            if due and fault in ("SIGKILL", "SIGTERM"):
                os.kill(os.getpid(), getattr(signal, fault))
            with faults.FailingOperation(100) if due and fault == "memory" else nullcontext():
                return step(self, batch, lr, progress, turn)

        Learner.step = faulty
        run = snugfit.train(**job)
        print(json.dumps({"step": run.step, "recoveries": run.recoveries}), flush=True)


if __name__ == "__main__":
    main()
