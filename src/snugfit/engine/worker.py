"""A process that `Workers` has started. It runs the functions that it is sent, until one fails."""

import _thread
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from snugfit.engine import host
from snugfit.errors import SnugfitError
from snugfit.system import launch

ADDRESS, KEY = "SNUGFIT_SUPERVISOR", "SNUGFIT_SUPERVISOR_KEY"
# Time enough to save a checkpoint.
_SECONDS_AS_ORPHAN = 50


class Stop:
    """The supervisor's message that stands for SIGTERM, which on Windows cannot be caught."""


class Job(NamedTuple):
    path: Path
    """Of the file that holds the function and its arguments."""
    supervisor_ram: int


class Call(NamedTuple):
    """Asks the supervisor to run one of its handlers."""

    handler: int
    argument: Any


class Finished(NamedTuple):
    result: Any


class Failed(NamedTuple):
    error: BaseException


class HandlerError(Exception):
    """Stands for the error of one of the supervisor's handlers. It raises the real one."""


class Supervisor:
    """The process that started this one. If it goes away, this one gets SIGTERM."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._received = connection, queue.SimpleQueue[Any]()
        self._is_gone = self.has_stopped_us = False
        self.kept: dict[object, Any] = {}
        """What one function leaves in this process for a later one."""
        threading.Thread(target=self._listen, daemon=True).start()

    def call(self, handler: int, argument: object) -> Any:
        self.send(Call(handler, argument))
        if isinstance(answer := self.receive(), HandlerError):
            raise answer
        return answer

    def send(self, message: object) -> None:
        with suppress(OSError):
            self._connection.send_bytes(cloudpickle.dumps(message))

    def receive(self) -> Any:
        """None once the supervisor is gone."""
        return None if self._is_gone else self._received.get()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                if isinstance(message := self._connection.recv(), Stop):
                    self.has_stopped_us = True
                    _thread.interrupt_main(signal.SIGTERM)
                else:
                    self._received.put(message)
        self._is_gone = self.has_stopped_us = True
        _thread.interrupt_main(signal.SIGTERM)
        self._received.put(None)
        time.sleep(_SECONDS_AS_ORPHAN)
        os._exit(1)


def _portable(error: BaseException) -> BaseException:
    """Pickling drops the traceback, and fails for a class with a constructor of its own."""
    text = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, SnugfitError):
        error.add_note(f"\nIn process {os.environ['RANK']}:\n{text}")
    return error


def _run(supervisor: Supervisor, job: Job) -> Finished | Failed:
    try:
        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            if supervisor.has_stopped_us:
                raise KeyboardInterrupt
            os.environ[launch.SUPERVISOR_RAM] = str(job.supervisor_ram)
            with job.path.open("rb") as file:
                # The supervisor may have changed both since this process started.
                folder, sys.path[:] = pickle.load(file)
                os.chdir(folder)
                function, *arguments = pickle.load(file)
            result = function(supervisor, *arguments)
            return Finished(result if os.environ["RANK"] == "0" else None)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    except BaseException as error:
        return Failed(_portable(error))


def main() -> NoReturn:
    host.tune_process()
    # Between functions there is nothing to stop, and the supervisor ends this process itself.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    key = bytes.fromhex(os.environ.pop(KEY))
    supervisor = Supervisor(Client(os.environ[ADDRESS], authkey=key))
    supervisor.send(int(os.environ["RANK"]))
    while isinstance(job := supervisor.receive(), Job):
        supervisor.send(outcome := _run(supervisor, job))
        if isinstance(outcome, Failed):
            break
    host.exit_without_unloading_libraries(0)
