"""Everything that decides a run's result, apart from its data and its starting weights."""

import math
from dataclasses import dataclass

from snugfit.options import Long, Pooling, Schedule


@dataclass(frozen=True, kw_only=True)
class Recipe:
    batch_size: int = 32
    epochs: float | None = None
    max_steps: int | None = None
    lr: float = 3e-5
    schedule: Schedule = "linear"
    warmup: float = 0.1
    weight_decay: float = 0.01
    clip: float = 1.0
    dropout: float | None = None
    optimizer: str = "adamw"
    momentum: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-6
    class_weights: str | None = None
    label_smoothing: float = 0.0
    mask_rate: float = 0.15
    layer_decay: float = 1.0
    freeze: str | None = None
    unfreeze_every: float = 0.0
    lora: int | None = None
    lora_alpha: float | None = None
    seed: int = 0
    max_length: int = 512
    long: Long | None = None
    valid_size: float | None = None
    valid_every: int | None = None
    metric: str = "loss"
    patience: int | None = None
    min_delta: float = 0.0
    backward: bool = False
    hidden_size: int | None = None
    layers: int | None = None
    vocabulary_size: int | None = None
    embeddings: tuple[str, ...] = ()
    pool: Pooling | None = None
    pool_capitalised: bool = False
    # These come only from a family's recipe.
    usual_epochs: float = 3
    stages: tuple[float, ...] = ()
    """Gradual unfreezing's stages, as multiples of `lr`. The last trains every layer."""
    beta_dip: float = 0.0
    """The share by which one-cycle lowers the first beta while the rate is at its peak."""
    least_lr: float = 0.0
    """A plateau schedule ends the run below this."""

    @property
    def couples_decay(self) -> bool:
        """Whether decay passes through a moment, which even an unused weight then needs."""
        return self.optimizer == "sgd" and self.momentum > 0 and self.weight_decay > 0

    def steps_an_epoch(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def steps(self, rows: int) -> int:
        if self.max_steps and not self.epochs:
            return self.max_steps
        steps = math.ceil((self.epochs or self.usual_epochs) * self.steps_an_epoch(rows))
        return min(steps, self.max_steps or steps)


def fraction_or_count(value: float, total: int) -> int:
    # Rounding first keeps 0.07 × 100 from becoming 8.
    return math.ceil(round(value * total, 6)) if value < 1 else int(value)
