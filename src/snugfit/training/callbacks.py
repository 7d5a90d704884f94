"""Passing a run's events to the user's callbacks."""

from collections.abc import Callable, Sequence

import numpy as np

from snugfit.records.events import Event, Listener, ScoredBefore


class Callbacks:
    """A listener. What a callback returns or raises is kept until the run can act on it."""

    def __init__(self, callbacks: Sequence[Callable[[Event], object]], listener: Listener) -> None:
        self._callbacks, self._listener = callbacks, listener
        self.asked_to_stop = False
        self.defers_errors = False
        """Set once there is training to save before an error ends the run."""
        self.error: Exception | None = None

    def __call__(self, event: Event) -> None:
        self._listener(event)
        if self.error or isinstance(event, ScoredBefore):
            return
        for callback in self._callbacks:
            try:
                result = callback(event)
            except Exception as error:
                if not self.defers_errors:
                    raise
                self.error = error
                return
            self.asked_to_stop |= asks_to_stop(result)


def asks_to_stop(result: object) -> bool:
    """Only True does, since a callback such as `file.write` returns other things by the way."""
    return isinstance(result, bool | np.bool_) and bool(result)
