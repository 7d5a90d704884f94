"""The defaults for a new head on few rows: fit it first, take enough steps, and spare no row."""

import math
from dataclasses import replace

import numpy as np

from snugfit.config.options import TrainOptions
from snugfit.config.recipe import Recipe
from snugfit.config.user_code import UserCode
from snugfit.data.reader import Reader
from snugfit.data.store import Store
from snugfit.errors import InputError
from snugfit.models.spec import BaseModel
from snugfit.tasks.task import Task
from snugfit.training.head_choice import choose_head

# With fewer rows than either, three epochs from a random head are too few.
_FEW_ROWS, _FEW_ROWS_PER_LABEL = 2500, 100
# With fewer than either, a tenth is too little to score by and too much to lose.
_ROWS_TO_SPARE, _ROWS_PER_LABEL_TO_SPARE = 200, 20
_QUICK_TO_READ = 1000
_ENOUGH_STEPS, _MOST_EPOCHS = 120, 10
_ABOUT_VALIDATION = {
    *("valid", "valid_column", "valid_size", "folds", "group", "split_by_row", "valid_every"),
    *("metric", "patience", "min_delta", "calibrate"),
}


def adapted(
    recipe: Recipe,
    options: TrainOptions,
    base: BaseModel,
    task: type[Task],
    stores: list[Store],
    readers: list[Reader],
    code: UserCode,
) -> Recipe:
    """A new run's recipe. It is judged by all the rows, so that every fold gets the same one."""
    given, rows = options.given(), len(stores[0])
    taught = readers[0].teacher_labels or ()
    labels = len(options.labels or taught or stores[0].label_places)
    # A student is small, and so learns a random head slowly from any number of rows.
    is_few = bool(recipe.teacher) or rows < max(_FEW_ROWS, _FEW_ROWS_PER_LABEL * labels)
    # The pass over the rows would take longer than a trial of a few steps.
    is_trial = rows > max(_QUICK_TO_READ, (recipe.max_steps or math.inf) * recipe.batch_size)
    if not given.get("fit_head", is_few and not is_trial):
        return recipe
    if not task.can_fit_head:
        obstacle: str | None = f"to --task {task.name}"
    elif code.loss_fn:
        obstacle = "with a loss_fn"
    else:
        arguments = task, base, stores, readers, np.ones(rows, bool), options.labels
        choice = choose_head(*arguments, _ignore, resumed=False, taught=[*taught])
        obstacle = base.why_no_head_fit(choice.head)
    if obstacle and recipe.fit_head:
        raise InputError(f"--fit-head does not apply {obstacle}. Leave it out.")
    if obstacle:
        return recipe
    epochs = min(math.ceil(_ENOUGH_STEPS / recipe.steps_per_epoch(rows)), _MOST_EPOCHS)
    recipe = replace(base.with_head_fit(recipe), usual_epochs=max(recipe.usual_epochs, epochs))
    can_spare = rows >= max(_ROWS_TO_SPARE, _ROWS_PER_LABEL_TO_SPARE * labels)
    is_asked_for = any(given.get(name, False) is not False for name in _ABOUT_VALIDATION)
    is_needed = recipe.schedule == "plateau" or recipe.threshold == "auto" or code.metrics
    if can_spare or is_asked_for or is_needed:
        return recipe
    return replace(recipe, valid_size=0)


def _ignore(warning: str) -> None:
    """The head is chosen again once the rows are split, and warns then."""
