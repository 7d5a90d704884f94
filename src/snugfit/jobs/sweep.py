"""`snugfit find-lr`: train while the rate rises, and see where the loss gives way."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from snugfit.errors import DivergedError
from snugfit.events import Listener, Started, Stepped
from snugfit.jobs.fitting import report_overruns
from snugfit.jobs.learning import fitted_job, start_learner
from snugfit.options import TrainOptions
from snugfit.reporting.chart import Line, chart
from snugfit.results import Sweep
from snugfit.training.learner import FIRST_LOSS_SCALE
from snugfit.training.loop import train_steps
from snugfit.training.progress import Progress
from snugfit.training.stopping import Stop
from snugfit.training.team import Team

_STEPS = 100
# As multiples of the usual rate.
_LOWEST, _HIGHEST = 0.03, 300


def find_lr(data: Any, options: TrainOptions, listener: Listener) -> Sweep:
    steps, stop = options.max_steps or _STEPS, Stop(options.time_limit)
    plain: dict[str, Any] = dict.fromkeys(("epochs", "patience", "valid_every"))
    plain |= {"max_steps": steps, "schedule": "constant", "unfreeze_every": 0}
    done: list[Stepped] = []
    with ExitStack() as stack:
        job, fitted = fitted_job(data, replace(options, **plain), stack, listener)
        stack.enter_context(fitted.budget.device.held_to(fitted.budget.working.limit))
        learner = start_learner(job, fitted, stack, listener, stop, Team())
        rates = (job.recipe.lr * np.geomspace(_LOWEST, _HIGHEST, steps)).tolist()
        listener(Started(job.model.name, job.rows, job.recipe, fitted.forecast(steps), 0, steps))
        progress = Progress(loss_scale=FIRST_LOSS_SCALE if learner.scales_loss else 1)
        with suppress(DivergedError):
            for event in train_steps(
                learner, job.train, None, progress, lambda _, step, *__: rates[step]
            ):
                assert isinstance(event, Stepped)
                listener(event)
                done.append(event)
                if stop.due or event.loss > 4 * max(own.loss for own in done[:10]):
                    break
        report_overruns(fitted.budget, listener)
    if not done:
        raise DivergedError("loss", 1)
    return _sweep([own.lr for own in done], [own.loss for own in done], job.recipe.lr)


def _sweep(rates: list[float], losses: list[float], usual: float) -> Sweep:
    steps = np.arange(len(losses))
    # Centred, since a running mean would put every turn of the curve at too high a rate.
    weights = np.exp(-0.5 * ((steps[:, None] - steps) / max(len(steps) / 25, 1)) ** 2)
    smooth = weights @ losses / weights.sum(1)
    suggestion = suggested(rates, smooth)
    ceiling = 1.5 * smooth[0]
    lines = [
        Line(name, [(rate, loss) for rate, loss in zip(rates, own, strict=True) if loss <= ceiling])
        for name, own in (("loss", losses), ("smoothed", smooth.tolist()))
    ]
    if suggestion:
        span = [(suggestion, min(losses)), (suggestion, smooth[0])]
        lines.append(Line(f"suggestion: {suggestion:g}", span, dashed=True))
    plot = chart(lines, "learning rate", "loss", log=True)
    return Sweep(suggestion=suggestion, usual=usual, rates=rates, losses=losses, plot=plot)


def suggested(rates: list[float], smooth: np.ndarray) -> float | None:
    """A whole run bears less than the few steps at the lowest loss did."""
    lowest = int(smooth.argmin())
    return float(f"{rates[lowest] / 4:.1g}") if smooth[lowest] < 0.98 * smooth[0] else None
