"""The Python interface. Keywords are the command's options, with `_` for `-`.

Nothing is printed: warnings go to the `snugfit` logger, and a notebook shows a run's progress.
torch is imported on first use.
"""

import logging
import os
import signal
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from snugfit.config.options import (
    TASK_OPTIONS,
    CheckOptions,
    ReadOptions,
    TrainOptions,
    UseOptions,
    model_text,
)
from snugfit.config.user_code import Metrics, UserCode
from snugfit.errors import InputError
from snugfit.records.events import Event, Listener, Notice
from snugfit.records.results import Export, Findings, Forecast, Prediction, Run, Scores, Sweep
from snugfit.reporting.comparison import Comparison
from snugfit.reporting.frames import Predictions
from snugfit.reporting.notebook import Notebook, in_notebook
from snugfit.reporting.predictions import Columns
from snugfit.training.signals import StopRequest

Folder = str | os.PathLike[str]


def _log_and_show() -> Listener:
    notebook = Notebook() if in_notebook() else None

    def listen(event: Event) -> None:
        _log(event)
        if notebook:
            notebook(event)

    return listen


def _log(event: Event) -> None:
    if isinstance(event, Notice):
        logging.getLogger("snugfit").warning(event.message)


def _training(options: dict[str, Any]) -> tuple[TrainOptions, UserCode]:
    code = UserCode.of(*(options.pop(name, None) for name in ("loss_fn", "metrics", "callbacks")))
    model, tokenizer = options.get("model"), options.pop("tokenizer", None)
    if isinstance(model, tuple) and len(model) == 2:
        model, tokenizer = model
    if tokenizer is not None:
        if model is None or isinstance(model, str | os.PathLike):
            raise InputError("tokenizer= goes with a loaded model. A name or a folder has its own.")
        from snugfit.models.huggingface.loaded import saved_copy

        TrainOptions.of(options | {"model": None})
        options["model"] = saved_copy(model, tokenizer)
    return TrainOptions.of(options), code


def train(data: Any = None, **options: Any) -> Run:
    """Fine-tune `model` on `data` into the folder `out`, or resume the run that is there.

    `data` is a path, several paths, a DataFrame, a Dataset or any iterable of records.
    On Ctrl-C or SIGTERM the run is saved, and then the signal has its usual effect.

    These keywords are not options of the command:
    - `loss_fn(outputs, targets)` gives a loss for each target.
    - `metrics` maps names to functions of `(predictions, targets)`. Higher must be better.
    - `callbacks` are functions that get each event. One that returns True ends the run.
    - `tokenizer` goes with a `model` that is loaded already.
    """
    settled, code = _training(options)
    stop = StopRequest(settled.time_limit)
    from snugfit.training.launcher import train

    run = train(data, settled, _log_and_show(), stop, code)
    if run.advice:
        _log(Notice(run.advice))
    if stop.signal is not None:
        signal.raise_signal(stop.signal)
    return run


def plan(data: Any, **options: Any) -> Forecast:
    """Forecast what `train` would take with the same keywords. Check the result's `fits`."""
    from snugfit.training.launcher import plan

    settled, code = _training(options)
    return plan(data, settled, _log, code)


def find_lr(data: Any, **options: Any) -> Sweep:
    """Sweep the learning rate with `train`'s keywords, and suggest one. Nothing is saved."""
    from snugfit.training.launcher import find_lr

    settled, code = _training(options)
    return find_lr(data, settled, _log_and_show(), code)


def check(data: Any, **options: Any) -> Findings:
    """Read `data` as training would, and report on it. With `model`, lengths are in tokens."""
    from snugfit.training.check import check

    return check(data, CheckOptions.of(options), _log)


class Model:
    """A trained model, ready to predict inside a budget. Made by `load`."""

    def __init__(self, folder: Folder, **options: Any) -> None:
        settled, name = UseOptions.of(options), model_text(folder, "folder")
        from snugfit.inference.several_devices import open_predictor

        self._predictor = open_predictor(name, settled, _log)

    @property
    def labels(self) -> list[str]:
        return list(self._predictor.task.labels)

    def predict(self, data: Any, *, keep: Sequence[str] = (), **reading: Any) -> Predictions:
        """An answer for each row, in order. A list of strings is texts; one string is a path.

        With `min_score`, an answer whose probability is lower is None.
        The result is a list, whose `to_frame()` gives a tidy DataFrame.
        """
        task, kept = self._predictor.task, _column_names(keep)
        columns = Columns(task.prediction_keys, task.labels, kept)
        return Predictions(self.stream(data, keep=kept, **reading), columns)

    def stream(
        self, data: Any, *, keep: Sequence[str] = (), **reading: Any
    ) -> Iterator[Prediction]:
        """As `predict`, without holding all the answers."""
        return self._predictor.predict(data, _column_names(keep), reading=_reading(reading))

    def evaluate(
        self,
        data: Any,
        *,
        metrics: Metrics | None = None,
        report: Folder | None = None,
        mistakes: Folder | None = None,
        **reading: Any,
    ) -> Scores:
        """`report` names an HTML page to write, and `mistakes` a table of every mistake."""
        page, table = (
            None if name is None else Path(name).expanduser() for name in (report, mistakes)
        )
        return self._predictor.evaluate(
            data, reading=_reading(reading), metrics=metrics, report=page, mistakes=table
        )


def _column_names(keep: Sequence[str]) -> list[str]:
    return [keep] if isinstance(keep, str) else [str(column) for column in keep]


def _reading(keywords: dict[str, Any]) -> dict[str, Any]:
    """The reading options of one call to a loaded model, checked and converted."""
    for name in keywords.keys() & {"max_length", "long", "max_new_tokens", "ensemble"}:
        raise InputError(f"Give {name} to snugfit.load, since the plan depends on it.")
    for name in keywords.keys() & {"temperature", "top_p", "chat_template", *TASK_OPTIONS}:
        raise InputError(f"Give {name} to snugfit.load.")
    least = UseOptions.of({"min_score": keywords.pop("min_score", None)})
    return ReadOptions.of(keywords).given() | least.given()


def load(folder: Folder, **options: Any) -> Model:
    """Open a trained or exported model's folder. Takes the budget's and the reading options."""
    return Model(folder, **options)


def evaluate(folder: Folder, data: Any, **options: Any) -> Scores:
    """Score the model in `folder` on labelled rows."""
    keywords = {name: options.pop(name, None) for name in ("metrics", "report", "mistakes")}
    return load(folder, **options).evaluate(data, **keywords)


def compare(*runs: Folder | Run | Iterable[Folder | Run]) -> Comparison:
    """The scores of these runs or their folders, and the options that differ between them."""
    lists = ([each] if isinstance(each, str | os.PathLike | Run) else each for each in runs)
    folders = (run.out if isinstance(run, Run) else run for each in lists for run in each)
    comparison = Comparison.of([os.fspath(folder) for folder in folders])
    for warning in comparison.warnings:
        _log(Notice(warning))
    return comparison


def export(
    folder: Folder,
    out: Folder,
    *,
    to: str = "onnx",
    int8: bool = False,
    overwrite: bool = False,
    ram: str | int | None = None,
) -> Export:
    """Write the model in `folder` to the folder `out` as ONNX, once its outputs are checked."""
    from snugfit.inference.export import export

    name, path = model_text(folder, "folder"), Path(out).expanduser()
    return export(name, path, _log, to=to, int8=int8, overwrite=overwrite, ram=ram)
