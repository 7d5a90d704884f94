"""`snugfit plan`: whether a job fits and how long it takes. Nothing is trained or written."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from snugfit.config.options import TrainOptions
from snugfit.config.user_code import UserCode
from snugfit.data.batch import Batch
from snugfit.data.splits import Split
from snugfit.engine.processes import ProcessGroup
from snugfit.inference.loader import report_overruns
from snugfit.models.model_files import lacks_weights
from snugfit.records.events import Listener, Notice
from snugfit.records.results import Forecast
from snugfit.training import setup
from snugfit.training.head_fit import fitted_rows
from snugfit.training.learner import Learner
from snugfit.training.memory_needs import training_refusal
from snugfit.training.signals import StopRequest

_TIMING_SECONDS, _SECONDS_FOR_A_STEP = 3.0, 10.0
_FIRST_TOKENS = 256


def plan(
    data: Any,
    options: TrainOptions,
    listener: Listener,
    stop: StopRequest,
    code: UserCode,
    group: ProcessGroup,
) -> Forecast:
    with ExitStack() as stack:
        prepared = setup.prepare(data, options, stack, listener, group=group, code=code)
        name = prepared.job.base.name
        planned = setup.plan_and_load(prepared, listener, load=not lacks_weights(name))
        if not planned.plan.fits:
            started = planned.started(refusal=str(training_refusal(planned.job, planned.plan)))
        elif planned.network is None:
            listener(
                Notice(f"{name} has no weights, so this plan is from its config, and untimed.")
            )
            started = planned.started()
        else:
            learner = setup.start_learner(planned, stack, listener, stop, is_brief=True)
            started = planned.started(seconds=planned.teacher_seconds + _seconds(learner))
            report_overruns(planned.budget, listener)
    listener(started)
    return started.forecast


def _seconds(learner: Learner) -> float:
    """Time some of the run's first rows, and scale that by their arithmetic to the whole run."""
    job, runner, network = learner.job, learner.runner, learner.network
    recipe, task, train, valid = job.recipe, job.task, job.train, job.valid
    order = train.order(recipe.batch_size, recipe.seed)

    def timed(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        runner.budget.device.synchronize()
        # The slowest process sets the pace, and all must choose the same work to time next.
        return max(learner.group.all_gather(time.perf_counter() - began))

    def time_rows(work: Callable[[], object]) -> float:
        """Averaged over the run, since frozen embeddings are computed only in its first epoch."""
        first, fraction = timed(work), min(1, order.steps_per_epoch / job.steps)
        return fraction * first + (1 - fraction) * timed(work) if network.embedding_bytes else first

    def first_rows(split: Split, indices: np.ndarray, tokens: int) -> Batch | None:
        """As many as fit in so many tokens, or None if made-up rows must stand in."""
        count = int((np.cumsum(network.layout.in_memory(split.lengths)[indices]) <= tokens).sum())
        writes = split is valid and task.prompts_to_score(split.batch(indices[:1]))
        is_needed = network.layout.chunk_length or writes
        return split.batch(indices[: max(count, 1)]) if count or is_needed else None

    def time_step(step: int, tokens: int) -> tuple[float, float]:
        rows = first_rows(train, order.indices(step), tokens)
        batch = task.with_targets(rows, step) if rows else learner.dummy_batch(tokens)
        seconds = time_rows(lambda: learner.backward(batch, step))
        return seconds, network.work_of((rows or batch).lengths)

    def time_update(step: int) -> float:
        return timed(learner.store.reduce_scatter_gradients) + timed(
            lambda: learner.update(step, 1e-30, 0.5)
        )

    # The first step is slow, since it allocates memory that later steps reuse.
    seconds, work = time_step(0, _FIRST_TOKENS)
    affordable = _SECONDS_FOR_A_STEP / seconds * work / network.work_of(np.ones(1))
    tokens = max(2 * sum(learner.group.all_gather(runner.settings.micro_batch_tokens)), 1024)
    tokens = max(min(tokens, int(affordable)), _FIRST_TOKENS)
    began, steps = time.perf_counter(), [(*time_step(1, tokens), time_update(1))]
    while learner.group.sum(time.perf_counter() - began < _TIMING_SECONDS):
        steps.append((*time_step(len(steps) + 1, tokens), time_update(len(steps) + 1)))
    # On a GPU, the earlier steps are slowed by capturing their graphs.
    backwards, works, updates = zip(*steps[len(steps) // 2 :], strict=True)
    first = (train.lengths[order.indices(n)] for n in range(len(runner.needs.batches)))
    backward = statistics.fmean(map(network.work_of, first)) * sum(backwards) / sum(works)
    seconds = job.steps * (backward + statistics.fmean(updates))
    if job.mining:
        # A forward pass over each text, at a third of a step's arithmetic.
        seconds += job.mining.work(network.work_of) * sum(backwards) / sum(works) / 3
    if task.needs_reference:
        # A forward pass over each row that is used, at a third of a step's arithmetic.
        seconds += min(job.steps, order.steps_per_epoch) * backward / 3
    if recipe.fit_head:
        seconds += fitted_rows(job) / recipe.batch_size * backward / 3
    if valid:
        rows = first_rows(valid, np.arange(min(len(valid), task.memory.rows_at_once)), tokens)
        if rows:
            taken = time_rows(lambda: learner.predict(learner.with_generated(rows)))
            per_work = taken / network.work_of(rows.lengths)
        else:
            per_work = sum(backwards) / sum(works) / 3
        validations = -(-job.steps // recipe.steps_between_validations(len(train)))
        work = network.work_of(valid.lengths)
        for texts in (job.search.queries, job.search.passages) if job.search else ():
            work += len(texts) * network.work_of(np.array([texts.tokens / len(texts)]))
        seconds += (validations + network.knows_task) * work * per_work
    return float(seconds)
