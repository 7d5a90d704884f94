"""`snugfit plan`: whether a job fits and how long it takes. Nothing is trained or written."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from snugfit.config.options import TrainOptions
from snugfit.config.user_code import NO_CODE, UserCode
from snugfit.inference.loader import report_overruns
from snugfit.records.events import Listener
from snugfit.records.results import Forecast
from snugfit.training import setup
from snugfit.training.learner import Learner
from snugfit.training.memory_needs import training_refusal
from snugfit.training.signals import StopRequest

_TIMING_SECONDS = 3.0


def plan(
    data: Any, options: TrainOptions, listener: Listener, code: UserCode = NO_CODE
) -> Forecast:
    with ExitStack() as stack:
        planned = setup.plan_and_load(
            setup.prepare(data, options, stack, listener, code=code), listener
        )
        if planned.plan.fits:
            learner = setup.start_learner(planned, stack, listener, StopRequest(None))
            started = planned.started(seconds=_seconds(learner))
            report_overruns(planned.budget, listener)
        else:
            started = planned.started(refusal=str(training_refusal(planned.job, planned.plan)))
    listener(started)
    return started.forecast


def _seconds(learner: Learner) -> float:
    """Time the run's first rows, and scale that by tokens to the whole run."""
    job, runner, network = learner.job, learner.runner, learner.network
    recipe, train, valid = job.recipe, job.train, job.valid
    order = train.order(recipe.batch_size, recipe.seed)

    def timed(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        runner.budget.device.synchronize()
        return time.perf_counter() - began

    def a_few_micro_batches(indices: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        enough = max(2 * runner.settings.micro_batch_tokens, 1024)
        tokens = np.cumsum(network.layout.in_memory(lengths)[indices])
        return indices[: max(1, int((tokens <= enough).sum()))]

    def time_rows(work: Callable[[], object]) -> float:
        """Averaged over the run, since frozen embeddings are computed only in its first epoch."""
        first, fraction = timed(work), min(1, order.steps_per_epoch / job.steps)
        return fraction * first + (1 - fraction) * timed(work) if network.embedding_bytes else first

    def time_step(step: int) -> tuple[float, int, float]:
        batch = train.batch(a_few_micro_batches(order.indices(step), train.lengths))
        backward = time_rows(lambda: learner.backward(batch, step))
        return backward, int(batch.lengths.sum()), timed(lambda: learner.update(step, 1e-30, 0.5))

    # The first step is slow, since it allocates memory that later steps reuse.
    time_step(0)
    began, steps = time.perf_counter(), [time_step(1)]
    while time.perf_counter() - began < _TIMING_SECONDS:
        steps.append(time_step(len(steps) + 1))
    # On a GPU, the earlier steps are slowed by capturing their graphs.
    backwards, tokens, updates = zip(*steps[len(steps) // 2 :], strict=True)
    first = range(len(runner.needs.batches))
    batch_tokens = statistics.fmean(int(train.lengths[order.indices(n)].sum()) for n in first)
    seconds = job.steps * (batch_tokens * sum(backwards) / sum(tokens) + statistics.fmean(updates))
    if job.task.needs_reference:
        # A forward pass over each row that is used, at a third of a step's arithmetic.
        steps_once = min(job.steps, order.steps_per_epoch)
        seconds += steps_once * batch_tokens * sum(backwards) / sum(tokens) / 3
    if valid:
        first_rows = np.arange(min(len(valid), job.task.memory.rows_at_once))
        rows = valid.batch(a_few_micro_batches(first_rows, valid.lengths))
        per_token = time_rows(lambda: learner.predict(learner.with_generated(rows)))
        per_token /= rows.lengths.sum()
        validations = -(-job.steps // recipe.steps_between_validations(len(train)))
        validations += network.knows_task
        seconds += validations * valid.lengths.sum() * per_token
    return float(seconds)
