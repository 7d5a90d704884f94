"""The one training loop. It only yields events: printing, logging and saving happen outside it."""

import time
from collections.abc import Callable, Iterator

from snugfit.data.splits import Split
from snugfit.errors import DivergedError
from snugfit.models.network import EpochPosition
from snugfit.records.events import Reading, ScoredBefore, Stepped, Validated
from snugfit.training.head_fit import fit_head
from snugfit.training.learner import Learner
from snugfit.training.progress import Progress
from snugfit.training.schedule import learning_rate
from snugfit.training.validation import Validation


def train_steps(
    learner: Learner,
    progress: Progress,
    *,
    validate: bool = True,
    lr_at: Callable[[int], float] | None = None,
) -> Iterator[Reading | ScoredBefore | Stepped | Validated]:
    """Resume from `progress`. At every yield, the progress and the weights can be checkpointed."""
    job, budget = learner.job, learner.runner.budget
    recipe, train, steps = job.recipe, job.train, job.steps
    order = train.order(recipe.batch_size, recipe.seed)
    valid_every = recipe.steps_between_validations(len(train))
    began = time.perf_counter() - progress.seconds
    if validate and job.valid and progress.step == 0 and progress.scores_before == {}:
        progress.scores_before = _scores_before(learner, job.valid)
        progress.seconds = time.perf_counter() - began
        if progress.scores_before:
            yield ScoredBefore(progress.scores_before)
    if recipe.fit_head and progress.step == 0:
        yield from fit_head(learner)
        budget.release()
    while True:
        step = progress.step
        due = step % valid_every == 0 or step >= steps or progress.ended_by_callback
        if validate and job.valid and due and progress.validated_step < step:
            validated = _validate(learner, job.valid, progress)
            progress.seconds = time.perf_counter() - began
            yield validated
        if progress.is_over(recipe, steps):
            return
        batch = order.batch(train, step)
        lr = lr_at(step) if lr_at else learning_rate(recipe, step, steps, progress.halvings)
        epoch, step_in_epoch = divmod(step, order.steps_per_epoch)
        remaining = range(step + 1, min((epoch + 1) * order.steps_per_epoch, steps))
        position = EpochPosition(step_in_epoch == 0, (order.batch(train, n) for n in remaining))
        result = learner.step(batch, lr, progress, position)
        progress.seconds = time.perf_counter() - began
        yield Stepped(
            step=progress.step,
            loss=result.loss,
            lr=lr,
            grad_norm=result.grad_norm,
            tokens=int(batch.lengths.sum()),
            micro_batches=result.micro_batches,
            seconds=progress.seconds,
            ram_bytes=budget.ram.used(),
            vram_bytes=budget.vram.used() if budget.vram else None,
        )


def _scores_before(learner: Learner, valid: Split) -> dict[str, float | None] | None:
    try:
        return Validation(learner, valid, 0).scores
    except DivergedError:
        # Step 1 reports weights that give no finite output.
        return None


def _validate(learner: Learner, valid: Split, progress: Progress) -> Validated:
    """The best weights are chosen without a temperature, so `--calibrate` keeps the same ones."""
    job, found = learner.job, Validation(learner, valid, progress.step)
    # Scores decide the rate and when to stop, and a user's metric may differ between processes.
    scores = learner.group.from_main(lambda: found.scores)
    best = progress.record(scores, found.review, job.recipe, job.task.error_metrics)
    if best and job.recipe.calibrate:
        progress.temperature, calibrated = found.calibrated()
        progress.calibrated_scores, progress.best_review = calibrated
    return Validated(progress.step, scores, best)
