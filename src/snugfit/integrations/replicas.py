"""The processes that each hold a copy of a user's model, under torchrun or `accelerate launch`.

DDP reduces inside backward, so a process that retried would strand the others. Here each process
computes alone, and they meet before every collective, be it ours, the Trainer's or the user's.
At that meeting a process may say instead that it has failed, or that the step must start again.
A process that runs alone is a group of one.
"""

import datetime
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from snugfit.engine import mapped
from snugfit.errors import InputError, LostProcessError
from snugfit.integrations import collectives
from snugfit.system.units import MIB

T = TypeVar("T")

BUCKET_BYTES = 8 * MIB
# Another process may be saving, or waiting for memory. A killed one is noticed at once.
_LEAST_TIMEOUT_SECONDS = 3600
# After that, a process that has failed raises its error unheard, and its exit tells the others.
_SECONDS_TO_BE_HEARD = 30
_FAILED, _RESTART = "a failure", "a restart"


class Restart(BaseException):
    """The step must start again. It passes through the user's `except Exception`."""


@functools.cache
def _meeting_group(world: Any, timeout: float) -> Any:
    """Gloo even between GPUs, since NCCL would not notice a killed process."""
    return dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=timeout))


class Replicas:
    def __init__(self, *, distributed: bool = False, timeout: float = 0) -> None:
        """With `distributed`, every process of torch's default group must make one."""
        self.size, self.rank = (dist.get_world_size(), dist.get_rank()) if distributed else (1, 0)
        timeout = max(timeout, _LEAST_TIMEOUT_SECONDS)
        self._gloo = _meeting_group(dist.group.WORLD, timeout) if self.size > 1 else None
        self._is_together = self._in_attempt = self._has_met = False
        self._can_tell = True
        """False while the others may be inside a collective, where they would hear nothing."""
        self._telling: threading.Thread | None = None

    def gather(self, topic: str, value: T) -> list[T]:
        """Meet the others, and get each process's value. All must name the same topic."""
        if self.size == 1:
            return [value]
        messages = self._exchange(topic, value)
        topics = [theirs for theirs, _ in messages]
        if _FAILED in topics:
            raise LostProcessError(messages[topics.index(_FAILED)][1])
        self._has_met = _RESTART not in topics
        if _RESTART in topics:
            raise Restart
        if other := next((theirs for theirs in topics if theirs != topic), None):
            raise InputError(
                f"The processes are out of step: process {self.rank} is at {topic}, and process "
                f"{topics.index(other)} at {other}. Each needs the same model, as many batches, "
                "and the same calls of torch.distributed."
            )
        return [theirs for _, theirs in messages]

    def _exchange(self, topic: str, value: Any) -> list[Any]:
        messages: list[Any] = [None] * self.size
        with self._communicating():
            dist.all_gather_object(messages, (topic, value), group=self._gloo)
        return messages

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        """For our own collectives, which need no meeting before each."""
        self._can_tell = False
        try:
            yield
        except RuntimeError as error:
            cause = f"The exchange with the other processes has failed: {error}"
            raise LostProcessError(cause) from error
        self._can_tell = True

    @contextmanager
    def together(self) -> Iterator[None]:
        """If this process raises in here, the others raise LostProcessError when they next meet."""
        if self.size == 1 or self._is_together:
            yield
            return
        if self._telling:
            # The user has caught an error and gone on, and the others may not have heard of it yet.
            self._telling.join()
        self._is_together = self._can_tell = True
        try:
            with self.meeting_before_collectives():
                yield
        except Exception as error:
            if self._can_tell and not isinstance(error, LostProcessError):
                self._tell(f"Process {self.rank} failed with {type(error).__name__}: {error}")
            raise
        finally:
            self._is_together = False

    def _tell(self, failure: str) -> None:
        def tell() -> None:
            with suppress(LostProcessError):
                self._exchange(_FAILED, failure)

        self._telling = threading.Thread(target=tell, daemon=True)
        self._telling.start()
        self._telling.join(_SECONDS_TO_BE_HEARD)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """For work that may raise `Restart`. Once the processes have met in it, all then do."""
        self._in_attempt, self._has_met = True, False
        try:
            yield
            if self._has_met:
                self.gather("the end of a batch", None)
        except Restart:
            if self._has_met:
                self.gather(_RESTART, None)
            raise
        finally:
            self._in_attempt = False

    def meeting_before_collectives(self) -> AbstractContextManager[None]:
        return collectives.intercepted(self._meeting) if self.size > 1 else nullcontext()

    @contextmanager
    def _meeting(self, group: Any) -> Iterator[None]:
        if group is self._gloo or not self._can_tell:
            yield
        elif group.size() == self.size:
            self.gather("a collective", None)
            self._can_tell = False
            yield
            self._can_tell = True
        elif self._in_attempt:
            raise InputError(
                "A collective among only some of the processes cannot be part of a step, which "
                "snugfit may have to start again."
            )
        else:
            yield

    def refusing_collectives(self) -> AbstractContextManager[None]:
        """For micro-batches, of which each process runs another number."""
        return collectives.intercepted(_refuse) if self.size > 1 else nullcontext()

    @torch.no_grad()
    def sum(self, tensors: Sequence[torch.Tensor]) -> None:
        """An all-reduce in place, straight after a meeting. Small tensors go in buckets."""
        with self._communicating():
            for bucket in _buckets(tensors):
                first, device = bucket[0], _exchange_device(bucket[0])
                if len(bucket) == 1 and first.device == device and first.is_contiguous():
                    dist.all_reduce(first)
                    continue
                dist.all_reduce(flat := torch.cat([p.reshape(-1) for p in bucket]).to(device))
                parts = flat.split([piece.numel() for piece in bucket])
                for piece, part in zip(bucket, parts, strict=True):
                    piece.copy_(part.view(piece.shape))

    @torch.no_grad()
    def copy_from_first(self, tensors: Sequence[torch.Tensor]) -> None:
        """Give them process 0's values, as DDP does when it wraps a model."""
        if self.size == 1:
            return
        shapes = [(tuple(tensor.shape), str(tensor.dtype)) for tensor in tensors]
        if any(theirs != shapes for theirs in self.gather("the first weights", shapes)):
            raise InputError("The processes' models differ in their weights' shapes or dtypes.")
        for piece in _pieces(tensors):
            own = piece.to(_exchange_device(piece)).contiguous()
            with self._communicating():
                first = own.clone()
                dist.broadcast(first.view(-1).view(torch.uint8), 0)
            # Writing to a weight that is mapped from its file would copy it into RAM.
            if not torch.equal(first, own):
                piece.copy_(first)
            mapped.evict()

    def broadcast(self, tensor: torch.Tensor, rank: int) -> None:
        """Of a contiguous tensor in RAM, in place."""
        if self.size > 1:
            self.gather("a broadcast", None)
            with self._communicating():
                dist.broadcast(tensor.view(-1).view(torch.uint8), rank, group=self._gloo)


def _refuse(group: Any) -> NoReturn:
    raise InputError(
        "The model's forward, or Guard's encode or summed loss_fn, calls torch.distributed. Each "
        "process runs that code on its own number of micro-batches, so the calls would not match. "
        "Move the call to the Trainer's compute_loss, or to the loss_fn that goes with encode=."
    )


def _exchange_device(tensor: torch.Tensor) -> torch.device:
    """Gloo works in RAM."""
    return torch.device("cpu") if dist.get_backend() == "gloo" else tensor.device


def _pieces(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    for tensor in (t.detach() for t in tensors if t.numel()):
        numel = BUCKET_BYTES // tensor.itemsize
        yield from tensor.view(-1).split(numel) if tensor.is_contiguous() else [tensor]


def _buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for piece in _pieces(tensors):
        if bucket and (size + piece.nbytes > BUCKET_BYTES or piece.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(piece)
        size += piece.nbytes
    if bucket:
        yield bucket
