"""Fine-tune text models inside a memory budget."""

import importlib
from typing import TYPE_CHECKING

from snugfit.api import Model, check, compare, evaluate, export, find_lr, load, plan, train
from snugfit.errors import (
    BudgetError,
    DiskError,
    DivergedError,
    InputError,
    LostProcessError,
    SnugfitError,
)
from snugfit.records.events import Notice, Reading, Started, Stepped, Validated
from snugfit.records.results import Export, Findings, Forecast, Prediction, Run, Scores, Sweep
from snugfit.reporting.comparison import Comparison
from snugfit.reporting.frames import Predictions

if TYPE_CHECKING:
    from snugfit.integrations.guard import Guard
    from snugfit.integrations.trainer import Trainer, TrainerMixin

__all__ = [
    "BudgetError",
    "Comparison",
    "DiskError",
    "DivergedError",
    "Export",
    "Findings",
    "Forecast",
    "Guard",
    "InputError",
    "LostProcessError",
    "Model",
    "Notice",
    "Prediction",
    "Predictions",
    "Reading",
    "Run",
    "Scores",
    "SnugfitError",
    "Started",
    "Stepped",
    "Sweep",
    "Trainer",
    "TrainerMixin",
    "Validated",
    "check",
    "compare",
    "evaluate",
    "export",
    "find_lr",
    "load",
    "plan",
    "train",
]


def __getattr__(name: str) -> object:
    # These import torch, which `import snugfit` and `--help` do without.
    modules = {"Guard": "guard", "Trainer": "trainer", "TrainerMixin": "trainer"}
    if name in modules:
        return getattr(importlib.import_module(f"snugfit.integrations.{modules[name]}"), name)
    raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
