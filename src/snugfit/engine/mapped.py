"""Tensors that live in a temporary file, for code that is not ours and needs a whole tensor.

They are ordinary tensors, whose pages take RAM from when they are read until the next `evict`.
"""

import mmap
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import torch

from snugfit.engine.regions import OpenFile, offsets_of

CAN_EVICT = sys.platform == "linux"
_SECONDS_BETWEEN_EVICTIONS = 0.005
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_lock = threading.Lock()


def mapped_zeros(likes: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[torch.Tensor]:
    """One for each shape and dtype, all in one file. The file goes when they have all gone."""
    sizes = [max(torch.Size(shape).numel(), 1) * dtype.itemsize for shape, dtype in likes]
    starts = offsets_of(sizes, alignment=64)
    with closing(OpenFile()) as file:
        memory = file.mapped(max(starts[-1], 1))
    with _lock:
        _maps.add(memory)
    flats = (
        torch.frombuffer(memory, dtype=dtype, count=size // dtype.itemsize, offset=start)
        for (_, dtype), size, start in zip(likes, sizes, starts, strict=False)
    )
    return [
        flat[: torch.Size(shape).numel()].view(tuple(shape))
        for flat, (shape, _) in zip(flats, likes, strict=True)
    ]


def evict() -> None:
    """Take every such tensor out of the process's memory. No value changes."""
    with _lock:
        for memory in _maps if CAN_EVICT else ():
            memory.madvise(mmap.MADV_DONTNEED)


@contextmanager
def evicting() -> Iterator[None]:
    """Keep evicting, while other people's code reads through these tensors."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(_SECONDS_BETWEEN_EVICTIONS):
            evict()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        evict()
