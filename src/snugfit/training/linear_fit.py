"""A linear model with an L2 penalty, for any loss. Cross-validation chooses the penalty."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit.tasks.loss import Loss

HISTORY = 10
"""How many steps L-BFGS remembers."""
# As scikit-learn's C for vectors of length 1: the penalty is divided by this.
_STRENGTHS = 10.0 ** np.arange(-1.0, 3.5)
_FOLDS, _ENOUGH_HELD_ROWS = 4, 500
# The most iterations, and the least gain of one as a share of a row's loss.
_ROUGHLY, _CLOSELY = (40, 1e-3), (200, 1e-6)


class Part(NamedTuple):
    """Some rows, whose outputs are computed together."""

    rows: slice
    targets: Any


def deviations_of(vectors: torch.Tensor) -> torch.Tensor:
    """Of each column. They are raised a little, so that a nearly constant one stays small."""
    variances = vectors.var(0, correction=0)
    return (variances + 0.1 * variances.median() + 1e-10).sqrt()


class LinearFit:
    def __init__(
        self,
        vectors: torch.Tensor,
        parts: Sequence[Part],
        loss: Loss,
        outputs: int,
        *,
        has_bias: bool,
        before_pass: Callable[[], None] = lambda: None,
    ) -> None:
        """It standardises `vectors` in place. `before_pass` may raise, to abandon the fit."""
        self._scales = 1 / (deviations_of(vectors) * vectors.shape[1] ** 0.5)
        self._centre = vectors.mean(0) * has_bias
        self._vectors = vectors.sub_(self._centre).mul_(self._scales)
        self._parts, self._loss, self._before_pass = parts, loss, before_pass
        self._outputs, self._has_bias, self._row_loss = outputs, has_bias, 1.0

    def solve(
        self, weights: torch.Tensor, strength: float | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight and the bias for the vectors as they were given. Each row has a weight.

        Neighbouring rows go to different folds, so rows should be sorted by label.
        """
        # The last column is the bias, which is fitted alone first.
        solution = torch.zeros(self._outputs, self._vectors.shape[1] + 1)
        self._measure_loss(solution, weights)
        self._minimise(solution, weights, 0, *_CLOSELY)
        self._measure_loss(solution, weights)
        strength = strength or self._best_strength(solution, weights)
        self._minimise(solution, weights, strength, *_CLOSELY)
        weight = solution[:, :-1] * self._scales
        return weight, solution[:, -1] - weight @ self._centre

    def _measure_loss(self, solution: torch.Tensor, weights: torch.Tensor) -> None:
        """Scores may be in any unit, and the tolerances must not depend on it."""
        self._row_loss = self._summed_loss(solution, weights) / len(weights) or 1.0

    def _best_strength(self, start: torch.Tensor, weights: torch.Tensor) -> float:
        folds = torch.arange(len(weights)) % _FOLDS
        count = min(_FOLDS, -(-_ENOUGH_HELD_ROWS * _FOLDS // len(weights)))
        solutions, losses = [start.clone() for _ in range(count)], []
        for strength in _STRENGTHS.tolist():
            loss = 0.0
            for fold, solution in enumerate(solutions):
                self._minimise(solution, weights * (folds != fold), strength, *_ROUGHLY)
                loss += self._summed_loss(solution, weights * (folds == fold))
            losses.append(loss / self._row_loss)
            if len(losses) > 2 and losses[-1] > losses[-2]:
                break
        # The lowest point of a parabola through the best three. The best alone would jump tenfold
        # when rounding, which the budget decides, tips a tie.
        middle = int(np.clip(np.argmin(losses), 1, len(losses) - 2))
        before, at, after = losses[middle - 1 : middle + 2]
        shift = (before - after) / max(2 * (before - 2 * at + after), 1e-12)
        return float(_STRENGTHS[middle] * 10 ** np.clip(shift, -1, 1))

    def _summed_loss(self, solution: torch.Tensor, weights: torch.Tensor) -> float:
        """If `solution` requires a gradient, this adds to it."""
        self._before_pass()
        total = 0.0
        for rows, targets in self._parts:
            outputs = self._vectors[rows] @ solution[:, :-1].T + solution[:, -1] * self._has_bias
            loss = self._loss.terms(outputs, targets).double() @ weights[rows].double()
            if loss.requires_grad:
                loss.backward()
            total += loss.item()
        return total

    def _minimise(
        self,
        solution: torch.Tensor,
        weights: torch.Tensor,
        strength: float,
        iterations: int,
        tolerance: float,
    ) -> None:
        """In place. With a strength of 0, only the bias changes."""
        # L-BFGS compares the loss, its gradient and the step with one tolerance.
        unit = self._row_loss**0.5
        variable = (solution / unit).requires_grad_()
        optimizer = torch.optim.LBFGS(
            [variable],
            max_iter=iterations,
            tolerance_change=tolerance,
            history_size=HISTORY,
            line_search_fn="strong_wolfe",
        )

        def objective() -> float:
            tried = (variable.detach() * unit).requires_grad_()
            loss = self._summed_loss(tried, weights)
            assert tried.grad is not None
            if strength:
                loss += tried[:, :-1].detach().double().square().sum().item() / (2 * strength)
                tried.grad[:, :-1] += tried[:, :-1].detach() / strength
            else:
                tried.grad[:, :-1] = 0
            variable.grad = tried.grad / unit
            return loss / self._row_loss

        optimizer.step(objective)
        solution.copy_(variable.detach() * unit)
