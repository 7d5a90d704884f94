"""The processes that train one model together. A process that is alone is a team of one.

Each works on its share with no word to the others, and may recover from a shortage by itself.
Then they meet. A process that stops sends that to the next meeting, so none is left waiting.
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

from snugfit import launch
from snugfit.errors import InputError
from snugfit.training.stopping import Interrupted

T = TypeVar("T")

# Another process may be preparing a large file, or waiting for memory. One that is killed is
# noticed at once, so only a machine that vanishes takes this long.
_PATIENCE = datetime.timedelta(hours=1)


@functools.cache
def _group(backend: str) -> Any:
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=_PATIENCE)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.new_group(backend=backend, timeout=_PATIENCE)


class Team:
    def __init__(self, size: int = 1, rank: int = 0) -> None:
        self.size, self.rank, self.leads = size, rank, rank == 0
        self._parted = self._lost = False
        # Meetings are over Gloo even between cards, since NCCL would not notice a kill.
        self._meetings = _group("gloo") if size > 1 else None

    @classmethod
    def launched(cls) -> "Team":
        return cls(launch.processes(), launch.rank())

    def share(self, lengths: np.ndarray) -> np.ndarray:
        """This process's rows. The longest left goes to whichever has the fewest tokens."""
        if self.size == 1:
            return np.arange(len(lengths))
        loads, owners = [0] * self.size, np.empty(len(lengths), dtype=np.int64)
        for row in np.argsort(-lengths, kind="stable").tolist():
            owners[row] = owner = loads.index(min(loads))
            loads[owner] += int(lengths[row])
        return np.flatnonzero(owners == self.rank)

    def meet(self, number: float = 0.0) -> float:
        """The sum of everyone's `number`."""
        if self.size == 1:
            return number
        left, total = self._summed(0.0, number)
        if left:
            self._parted = True
            raise Interrupted("Another process of this run has stopped.")
        return total

    def _summed(self, *numbers: float) -> list[float]:
        message = torch.tensor(numbers, dtype=torch.float64)
        with self._minding_losses():
            dist.all_reduce(message, group=self._meetings)
        return message.tolist()

    def add_up(self, tensors: Iterable[torch.Tensor]) -> None:
        """In place, straight after a meeting."""
        with self._minding_losses():
            for tensor in tensors if self.size > 1 else ():
                nccl = tensor.is_cuda and dist.is_nccl_available()
                dist.all_reduce(tensor, group=_group("nccl") if nccl else self._meetings)

    def gathered(self, own: T) -> list[T]:
        """Everyone's, the leader's first."""
        found = [own] * self.size
        self.meet()
        if self.size > 1:
            with self._minding_losses():
                dist.all_gather_object(found, own, group=self._meetings)
        return found

    def exchanged(self, own: T) -> list[T]:
        """As `gathered`, in the middle of work that a shortage may make a process redo."""
        everyones = self.gathered(own)
        # The others had finished. `exchange_stands` is now sending them back.
        while any(theirs is None for theirs in everyones):
            everyones = self.gathered(own)
        return everyones

    def exchange_stands(self) -> bool:
        """Once the work is done. If another process has exchanged anew, all must redo it."""
        return all(theirs is None for theirs in self.gathered(None))

    def check_same(self, facts: dict[str, object]) -> None:
        everyones = self.gathered(facts)
        for name in facts:
            if any(own[name] != facts[name] for own in everyones):
                raise InputError(
                    f"The processes differ in their {name}. Each needs the same command, data "
                    "and kind of device, and to resume they must all see the folder in --out."
                )

    def one_first(self, action: Callable[[], T]) -> T:
        """On each machine one process goes first, so the others find its work in the cache."""
        if launch.local_rank():
            self.meet()
        result = action()
        if not launch.local_rank():
            self.meet()
        return result

    @contextmanager
    def together(self) -> Iterator[None]:
        """If this process fails or stops in here, the others stop at their next meeting."""
        try:
            yield
        except Exception:
            if self.size > 1 and not self._parted:
                self._parted = True
                with suppress(Interrupted):
                    self._summed(1.0, 0.0)
            raise

    @contextmanager
    def to_the_end(self) -> Iterator[None]:
        """As `together`, and none leaves before the first has saved.

        torchrun kills all the processes soon after one ends with any other status than 0.
        """
        try:
            with self.together():
                yield
        except Exception:
            self._wait_for_all()
            raise
        self._wait_for_all()

    def _wait_for_all(self) -> None:
        with suppress(Interrupted):
            # The first message may meet one that another sent as it failed.
            while self.size > 1 and not self._lost and self._summed(0.0, 0.0)[0]:
                pass

    @contextmanager
    def _minding_losses(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._parted = self._lost = True
            raise Interrupted(f"Another process of this run was lost: {error}") from error
