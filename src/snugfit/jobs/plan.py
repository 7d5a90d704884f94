"""`snugfit plan`: whether a job fits and how long it takes. Nothing is trained or written."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from snugfit.events import Listener, Started
from snugfit.jobs.fitting import Fitted, report_overruns
from snugfit.jobs.learning import fitted_job, start_learner, training_refusal
from snugfit.jobs.preparing import Job
from snugfit.options import TrainOptions
from snugfit.results import Forecast
from snugfit.training.learner import Learner
from snugfit.training.stopping import Stop
from snugfit.training.team import Team

_TIMING_SECONDS = 3.0


def plan(data: Any, options: TrainOptions, listener: Listener) -> Forecast:
    with ExitStack() as stack:
        job, fitted = fitted_job(data, options, stack, listener)
        budget = fitted.budget
        if fitted.plan.fits:
            stack.enter_context(budget.device.held_to(budget.working.limit))
            learner = start_learner(job, fitted, stack, listener, Stop(None), Team())
            forecast = fitted.forecast(job.steps, seconds=_seconds(job, fitted, learner))
            report_overruns(budget, listener)
        else:
            forecast = fitted.forecast(job.steps, refusal=str(training_refusal(job, fitted)))
    listener(Started(job.model.name, job.rows, job.recipe, forecast, step=0, steps=job.steps))
    return forecast


def _seconds(job: Job, fitted: Fitted, learner: Learner) -> float:
    """Time the run's own first rows, and scale by tokens to the whole run."""
    recipe, train, valid = job.recipe, job.train, job.valid
    order = train.order(recipe.batch_size, recipe.seed)
    stores_embeddings = bool(fitted.demand.embedding)

    def timed(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        fitted.budget.device.synchronize()
        return time.perf_counter() - began

    def a_few_pieces(positions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        enough = max(2 * fitted.plan.rung.piece_tokens, 1024)
        lengths = fitted.demand.layout.held(lengths)
        return positions[: max(1, int((np.cumsum(lengths[positions]) <= enough).sum()))]

    def time_rows(work: Callable[[], object]) -> float:
        """Averaged over the run, since frozen embeddings are computed in its first epoch alone."""
        first, share = timed(work), min(1, order.steps_an_epoch / job.steps)
        return share * first + (1 - share) * timed(work) if stores_embeddings else first

    def time_step(step: int) -> tuple[float, int, float]:
        batch = train.batch(a_few_pieces(order.positions(step), train.lengths))
        pieces = time_rows(lambda: learner.accumulate(batch, step))
        return pieces, int(batch.lengths.sum()), timed(lambda: learner.update(step, 1e-30, 0.5))

    # The first one pays for memory that later ones reuse.
    time_step(0)
    began, steps = time.perf_counter(), [time_step(1)]
    while time.perf_counter() - began < _TIMING_SECONDS:
        steps.append(time_step(len(steps) + 1))
    pieces, tokens, updates = zip(*steps, strict=True)
    first = range(len(fitted.demand.batches))
    batch_tokens = statistics.fmean(int(train.lengths[order.positions(n)].sum()) for n in first)
    seconds = job.steps * (batch_tokens * sum(pieces) / sum(tokens) + statistics.fmean(updates))
    if valid:
        first_rows = np.arange(min(len(valid), job.task.rows_at_once))
        rows = valid.batch(a_few_pieces(first_rows, valid.lengths))
        a_token = time_rows(lambda: learner.read(rows)) / rows.lengths.sum()
        every = recipe.valid_every or recipe.steps_an_epoch(len(train))
        seconds += -(-job.steps // every) * valid.lengths.sum() * a_token
    return float(seconds)
