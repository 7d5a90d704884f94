"""Settling a recipe from the options and from what is usual for the model."""

from dataclasses import replace

from snugfit.errors import InputError, did_you_mean, listing
from snugfit.events import Listener, Notice
from snugfit.models.network import TASK_OF_KIND
from snugfit.models.source import Source
from snugfit.options import TrainOptions, flag
from snugfit.recipe import Recipe
from snugfit.tasks.task import Task

# A model that reads 100,000 tokens would make a whole corpus into a few rows.
_USUAL_BLOCK = 1024
_USUAL_RATES = {"lamb": 5e-4, "sgd": 1e-2}
_LORA_RATE, _HEAD_RATE = 3e-4, 1e-3
_OF_SOME_FAMILIES = (
    *("lora", "lora_alpha", "backward", "hidden_size", "layers", "vocabulary_size"),
    *("embeddings", "pool", "pool_capitalised"),
)


def settle_max_length(asked: int | None, model: Source, *, blocks: bool = False) -> int:
    limit, usual = model.length_limit(), model.usual_recipe.max_length
    if asked and limit and asked > limit:
        raise InputError(f"--max-length {asked} is more than the {limit} that {model.name} takes.")
    return asked or (min(usual, _USUAL_BLOCK) if blocks else usual)


def settle_recipe(
    options: TrainOptions, model: Source, max_length: int, listener: Listener
) -> Recipe:
    _refuse_idle_options(options, model)
    usual = model.usual_recipe
    if options.schedule == "one-cycle":
        usual = replace(usual, warmup=0.3)
    if usual.schedule == "plateau" and options.valid_size == 0:
        usual = replace(usual, schedule="linear")
    if options.lora:
        usual = replace(usual, lr=_LORA_RATE, lora_alpha=2.0 * options.lora)
    elif usual.stages and options.unfreeze_every == 0:
        usual = replace(usual, lr=usual.lr / 4)
    elif options.freeze == "all" and usual.optimizer == "adamw" and usual.lr < _HEAD_RATE:
        usual = replace(usual, lr=_HEAD_RATE)
    if options.optimizer not in (None, usual.optimizer):
        adam = _HEAD_RATE if usual.optimizer == "sgd" else usual.lr
        usual = replace(usual, lr=_USUAL_RATES.get(str(options.optimizer), adam), least_lr=0.0)
    recipe = replace(replace(usual, **options.given(Recipe)), max_length=max_length)
    if not usual.lr / 30 <= recipe.lr <= usual.lr * 10:
        effect = "often learns nothing" if recipe.lr > usual.lr else "learns very slowly"
        listener(
            Notice(
                f"--lr {recipe.lr:g} is far from the {usual.lr:g} that is usual for "
                f"{model.family} models. Such a run {effect}."
            )
        )
    return recipe


def settle_metric(recipe: Recipe, options: TrainOptions, task: Task) -> Recipe:
    metric = options.metric or task.metrics[0]
    if metric not in task.metrics:
        raise InputError(
            f"--metric {metric} is not one of {listing(task.metrics)}."
            + did_you_mean(metric, task.metrics)
        )
    return replace(recipe, metric=metric)


def _refuse_idle_options(options: TrainOptions, model: Source) -> None:
    for name in _OF_SOME_FAMILIES:
        if getattr(options, name) and name not in model.own_options:
            raise InputError(f"{flag(name)} does not apply to {model.family} models.")
    for name in ("class_weights", "label_smoothing", "max_length"):
        if getattr(options, name) and model.has_crf:
            raise InputError(f"{flag(name)} does not apply to a CRF, which scores whole sentences.")
    task = TASK_OF_KIND[model.kind]
    needs = {
        "class_weights": (task in ("classify", "tag"), "--task classify or tag"),
        "label_smoothing": (task != "regress", "labels, not scores"),
        "mask_rate": (model.kind == "masked", "--task lm and a masked model"),
        "momentum": (
            (options.optimizer or model.usual_recipe.optimizer) == "sgd",
            "--optimizer sgd",
        ),
        "lora_alpha": (bool(options.lora), "--lora"),
        "pool_capitalised": (bool(options.pool), "--pool"),
    }
    for name, (met, what) in needs.items():
        if getattr(options, name) and not met:
            raise InputError(f"{flag(name)} needs {what}.")
