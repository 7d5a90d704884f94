"""Running a command while its memory is read from outside, and reading its speed from its log."""

import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

SNUGFIT = [sys.executable, "-m", "snugfit"]


@dataclass(frozen=True)
class Measured:
    status: int
    peak_bytes: int
    seconds: float
    stdout: str
    stderr: str

    def checked(self) -> "Measured":
        if self.status:
            raise RuntimeError(f"Exit status {self.status}:\n{self.stderr[-3000:]}")
        return self


def high_water_mark(process: psutil.Process) -> int:
    """The kernel's own mark where there is one, which misses no spike between two readings."""
    status = Path(f"/proc/{process.pid}/status")
    if status.exists():
        marks = [line for line in status.read_text().splitlines() if line.startswith("VmHWM")]
        return int(marks[0].split()[1]) * 1024 if marks else 0
    memory = process.memory_info()
    return getattr(memory, "peak_wset", memory.rss)


def measure(
    command: list, *, meanwhile: Callable[[psutil.Process], None] = lambda process: None
) -> Measured:
    """The peak is that of the process and its children together."""
    began, peak, children, sought = time.perf_counter(), 0, [], 0.0
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                # Seldom, since the search would take a twentieth of a core from the command.
                if (now := time.time()) - sought > 2:
                    # A child that has not yet started its own program shows its parent's pages.
                    sought, found = now, process.children(True)
                    children = [child for child in found if now - child.create_time() > 2]
                living = filter(psutil.Process.is_running, children)
                peak = max(peak, sum(map(high_water_mark, [process, *living])))
                meanwhile(process)
            time.sleep(0.1)
        stdout.seek(0)
        stderr.seek(0)
        seconds = time.perf_counter() - began
        return Measured(process.returncode, peak, seconds, stdout.read(), stderr.read())


def drop_cached_pages(process: psutil.Process) -> None:
    """Evict the files that the process streams from the page cache: unlinked ones, and weights."""
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        target = str(link.readlink())
        if target.endswith(("(deleted)", ".safetensors")) or "/blobs/" in target:
            with link.open("rb") as file:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def logged_steps(out: Path) -> list[dict]:
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "tokens" in line]


def tokens_a_second(logged: list[dict], warm_up_steps: int) -> float:
    """The speed after the warm-up. A step in which a peer compiled a graph is left out too."""
    timed = [
        (step["tokens"], step["seconds"] - before["seconds"])
        for before, step in itertools.pairwise(logged[warm_up_steps - 1 :])
        if step.get("compiled_graphs") == before.get("compiled_graphs")
    ]
    if not timed:
        raise RuntimeError("No step after the warm-up was free of compilation.")
    return sum(tokens for tokens, _ in timed) / sum(seconds for _, seconds in timed)


def spread(values: list[float], digits: int) -> str:
    """The median, and the range if there are several values."""
    low, middle, high = (f"{f(values):.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def positive(text: str) -> int:
    """An argument's type, for counts of steps and rounds."""
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number
