"""The commands. Each imports its job late, so that `--help` needs no torch."""

import json
import shutil
import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any, cast

from cyclopts import App, Parameter

from snugfit.cli.streams import ProgressStream, ResultStream, saved_input
from snugfit.config.options import CheckOptions, TrainOptions, UseOptions
from snugfit.data.hub_datasets import is_address
from snugfit.data.hub_layout import Use
from snugfit.data.sources import paths_in
from snugfit.errors import BudgetError, DiskError, InputError
from snugfit.inference.outputs import claimed
from snugfit.records.events import Notice
from snugfit.reporting.comparison import Comparison
from snugfit.reporting.findings import findings_summary
from snugfit.reporting.prediction_file import PredictionFile, check_name, partial_of
from snugfit.reporting.predictions import Columns, write_json_lines
from snugfit.reporting.summaries import (
    evaluation_summary,
    run_summary,
    start_summary,
    sweep_summary,
)
from snugfit.reporting.terminal import Terminal, printable
from snugfit.reporting.workbook import WorkbookLimitError, checked_row, is_workbook
from snugfit.system import launch
from snugfit.system.disk import real_path, writing_file, writing_to
from snugfit.system.units import show_size
from snugfit.system.version import VERSION
from snugfit.training.signals import StopRequest

if TYPE_CHECKING:
    from snugfit.inference.several_devices import AnyPredictor

app = App(
    name="snugfit",
    version=VERSION,
    help="Fine-tune text models inside a memory budget.",
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)

Training = Annotated[TrainOptions | None, Parameter(name="*")]
Checking = Annotated[CheckOptions | None, Parameter(name="*")]
Using = Annotated[UseOptions | None, Parameter(name="*")]
AsJson = Annotated[bool, Parameter(name="--json", help="Print the result as JSON.")]
Data = Annotated[
    str,
    Parameter(help="Files, globs, a folder, hf://datasets/OWNER/NAME, or - for standard input."),
]
Folder = Annotated[str, Parameter(help="A trained or exported model's folder.")]


def _given(options: Any) -> dict[str, Any]:
    return options.given() if options else {}


def _show(text: str) -> None:
    ResultStream(sys.stdout).write(printable(text) + "\n")


def _names(data: tuple[str, ...]) -> list[str | Path]:
    if not data:
        raise InputError("Name the data: a file, a glob or a folder.")
    if data.count("-") > 1:
        raise InputError("Standard input can be read only once.")
    return [saved_input() if name == "-" else name or "." for name in data]


def _existing(data: tuple[str, ...], use: Use = None) -> list[Path]:
    """Before a model is loaded, so that a mistyped name fails at once."""
    return paths_in(_names(data), use) or []


@app.command(sort_key=0)
def train(*data: Data, options: Training = None) -> int:
    """Fine-tune a model, or resume the run in --out."""
    settled = TrainOptions.of(_given(options))
    paths, stop = _names(data) if data else None, StopRequest(settled.time_limit)
    # A mistyped name fails at once. Which commit an address means depends on the run in --out.
    paths_in([name for name in paths or () if not is_address(name)])
    with Terminal(live=not launch.rank()) as terminal:
        from snugfit.training.launcher import train

        run = train(paths, settled, terminal, stop)
    if not launch.rank():
        # The model is the product, so the status is the run's whether or not this can be shown.
        print(printable(run_summary(run)), file=ProgressStream(sys.stdout), flush=True)
    return 0 if run.finished else 4


@app.command(sort_key=1)
def plan(*data: Data, options: Training = None, as_json: AsJson = False) -> int:
    """Forecast a run's memory and time. Trains nothing."""
    settled, paths = TrainOptions.of(_given(options)), _existing(data, "train")
    with Terminal(show_start=False) as terminal:
        from snugfit.training.launcher import plan

        forecast = plan(paths, settled, terminal)
    assert terminal.start is not None
    _show(json.dumps(asdict(forecast)) if as_json else start_summary(terminal.start))
    if forecast.refusal:
        raise BudgetError(forecast.refusal)
    return 0


@app.command(sort_key=5)
def find_lr(
    *data: Data,
    plot: Annotated[Path, Parameter(help="Where to draw it. Default: find-lr.svg.")] = Path(
        "find-lr.svg"
    ),
    options: Training = None,
    as_json: AsJson = False,
) -> int:
    """Sweep the learning rate, and suggest one. No weights are saved."""
    settled, paths = TrainOptions.of(_given(options)), _existing(data, "train")
    if plot.suffix != ".svg" or not plot.parent.is_dir():
        raise InputError(f"--plot {plot} must be an .svg file in a folder that exists.")
    models = [settled.model, *settled.embeddings]
    with claimed(plot, "--plot", paths, models):
        with Terminal(show_start=False) as terminal:
            from snugfit.training.launcher import find_lr

            sweep = find_lr(paths, settled, terminal)
        result = asdict(sweep) | {"plot": str(plot)}
        _show(json.dumps(result) if as_json else sweep_summary(sweep, plot))
        with writing_file(plot) as draft:
            draft.write_text(sweep.plot, encoding="utf-8")
    return 0


@app.command(sort_key=2)
def check(*data: Data, options: Checking = None, as_json: AsJson = False) -> int:
    """Show how data is read, and what in it would harm a run."""
    settled, paths = CheckOptions.of(_given(options)), _existing(data, "train")
    with Terminal() as terminal:
        from snugfit.training.check import check

        findings = check(paths, settled, terminal)
        for problem in findings.problems if as_json else ():
            terminal(Notice(problem))
    _show(json.dumps(asdict(findings)) if as_json else findings_summary(findings))
    return 0


@app.command(sort_key=3)
def evaluate(
    folder: Folder,
    /,
    *data: Data,
    report: Annotated[
        Path | None, Parameter(help="Also write a report to this .html file.")
    ] = None,
    mistakes: Annotated[
        Path | None, Parameter(help="Write every mistake to this .csv, .tsv, .xlsx or .jsonl file.")
    ] = None,
    options: Using = None,
    as_json: AsJson = False,
) -> int:
    """Score a trained model on labelled rows."""
    settled, paths = UseOptions.of(_given(options)), _existing(data)
    with Terminal() as terminal:
        from snugfit.inference.several_devices import open_predictor

        predictor = open_predictor(folder, settled, terminal)
        scores = asdict(predictor.evaluate(paths, report=report, mistakes=mistakes))
    scores |= scores.pop("other")
    _show(json.dumps(scores) if as_json else evaluation_summary(scores))
    return 0


@app.command(sort_key=4)
def predict(
    folder: Folder,
    /,
    *data: Data,
    out: Annotated[Path | None, Parameter(help="A .jsonl, .csv, .tsv or .xlsx file.")] = None,
    keep: Annotated[tuple[str, ...], Parameter(help="Carry this column over. Repeatable.")] = (),
    options: Using = None,
) -> int:
    """Answer each row with a line of JSON, in order."""
    settled, paths = UseOptions.of(_given(options)), _existing(data)
    if out:
        check_name(out)
        if partial_of(out) in map(real_path, paths):
            raise InputError(f"{partial_of(out)} is the input. Name another --out.")
    # Standard input may come from the very file that --out names.
    inputs = [*paths, *[Path("/dev/stdin")] * ("-" in data)]
    with (
        claimed(out, "--out", inputs, [folder, *(settled.ensemble or ())])
        if out
        else nullcontext(),
        Terminal(live=out is not None or not sys.stdout.isatty()) as terminal,
    ):
        from snugfit.inference.several_devices import open_predictor

        predictor = open_predictor(folder, settled, terminal)
        if out:
            return _predict_to_file(predictor, paths, keep, out, terminal)
        results = cast(IO[str], ResultStream(sys.stdout))
        write_json_lines(predictor.predict(paths, keep), results, predictor.task.prediction_keys)
        terminal.finish_reading()
    return 0


def _predict_to_file(
    predictor: "AnyPredictor",
    paths: list[Path],
    keep: tuple[str, ...],
    out: Path,
    terminal: Terminal,
) -> int:
    columns = Columns(predictor.task.prediction_keys, predictor.task.labels, keep)
    file = PredictionFile(out, predictor.identity(paths, keep), columns)
    if file.restarted:
        terminal(Notice(f"{file.partial} is from another job, so it is started again."))
    try:
        if is_workbook(out):
            names = columns.names()
            for number, row in enumerate(predictor.unanswered(paths, keep), start=1):
                checked_row(columns.cells(row), names, number)
        with writing_to(out):
            file.take_over_workbook()
            if file.rows:
                terminal.say(f"Resuming after row {file.rows:,}.")
            file.write(predictor.predict(paths, keep, skip=file.rows))
    except KeyboardInterrupt:
        terminal.say(f"Stopped. {_what_is_kept(file)}")
        return 4
    except DiskError as error:
        raise DiskError(f"{error}\n{_what_is_kept(file)}") from error
    except WorkbookLimitError as error:
        going_on = f"With --out {out.with_suffix('.csv')} it"
        raise InputError(f"{error}\n{_what_is_kept(file, going_on)}") from error
    terminal.say(f"Wrote {file.rows:,} rows to {out}.")
    return 0


@app.command(sort_key=6)
def compare(
    *folders: Annotated[str, Parameter(help="The folders of runs or cross-validations.")],
    as_json: AsJson = False,
) -> int:
    """Show the scores of several runs, and the options that differ."""
    comparison = Comparison.of(folders)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    _show(json.dumps(asdict(comparison)) if as_json else comparison.text(width))
    with Terminal(live=False) as terminal:
        for warning in comparison.warnings:
            terminal(Notice(warning))
    return 0


@app.command(sort_key=7)
def export(
    folder: Folder,
    /,
    *,
    out: Annotated[Path, Parameter(help="The folder to write.")],
    to: Annotated[str, Parameter(help="The format: onnx.")] = "onnx",
    int8: Annotated[
        bool, Parameter(name="--int8", help="Quantise the weights. This changes the outputs.")
    ] = False,
    overwrite: Annotated[bool, Parameter(help="Replace an earlier export in --out.")] = False,
    ram: Annotated[
        str | None, Parameter(help="The most RAM to hold. Default: what is free.")
    ] = None,
) -> int:
    """Write a trained model in a format for serving, and check its outputs."""
    with Terminal() as terminal:
        from snugfit.inference.export import export

        done = export(folder, out, terminal, to=to, int8=int8, overwrite=overwrite, ram=ram)
    _show(
        f"Wrote {done.out} ({show_size(done.size_bytes)}): {', '.join(done.inputs)} to "
        f"{', '.join(done.outputs)}. It differs from the model by at most {done.error:.1g}."
    )
    return 0


def _what_is_kept(file: PredictionFile, going_on: str = "The same command") -> str:
    if not file.rows:
        return "No answer was written."
    return f"{file.rows:,} answers are kept in {file.partial}. {going_on} goes on from there."
