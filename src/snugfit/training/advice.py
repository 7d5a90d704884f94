"""Telling a finished run that it has barely learnt or has got worse, and what is likely to help."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from snugfit.records.run_files import Record
from snugfit.tasks.task import Task
from snugfit.training.defaults import usual_recipe
from snugfit.training.job import Job

ScoresByName = Mapping[str, float | None]

# The first of these that a baseline has says how much was learnt. A random guess can have a far
# higher macro-F1 than the majority label has, but not a higher MCC.
_TELLING_SCORES = ("mcc", "span_f1", "micro_f1", "f1", "accuracy")
# As shares of the way from the baseline to a perfect score.
_LITTLE, _GOOD = 0.1, 0.5
_LEAST_ROWS, _LEAST_STEPS, _FEW_STEPS = 10, 10, 300
_ALTER_THE_LOSS = (
    "class_weights",
    "positive_weight",
    "label_smoothing",
    "weight",
    "mix",
    "teacher",
)
_NEARLY_PERFECT = 0.95
_FAR_FROM_USUAL_LR = 4


class TrainingLoss(NamedTuple):
    """Its means over the first and the last tenth of the steps, and at least three of each."""

    early: float
    late: float

    @classmethod
    def of(cls, log: Iterable[dict[str, Any]], steps: int) -> "TrainingLoss":
        span, sums, counts = max(steps // 10, 3), [0.0, 0.0], [0, 0]
        for line in log:
            for end, is_in in enumerate((line["step"] <= span, line["step"] > steps - span)):
                if is_in and "loss" in line:
                    sums[end], counts[end] = sums[end] + line["loss"], counts[end] + 1
        # NaN, for a log that was cut short, fails every comparison.
        return cls(*(total / n if n else math.nan for total, n in zip(sums, counts, strict=True)))


def advice(record: Record, job: Job, log: Iterable[dict[str, Any]]) -> str | None:
    """None for a run that looks sound."""
    task, loss = job.task, TrainingLoss.of(log, record["step"])
    can_validate = record["rows"]["valid"] >= _LEAST_ROWS
    baseline = job.baseline if can_validate else task.baseline(job.train)
    given = record["options"]
    usual = usual_recipe(given, job.base, type(task)) if "lr" in given else job.recipe
    return judged(record, task, loss, baseline, usual.lr)


def judged(
    record: Record, task: Task, loss: TrainingLoss, baseline: ScoresByName, usual_lr: float
) -> str | None:
    """`baseline` is that of the training rows if too few rows validate."""
    can_validate = record["rows"]["valid"] >= _LEAST_ROWS
    scores, before = record["scores_uncalibrated"] or record["scores"], record["scores_before"]
    # The baseline's loss is the plain one, so only a plain training loss can be compared with it.
    is_altered = record["own_code"]["loss_fn"] or any(map(record["recipe"].get, _ALTER_THE_LOSS))
    chance = math.nan if is_altered else baseline.get("loss") or math.nan
    metric = next((name for name in task.available_metrics if name in scores), "loss")
    if worse := before and _got_worse(record, task, metric, scores, before):
        finding = f"The model has got worse: {worse}."
    elif not can_validate and loss.late > (1 - _LITTLE) * chance:
        finding = (
            f"The model has barely learnt: its training loss is {loss.late:.3g}, and a guess "
            f"that ignores the text has {chance:.3g}."
        )
    elif can_validate and (
        near := _near_baseline(scores, baseline, is_underfit=loss.late > (1 - _LITTLE) * chance)
    ):
        finding = f"The model has barely learnt: {near}."
    elif before and _is_unchanged(task, metric, scores, before):
        finding = f"Training has barely helped: {_change(metric, scores, before)}."
    elif not (before or baseline) and record["step"] >= _LEAST_STEPS and _is_stuck(record, loss):
        worse = loss.late > 2 * loss.early
        finding = (
            f"The model has {'got worse' if worse else 'barely learnt'}: its training loss went "
            f"from {loss.early:.3g} to {loss.late:.3g}."
        )
    else:
        return None
    return f"{finding} {_remedy(record, task, scores, loss, chance, usual_lr, worse=bool(worse))}"


def _gain(task: Task, name: str, scores: ScoresByName, before: ScoresByName) -> float:
    """For a score that is better when lower, as a share of what it was."""
    now, was = scores.get(name) or 0.0, before.get(name) or 0.0
    if name in ("loss", *task.error_metrics):
        return 1 - now / was if was else 0.0
    return now - was


def _change(name: str, scores: ScoresByName, before: ScoresByName) -> str:
    return f"{name} went from {before.get(name) or 0:.4g} to {scores.get(name) or 0:.4g}"


def _got_worse(
    record: Record, task: Task, metric: str, scores: ScoresByName, before: ScoresByName
) -> str | None:
    # The largest standard error that a share of these rows can have.
    noise = max(0.5 / math.sqrt(record["rows"]["valid"]), 0.01)
    # A perplexity is a mean over every token, so it is far steadier.
    noise = 0.02 if metric == "perplexity" else noise
    chosen, loss = (_gain(task, n, scores, before) for n in (record["recipe"]["metric"], "loss"))
    is_worse = _gain(task, metric, scores, before) < -noise * (1 if loss < 0 else 2)
    return _change(metric, scores, before) if is_worse and chosen <= 0 else None


def _is_unchanged(task: Task, metric: str, scores: ScoresByName, before: ScoresByName) -> bool:
    if before[metric] is None:
        return False
    had_room = metric in ("loss", *task.error_metrics) or (before[metric] or 0) < _NEARLY_PERFECT
    return had_room and all(_gain(task, name, scores, before) < 0.005 for name in (metric, "loss"))


def _near_baseline(
    scores: ScoresByName, baseline: ScoresByName, *, is_underfit: bool
) -> str | None:
    # Rows that all have one label or value cannot show what was learnt.
    if not baseline or baseline.get("loss") == 0:
        return None
    fit = 1 - (scores["loss"] or 0) / (baseline.get("loss") or math.nan)
    # A regression's correlation is blind to answers of the wrong size, so it goes by its loss.
    name, learnt = "loss", fit
    if telling := next((n for n in _TELLING_SCORES if n in baseline and n in scores), None):
        if (room := 1 - (baseline[telling] or 0)) <= 0:
            return None
        learnt = 1 - (1 - (scores[telling] or 0)) / room
        name = "accuracy" if telling == "mcc" else telling
    # An overconfident model has a high loss too, but not on its training rows.
    if learnt < _LITTLE or (learnt < _GOOD and fit < _LITTLE and is_underfit):
        name = name if learnt < _LITTLE else "loss"
        return (
            f"its {name} is {scores[name] or 0:.4g}, and a guess that ignores the text has "
            f"{baseline[name]:.4g}"
        )
    return None


def _is_stuck(record: Record, loss: TrainingLoss) -> bool:
    """Without validation rows, the model may have known the task, and have had little to learn."""
    if record["rows"]["valid"]:
        return loss.late > (1 - _LITTLE / 2) * loss.early
    return loss.late > 2 * loss.early + 1


def _remedy(
    record: Record,
    task: Task,
    scores: ScoresByName,
    loss: TrainingLoss,
    chance: float,
    usual_lr: float,
    *,
    worse: bool,
) -> str:
    recipe, rows, steps = record["recipe"], record["rows"], record["step"]
    lr, longer = recipe["lr"], "--max-steps" if recipe["max_steps"] else "--epochs"
    if not 1 / _FAR_FROM_USUAL_LR < lr / usual_lr < _FAR_FROM_USUAL_LR:
        too = "high" if lr > usual_lr else "low"
        if lr > usual_lr or not worse:
            return f"--lr {lr:g} is probably too {too}. Try {usual_lr:g}, or snugfit find-lr."
    ranks_well = (scores.get("roc_auc") or 0) > 0.75
    if ranks_well and task.several_labels and recipe["threshold"] != "auto":
        return "It ranks the labels well but seldom names one. Try --threshold auto."
    if loss.late < 0.5 * min(scores.get("loss") or 0, loss.early if math.isnan(chance) else chance):
        return (
            f"It fits its training rows far better than the others. Add rows, lower {longer}, or "
            "look for wrong targets with snugfit check."
        )
    if worse:
        return f"Try a lower --lr, such as {lr / 3:.1g}, or keep the model that it started from."
    if recipe["freeze"] == "all":
        return "Only its head trained. Leave --freeze out."
    if rows["cut"] > rows["read"] / 2:
        return f"Most rows were cut to {recipe['max_length']:,} tokens. Raise --max-length."
    if steps < _FEW_STEPS:
        took = "one step" if steps == 1 else f"{steps:,} steps"
        return f"It took only {took}. Raise {longer}, or lower --batch-size."
    if ranks_well and "class_weights" in task.options and not recipe["class_weights"]:
        return "It seldom names the rarer labels. Try --class-weights balanced."
    return (
        "See with snugfit check that the right columns are read. If they are, try snugfit "
        "find-lr, or another --model."
    )
