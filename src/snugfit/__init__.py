"""Fine-tune text models inside a memory budget."""

from snugfit.api import Model, evaluate, load, plan, train
from snugfit.errors import BudgetError, DiskError, DivergedError, InputError, SnugfitError
from snugfit.results import Forecast, Prediction, Run, Scores

__all__ = [
    "BudgetError",
    "DiskError",
    "DivergedError",
    "Forecast",
    "InputError",
    "Model",
    "Prediction",
    "Run",
    "Scores",
    "SnugfitError",
    "evaluate",
    "load",
    "plan",
    "train",
]
