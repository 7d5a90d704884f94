"""`snugfit train`: start a run, or resume the one in the folder."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from snugfit.config.options import ReadOptions, TrainOptions
from snugfit.config.user_code import UserCode
from snugfit.engine.processes import ProcessGroup
from snugfit.errors import InputError, Interrupted, RecoveryFailedError
from snugfit.inference.loader import report_overruns
from snugfit.records.events import Listener, Notice, Reading, ScoredBefore
from snugfit.records.results import Run
from snugfit.records.run_files import (
    CHECKPOINT_FOLDER,
    REFERENCE_OUTPUTS,
    Record,
    record_warning,
)
from snugfit.reporting.trackers import Trackers
from snugfit.system.units import parse_duration
from snugfit.training import setup
from snugfit.training.callbacks import Callbacks
from snugfit.training.checkpointer import Checkpointer, run_record
from snugfit.training.command import command_to_store, stored_data, with_files
from snugfit.training.ending import Ending
from snugfit.training.folder import RunFolder
from snugfit.training.learner import Learner
from snugfit.training.loop import train_steps
from snugfit.training.mining import Mining
from snugfit.training.progress import Progress
from snugfit.training.reference import ReferenceOutputs
from snugfit.training.resume import StoredRun, checked_model, checked_teacher
from snugfit.training.signals import StopRequest


def train_once(
    data: Any,
    options: TrainOptions,
    listener: Listener,
    stop: StopRequest,
    code: UserCode,
    group: ProcessGroup,
) -> Run:
    """The models in `options` have their full names."""
    folder = RunFolder.named(options.out)
    with ExitStack() as stack:
        lock = folder.locked(overwrite=bool(options.overwrite))
        record = group.from_main(lambda: stack.enter_context(lock))
        stored = StoredRun(folder, record) if record else None
        if stored:
            if warning := record_warning(folder.path):
                listener(Notice(warning))
            options = stored.resumed_options(options)
            if warning := stored.check_code(code):
                listener(Notice(warning))
        if options.log_to and group.is_main:
            listener = stack.enter_context(closing(Trackers(options.log_to, folder.path, listener)))
        if stored and stored.finished:
            # Another machine may not see the folder, so rank 0 checks alone.
            if group.is_main:
                # If data is named, it must be the run's own for this to be the same command.
                if data is not None:
                    data, options = with_files(data, options, record)
                    job = setup.prepare(data, options, stack, listener, stored, code=code).job
                    stored.check_rows(job.rows, options.given(ReadOptions))
                folder.checkpoints.remove()
            group.sum()
            message = f"The run in {folder.path} is already finished. --overwrite trains it again."
            listener(Notice(message))
            return _result(folder, stored.record)
        data = stored_data(stored.record) if stored and data is None else data
        data, options = with_files(data, options, record)
        callbacks = Callbacks((code.callbacks or ()) if group.is_main else (), listener)
        with group.watching_the_others():
            ending = _train(data, options, code, folder, stored, group, stack, callbacks, stop)
        # The trained model went with that call, which leaves the budget to the saved one.
        record = ending.write(folder, callbacks) if isinstance(ending, Ending) else ending
        if callbacks.error:
            raise callbacks.error
        return _result(folder, record)


def _train(
    data: Any,
    options: TrainOptions,
    code: UserCode,
    folder: RunFolder,
    stored: StoredRun | None,
    group: ProcessGroup,
    stack: ExitStack,
    listener: Callbacks,
    stop: StopRequest,
) -> Ending | Record:
    """Only rank 0 gets an Ending. What `stack` closes must not refer to the network."""
    if data is None or options.model is None:
        raise InputError(
            f"{folder.path} holds no run that can be resumed from files. Name the data and "
            "--model, as in: snugfit train reviews.csv --model distilbert/distilroberta-base"
        )
    checkpoint = stored.checkpoint if stored else None
    progress = folder.checkpoints.progress(checkpoint) if checkpoint else None
    group.check_same(checkpoint=checkpoint and checkpoint.name)
    prepared = setup.prepare(data, options, stack, listener, stored, group, code)
    if correction := stored and stored.check_rows(prepared.job.rows, options.given(ReadOptions)):
        listener(Notice(correction))
    planned = setup.plan_and_load(
        prepared, listener, stored, folder.path if group.is_main else None, stop=stop
    )
    command = command_to_store(data, options.given())
    if planned.network:
        command |= checked_model(options, prepared.job, stored)
        command |= checked_teacher(prepared.job, stored)
    learning = stack.enter_context(ExitStack())
    learner = setup.start_learner(planned, learning, listener, stop)
    if checkpoint:
        restore, network = folder.checkpoints.restore, learner.network
        learner.runner.retry_on_oom(
            lambda: restore(checkpoint, network, learner.store, same_rows=not correction)
        )

    progress = progress or learner.new_progress()
    if correction:
        progress.forget_validations()
    learner.runner.recoveries += progress.recoveries
    record = functools.partial(run_record, planned, learner, progress, command)
    checkpointer = None
    if group.is_main:
        seconds = parse_duration(options.checkpoint_every or "5m", option="--checkpoint-every")
        checkpointer = Checkpointer(folder, planned, learner, progress, record, seconds, listener)
        checkpointer.begin(checkpoint, is_new=not stored, rows_corrected=bool(correction))
        # A run that has to wait for memory is the likeliest to be killed.
        learner.runner.before_waiting = checkpointer.save
    listener(planned.started(options.model, progress.step))
    listener.defers_errors = True
    stack.enter_context(stop.deferring_signals())
    # The others must keep their optimizer state until rank 0 has saved it.
    with learning, group.exiting_together():
        return _run_to_the_end(learner, progress, folder, checkpointer, record, listener, stop)


def _run_to_the_end(
    learner: Learner,
    progress: Progress,
    folder: RunFolder,
    checkpointer: Checkpointer | None,
    record: Callable[..., Record],
    listener: Callbacks,
    stop: StopRequest,
) -> Ending | Record:
    job, budget = learner.job, learner.runner.budget
    try:
        with learner.group.stopping_together():
            if job.task.needs_reference:
                _compute_reference(learner, progress, folder, listener, stop)
            if job.mining:
                _mine(job.mining, learner, progress, folder, listener, stop)
            for event in train_steps(learner, progress):
                if isinstance(event, Reading | ScoredBefore):
                    listener(event)
                    continue
                if checkpointer:
                    checkpointer.log(event)
                listener(event)
                report_overruns(budget, listener)
                if listener.error:
                    raise Interrupted
                if job.code.callbacks:
                    # Only rank 0 calls them, so it tells the others.
                    progress.ended_by_callback |= bool(learner.group.sum(listener.asked_to_stop))
                if not progress.is_over(job.recipe, job.steps):
                    if stop.due:
                        raise Interrupted
                    if checkpointer:
                        checkpointer.save_if_due(event)
                # The others wait here, where rank 0 can fetch their optimizer state at once.
                budget.peak_of_others = int(learner.group.sum(peak := budget.peak_ram())) - peak
            return checkpointer.finish() if checkpointer else record(finished=True)
    except (Interrupted, RecoveryFailedError) as error:
        stopped = checkpointer.stop() if checkpointer else record(finished=False)
        if isinstance(error, RecoveryFailedError):
            if isinstance(stopped, Ending):
                stopped.write(folder, listener)
            raise
        return stopped
    finally:
        report_overruns(budget, listener)


def _compute_reference(
    learner: Learner, progress: Progress, folder: RunFolder, listener: Listener, stop: StopRequest
) -> None:
    reference = ReferenceOutputs(learner, folder.path / CHECKPOINT_FOLDER / REFERENCE_OUTPUTS)
    with closing(reference.compute(is_trained=progress.step > 0)) as events:
        for event in events:
            listener(event)
            if stop.due and event.fraction != 1:
                raise Interrupted


def _mine(
    mining: Mining,
    learner: Learner,
    progress: Progress,
    folder: RunFolder,
    listener: Listener,
    stop: StopRequest,
) -> None:
    def on_progress(done: int, fraction: float | None) -> None:
        listener(Reading(done, fraction))
        if stop.due and fraction != 1:
            raise Interrupted

    place, is_trained = folder.path / CHECKPOINT_FOLDER, progress.step > 0
    mining.finish(learner.predict, learner.group, place, on_progress, is_trained=is_trained)


def _result(folder: RunFolder, record: Record) -> Run:
    names = Run.__dataclass_fields__.keys() & record.keys()
    return Run(out=folder.path, **{name: record[name] for name in names})
