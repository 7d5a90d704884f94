"""The learning rate at each step."""

import math

from snugfit.recipe import Recipe, fraction_or_count

PLATEAU_VALIDATIONS = 3
"""The plateau schedule halves the rate after this many without a better score."""


def learning_rate(recipe: Recipe, step: int, steps: int, halvings: int = 0) -> float:
    """`step` counts from 0. Warm-up, linear and cosine agree with those of transformers."""
    warmup = fraction_or_count(recipe.warmup, steps)
    if recipe.warmup < 1:
        warmup = min(warmup, steps - 1)
    if step < warmup:
        if recipe.schedule == "one-cycle":
            return _cosine(recipe.lr / 25, recipe.lr, step / warmup)
        return recipe.lr * step / warmup
    done = (step - warmup) / (steps - warmup)
    match recipe.schedule:
        case "linear":
            return recipe.lr * (1 - done)
        case "cosine":
            return _cosine(recipe.lr, 0, done)
        case "one-cycle":
            return _cosine(recipe.lr, recipe.lr / 1e5, done)
        case "plateau":
            return recipe.lr / 2**halvings
        case "constant":
            return recipe.lr


def _cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2
