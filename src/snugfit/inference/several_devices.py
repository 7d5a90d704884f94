"""`predict` and `evaluate` on several devices, with a process for each.

Every process reads all the rows and runs its share of each batch, as validation does in training.
They all end with the batch's predictions in its order, and rank 0 hands them over.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from snugfit.config.options import UseOptions
from snugfit.engine.devices import device_names
from snugfit.engine.processes import ProcessGroup
from snugfit.errors import LostProcessError
from snugfit.records.events import Listener, listener_for_rank
from snugfit.records.results import Prediction, Scores
from snugfit.reporting.prediction_file import Identity
from snugfit.system import launch

if TYPE_CHECKING:
    from snugfit.engine.worker import Supervisor
    from snugfit.engine.workers import Workers
    from snugfit.inference.predictor import Predictor

    AnyPredictor: TypeAlias = "Predictor | ParallelPredictor"

_ANSWERS_AT_ONCE = 64
_EVENT, _ANSWERS = range(2)


def open_predictor(folder: str, options: UseOptions, listener: Listener) -> "AnyPredictor":
    if len(device_names(options.device)) > 1 and launch.processes() == 1:
        return ParallelPredictor(folder, options, listener)
    # Imported late, since a supervisor would only waste the budget on transformers.
    from snugfit.inference.predictor import Predictor

    return Predictor(folder, options, listener)


class _TaskOutline(NamedTuple):
    """All that the callers read of a task, which may hold a whole vocabulary."""

    labels: list[str]
    prediction_keys: Sequence[str]


class ParallelPredictor:
    """It has `Predictor`'s methods. An error ends the processes, and the next call starts more."""

    def __init__(self, folder: str, options: UseOptions, listener: Listener) -> None:
        self._opening, self._listener = (folder, options), listener
        self._lock, self._cwd = threading.Lock(), Path.cwd()
        self._streams, self._numbers = set[int](), itertools.count()
        self._workers = self._started()

    def _started(self) -> "Workers":
        from snugfit.engine.workers import Workers

        workers = Workers(device_names(self._opening[1].device))
        weakref.finalize(self, workers.close)
        self.task: _TaskOutline = workers.run(
            _open, *self._opening, self._cwd, handlers=[self._listener]
        )
        return workers

    def _run(self, function: Callable[..., object], *arguments: object, receive: Any = None) -> Any:
        with self._lock:
            if not self._workers.are_open:
                self._workers = self._started()
            sent = set(self._streams), function, *arguments
            return self._workers.run(_in_step, *sent, handlers=[self._listener, receive])

    def identity(self, paths: list[Path], keep: Sequence[str]) -> Identity:
        return self._run(_call, "identity", paths, keep, {})

    def evaluate(self, data: Any, **keywords: Any) -> Scores:
        from snugfit.engine.workers import portable

        with portable(data) as rows:
            return self._run(_call, "evaluate", rows, keywords)

    def predict(self, data: Any, keep: Sequence[str], **keywords: Any) -> Iterator[Prediction]:
        return self._stream("predict", data, keep, keywords)

    def unanswered(self, data: Any, keep: Sequence[str]) -> Iterator[Prediction]:
        return self._stream("unanswered", data, keep, {})

    def _stream(self, method: str, data: Any, *arguments: object) -> Iterator[Prediction]:
        from snugfit.engine.workers import portable

        self._streams.add(stream := next(self._numbers))
        answers: list[Prediction] = []
        try:
            with portable(data) as rows:
                self._run(_begin, stream, method, rows, *arguments)
                while True:
                    try:
                        self._run(_hand_over, stream, receive=answers.extend)
                    except Exception:
                        # As with one device, the rows before a bad one get their answers.
                        yield from answers
                        raise
                    if not answers:
                        return
                    yield from answers
                    answers.clear()
        finally:
            self._streams.remove(stream)


# The rest runs in the other processes.


def _open(supervisor: "Supervisor", folder: str, options: UseOptions, cwd: Path) -> _TaskOutline:
    from snugfit.inference.predictor import Predictor

    group = ProcessGroup.launched()
    listener = listener_for_rank(group.rank, functools.partial(supervisor.call, _EVENT))
    with contextlib.chdir(cwd):
        predictor = Predictor(folder, options, listener, group)
    supervisor.kept.update(predictor=predictor, streams={})
    return _TaskOutline(list(predictor.task.labels), predictor.task.prediction_keys)


def _in_step(
    supervisor: "Supervisor", live: set[int], function: Callable[..., object], *arguments: object
) -> object:
    for stream in supervisor.kept["streams"].keys() - live:
        del supervisor.kept["streams"][stream]
    result = function(supervisor, *arguments)
    # A process that has read more rows than the others would wait for them for ever.
    supervisor.kept["predictor"].group.check_same(rows=None)
    return result


def _call(supervisor: "Supervisor", method: str, *arguments: Any) -> Any:
    *positional, keywords = arguments
    if launch.rank():
        keywords = {k: v for k, v in keywords.items() if k not in ("report", "mistakes")}
    return getattr(supervisor.kept["predictor"], method)(*positional, **keywords)


def _begin(supervisor: "Supervisor", stream: int, *call: Any) -> None:
    supervisor.kept["streams"][stream] = _call(supervisor, *call)


def _hand_over(supervisor: "Supervisor", stream: int) -> None:
    if stream not in supervisor.kept["streams"]:
        raise LostProcessError("An error in another call has ended the processes of this stream")
    answers: list[Prediction] = []
    try:
        answers.extend(itertools.islice(supervisor.kept["streams"][stream], _ANSWERS_AT_ONCE))
    finally:
        if not launch.rank():
            supervisor.call(_ANSWERS, answers)
