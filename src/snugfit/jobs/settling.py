"""Settling a recipe from the options and from what is usual for the model."""

from dataclasses import replace
from typing import Any

from snugfit.errors import InputError, did_you_mean, listing
from snugfit.events import Listener, Notice
from snugfit.models.network import TASK_OF_KIND
from snugfit.models.transformer.pretrained import Pretrained
from snugfit.options import TrainOptions, flag
from snugfit.recipe import Recipe
from snugfit.tasks.task import Task

# A model that reads 100,000 tokens would make a whole corpus into a few rows.
_USUAL_BLOCK = 1024
_USUAL_RATES = {"lamb": 5e-4, "sgd": 1e-2}
_LORA_RATE, _HEAD_RATE = 3e-4, 1e-3


def settle_max_length(
    asked: int | None, model: Pretrained, tokenizer: Any, *, blocks: bool = False
) -> int:
    limit = model.length_limit(tokenizer)
    if asked and limit and asked > limit:
        raise InputError(f"--max-length {asked} is more than the {limit} that {model.name} takes.")
    usual = limit or Recipe.max_length
    return asked or (min(usual, _USUAL_BLOCK) if blocks else usual)


def settle_recipe(
    options: TrainOptions, model: Pretrained, max_length: int, listener: Listener
) -> Recipe:
    _refuse_idle_options(options, model)
    usual = model.usual_recipe
    if options.schedule == "one-cycle":
        usual = replace(usual, warmup=0.3)
    if options.lora:
        usual = replace(usual, lr=_LORA_RATE, lora_alpha=2.0 * options.lora)
    elif options.freeze == "all":
        usual = replace(usual, lr=_HEAD_RATE)
    if options.optimizer not in (None, usual.optimizer):
        usual = replace(usual, lr=_USUAL_RATES.get(str(options.optimizer), usual.lr))
    recipe = replace(replace(usual, **options.given(Recipe)), max_length=max_length)
    if not usual.lr / 30 <= recipe.lr <= usual.lr * 10:
        effect = "often learns nothing" if recipe.lr > usual.lr else "learns very slowly"
        listener(
            Notice(
                f"--lr {recipe.lr:g} is far from the {usual.lr:g} that is usual for "
                f"{model.config.model_type} models. Such a run {effect}."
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


def _refuse_idle_options(options: TrainOptions, model: Pretrained) -> None:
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
    }
    for name, (met, what) in needs.items():
        if getattr(options, name) and not met:
            raise InputError(f"{flag(name)} needs {what}.")
