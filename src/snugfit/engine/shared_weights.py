"""One copy of the streamed frozen matrices for all the processes of a machine.

It is in two nameless files, one in RAM and one on disk, so a killed run leaves nothing behind. The
machine's first process makes them, and the others open them through /proc. Unlike /dev/shm, which
is 64 MiB in a container, such a file in RAM has no limit of its own.
"""

import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeVar

import torch

from snugfit.engine.budget import Budget
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.profile import Offloadable
from snugfit.engine.regions import OpenFile, Region, page_offsets, regions_in
from snugfit.engine.tensors import PinnedMemory
from snugfit.system import launch
from snugfit.system.disk import cache_folder, writing_to

T = TypeVar("T")


@dataclass(frozen=True)
class SharedWeights:
    """By the matrices' names."""

    regions: Mapping[str, Region] = field(default_factory=dict)
    """Of those that this process streams."""
    written_by_others: frozenset[str] = frozenset()
    wait_for_writers: Callable[[], object] = lambda: None
    """Every process must call it once it has written its own, and before it reads any."""
    pinned: PinnedMemory | None = None
    """A process keeps its part of the RAM even if it streams nothing."""


UNSHARED = SharedWeights()


class Machine:
    """The processes that can open the same files. Without /proc, each is alone."""

    def __init__(
        self, group: ProcessGroup, matrices: Sequence[Offloadable], budget: Budget, stack: ExitStack
    ) -> None:
        """Every process of the group must make one. `stack` closes the files."""
        self._matrices, self._budget = matrices, budget
        self.group, first = group, max(group.rank - launch.local_rank(), 0)
        self._files: dict[str, BinaryIO] = {}
        if group.size > 1 and first == group.rank and sys.platform == "linux":
            with suppress(OSError):
                in_ram = stack.enter_context(os.fdopen(os.memfd_create("snugfit-weights"), "r+b"))
                self._files = {"ram": in_ram, "disk": stack.enter_context(_on_disk())}
        offers = group.all_gather({place: _address(file) for place, file in self._files.items()})
        if first != group.rank:
            with suppress(OSError):
                self._files = {p: stack.enter_context(_open(*a)) for p, a in offers[first].items()}
        # A quantised matrix is laid out by tiles, whose size depends on the kind of device.
        layout = budget.device.tile_numel, [(matrix.name, matrix.nbytes) for matrix in matrices]
        keys = group.all_gather((first, layout) if self._files else group.rank)
        # The files hold one layout: that of the process that made them.
        alike = [rank for rank, key in enumerate(keys) if key == keys[first]]
        self.ranks = alike if group.rank in alike else [group.rank]

    def all_gather(self, value: T) -> list[T]:
        """Every process of the group must call it. Each gets the values of its own machine."""
        values = self.group.all_gather(value)
        return [values[rank] for rank in self.ranks]

    def share(self, places: Mapping[str, str]) -> SharedWeights:
        """`places` has the matrices that this process will read from the one copy."""
        matrices = self._matrices
        wanted = dict(zip(self.ranks, self.all_gather(places), strict=True))
        regions: dict[str, Region] = {}
        of_others, pinned = set[str](), None
        for place in ("ram", "disk"):
            readers = {m: [r for r in wanted if wanted[r].get(m.name) == place] for m in matrices}
            if not (held := [matrix for matrix in matrices if readers[matrix]]):
                continue
            sizes, file = [matrix.nbytes for matrix in held], self._files[place]
            if place == "ram":
                pinned = self._pinned(file, page_offsets(sizes)[-1])
            block = pinned if place == "ram" else OpenFile(opened=_open(*_address(file)))
            assert block
            for number, region in enumerate(regions_in(block, sizes)):
                # They take turns, since quantising is slow.
                name, ranks = held[number].name, readers[held[number]]
                if self.group.rank in ranks:
                    regions[name] = region
                    if ranks[number % len(ranks)] != self.group.rank:
                        of_others.add(name)
        return SharedWeights(regions, frozenset(of_others), self.group.sum, pinned)

    def _pinned(self, file: BinaryIO, nbytes: int) -> PinnedMemory:
        file.truncate(nbytes)
        memory = mmap.mmap(file.fileno(), nbytes)
        self._budget.leave_out(nbytes - nbytes // len(self.ranks), while_alive=memory)
        data = torch.frombuffer(memory, dtype=torch.uint8)
        # Once it has read every page, each process's resident size includes them all.
        data[:: mmap.PAGESIZE].max()
        return PinnedMemory(data, self._budget.device.torch)


def _on_disk() -> BinaryIO:
    with writing_to(folder := cache_folder()):
        return tempfile.TemporaryFile(dir=folder)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _address(file: BinaryIO) -> tuple[Path, tuple[int, int]]:
    return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}"), _identity(os.fstat(file.fileno()))


def _open(path: Path, identity: tuple[int, int]) -> BinaryIO:
    """In another container, the same path would be some other program's file."""
    if _identity(path.stat()) != identity:
        raise FileNotFoundError(path)
    return path.open("r+b")
