"""A new run's recipe: the user's options, over the defaults of the model's family."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from snugfit.config.options import flag
from snugfit.config.recipe import LORA_OPTIONS, USUAL_TARGET_LENGTH, Recipe
from snugfit.config.user_code import UserCode
from snugfit.data.schema import Target
from snugfit.data.store import Store
from snugfit.errors import InputError, did_you_mean, listing
from snugfit.models.spec import BaseModel
from snugfit.tasks.task import Task

_OPTIMIZER_LR = {"lamb": 5e-4, "sgd": 1e-2}
_LORA_LR, _HEAD_ONLY_LR = 3e-4, 1e-3
_FAMILY_OPTIONS = (
    *("lora", *LORA_OPTIONS),
    *("backward", "hidden_size", "layers", "vocabulary_size"),
    *("embeddings", "pool", "pool_capitalised"),
)
# With what each needs, for the error.
_TASK_OPTIONS = {
    "class_weights": "--task classify or tag",
    "label_smoothing": "labels, not scores",
    "calibrate": "--task classify or tag, and a model without a CRF",
    "mask_rate": "--task lm and a masked model",
    **dict.fromkeys(("prefix", "max_target_length", "beams"), "--task seq2seq"),
    **dict.fromkeys(("max_answer_length", "allow_no_answer"), "--task qa"),
    "prompt_name": "--task embed",
    "hard_negatives": "--task embed or rerank",
    "beta": "--task preference",
}


def usual_recipe(given: Mapping[str, Any], model: BaseModel, task: type[Task]) -> Recipe:
    """The defaults that go with the `given` options, such as the learning rate for `--lora`."""
    default = model.default_recipe(task.head)
    if given.get("schedule") == "one-cycle":
        default = replace(default, warmup=0.3)
    if default.schedule == "plateau" and given.get("valid_size") == 0:
        default = replace(default, schedule="linear")
    if rank := default.lora or given.get("lora"):
        default = replace(default, lr=_LORA_LR, lora_alpha=default.lora_alpha or 2.0 * rank)
    elif default.stages and given.get("unfreeze_every") == 0:
        default = replace(default, lr=default.lr / 4)
    elif given.get("freeze") == "all" and default.optimizer == "adamw":
        default = replace(default, lr=max(default.lr, _HEAD_ONLY_LR))
    default = task.default_recipe(default, lora=bool(rank))
    if (optimizer := given.get("optimizer", default.optimizer)) != default.optimizer:
        adam_lr = _HEAD_ONLY_LR if default.optimizer == "sgd" else default.lr
        default = replace(default, lr=_OPTIMIZER_LR.get(optimizer, adam_lr), least_lr=0.0)
    return default


def new_recipe(
    given: Mapping[str, Any],
    model: BaseModel,
    task: type[Task],
    warn: Callable[[str], None],
    *,
    no_merge: bool,
) -> Recipe:
    """`given` holds those of the `RecipeOptions` that the user gave."""
    default = usual_recipe(given, model, task)
    recipe = replace(default, **given)
    named = {name for name, value in {**given, "no_merge": no_merge}.items() if value}
    _refuse_unused_options(named, recipe, model, task)
    model.check_recipe(recipe)
    if not default.lr / 30 <= recipe.lr <= default.lr * 10:
        effect = "often learns nothing" if recipe.lr > default.lr else "learns very slowly"
        warn(
            f"--lr {recipe.lr:g} is far from the {default.lr:g} that is usual for "
            f"{model.family} models. Such a run {effect}."
        )
    return recipe


def refuse_unused_with_rows(
    recipe: Recipe, task: Task, code: UserCode, model: BaseModel, *, has_answers: bool
) -> None:
    """For what cannot be decided until the rows have been read."""
    if recipe.threshold and "threshold" not in task.options:
        raise InputError("--threshold needs rows with several labels.")
    if recipe.folds and task.schema.target is Target.ANSWER and not has_answers:
        raise InputError("--folds needs rows with targets, which plain text has not.")
    if code.loss_fn and (recipe.class_weights or recipe.label_smoothing):
        raise InputError(
            "loss_fn replaces the loss, so put class weights and label smoothing in it."
        )
    if code.loss_fn and task.head.is_lm and model.carries_state:
        raise InputError("loss_fn does not apply to a recurrent language model.")


def with_target_length(recipe: Recipe, stores: list[Store]) -> Recipe:
    """Lower it from the model's limit to the longest target, since the plan makes room for it."""
    longest = USUAL_TARGET_LENGTH
    for store in stores:
        for row in (store.lengths > longest).nonzero()[0].tolist():
            longest = max(longest, int(store.lengths[row] - store.fields(row)["source_length"][0]))
    return replace(recipe, max_target_length=min(longest, recipe.max_target_length or longest))


def with_metric(recipe: Recipe, given: str | None, task: Task) -> Recipe:
    metric = task.available_metrics[0] if given is None else given
    if metric not in task.available_metrics:
        raise InputError(
            f"--metric {metric} is not one of {listing(task.available_metrics)}."
            + did_you_mean(metric, task.available_metrics)
        )
    return replace(recipe, metric=metric)


def _refuse_unused_options(
    given: set[str], recipe: Recipe, model: BaseModel, task: type[Task]
) -> None:
    for name in _FAMILY_OPTIONS:
        if name in given and name not in model.options:
            raise InputError(f"{flag(name)} does not apply to {model.family} models.")
    for name in ("class_weights", "label_smoothing", "max_length"):
        if name in given and model.has_crf:
            raise InputError(f"{flag(name)} does not apply to a CRF, which scores whole sentences.")
    if "weight" in given:
        task.check_takes_weights()
    requirements = {name: (name in task.options, what) for name, what in _TASK_OPTIONS.items()}
    requirements["momentum"] = recipe.optimizer == "sgd", "--optimizer sgd"
    for name in (*LORA_OPTIONS, "no_merge"):
        requirements[name] = bool(recipe.lora), "--lora"
    requirements["fold"] = (recipe.fold or 0) <= (recipe.folds or 0), "--folds of at least as many"
    requirements["pool_capitalised"] = bool(recipe.pool), "--pool"
    for name, (met, what) in requirements.items():
        if name in given and not met:
            raise InputError(f"{flag(name)} needs {what}.")
