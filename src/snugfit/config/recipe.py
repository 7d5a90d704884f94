"""Everything that decides a run's result, apart from its data and its starting weights."""

import math
from dataclasses import dataclass
from fractions import Fraction

from snugfit.config.options import RecipeOptions

LORA_OPTIONS = ("lora_alpha", "lora_dropout", "lora_modules", "dora", "rslora", "quantize")
"""Those that need --lora."""
USUAL_TARGET_LENGTH = 256
"""The most tokens that an encoder-decoder writes, unless its settings or its targets differ."""


@dataclass(frozen=True, kw_only=True)
class Recipe(RecipeOptions):
    """The recipe's options with every default filled in, and what only a model's family sets."""

    max_length: int = 512
    seed: int = 0
    usual_epochs: float = 3
    stages: tuple[float, ...] = ()
    """The peak rate of each stage of gradual unfreezing, as a multiple of `lr`."""
    beta_dip: float = 0.0
    """The fraction by which one-cycle lowers Adam's first beta while the rate is at its peak."""
    least_lr: float = 0.0
    """A plateau schedule ends the run when the rate falls below this."""
    mean_pooling: bool = False
    """With `fit_head`: the head reads the mean of a row's tokens, and not the family's token."""
    keeps_hidden_layer: bool = False
    """With `fit_head`: the model is a classifier of other labels, so only its last layer is new."""
    positive_weight: float | None = None
    """With several labels a row: how many times a label that a row has counts in the loss."""

    @property
    def couples_decay(self) -> bool:
        """Whether decay passes through SGD's momentum, so that even unused weights need state."""
        return self.optimizer == "sgd" and self.momentum > 0 and self.weight_decay > 0

    def steps_per_epoch(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def steps_between_validations(self, rows: int) -> int:
        """A fold is scored once, since the best of several scores would flatter the recipe."""
        once = self.folds and not self.patience and self.schedule != "plateau"
        return self.valid_every or (self.steps(rows) if once else self.steps_per_epoch(rows))

    def steps(self, rows: int) -> int:
        if self.max_steps and not self.epochs:
            return self.max_steps
        steps = math.ceil((self.epochs or self.usual_epochs) * self.steps_per_epoch(rows))
        return min(steps, self.max_steps or steps)


def shares_of(mix: str | None) -> list[Fraction]:
    """Those of `--mix`, scaled to add up to 1."""
    shares = [Fraction(share) for share in mix.split(",")] if mix else []
    return [share / sum(shares) for share in shares]


def fraction_or_count(value: float, total: int) -> int:
    # Rounding first keeps 0.07 × 100 from becoming 8.
    return math.ceil(round(value * total, 6)) if value < 1 else int(value)
