"""Everything that decides a run's result, apart from its data and its starting weights."""

import math
from dataclasses import dataclass

from snugfit.options import Long, Schedule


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

    @property
    def couples_decay(self) -> bool:
        """Whether decay passes through a moment, which even an unused weight then needs."""
        return self.optimizer == "sgd" and self.momentum > 0 and self.weight_decay > 0

    def steps_an_epoch(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def steps(self, rows: int) -> int:
        if self.max_steps and not self.epochs:
            return self.max_steps
        steps = math.ceil((self.epochs or 3) * self.steps_an_epoch(rows))
        return min(steps, self.max_steps or steps)


def fraction_or_count(value: float, total: int) -> int:
    # Rounding first keeps 0.07 × 100 from becoming 8.
    return math.ceil(round(value * total, 6)) if value < 1 else int(value)
