"""One process of a group: runs the jobs in a JSON file, with the faults that each asks for."""

import json
import os
import signal
import socket
import struct
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import psutil

import snugfit
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.planner import Planner
from snugfit.models.recurrent.classifier import _ChunkedPass
from snugfit.system import launch
from snugfit.training.learner import Learner
from tests import faults


def short_on_the_way_back():
    """Once, after the processes have exchanged what they encoded."""
    backward, failures = _ChunkedPass.backward, [MemoryError()]

    def failing(reading, gradient):
        if failures:
            raise failures.pop()
        backward(reading, gradient)

    return mock.patch.object(_ChunkedPass, "backward", failing)


OUT_OF_MEMORY = {"memory": lambda: faults.FailingOperation(100), "way back": short_on_the_way_back}


@contextmanager
def offloading(count, *, block_major):
    settings = MemorySettings(16 if block_major else 64, offloaded=count, block_major=block_major)
    with (
        mock.patch("snugfit.models.huggingface.pretrained.MIN_MATRIX_NUMEL", 1),
        mock.patch.object(Planner, "_candidates", lambda self: iter([settings])),
    ):
        yield


def bytes_sent():
    """As the kernel counts them, over all of this process's TCP connections."""
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with socket.socket(fileno=os.dup(connection.fd)) as duplicate:
            info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
        # tcpi_bytes_sent, less tcpi_bytes_retrans.
        sent, repeated = struct.unpack_from("QQ", info, 200)
        total += sent - repeated
    return total


def nameless_files():
    """The bytes on disk of each file that this process has open in the cache, by its inode."""
    cache, links = os.environ["SNUGFIT_CACHE"], Path("/proc/self/fd").iterdir()
    found = [link.stat() for link in links if Path(os.path.realpath(link)).parent == Path(cache)]
    return {status.st_ino: 512 * status.st_blocks for status in found}


def main():
    step, facts = Learner.step, {}
    for job in json.loads(Path(sys.argv[1]).read_text()):
        fault, rank = job.pop("fault", None), job.pop("rank", 1)
        offloaded, by_blocks = job.pop("offloaded", None), job.pop("block_major", False)
        forced = offloaded and offloading(offloaded[launch.rank()], block_major=by_blocks)

        def faulty(self, batch, lr, progress, position, fault=fault, rank=rank):
            due = launch.rank() == rank and progress.step == 2
            if due and fault in ("SIGKILL", "SIGTERM"):
                os.kill(os.getpid(), getattr(signal, fault))
            before = bytes_sent()
            with OUT_OF_MEMORY[fault]() if due and fault in OUT_OF_MEMORY else nullcontext():
                result = step(self, batch, lr, progress, position)
            self.group.sum()
            state = self.store.state._arrays._values.untyped_storage().nbytes()
            facts.update(sent=bytes_sent() - before, state=state, files=nameless_files())
            return result

        Learner.step = faulty
        with forced or nullcontext():
            run = snugfit.train(**job)
        print(json.dumps({"step": run.step, "recoveries": run.recoveries} | facts), flush=True)


if __name__ == "__main__":
    main()
