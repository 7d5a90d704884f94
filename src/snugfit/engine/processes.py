"""The processes that train one model together. A process that runs alone is a group of one.

Each process works through its rows without communicating, so that it can recover from running out
of memory by itself. Every exchange then begins with `sum`, an all-reduce that also tells whether a
process has stopped or failed, so that no other is left waiting for it.
"""

import atexit
import datetime
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from snugfit.engine import heartbeat, nccl
from snugfit.engine.devices import Cuda, Device
from snugfit.engine.shards import equal_parts, length
from snugfit.errors import InputError, Interrupted, LostProcessError, RecoveryFailedError
from snugfit.system import launch

T = TypeVar("T")

# Another process may be tokenizing a large file, running a teacher or waiting for memory. A lost
# one is noticed without this: by its closed connection, or by the heartbeat.
_TIMEOUT = datetime.timedelta(days=7)


@functools.cache
def _group(backend: str, timeout: datetime.timedelta = _TIMEOUT) -> Any:
    if not dist.is_initialized():
        # The processes that snugfit starts meet through a file, so no port listens for them.
        path, size = os.environ.get(launch.STORE), launch.processes()
        store = dist.FileStore(path, size) if path else None  # type: ignore[attr-defined]
        dist.init_process_group(
            "gloo", store=store, rank=launch.rank(), world_size=size, timeout=_TIMEOUT
        )
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.new_group(backend=backend, timeout=timeout)


def owners_of(lengths: np.ndarray, processes: int) -> np.ndarray:
    """Each row's process. Longest first, a row goes to the one that has the fewest tokens."""
    loads, owners = [0] * processes, np.zeros(len(lengths), dtype=np.int64)
    for row in np.argsort(-lengths, kind="stable").tolist() if processes > 1 else ():
        owners[row] = owner = loads.index(min(loads))
        loads[owner] += int(lengths[row])
    return owners


class OtherProcessStopped(Interrupted):
    """That process has the error that says why."""


class _Message(NamedTuple):
    """What a process says at an all-reduce. The sum of all their messages is one too."""

    number: float = 0.0
    stopped: int = 0
    """Between two updates, so that the run can be saved."""
    failed: int = 0
    fetch_from: int = 0
    """Rank 0 asks this rank for the span from `start` to `stop`. The others then speak again."""
    start: int = 0
    stop: int = 0


class ProcessGroup:
    def __init__(self, size: int = 1, rank: int = 0) -> None:
        self.size, self.rank, self.is_main = size, rank, rank == 0
        self._stopping = self._disconnected = False
        self._read: Callable[[slice], torch.Tensor] | None = None
        self._nccl: Any = None
        # Small messages use Gloo even between GPUs, since NCCL would not notice a killed process.
        with self._noticing_disconnection():
            self._gloo = _group("gloo") if size > 1 else None

    @classmethod
    def launched(cls) -> "ProcessGroup":
        return cls(launch.processes(), launch.rank())

    def connect(self, device: Device) -> None:
        """From now on, gradients go over NCCL if every process has it. It takes memory at once."""
        has_nccl = device.torch.type == "cuda" and dist.is_nccl_available()
        if self.size > 1 and all(self.all_gather(has_nccl)):
            assert isinstance(device, Cuda)
            with self.exchanging():
                self._nccl = _group("nccl")
                device.largest_context += nccl.connect(self._nccl, device.torch)

    def shard(self, lengths: np.ndarray) -> np.ndarray:
        """This process's rows."""
        return np.flatnonzero(owners_of(lengths, self.size) == self.rank)

    def sum(self, number: float = 0.0) -> float:
        """All-reduce a number. Raises Interrupted if another process has stopped."""
        if self.size == 1:
            return number
        total = self._meet(_Message(number))
        if total.stopped:
            self._stopping = True
            raise OtherProcessStopped("Another process of this run has stopped.")
        return total.number

    def _meet(self, message: _Message, failure: str = "") -> _Message:
        while True:
            numbers = torch.tensor(message, dtype=torch.float64)
            with self._noticing_disconnection():
                dist.all_reduce(numbers, group=self._gloo)
                total = _Message(numbers[0].item(), *map(int, numbers[1:].tolist()))
                if total.failed:
                    dist.all_gather_object(failures := [""] * self.size, failure, group=self._gloo)
                    raise LostProcessError(next(filter(None, failures)))
                if total.fetch_from == self.rank > 0:
                    assert self._read
                    for row in self._read(slice(total.start, total.stop)):
                        dist.send(row.cpu(), 0, group=self._gloo)
            if message.fetch_from or not total.fetch_from:
                return total

    @contextmanager
    def serving(self, read: Callable[[slice], torch.Tensor]) -> Iterator[None]:
        """While this process waits for the others, `read` answers rank 0's `fetch`."""
        self._read = read
        try:
            yield
        finally:
            self._read = None

    def fetch(self, rank: int, span: slice, out: torch.Tensor) -> None:
        """Rank 0 may do this at any time between two updates, whatever the others are doing."""
        in_ram = out if out.is_cpu else torch.empty_like(out, device="cpu")
        self._meet(_Message(fetch_from=rank, start=span.start, stop=span.stop))
        with self._noticing_disconnection():
            for row in in_ram:
                dist.recv(row, rank, group=self._gloo)
        out.copy_(in_ram)

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """For collectives on tensors, once `sum` has shown that every process is there."""
        self.sum()
        try:
            yield
        except BaseException:
            # The others are inside a collective, so only this process's exit can tell them.
            self._disconnected = True
            raise

    def _through_ram(
        self, collective: Callable[..., object], *tensors: torch.Tensor, **how: Any
    ) -> None:
        """Over Gloo. It changes the first tensor."""
        staged = [tensor.cpu() for tensor in tensors]
        with self._noticing_disconnection():
            collective(*staged, group=self._gloo, **how)
        if staged[0] is not tensors[0]:
            tensors[0].copy_(staged[0])

    def _all_to_all(self, out: torch.Tensor, sent: torch.Tensor, **splits: list[int]) -> None:
        """The one use of NCCL, since each kind of collective would allocate more at its first."""
        if self._nccl is None:
            self._through_ram(dist.all_to_all_single, out, sent, **splits)
            return
        with self._noticing_disconnection():
            dist.all_to_all_single(out, sent, group=self._nccl, **splits)  # type: ignore[arg-type]

    def all_reduce(self, tensors: Iterable[torch.Tensor]) -> None:
        """In place, for small tensors. Every process must give as many."""
        if self.size > 1 and (tensors := list(tensors)):
            with self.exchanging():
                for tensor in tensors:
                    self._through_ram(dist.all_reduce, tensor)

    # torch's own reduce-scatter needs equal parts, and over Gloo it is an all-reduce of a copy. An
    # all-to-all sends only what is needed. These two take a flat tensor, and a longer buffer.

    def reduce_scatter(self, tensor: torch.Tensor, buffer: torch.Tensor) -> None:
        """This process's part of the tensor becomes the sum of that part over all processes."""
        sizes, own, received = self._parts(tensor, buffer)
        splits = {"input_split_sizes": sizes, "output_split_sizes": [len(own)] * self.size}
        self._all_to_all(received.view(-1), tensor, **splits)
        torch.sum(received, 0, out=own)

    def gather_parts(self, tensor: torch.Tensor, buffer: torch.Tensor) -> None:
        """Each part of the tensor becomes that of the process that owns it."""
        sizes, own, sent = self._parts(tensor, buffer)
        splits = {"input_split_sizes": [len(own)] * self.size, "output_split_sizes": sizes}
        self._all_to_all(tensor, sent.copy_(own).view(-1), **splits)

    def _parts(
        self, tensor: torch.Tensor, buffer: torch.Tensor
    ) -> tuple[list[int], torch.Tensor, torch.Tensor]:
        """The parts' sizes, this process's part, and room for one like it for each process."""
        parts = equal_parts(slice(0, len(tensor)), self.size)
        own = tensor[parts[self.rank]]
        room = buffer[: self.size * len(own)].view(self.size, len(own))
        return list(map(length, parts)), own, room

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

    def from_main(self, action: Callable[[], T]) -> T:
        """Only rank 0 does it, and every process gets the result."""
        results: list[Any] = self.all_gather(action() if self.is_main else None)
        return results[0]

    def local_main_first(self, action: Callable[[], T]) -> T:
        """On each machine one process goes first, so the others find its work in the cache."""
        if launch.local_rank():
            self.sum()
        result = action()
        if not launch.local_rank():
            self.sum()
        return result

    @contextmanager
    def raising_together(self, kind: type[Exception]) -> Iterator[None]:
        """For an error that the caller may catch and go on from, which all must then do."""
        try:
            yield
        except kind:
            self.sum(1)
            raise
        if self.sum(0):
            raise kind

    def watching_the_others(self) -> AbstractContextManager[None]:
        """In here, this process ends within a minute of another one's falling silent."""
        if self.size == 1:
            return nullcontext()
        # The heartbeat's short timeout also applies to making its group.
        self.sum()
        with self._noticing_disconnection():
            return heartbeat.beating(_group("gloo", heartbeat.TIMEOUT))

    @contextmanager
    def stopping_together(self) -> Iterator[None]:
        """If this process raises in here, so do the others at their next `sum`.

        They raise Interrupted if the run can still be saved, and otherwise LostProcessError.
        """
        try:
            yield
        except (Interrupted, RecoveryFailedError):
            if self.size > 1 and not (self._stopping or self._disconnected):
                self._stopping = True
                self._meet(_Message(stopped=True))
            raise
        except Exception as error:
            if self.size > 1 and not self._disconnected:
                with suppress(LostProcessError):
                    failure = f"Process {self.rank} failed with {type(error).__name__}: {error}"
                    self._meet(_Message(failed=True), failure)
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
            with suppress(LostProcessError):
                self._barrier()
            raise
        # Once rank 0 is here, its work is saved whatever becomes of the others.
        with suppress(LostProcessError) if self.is_main else nullcontext():
            self._barrier()

    def _barrier(self) -> None:
        # The first all-reduce may pair with the message of a process that has just stopped.
        while self.size > 1 and not self._disconnected and self._meet(_Message()).stopped:
            pass

    @contextmanager
    def _noticing_disconnection(self) -> Iterator[None]:
        """A process that leaves a collective half done can take part in no other."""
        self._disconnected = True
        try:
            yield
        except RuntimeError as error:
            raise LostProcessError(f"Another process of this run was lost: {error}") from error
        self._disconnected = False
