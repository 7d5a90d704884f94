"""What the recipe prescribes at each step: the learning rate, the betas and which layers train."""

import math
from collections.abc import Iterable

from snugfit.config.recipe import Recipe, fraction_or_count
from snugfit.engine.optimizer import LayerStep
from snugfit.engine.slices import TrainedWeight
from snugfit.engine.update_rules import UpdateRule

PLATEAU_VALIDATIONS = 3
"""The plateau schedule halves the rate after this many without a better score."""


def _in_stage(recipe: Recipe, step: int, steps: int) -> tuple[float, int, int, int]:
    """Each stage of gradual unfreezing has its own schedule.

    Returns the stage's peak rate, the step within it, and its numbers of warm-up and total steps.
    """
    peak = recipe.lr
    if recipe.stages and (every := fraction_or_count(recipe.unfreeze_every, steps)):
        stage = min(step // every, len(recipe.stages) - 1)
        peak, step = peak * recipe.stages[stage], step - stage * every
        left = steps - stage * every
        steps = left if stage == len(recipe.stages) - 1 else min(every, left)
    warmup = fraction_or_count(recipe.warmup, steps)
    return peak, step, min(warmup, steps - 1) if recipe.warmup < 1 else warmup, steps


def unfreezing_steps(
    recipe: Recipe, steps: int, weights: Iterable[TrainedWeight]
) -> dict[int, int]:
    """For each depth, the first step at which its weights train."""
    every = fraction_or_count(recipe.unfreeze_every, steps)
    depths = sorted({weight.depth for weight in weights})
    last_stage = len(recipe.stages or depths) - 1
    return {depth: min(stage, last_stage) * every for stage, depth in enumerate(depths)}


def layer_steps(
    recipe: Recipe, step: int, lr: float, first_steps: dict[int, int]
) -> dict[int, LayerStep]:
    return {
        depth: LayerStep(lr * recipe.layer_decay**depth, step - first)
        for depth, first in first_steps.items()
        if step >= first
    }


def update_rule(recipe: Recipe, step: int = 0, steps: int = 0) -> UpdateRule:
    betas = first_beta(recipe, step, steps), recipe.betas[1]
    return UpdateRule(recipe.optimizer, betas, recipe.eps, recipe.momentum, recipe.weight_decay)


def first_beta(recipe: Recipe, step: int, steps: int) -> float:
    high, low = recipe.betas[0], recipe.betas[0] * (1 - recipe.beta_dip)
    if recipe.schedule != "one-cycle" or not recipe.beta_dip or step >= steps:
        return high
    _, step, warmup, steps = _in_stage(recipe, step, steps)
    if step < warmup:
        return _cosine(high, low, step / warmup)
    return _cosine(low, high, (step - warmup) / (steps - warmup))


def learning_rate(recipe: Recipe, step: int, steps: int, halvings: int = 0) -> float:
    """`step` counts from 0. Warm-up, linear and cosine agree with those of transformers."""
    peak, step, warmup, steps = _in_stage(recipe, step, steps)
    if step < warmup:
        if recipe.schedule == "one-cycle":
            return _cosine(peak / 25, peak, step / warmup)
        return peak * step / warmup
    done = (step - warmup) / (steps - warmup)
    match recipe.schedule:
        case "linear":
            return peak * (1 - done)
        case "cosine":
            return _cosine(peak, 0, done)
        case "one-cycle":
            return _cosine(peak, peak / 1e5, done)
        case "plateau":
            return peak / 2**halvings
        case "constant":
            return peak


def _cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2
