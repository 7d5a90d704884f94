"""`snugfit train`: start a run, or resume the one in the folder."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.events import Listener, Notice, Started
from snugfit.jobs import resuming
from snugfit.jobs.fitting import open_budget, settle_precision
from snugfit.jobs.keeping import Keeper
from snugfit.jobs.learning import fit_training, start_learner
from snugfit.jobs.preparing import open_readers, prepare, with_full_names
from snugfit.models.network import EMBEDDINGS_FOLDER
from snugfit.models.opening import open_model
from snugfit.models.source import Source
from snugfit.options import TrainOptions
from snugfit.results import Run
from snugfit.training.folder import RunFolder
from snugfit.training.learner import FIRST_LOSS_SCALE
from snugfit.training.progress import Progress
from snugfit.training.stopping import Stop
from snugfit.units import parse_duration


def train(data: Any, options: TrainOptions, listener: Listener, stop: Stop) -> Run:
    if options.out is None:
        raise InputError("Name the folder for the trained model with --out.")
    folder = RunFolder(Path(os.path.expanduser(options.out)))
    options, out = with_full_names(options), folder.path.resolve()
    if options.model == str(out):
        raise InputError("--model and --out are the same folder. Name another --out.")
    for name in map(Path, options.embeddings or ()):
        if name == out or name.is_relative_to(out / EMBEDDINGS_FOLDER):
            raise InputError(f"--embeddings {name} is the model in --out. Name another --out.")
    with ExitStack() as stack:
        record = stack.enter_context(folder.locked(overwrite=bool(options.overwrite)))
        if record:
            options = resuming.resumed_options(options, record)
            if data is None and record["finished"]:
                return _already_finished(folder, record, listener)
            data = record["data"] if data is None else data
        if data is None or options.model is None:
            raise InputError(
                f"{folder.path} holds no run that can be resumed from files. Name the data and "
                "--model, as in: snugfit train reviews.csv --model distilbert/distilroberta-base"
            )
        readers = open_readers(data, options, one_label=resuming.skipped_label_lists(record))
        budget = open_budget(options, listener)
        checkpoint = folder.checkpoints.latest() if record and not record["finished"] else None
        progress = folder.checkpoints.progress(checkpoint) if checkpoint else None
        own_files = checkpoint or (folder.path if record and record["finished"] else None)
        model = _model(options, own_files, folder)
        precision = settle_precision(options, model, budget, listener)
        stack.enter_context(budget.device.computing(precision))
        recipe = resuming.stored_recipe(record) if record else None
        job = prepare(readers, options, stack, listener, model=model, stored=recipe)
        if record:
            resuming.check_same_rows(options, record, job.rows)
            if record["finished"]:
                return _already_finished(folder, record, listener)

        stored = resuming.stored_rung(record) if record else None
        fitted = fit_training(job, budget, precision, listener, stored)
        stack.enter_context(budget.device.held_to(budget.working.limit))
        learner = start_learner(job, fitted, stack, listener, stop)
        if checkpoint:
            learner.runner.persist(
                lambda: folder.checkpoints.restore(checkpoint, learner.network, learner.optimizer)
            )
        progress = progress or Progress(loss_scale=FIRST_LOSS_SCALE if learner.scales_loss else 1)
        about = {"data": resuming.full_paths(data), "options": resuming.options_to_store(options)}
        if not record:
            folder.clear()
        keeper = Keeper(folder, job, fitted, learner, progress, about)
        keeper.begin(checkpoint, listener)
        listener(
            Started(
                *(options.model, job.rows, job.recipe, fitted.forecast(job.steps)),
                step=progress.step,
                steps=job.steps,
            )
        )
        every = parse_duration(options.checkpoint_every or "5m", option="--checkpoint-every")
        with stop.deferring_signals():
            return _result(folder, keeper.follow(every, listener, stop))


def _model(options: TrainOptions, own_files: Path | None, folder: RunFolder) -> Source:
    if own_files is None:
        return open_model(str(options.model))
    if options.lora:
        # What a LoRA run saves is merged, so it goes on from its first model and its adapter.
        return open_model(str(options.model), files_from=folder.path, adapters_from=own_files)
    return open_model(str(own_files), files_from=folder.path)


def _already_finished(folder: RunFolder, record: dict[str, Any], listener: Listener) -> Run:
    folder.checkpoints.remove()
    listener(Notice(f"The run in {folder.path} is already finished. --overwrite trains it again."))
    return _result(folder, record)


def _result(folder: RunFolder, record: dict[str, Any]) -> Run:
    names = Run.__dataclass_fields__.keys() - {"out"}
    return Run(out=folder.path, **{name: record[name] for name in names})
