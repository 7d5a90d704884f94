"""Fine-tune text models inside a memory budget."""

from typing import TYPE_CHECKING

from snugfit.api import Model, check, evaluate, find_lr, load, plan, train
from snugfit.errors import BudgetError, DiskError, DivergedError, InputError, SnugfitError
from snugfit.results import Findings, Forecast, Prediction, Run, Scores, Sweep

if TYPE_CHECKING:
    from snugfit.integrations.guard import Guard

__all__ = [
    "BudgetError",
    "DiskError",
    "DivergedError",
    "Findings",
    "Forecast",
    "Guard",
    "InputError",
    "Model",
    "Prediction",
    "Run",
    "Scores",
    "SnugfitError",
    "Sweep",
    "check",
    "evaluate",
    "find_lr",
    "load",
    "plan",
    "train",
]


def __getattr__(name: str) -> object:
    # Guard imports torch, which `import snugfit` and `--help` do without.
    if name == "Guard":
        from snugfit.integrations.guard import Guard

        return Guard
    raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
