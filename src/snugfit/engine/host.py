"""The machine's RAM: what this process holds, what is free, and the process's settings."""

import atexit
import contextlib
import ctypes
import functools
import gc
import itertools
import mmap
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import psutil

from snugfit.system.units import MIB

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
CAN_DISCARD = _GLIBC is not None

_MADV_PAGEOUT = 21
_STATUS = Path("/proc/self/status")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROCESS_CGROUPS = Path("/proc/self/cgroup")
# By controller (version 2 names none): the limits' files, the usage's file, memory.stat's prefix.
# Past memory.high the kernel kills nothing, but slows the group to a crawl.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


@functools.cache
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def resident() -> int:
    return _process(os.getpid()).memory_info().rss


def resident_in_children() -> int:
    held = 0
    for child in _process(os.getpid()).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            held += child.memory_info().rss
    return held


def lifetime_peak() -> int:
    """The operating system's own high-water mark for this process."""
    if sys.platform == "win32":
        return _process(os.getpid()).memory_info().peak_wset
    # getrusage would count the peak of the process that started this one.
    if _STATUS.exists() and (mark := re.search(rb"VmHWM:\s*(\d+)", _STATUS.read_bytes())):
        return int(mark[1]) * 1024
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def total() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _containers())])


def available() -> int:
    """What could still be taken, with other programs and container limits counted."""
    return min([psutil.virtual_memory().available, *(free for _, free in _containers())])


def _containers() -> Iterator[tuple[int, int]]:
    """The limit and the free bytes of each limited control group that holds this process."""
    for entry in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else []:
        _, controller, name = entry.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_files, usage_file, prefix = _CGROUP_FILES[controller]
        innermost = Path(name.lstrip("/"))
        for group, limit_file in itertools.product((innermost, *innermost.parents), limit_files):
            folder = _CGROUP_ROOT / controller / group
            # A level may be hidden from a container, or have the limit "max".
            with contextlib.suppress(OSError, ValueError, KeyError):
                limit = int((folder / limit_file).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cache = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
                yield limit, limit - int((folder / usage_file).read_text()) + cache


def trim() -> None:
    """Give the system the freed blocks that glibc keeps."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def discard(address: int, size: int) -> None:
    """Drop the whole pages in a range that will never be read again."""
    if _GLIBC:
        _advise(address, size, mmap.MADV_DONTNEED)


def page_out(address: int, size: int) -> None:
    """If the range is mapped from a file, give its pages back. No value changes."""
    _advise(address, size, _MADV_PAGEOUT)


def _advise(address: int, size: int, advice: int) -> None:
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if _GLIBC and length > 0:
        _GLIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)


def tune_process() -> None:
    """This cannot be undone, so only a process that snugfit owns may call it."""
    _keep_freed_blocks()
    _flush_subnormals()
    _postpone_full_collections()


def _postpone_full_collections() -> None:
    """Importing torch and transformers sets off several, which are slow and find next to nothing.

    A job asks for one itself whenever it needs the memory.
    """
    youngest, middle, oldest = gc.get_threshold()
    gc.set_threshold(youngest, middle, 100 * oldest)


def _flush_subnormals() -> None:
    """Round results below 1e-38 to zero, since they slow an x86 CPU many times over.

    Attention probabilities and GELU's tails are full of them. Only threads that start later inherit
    the setting, so it must come before torch is imported.
    """
    if _GLIBC and platform.machine() == "x86_64":
        maths, environment = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        mxcsr, flush_to_zero = 7, 0x8000
        maths.fegetenv(environment)
        environment[mxcsr] |= flush_to_zero
        maths.fesetenv(environment)


def _keep_freed_blocks() -> None:
    """Make glibc reuse freed blocks until `trim`, rather than fault them in again at every step."""
    trim_threshold, mmap_threshold = -1, -3
    if _GLIBC:
        _GLIBC.mallopt(mmap_threshold, 32 * MIB)
        _GLIBC.mallopt(trim_threshold, 2**31 - 1)


class _ExitWhenReleased:
    def __init__(self, status: int) -> None:
        self._status = status

    def __del__(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(self._status)


def exit_without_unloading_libraries(status: int) -> NoReturn:
    """The destructors of a CUDA build of torch page in over 100 MiB, which can cross a budget.

    A handler that called `os._exit` would skip those that were registered before it, such as
    logging's. But `atexit` releases its handlers' arguments only once it has called them all.
    """
    atexit.register(lambda _: None, _ExitWhenReleased(status))
    sys.exit(status)
