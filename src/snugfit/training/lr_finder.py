"""`snugfit find-lr`: train while the rate rises, and see where the loss gives way."""

from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from snugfit.config.options import TrainOptions
from snugfit.config.user_code import UserCode
from snugfit.engine.processes import ProcessGroup
from snugfit.errors import DivergedError
from snugfit.inference.loader import report_overruns
from snugfit.records.events import Listener, Stepped, progress_to
from snugfit.records.results import Sweep
from snugfit.reporting.chart import Line, chart
from snugfit.training import setup
from snugfit.training.loop import train_steps
from snugfit.training.reference import ReferenceOutputs
from snugfit.training.signals import StopRequest

_STEPS = 100
# As multiples of the usual rate.
_LOWEST, _HIGHEST = 0.03, 300


def find_lr(
    data: Any,
    options: TrainOptions,
    listener: Listener,
    stop: StopRequest,
    code: UserCode,
    group: ProcessGroup,
) -> Sweep:
    steps = options.max_steps or _STEPS
    plain: dict[str, Any] = dict.fromkeys(("epochs", "patience", "valid_every"))
    plain |= {"max_steps": steps, "schedule": "constant", "unfreeze_every": 0}
    # A fitted head starts at so low a loss that no rate would lower it within a few steps.
    plain["fit_head"] = False
    done: list[Stepped] = []
    with ExitStack() as stack:
        prepared = setup.prepare(data, options.updated(**plain), stack, listener, None, group, code)
        planned, job = setup.plan_and_load(prepared, listener, stop=stop), prepared.job
        learner = setup.start_learner(planned, stack, listener, stop)
        rates = (job.recipe.lr * np.geomspace(_LOWEST, _HIGHEST, steps)).tolist()
        listener(planned.started())
        if job.task.needs_reference:
            for reading in ReferenceOutputs(learner, None).compute(is_trained=False):
                listener(reading)
        if job.mining:
            job.mining.finish(learner.predict, learner.group, None, progress_to(listener))
        events = train_steps(
            learner, learner.new_progress(), validate=False, lr_at=rates.__getitem__
        )
        with suppress(DivergedError):
            for event in events:
                assert isinstance(event, Stepped)
                listener(event)
                done.append(event)
                if group.sum(stop.due) or event.loss > 4 * max(step.loss for step in done[:10]):
                    break
        report_overruns(planned.budget, listener)
    if not done:
        raise DivergedError("loss", 1)
    return _sweep([step.lr for step in done], [step.loss for step in done], job.recipe.lr)


def _sweep(rates: list[float], losses: list[float], usual: float) -> Sweep:
    steps = np.arange(len(losses))
    # Centred, since a running mean would put every turn of the curve at too high a rate.
    weights = np.exp(-0.5 * ((steps[:, None] - steps) / max(len(steps) / 25, 1)) ** 2)
    smooth = weights @ losses / weights.sum(1)
    suggestion = suggested(rates, smooth)
    ceiling = 1.5 * smooth[0]
    lines = [
        Line(
            name, [(rate, loss) for rate, loss in zip(rates, curve, strict=True) if loss <= ceiling]
        )
        for name, curve in (("loss", losses), ("smoothed", smooth.tolist()))
    ]
    if suggestion:
        span = [(suggestion, min(losses)), (suggestion, smooth[0])]
        lines.append(Line(f"suggestion: {suggestion:g}", span, dashed=True))
    plot = chart(lines, "learning rate", "loss", log=True)
    return Sweep(suggestion=suggestion, usual=usual, rates=rates, losses=losses, plot=plot)


def suggested(rates: list[float], smooth: np.ndarray) -> float | None:
    """A whole run needs a lower rate than the one that a few steps could bear."""
    lowest = int(smooth.argmin())
    return float(f"{rates[lowest] / 4:.1g}") if smooth[lowest] < 0.98 * smooth[0] else None
