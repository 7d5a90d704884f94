"""Starting a process for each of this machine's devices, and seeing that none is left behind."""

import functools
import math
import os
import pickle
import queue
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener, wait
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch
from torch.distributed.elastic.multiprocessing.subprocess_handler import get_subprocess_handler

from snugfit.engine import host, worker
from snugfit.engine.processes import OtherProcessStopped
from snugfit.engine.worker import Call, Failed, Finished, HandlerError, Job
from snugfit.errors import BudgetError, InputError, LostProcessError
from snugfit.system import launch
from snugfit.system.disk import new_draft, writing_to
from snugfit.system.units import MIB

# -P keeps the working folder off the path, where a user's `tokenizers.py` would hide the library.
_ARGUMENTS = ("-P", "-c", "from snugfit.engine.worker import main; main()")
_POLL_SECONDS, _SECONDS_TO_EXIT = 0.1, 5
# After one process has failed, the others get this long to say what they know of it.
_SECONDS_TO_REPORT = 10
# What this process may yet take, to show progress and to hold the result.
_GROWTH = 32 * MIB
# A Unix socket's whole path can have about 100 bytes.
_LONGEST_TEMPORARY_FOLDER = 64
# The errors that one process's failure sets off in the others.
_FOLLOWERS = LostProcessError | OtherProcessStopped | KeyboardInterrupt | HandlerError


class _KilledError(LostProcessError):
    """It explains why the other processes have lost their connection."""


class Workers:
    """The processes get the environment that torchrun gives, but meet through a file.

    They are started by the part of torch's elastic launcher that starts torchrun's. The rest of it
    would take over this program's signal handlers, and kill a process that is saving the run.
    """

    def __init__(self, devices: Sequence[str]) -> None:
        self._devices, self._connections = devices, dict[int, Connection]()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._busy: set[int] = set()
        self._folder, self._held_by_children = new_draft(), host.resident_in_children()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._start()
            on_failure.pop_all()

    def _start(self) -> None:
        key, count = secrets.token_bytes(32), len(self._devices)
        accepted = queue.SimpleQueue[tuple[int, Connection]]()

        def accept() -> None:
            # The loop below reports a process that dies before it has said its rank.
            with suppress(OSError, EOFError, AuthenticationError):
                for _ in range(count):
                    connection = listener.accept()
                    accepted.put((connection.recv(), connection))

        with _address() as address, Listener(address, authkey=key, backlog=count) as listener:
            shared = self._environment() | {worker.ADDRESS: listener.address, worker.KEY: key.hex()}
            for rank in range(count):
                env = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                started = get_subprocess_handler(sys.executable, _ARGUMENTS, env, "", "", rank)
                self._processes.append(started.proc)
                self._busy.add(rank)
            threading.Thread(target=accept, daemon=True).start()
            while len(self._connections) < count:
                with suppress(queue.Empty):
                    self._connections.update([accepted.get(timeout=_POLL_SECONDS)])
                for rank, process in enumerate(self._processes):
                    if process.poll():
                        raise self._killed(rank)
        self._busy.clear()

    def _environment(self) -> dict[str, Any]:
        count = len(self._devices)
        loopback = next(
            name
            for name, addresses in psutil.net_if_addrs().items()
            if any(address.address == "127.0.0.1" for address in addresses)
        )
        threads = str(max(torch.get_num_threads() // count, 1))
        return {
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            launch.STORE: str(self._folder / "store"),
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "PYTHONPATH": os.pathsep.join(path or "." for path in map(str, sys.path)),
            "OMP_NUM_THREADS": threads,
            "MKL_NUM_THREADS": threads,
        }

    @functools.cached_property
    def _ram_to_set_aside(self) -> int:
        """Read it once the data is pickled: a text that is not ASCII then keeps a UTF-8 copy."""
        host.trim()
        return host.resident() + self._held_by_children + _GROWTH

    @property
    def are_open(self) -> bool:
        return bool(self._connections)

    def run(
        self,
        function: Callable[..., object],
        *arguments: object,
        handlers: Sequence[Callable[[Any], object]],
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> Any:
        """Run `function(supervisor, *arguments)` in every process, and return rank 0's result.

        It may call the `handlers`, which run here. Any failure closes all the processes.
        """
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            _dump([(Path.cwd(), sys.path), (function, *arguments)], job := self._folder / "job")
            self._busy = set(self._connections)
            for rank in self._busy:
                self._send(rank, Job(job, self._ram_to_set_aside))
            outcomes = self._supervise(handlers, is_stopping)
            errors = [outcome.error for outcome in outcomes.values() if isinstance(outcome, Failed)]
            # A process that is lost after rank 0 has finished does no harm. But one that ran out of
            # memory has made rank 0 save the run and return, and only it knows why.
            has_cause = not all(isinstance(error, _FOLLOWERS) for error in errors)
            if has_cause or None in outcomes or not isinstance(first := outcomes.get(0), Finished):
                raise _cause(errors, was_stopped=is_stopping())
            if not errors:
                on_failure.pop_all()
            return first.result

    def _supervise(
        self, handlers: Sequence[Callable[[Any], object]], is_stopping: Callable[[], bool]
    ) -> dict[int | None, Finished | Failed]:
        """How each rank ended. Under None is the error of a handler, if there is one."""
        outcomes: dict[int | None, Finished | Failed] = {}
        deadline, has_stopped = math.inf, False
        while self._busy and time.monotonic() < deadline:
            if not has_stopped and is_stopping():
                for rank in self._busy:
                    self._send(rank, worker.Stop())
                has_stopped = True
            for rank, message in self._receive():
                if isinstance(message, Call):
                    try:
                        answer = handlers[message.handler](message.argument)
                    except Exception as error:
                        answer = HandlerError()
                        outcomes.setdefault(None, Failed(error))
                    self._send(rank, answer)
                    continue
                outcomes[rank] = message
                self._busy.remove(rank)
                if isinstance(message, Failed):
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_REPORT)
        return outcomes

    def _send(self, rank: int, message: object) -> None:
        """`_receive` reports a process that is gone."""
        with suppress(OSError):
            self._connections[rank].send(message)

    def _receive(self) -> Iterator[tuple[int, Call | Finished | Failed]]:
        connections = {rank: self._connections[rank] for rank in self._busy}
        ready = wait(connections.values(), _POLL_SECONDS)
        for rank, connection in connections.items():
            # A child of a killed process may still hold its end of the connection.
            if connection in ready or self._processes[rank].poll():
                try:
                    message = connection.recv() if connection.poll() else None
                except (EOFError, OSError):
                    message = None
                yield rank, message or Failed(self._killed(rank))

    def _killed(self, rank: int) -> LostProcessError:
        with suppress(subprocess.TimeoutExpired):
            self._processes[rank].wait(_SECONDS_TO_EXIT)
        status = self._processes[rank].returncode or 0
        how = f"exited with status {status}"
        if status < 0:
            how = f"was killed by {signal.Signals(-status).name}"
        if status == -9:
            how += ", as the system does when it runs out of memory"
        return _KilledError(f"Process {rank}, on {self._devices[rank]}, {how}")

    def close(self) -> None:
        """Idle processes get a moment to exit by themselves. Busy ones are killed."""
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        try:
            while self._connections:
                rank, connection = next(iter(self._connections.items()))
                self._send(rank, None)
                del self._connections[rank]
                connection.close()
            for process in () if self._busy else self._processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
        finally:
            for process in self._processes:
                process.kill()
            for process in self._processes:
                process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)


@contextmanager
def _address() -> Iterator[str | None]:
    """That of a Unix socket in a private folder. With None, Windows gets a named pipe."""
    if sys.platform == "win32":
        yield None
        return
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
    with tempfile.TemporaryDirectory(prefix="snugfit-", dir=None if is_short else "/tmp") as folder:
        yield f"{folder}/socket"


def _cause(errors: list[BaseException], *, was_stopped: bool) -> BaseException:
    """One failure sets off others. This is the one that explains them."""
    causes = [error for error in errors if not isinstance(error, _FOLLOWERS)]
    if refusals := [error for error in causes if isinstance(error, BudgetError)]:
        return max(refusals, key=lambda refusal: refusal.min_ram_bytes or 0)
    if causes:
        return causes[0]
    if was_stopped:
        return KeyboardInterrupt()
    if any(isinstance(error, KeyboardInterrupt) for error in errors):
        return LostProcessError("One of the processes was stopped by a signal")
    return max(errors, key=lambda error: isinstance(error, _KilledError))


def _dump(objects: Iterable[object], path: Path) -> int:
    """Returns how many there were."""
    count = 0
    with writing_to(path.parent), path.open("wb") as file:
        for one in objects:
            try:
                cloudpickle.dump(one, file)
            except (pickle.PicklingError, TypeError) as error:
                raise InputError(
                    "With several devices, the data, loss_fn and metrics are copied to other "
                    f"processes, which failed: {error}. Leave that object out, or use one device."
                ) from error
            count += 1
    return count


def _loaded(path: Path, count: int) -> Iterator[Any]:
    with path.open("rb") as file:
        yield from (pickle.load(file) for _ in range(count))


class _SavedRows:
    """It is unpickled as an iterator of the rows in a file."""

    def __init__(self, path: Path, count: int) -> None:
        self._arguments = path, count

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, self._arguments


@contextmanager
def portable(data: Any) -> Iterator[Any]:
    """A generator cannot be copied to another process, and a set would change its order there.

    Their rows go through a file, so they need not fit in memory.
    """
    if hasattr(data, "__getitem__") or not isinstance(data, Iterable):
        yield data
        return
    folder = new_draft()
    try:
        yield _SavedRows(folder / "rows", _dump(data, folder / "rows"))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
