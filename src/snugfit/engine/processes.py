"""The processes that train one model together. A process that runs alone is a group of one.

Each process works through its rows without communicating, so that it can recover from running out
of memory by itself. Every exchange then begins with `sum`, an all-reduce that also carries a stop
flag. A process that fails sets that flag, so no other is left waiting for it.
"""

import atexit
import datetime
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from snugfit.errors import InputError, Interrupted
from snugfit.system import launch

T = TypeVar("T")

# Another process may be tokenizing a large file, or waiting for memory. A killed process is noticed
# at once, so only a machine that vanishes takes this long.
_TIMEOUT = datetime.timedelta(hours=1)


@functools.cache
def _group(backend: str) -> Any:
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=_TIMEOUT)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.new_group(backend=backend, timeout=_TIMEOUT)


class ProcessGroup:
    def __init__(self, size: int = 1, rank: int = 0) -> None:
        self.size, self.rank, self.is_main = size, rank, rank == 0
        self._stopping = self._disconnected = False
        # Small messages use Gloo even between GPUs, since NCCL would not notice a killed process.
        self._gloo = _group("gloo") if size > 1 else None

    @classmethod
    def launched(cls) -> "ProcessGroup":
        return cls(launch.processes(), launch.rank())

    def shard(self, lengths: np.ndarray) -> np.ndarray:
        """This process's rows. Longest first, each row goes to the process with fewest tokens."""
        if self.size == 1:
            return np.arange(len(lengths))
        loads, owners = [0] * self.size, np.empty(len(lengths), dtype=np.int64)
        for row in np.argsort(-lengths, kind="stable").tolist():
            owners[row] = owner = loads.index(min(loads))
            loads[owner] += int(lengths[row])
        return np.flatnonzero(owners == self.rank)

    def sum(self, number: float = 0.0) -> float:
        """All-reduce a number. Raises Interrupted if another process has stopped."""
        if self.size == 1:
            return number
        stopped, total = self._reduce_with_flag(False, number)
        if stopped:
            self._stopping = True
            raise Interrupted("Another process of this run has stopped.")
        return total

    def _reduce_with_flag(self, stop: bool, number: float = 0.0) -> list[float]:
        message = torch.tensor([stop, number], dtype=torch.float64)
        with self._noticing_disconnection():
            dist.all_reduce(message, group=self._gloo)
        return message.tolist()

    def all_reduce(self, tensors: Iterable[torch.Tensor]) -> None:
        """In place. Call it straight after `sum`, which shows that every process is there."""
        with self._noticing_disconnection():
            for tensor in tensors if self.size > 1 else ():
                nccl = tensor.is_cuda and dist.is_nccl_available()
                dist.all_reduce(tensor, group=_group("nccl") if nccl else self._gloo)

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.size
        self.sum()
        if self.size > 1:
            with self._noticing_disconnection():
                dist.all_gather_object(values, value, group=self._gloo)
        return values

    def gather_until_agreed(self, value: T) -> list[T]:
        """An all-gather in the middle of work that a process may redo after running out of memory.

        Such a process gathers a second time while the others have reached `all_finished`, where
        they send None. That tells them to redo the work too, so it gathers until they have.
        """
        values = self.all_gather(value)
        while any(theirs is None for theirs in values):
            values = self.all_gather(value)
        return values

    def all_finished(self) -> bool:
        """Ends work that used `gather_until_agreed`. If False, every process must redo it."""
        return all(theirs is None for theirs in self.all_gather(None))

    def check_same(self, **facts: object) -> None:
        gathered = self.all_gather(facts)
        for name in facts:
            if any(theirs[name] != facts[name] for theirs in gathered):
                raise InputError(
                    f"The processes differ in their {name}. Each needs the same command, data "
                    "and kind of device, and to resume they must all see the folder in --out."
                )

    def local_main_first(self, action: Callable[[], T]) -> T:
        """On each machine one process goes first, so the others find its work in the cache."""
        if launch.local_rank():
            self.sum()
        result = action()
        if not launch.local_rank():
            self.sum()
        return result

    @contextmanager
    def stopping_together(self) -> Iterator[None]:
        """If this process raises in here, the others raise Interrupted at their next `sum`."""
        try:
            yield
        except Exception:
            if self.size > 1 and not self._stopping:
                self._stopping = True
                with suppress(Interrupted):
                    self._reduce_with_flag(True)
            raise

    @contextmanager
    def exiting_together(self) -> Iterator[None]:
        """As `stopping_together`, and no process leaves before rank 0 has saved.

        torchrun kills all the processes soon after one of them exits with a status other than 0.
        """
        try:
            with self.stopping_together():
                yield
        except Exception:
            self._barrier()
            raise
        self._barrier()

    def _barrier(self) -> None:
        with suppress(Interrupted):
            # The first all-reduce may pair with the stop flag of a process that has just failed.
            while self.size > 1 and not self._disconnected and self._reduce_with_flag(False)[0]:
                pass

    @contextmanager
    def _noticing_disconnection(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._stopping = self._disconnected = True
            raise Interrupted(f"Another process of this run was lost: {error}") from error
