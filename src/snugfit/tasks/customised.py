"""A task with the user's own loss or metrics."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit.config.user_code import UserCode
from snugfit.data.batch import Batch
from snugfit.errors import InputError, listing
from snugfit.tasks.loss import Loss
from snugfit.tasks.scoring_memory import ScoringMemory
from snugfit.tasks.task import LabelCounts, Scorer, Task

if TYPE_CHECKING:
    from torch import Tensor

# For each row or word: a prediction and a target, as they are collected and once they are joined.
_PAIR_BYTES = 32


def customised(task: Task, code: UserCode) -> Task:
    """A copy. For metrics, its class is a subclass of the task's, so that all else stays."""
    if code.loss_fn and type(task.loss).user_arguments is Loss.user_arguments:
        raise InputError(
            f"loss_fn does not apply to this model and --task {task.name}. Use "
            "snugfit.Trainer or snugfit.Guard."
        )
    if code.metrics and type(task).metric_arguments is Task.metric_arguments:
        raise InputError(f"metrics does not apply to --task {task.name}.")
    if taken := [
        name for name in code.metrics if name in (*task.metrics, "threshold", "rows", "skipped")
    ]:
        raise InputError(
            f"metrics names {listing(taken)}, which snugfit has already. Choose another."
        )
    task = copy.copy(task)
    if code.loss_fn:
        task.loss = UserLoss(code.loss_fn, task.loss, per_token=task.head.per_token)
    if code.metrics:
        task.__class__ = type(type(task).__name__, (_UserMetrics, type(task)), {"code": code})
    return task


class UserLoss(Loss):
    """It is never replayed, since a graph would freeze any Python number that it uses."""

    needs_whole_logits = True

    def __init__(self, loss_fn: Callable[[Any, Any], Any], usual: Loss, *, per_token: bool) -> None:
        self._loss_fn, self._usual, self._per_token = loss_fn, usual, per_token

    def row_counts(self, batch: Batch) -> np.ndarray:
        return super().row_counts(batch) if self._per_token else np.ones(len(batch.ids))

    def targets(self, batch: Batch) -> Any:
        return self._usual.targets(batch)

    def terms(self, outputs: Any, targets: Any) -> Tensor:
        return self._losses(*self._usual.user_arguments(outputs, targets))

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # A copy, since the function may change it in place.
        losses = self._loss_fn(outputs, targets.clone())
        if getattr(losses, "shape", None) not in (targets.shape, targets.shape[:1]):
            found = list(losses.shape) if hasattr(losses, "shape") else type(losses).__name__
            raise InputError(
                f"loss_fn must return a loss for each target, of shape {list(targets.shape)}, but "
                f'it returned {found}. Give torch\'s losses reduction="none": snugfit takes the '
                "mean over the whole batch."
            )
        return losses.reshape(len(targets), -1).mean(1)

    def refuse_if_it_couples_rows(self, outputs: Any, targets: Any) -> None:
        """Tried on made-up outputs, since the real ones may all be alike before training."""
        import torch

        outputs, targets = self._usual.user_arguments(outputs, targets)
        with torch.no_grad():
            rows = torch.arange(4, device=outputs.device)
            made_up = torch.arange(4 * outputs[0].numel(), device=outputs.device).sin()
            made_up, targets = made_up.view(4, *outputs.shape[1:]), targets[rows % len(targets)]
            if not targets.is_floating_point():
                targets = rows % outputs.shape[1]
            whole, again = (self._losses(made_up, targets) for _ in range(2))
            apart = torch.cat(
                [self._losses(made_up[part], targets[part]) for part in (rows[:1], rows[1:])]
            )
        if torch.equal(whole, again) and not torch.allclose(whole, apart, rtol=1e-4, atol=1e-7):
            raise InputError(
                "loss_fn gives a target another loss when other rows are beside it, so splitting "
                "the batch would change it. Use snugfit.Trainer, or snugfit.Guard with encode=."
            )


class _UserMetrics(Task):
    code: UserCode

    @property
    def available_metrics(self) -> Sequence[str]:
        return [*super().available_metrics, *self.code.metrics]

    def scorer(self) -> Scorer:
        return _UserScorer(self, super().scorer())  # type: ignore[safe-super]

    @property
    def memory(self) -> ScoringMemory:
        usual = super().memory

        def scorer_bytes(lengths: np.ndarray) -> int:
            outputs = int(lengths.sum()) if self.head.per_token else len(lengths)
            width = len(self.labels) if self.several_labels else 1
            return usual.scorer_bytes(lengths) + _PAIR_BYTES * outputs * width

        return replace(usual, scorer_bytes=scorer_bytes)


class _UserScorer(Scorer):
    def __init__(self, task: _UserMetrics, usual: Scorer) -> None:
        self._task, self._usual = task, usual
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        self._usual.add(predictions, batch)
        if len(predictions):
            self._parts.append(self._task.metric_arguments(predictions, batch))

    def scores(self) -> dict[str, float | None]:
        scores = self._usual.scores()
        for name, metric in self._task.code.metrics.items():
            # Joined anew for each, in case one changes its arguments.
            sides = map(np.concatenate, zip(*self._parts, strict=True))
            value = metric(*sides) if self._parts else math.nan
            try:
                scores[name] = float(value) if math.isfinite(value) else None
            except TypeError:
                raise InputError(
                    f"The metric {name!r} must return a number, not {value!r}."
                ) from None
        return scores

    def label_counts(self) -> LabelCounts:
        return self._usual.label_counts()
