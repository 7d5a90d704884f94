"""The one training loop. It yields events; progress, logs and saving happen outside it."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from snugfit.data.batches import Split
from snugfit.errors import DivergedError
from snugfit.events import Stepped, Validated
from snugfit.models.network import Turn
from snugfit.recipe import Recipe
from snugfit.tasks.review import Review
from snugfit.training.learner import Learner
from snugfit.training.progress import Progress
from snugfit.training.schedule import learning_rate

Rate = Callable[[Recipe, int, int, int], float]


def train_steps(
    learner: Learner,
    train: Split,
    valid: Split | None,
    progress: Progress,
    rate: Rate = learning_rate,
) -> Iterator[Stepped | Validated]:
    """Go on from `progress`, which is fit for a checkpoint at every yield."""
    recipe, budget = learner.recipe, learner.runner.watch.budget
    steps = recipe.steps(len(train))
    valid_every = recipe.valid_every or recipe.steps_an_epoch(len(train))
    order = train.order(recipe.batch_size, recipe.seed)
    began = time.perf_counter() - progress.seconds
    while True:
        due = progress.step % valid_every == 0 or progress.step >= steps
        if valid and due and progress.validated_step < progress.step:
            try:
                scores, review = _validate(learner, valid)
            except FloatingPointError:
                raise DivergedError("validation loss", progress.step) from None
            progress.seconds = time.perf_counter() - began
            yield Validated(progress.step, scores, best=progress.record(scores, review, recipe))
        if progress.step >= steps or progress.out_of_patience(recipe):
            return
        batch = order.batch(train, progress.step)
        lr = rate(recipe, progress.step, steps, progress.halvings)
        done = progress.step % order.steps_an_epoch
        later = range(progress.step + 1, min(progress.step - done + order.steps_an_epoch, steps))
        turn = Turn(opens_epoch=not done, coming=(order.batch(train, step) for step in later))
        outcome = learner.step(batch, lr, progress, turn)
        progress.seconds = time.perf_counter() - began
        yield Stepped(
            step=progress.step,
            loss=outcome.loss,
            lr=lr,
            grad_norm=outcome.grad_norm,
            tokens=int(batch.lengths.sum()),
            pieces=outcome.pieces,
            seconds=progress.seconds,
            ram_bytes=budget.ram.used(),
            vram_bytes=budget.vram.used() if budget.vram else None,
        )


def _validate(learner: Learner, valid: Split) -> tuple[dict[str, float | None], dict[str, Any]]:
    scorer, review = learner.task.scorer(), Review()
    for batch in valid.in_order(learner.task.rows_at_once):
        scorer.add(readings := learner.read(batch), batch)
        review.add(learner.task.verdicts(readings, batch), len(batch.ids))
    return scorer.scores(), review.summary()
