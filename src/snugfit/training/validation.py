"""Scoring the validation rows, and fitting a threshold or a temperature to them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.batch import Batch
from snugfit.data.splits import Split
from snugfit.data.spool import Spool
from snugfit.errors import DivergedError
from snugfit.tasks.confidence import fit_temperature
from snugfit.tasks.review import Review
from snugfit.tasks.task import Task
from snugfit.training.calibration import giving_logits, predictions_at
from snugfit.training.learner import Learner

Predicted = Iterable[tuple[np.ndarray, Batch]]


class Scored(NamedTuple):
    scores: dict[str, float | None]
    review: dict[str, Any]


class Validation:
    """One pass of the model over the rows. With `--calibrate`, their logits wait on disk."""

    def __init__(self, learner: Learner, valid: Split, step: int) -> None:
        self._task = task = learner.job.task
        calibrates = learner.job.recipe.calibrate
        predicting = giving_logits(task) if calibrates else task

        def predict(batch: Batch) -> tuple[np.ndarray, Batch]:
            try:
                return learner.predict(batch, predicting), learner.with_generated(batch)
            except FloatingPointError:
                raise DivergedError("validation loss", step) from None

        predicted = map(predict, valid.in_order(task.memory.rows_at_once))
        self._logits: Predicted = Spool(predicted) if calibrates else ()
        self.scores, self.review = self._at(1.0) if calibrates else _scored(task, predicted)
        if search := learner.job.search:
            found = search.scores(lambda batch: predict(batch)[0])
            self.scores = found | {"loss": self.scores["loss"]}

    def calibrated(self) -> tuple[float, Scored]:
        """The best temperature, and the scores with it."""
        temperature = fit_temperature(Spool(self._task.choices(*part) for part in self._logits))
        return temperature, self._at(temperature)

    def _at(self, temperature: float) -> Scored:
        task, parts = self._task, self._logits
        return _scored(task, ((predictions_at(temperature, task, *p), p[1]) for p in parts))


def _scored(task: Task, predicted: Predicted) -> Scored:
    if task.fits_to_validation:
        task = task.fitted(predicted := Spool(predicted))
    scorer, review = task.scorer(), Review()
    for predictions, batch in predicted:
        scorer.add(predictions, batch)
        review.add(task.outcomes(predictions, batch), len(batch.ids))
    return Scored(scorer.scores(), review.summary())
