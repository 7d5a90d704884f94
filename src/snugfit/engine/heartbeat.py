"""Ending a process whose peers have vanished, while it waits for them or is busy with a long step.

A machine that loses power closes no connection, and NCCL notices no death at all. A collective's
timeout cannot tell either from a process that is saving a large model, so a thread keeps asking.
"""

import datetime
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from snugfit.errors import LostProcessError

TIMEOUT = datetime.timedelta(seconds=35)
_SECONDS_BETWEEN_BEATS = 2
# The main thread usually notices too, and raises an error that the caller can catch.
_SECONDS_TO_NOTICE = 10


@contextmanager
def beating(group: Any) -> Iterator[None]:
    """`group` is a Gloo group that nothing else uses, with TIMEOUT."""
    leaving = threading.Event()

    def beat() -> None:
        anyone_leaves = torch.zeros(1)
        try:
            while not anyone_leaves:
                anyone_leaves += leaving.wait(_SECONDS_BETWEEN_BEATS)
                dist.all_reduce(anyone_leaves, group=group)
        except RuntimeError:
            if not leaving.wait(_SECONDS_TO_NOTICE):
                error = LostProcessError("Another process of this run has stopped answering")
                print(f"Error: {error}", file=sys.stderr, flush=True)
                os._exit(error.status)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        leaving.set()
        thread.join()
