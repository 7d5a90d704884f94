"""Where a run stands. A checkpoint holds this, the weights and the optimizer state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from snugfit.config.recipe import Recipe
from snugfit.training.schedule import PLATEAU_VALIDATIONS


@dataclass
class Progress:
    step: int = 0
    """Updates done."""
    seconds: float = 0.0
    recoveries: int = 0
    loss_scale: float = 1.0
    steps_at_scale: int = 0
    validated_step: int = 0
    best_step: int | None = None
    best_scores: dict[str, float | None] = field(default_factory=dict)
    best_review: dict[str, Any] = field(default_factory=dict)
    best_outputs: list[float] = field(default_factory=list)
    """A sketch of what the best weights give, for the check of the saved folder."""
    temperature: float | None = None
    """With `--calibrate`, the best weights' temperature. `best_scores` are without it."""
    calibrated_scores: dict[str, float | None] | None = None
    keeps_best: bool = True
    """If not, every validation replaces the one before as the best."""
    scores_before: dict[str, float | None] | None = None
    """None if the model could not do the task before training, and empty until it is scored."""
    score_to_beat: float | None = None
    stale_validations: int = 0
    halvings: int = 0
    ended_by_callback: bool = False
    log_bytes: int = 0
    """The length of metrics.jsonl at this point."""

    def record(
        self,
        scores: dict[str, float | None],
        review: dict[str, Any],
        recipe: Recipe,
        error_metrics: Sequence[str],
    ) -> bool:
        """Take in a validation, and say whether its weights are the best so far."""
        self.validated_step = self.step
        sign = -1 if recipe.metric in error_metrics else 1
        rank = _rank(scores, recipe.metric, sign)
        if self.score_to_beat is None or rank[0] > self.score_to_beat + recipe.min_delta:
            self.score_to_beat, self.stale_validations = rank[0], 0
        else:
            self.stale_validations += 1
            self.halvings += self.stale_validations % PLATEAU_VALIDATIONS == 0
        # A tie goes to the later weights, which have learnt more than these rows can show.
        to_beat = self.keeps_best and self.best_step is not None
        best = not to_beat or rank >= _rank(self.best_scores, recipe.metric, sign)
        if best:
            self.best_step, self.best_scores, self.best_review = self.step, scores, review
            self.best_outputs = []
        return best

    def forget_validations(self) -> None:
        """For rows that are now read differently, whose scores cannot be compared with those."""
        self.validated_step, self.stale_validations, self.score_to_beat = 0, 0, None
        self.best_step, self.best_scores, self.best_review, self.best_outputs = None, {}, {}, []
        self.temperature = self.calibrated_scores = None

    def is_over(self, recipe: Recipe, steps: int) -> bool:
        """Whether no step is left to take."""
        return self.step >= steps or self.ended_by_callback or self._out_of_patience(recipe)

    def _out_of_patience(self, recipe: Recipe) -> bool:
        faded = recipe.schedule == "plateau" and recipe.lr * 0.5**self.halvings < recipe.least_lr
        return faded or self.stale_validations >= (recipe.patience or math.inf)


def _rank(scores: dict[str, float | None], metric: str, sign: int) -> tuple[float, float]:
    """Higher is better. The loss breaks ties, and stands in for a score that is undefined."""
    fit, score = -(scores["loss"] or 0.0), scores.get(metric)
    if score is None or metric == "loss":
        return fit, fit
    return sign * score, fit
