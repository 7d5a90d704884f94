"""Sending a run's log to TensorBoard, MLflow or Weights & Biases, through accelerate."""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.records.events import Event, Listener, Notice, Started, Stepped, Validated, log_line
from snugfit.system import launch


class Trackers:
    """Passes every event on to `listener`. A tracker that fails is dropped, and the run goes on."""

    def __init__(self, names: Sequence[str], out: Path, listener: Listener) -> None:
        self._listener = listener
        self._trackers = {name: _tracker(name, out) for name in dict.fromkeys(names)}
        self._started = False

    def __call__(self, event: Event) -> None:
        self._listener(event)
        if isinstance(event, Started):
            self._started = True
            recipe = {
                k: v if isinstance(v, int | float) else str(v)
                for k, v in asdict(event.recipe).items()
            }
            self._call_all("start")
            self._call_all("store_init_configuration", recipe | {"model": event.model})
        elif isinstance(event, Stepped | Validated):
            line = log_line(event)
            numbers = {k: v for k, v in line.items() if k not in ("step", "best") and v is not None}
            self._call_all("log", numbers, event.step)

    def close(self) -> None:
        if self._started:
            self._call_all("finish")

    def _call_all(self, method: str, *arguments: Any) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                getattr(tracker, method)(*arguments)
            except Exception as error:
                del self._trackers[name]
                message = f"--log-to {name} failed, so training continues without it: {error}"
                self._listener(Notice(message))


def _tracker(name: str, out: Path) -> Any:
    if not all(map(importlib.util.find_spec, ("accelerate", name))):
        raise InputError(f"--log-to {name} needs a package: pip install 'snugfit[{name}]'")
    from accelerate import PartialState, tracking

    # accelerate's logger raises unless this state exists. In a process that snugfit has started, it
    # would select cuda:0, which need not be that process's GPU.
    PartialState(cpu=launch.STORE in os.environ)
    # Import before planning, so that the plan counts the package's memory.
    importlib.import_module("torch.utils.tensorboard" if name == "tensorboard" else name)
    title = out.resolve().name
    if name == "tensorboard":
        tracker: Any = tracking.TensorBoardTracker("tensorboard", out)
    elif name == "mlflow":
        tracker = tracking.MLflowTracker("snugfit", run_name=title)
    else:
        tracker = tracking.WandBTracker(os.environ.get("WANDB_PROJECT", "snugfit"), name=title)
    # Only rank 0 creates trackers, so turn off accelerate's own check of the rank.
    tracker.main_process_only = False
    return tracker
