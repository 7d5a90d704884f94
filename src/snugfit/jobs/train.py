"""`snugfit train`: start a run, or resume the one in the folder."""

import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.events import Event, Listener, Notice, Started
from snugfit.jobs import resuming
from snugfit.jobs.fitting import open_budget, settle_precision
from snugfit.jobs.keeping import Follower, Keeper
from snugfit.jobs.learning import fit_training, start_learner
from snugfit.jobs.preparing import open_readers, prepare, with_full_names
from snugfit.models.network import EMBEDDINGS_FOLDER
from snugfit.models.opening import open_model
from snugfit.models.source import Source
from snugfit.options import TrainOptions
from snugfit.reporting.trackers import Trackers
from snugfit.results import Run
from snugfit.training.folder import RunFolder, record_warning
from snugfit.training.learner import FIRST_LOSS_SCALE
from snugfit.training.progress import Progress
from snugfit.training.stopping import Stop
from snugfit.training.team import Team
from snugfit.units import parse_duration

Record = dict[str, Any]


def train(data: Any, options: TrainOptions, listener: Listener, stop: Stop) -> Run:
    options, team = with_full_names(options), Team.launched()
    folder, listener = _folder(options), listener if team.leads else _unheard
    with team.to_the_end(), ExitStack() as stack:
        held = folder.locked(overwrite=bool(options.overwrite))
        record, *_ = team.gathered(stack.enter_context(held) if team.leads else None)
        if record and (warning := record_warning(folder.path)):
            listener(Notice(warning))
        if record:
            options = resuming.resumed_options(options, record)
        if options.log_to and team.leads:
            listener = stack.enter_context(closing(Trackers(options.log_to, folder.path, listener)))
        if not (record and record["finished"] and data is None):
            data = record["data"] if record and data is None else data
            keeper = _keeper(data, options, folder, record, team, stack, listener, stop)
            if keeper:
                every = parse_duration(
                    options.checkpoint_every or "5m", option="--checkpoint-every"
                )
                with stop.deferring_signals():
                    return _result(folder, keeper.follow(every, listener, stop))
        assert record
        if team.leads:
            folder.checkpoints.remove()
        listener(
            Notice(f"The run in {folder.path} is already finished. --overwrite trains it again.")
        )
        return _result(folder, record)


def _unheard(event: Event) -> None:
    """The first process speaks for all."""


def _folder(options: TrainOptions) -> RunFolder:
    if options.out is None:
        raise InputError("Name the folder for the trained model with --out.")
    path = Path(os.path.expanduser(options.out))
    if options.model == str(out := path.resolve()):
        raise InputError("--model and --out are the same folder. Name another --out.")
    for name in map(Path, options.embeddings or ()):
        if name == out or name.is_relative_to(out / EMBEDDINGS_FOLDER):
            raise InputError(f"--embeddings {name} is the model in --out. Name another --out.")
    return RunFolder(path)


def _keeper(
    data: Any,
    options: TrainOptions,
    folder: RunFolder,
    record: Record | None,
    team: Team,
    stack: ExitStack,
    listener: Listener,
    stop: Stop,
) -> Keeper | None:
    """All that comes before the next step. None if this very run is already finished."""
    if data is None or options.model is None:
        raise InputError(
            f"{folder.path} holds no run that can be resumed from files. Name the data and "
            "--model, as in: snugfit train reviews.csv --model distilbert/distilroberta-base"
        )
    readers = open_readers(data, options, one_label=resuming.skipped_label_lists(record))
    budget, finished = open_budget(options, listener), bool(record and record["finished"])
    checkpoint = folder.checkpoints.latest() if record and not finished else None
    progress = folder.checkpoints.progress(checkpoint) if checkpoint else None
    team.check_same({"checkpoint": checkpoint and checkpoint.name})
    model = _model(options, folder.path if finished else checkpoint, folder)
    precision = settle_precision(options, model, budget, listener)
    stack.enter_context(budget.device.computing())
    recipe = resuming.stored_recipe(record) if record else None
    job = team.one_first(
        lambda: prepare(readers, options, stack, listener, model=model, stored=recipe)
    )
    team.check_same({"rows": job.rows["digests"], "recipe": job.recipe, "precision": precision})
    corrected = resuming.check_same_rows(options, record, job.rows) if record else None
    if finished:
        return None
    if corrected:
        listener(Notice(corrected))

    rung = resuming.stored_rung(record) if record else None
    fitted = fit_training(job, budget, precision, listener, rung)
    stack.enter_context(budget.device.held_to(budget.working.limit))
    learner = start_learner(job, fitted, stack, listener, stop, team)
    if checkpoint:
        learner.runner.persist(
            lambda: folder.checkpoints.restore(
                checkpoint, learner.network, learner.optimizer, same_rows=not corrected
            )
        )
    team.check_same({"weights": [weight.shape for weight in learner.network.weights]})
    progress = progress or Progress(loss_scale=FIRST_LOSS_SCALE if learner.scales_loss else 1)
    about = {"data": resuming.full_paths(data), "options": resuming.options_to_store(options)}
    keeper = (Keeper if team.leads else Follower)(folder, job, fitted, learner, progress, about)
    keeper.begin(checkpoint, listener, afresh=not record, corrected=bool(corrected))
    forecast = fitted.forecast(job.steps)
    listener(Started(options.model, job.rows, job.recipe, forecast, progress.step, job.steps))
    return keeper


def _model(options: TrainOptions, own_files: Path | None, folder: RunFolder) -> Source:
    if own_files is None:
        return open_model(str(options.model))
    if options.lora:
        # What a LoRA run saves is merged, so it goes on from its first model and its adapter.
        return open_model(str(options.model), files_from=folder.path, adapters_from=own_files)
    return open_model(str(own_files), files_from=folder.path)


def _result(folder: RunFolder, record: Record) -> Run:
    names = Run.__dataclass_fields__.keys() - {"out"}
    return Run(out=folder.path, **{name: record[name] for name in names})
