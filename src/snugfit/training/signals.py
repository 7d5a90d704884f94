"""Turning signals and the time limit into a stop at a point where the run can be saved."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from snugfit.errors import Interrupted
from snugfit.system.units import parse_duration


class StopRequest:
    def __init__(self, time_limit: str | None) -> None:
        self.signal: int | None = None
        seconds = parse_duration(time_limit, option="--time-limit") if time_limit else math.inf
        self._deadline = time.monotonic() + seconds

    @property
    def due(self) -> bool:
        return self.signal is not None or time.monotonic() >= self._deadline

    def raise_if_signalled(self) -> None:
        """The time limit lets a step finish, so that every invocation gets somewhere."""
        if self.signal is not None:
            raise Interrupted

    def sleep(self, seconds: float) -> None:
        if self.due:
            raise Interrupted
        time.sleep(seconds)

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """A second Ctrl-C is not deferred, and leaves the last checkpoint as the newest."""

        def defer(number: int, frame: FrameType | None) -> None:
            if self.signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = number

        main = threading.current_thread() is threading.main_thread()
        names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if main else ()
        numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
        # nohup ignores SIGHUP, and means it.
        numbers = [
            n for n in numbers if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN
        ]
        before = {number: signal.signal(number, defer) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
