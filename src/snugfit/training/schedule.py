"""The learning rate and the first beta at each step."""

import math

from snugfit.recipe import Recipe, fraction_or_count

PLATEAU_VALIDATIONS = 3
"""The plateau schedule halves the rate after this many without a better score."""


def _in_stage(recipe: Recipe, step: int, steps: int) -> tuple[float, int, int, int]:
    """Each stage has a schedule of its own: its peak rate, the step in it, warm-up and steps."""
    peak = recipe.lr
    if recipe.stages and (every := fraction_or_count(recipe.unfreeze_every, steps)):
        stage = min(step // every, len(recipe.stages) - 1)
        peak, step = peak * recipe.stages[stage], step - stage * every
        left = steps - stage * every
        steps = left if stage == len(recipe.stages) - 1 else min(every, left)
    warmup = fraction_or_count(recipe.warmup, steps)
    return peak, step, min(warmup, steps - 1) if recipe.warmup < 1 else warmup, steps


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
