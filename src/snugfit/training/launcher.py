"""Running `train`, `plan` or `find-lr` here, or in a process for each of several devices.

The calling process then only supervises. It shows rank 0's events, runs the callbacks, passes on
Ctrl-C, and returns rank 0's result or raises the error that ended the run.
"""

import functools
import os
import pkgutil
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugfit.config.options import TrainOptions
from snugfit.config.user_code import NO_CODE, UserCode
from snugfit.engine.devices import device_names
from snugfit.engine.processes import ProcessGroup
from snugfit.errors import InputError, LostProcessError
from snugfit.records.events import Event, Listener, listener_for_rank
from snugfit.records.results import Forecast, Run, Sweep
from snugfit.records.run_files import FOLDS, read_record
from snugfit.system import launch
from snugfit.system.disk import read_json
from snugfit.training.callbacks import asks_to_stop
from snugfit.training.signals import StopRequest

if TYPE_CHECKING:
    from snugfit.engine.worker import Supervisor

_TRAIN = "folds:train"


def train(
    data: Any,
    options: TrainOptions,
    listener: Listener,
    stop: StopRequest,
    code: UserCode = NO_CODE,
) -> Run:
    devices = device_names(options.device) if options.device else _stored_devices(options)
    try:
        return _run(_TRAIN, devices, data, options, listener, stop, code)
    except LostProcessError as error:
        advice = "The run can be resumed from its last checkpoint, with any number of processes"
        raise LostProcessError(f"{error}\n{advice}") from None


def plan(
    data: Any, options: TrainOptions, listener: Listener, code: UserCode = NO_CODE
) -> Forecast:
    devices, stop = device_names(options.device), StopRequest(None)
    return _run("forecast:plan", devices, data, options, listener, stop, code)


def find_lr(
    data: Any, options: TrainOptions, listener: Listener, code: UserCode = NO_CODE
) -> Sweep:
    devices, stop = device_names(options.device), StopRequest(options.time_limit)
    return _run("lr_finder:find_lr", devices, data, options, listener, stop, code)


def _stored_devices(options: TrainOptions) -> list[str]:
    """A resumed run keeps its devices, unless it has moved to a machine that lacks them."""
    # Whatever is wrong with the folder, the run itself will say so.
    with suppress(InputError, KeyError, OSError, RuntimeError):
        if options.out and not options.overwrite:
            folder = Path(options.out).expanduser()
            stored = read_record(folder) or read_json(folder / FOLDS)
            return device_names(stored["options"]["device"])
    return []


def _run(
    job: str,
    devices: list[str],
    data: Any,
    options: TrainOptions,
    listener: Listener,
    stop: StopRequest,
    code: UserCode,
) -> Any:
    if launch.STORE in os.environ:
        raise InputError(
            "One of the processes for several devices has begun a job of its own. They import the "
            "module of your loss_fn or metrics, so that module must not train when it is imported."
        )
    if len(devices) < 2 or launch.processes() > 1:
        # Under torchrun, a script may well call `plan` in only one of its processes.
        group = ProcessGroup.launched() if job == _TRAIN else ProcessGroup()
        return _run_here(job, data, options, listener, stop, code, group)
    from snugfit.engine.workers import Workers, portable

    functions = [listener, *(code.callbacks or ())]
    # The callbacks stay here, where their effects belong. The processes get their numbers.
    numbers = None if code.callbacks is None else range(1, len(functions))
    with ExitStack() as stack:
        data, valid = (stack.enter_context(portable(rows)) for rows in (data, options.valid))
        sent = job, data, options.updated(valid=valid), stop, replace(code, callbacks=None), numbers
        workers = stack.enter_context(closing(Workers(devices)))
        try:
            with stop.deferring_signals():
                return workers.run(
                    *(_run_in_worker, *sent),
                    handlers=[functools.partial(_handle, function) for function in functions],
                    is_stopping=lambda: stop.signal is not None,
                )
        except KeyboardInterrupt:
            # There was nothing to save, so the signal has the effect that it was spared.
            if stop.signal is not None:
                signal.raise_signal(stop.signal)
            raise


def _handle(function: Callable[[Event], object], event: Event) -> bool:
    return asks_to_stop(function(event))


def _run_in_worker(
    supervisor: "Supervisor",
    job: str,
    data: Any,
    options: TrainOptions,
    stop: StopRequest,
    code: UserCode,
    callbacks: range | None,
) -> Any:
    if callbacks is not None:
        code = replace(code, callbacks=[functools.partial(supervisor.call, n) for n in callbacks])
    listener = functools.partial(supervisor.call, 0)
    return _run_here(job, data, options, listener, stop, code, ProcessGroup.launched())


def _run_here(
    job: str,
    data: Any,
    options: TrainOptions,
    listener: Listener,
    stop: StopRequest,
    code: UserCode,
    group: ProcessGroup,
) -> Any:
    # Imported late, since a supervisor would only waste the budget on transformers.
    function = pkgutil.resolve_name(f"snugfit.training.{job}")
    with group.exiting_together():
        return function(data, options, listener_for_rank(group.rank, listener), stop, code, group)
