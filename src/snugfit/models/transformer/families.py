"""What is known about each `model_type`: its usual recipe and its packed forward."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from snugfit.models.transformer import bert, modernbert
from snugfit.models.transformer.packing import Packed
from snugfit.recipe import Recipe


@dataclass(frozen=True)
class Family:
    recipe: Recipe = field(default_factory=Recipe)
    packed_forward: Callable[[Any, Packed], torch.Tensor] | None = None


_ROBERTA = Recipe(lr=3e-5, warmup=0.06, weight_decay=0.1, betas=(0.9, 0.98))
_XLM_ROBERTA = Recipe(lr=2e-5, warmup=0.06, weight_decay=0.1, betas=(0.9, 0.98))
_FAMILIES = {
    "bert": Family(Recipe(lr=5e-5), bert.classify),
    "distilbert": Family(Recipe(lr=5e-5), bert.classify),
    "electra": Family(Recipe(lr=5e-5, weight_decay=0.0), bert.classify),
    "roberta": Family(_ROBERTA, bert.classify),
    "camembert": Family(_ROBERTA, bert.classify),
    "xlm-roberta": Family(_XLM_ROBERTA, bert.classify),
    "modernbert": Family(
        Recipe(lr=5e-5, warmup=0.06, weight_decay=1e-5, betas=(0.9, 0.98)), modernbert.classify
    ),
}


def family_of(model_type: str) -> Family:
    return _FAMILIES.get(model_type, Family())
