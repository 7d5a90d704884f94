"""Tasks that learn from a teacher. `extras["teacher"]` holds its outputs for each row."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugfit.data.batch import Batch, Rows
from snugfit.data.row import Row
from snugfit.data.splits import Split
from snugfit.tasks.crossentropy import CrossEntropy, OneLogitCrossEntropy, log_probabilities
from snugfit.tasks.review import Outcomes
from snugfit.tasks.task import Scorer, Task

if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

    from torch import Tensor

    from snugfit.models.spec import BaseModel

LABEL_SHARE = 0.5
"""Of the target of a row that has a label. The rest is the teacher's, so the label still leads."""


class Student(Task):
    """Mixed into a task, whose targets then come from the teacher."""

    agreement: ClassVar[str]
    """The task's score that becomes `agreement`, with the teacher's answers in place of labels."""
    validates_on_labels: bool

    @staticmethod
    def outputs_of(row: Row) -> int:
        return 1

    @staticmethod
    def has_label(row: Row, roles: Collection[str]) -> bool:
        return bool(row.names) or row.value is not None

    @staticmethod
    def width(teacher: BaseModel) -> int:
        """How many numbers the teacher gives for each output."""
        return 1

    @classmethod
    def as_teacher(cls, task: Task) -> Task:
        """The teacher's task, such that its `predict` gives the numbers to keep."""
        return task

    def learn_from(self, teacher: BaseModel) -> None:
        """Adapt a new copy of the task."""

    def soft_target(self, outputs: np.ndarray, label: np.ndarray) -> np.ndarray:
        """A row's target in training. `label` is empty if the row has none."""
        answer = self.answer(outputs)
        return (1 - LABEL_SHARE) * answer + LABEL_SHARE * label if len(label) else answer

    def answer(self, outputs: np.ndarray) -> np.ndarray:
        """The teacher's answer for a row, in the form that a label has."""
        return outputs[:, 0]

    def with_answers(self, batch: Batch) -> Batch:
        return replace(batch, targets=list(map(self.answer, batch.extras["teacher"])))

    def with_targets(self, batch: Batch, step: int | None) -> Batch:
        if step is not None:
            targets = map(self.soft_target, batch.extras["teacher"], batch.targets)
            batch = replace(batch, targets=list(targets))
        elif not (self.validates_on_labels and all(map(len, batch.targets))):
            batch = self.with_answers(batch)
        return super().with_targets(batch, step)

    @property
    def available_metrics(self) -> Sequence[str]:
        return super().available_metrics if self.validates_on_labels else ("agreement", "loss")

    def scorer(self) -> Scorer:
        usual = super().scorer()  # type: ignore[safe-super]
        return usual if self.validates_on_labels else _Agreement(self, usual)

    def baseline(self, split: Split) -> dict[str, float | None]:
        is_labelled = all(all(map(len, batch.targets)) for batch in split.in_order())
        return super().baseline(split) if is_labelled else {}

    def outcomes(self, predictions: np.ndarray, batch: Batch) -> Outcomes | None:
        """Where the student differs from the teacher, either may be the one that is wrong."""
        return super().outcomes(predictions, batch) if self.validates_on_labels else None


class _Agreement(Scorer):
    def __init__(self, task: Student, usual: Scorer) -> None:
        self._task, self._usual = task, usual

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        self._usual.add(predictions, self._task.with_answers(batch))

    def scores(self) -> dict[str, float | None]:
        scores = self._usual.scores()
        return {"loss": scores["loss"], "agreement": scores[self._task.agreement]}


class _SoftCrossEntropy(CrossEntropy):
    """Each target is a probability for every label, which torch's cross-entropy takes as it is."""

    def targets(self, batch: Batch) -> tuple[np.ndarray, None]:
        return np.concatenate(batch.targets, dtype=np.float32), None


class _OneLogitSoftCrossEntropy(_SoftCrossEntropy, OneLogitCrossEntropy):
    pass


class ClassStudent(Student):
    name, agreement = "classify", "accuracy"
    _columns: list[int]
    """Each label's number in the teacher's head."""

    @staticmethod
    def width(teacher: BaseModel) -> int:
        assert teacher.saved_head
        return len(teacher.saved_head.labels)

    def learn_from(self, teacher: BaseModel) -> None:
        assert teacher.saved_head and isinstance(self.loss, CrossEntropy)
        numbers = {label: number for number, label in enumerate(teacher.saved_head.labels)}
        self._columns = [numbers[label] for label in self.labels]
        soft = _OneLogitSoftCrossEntropy if self.head.is_binary else _SoftCrossEntropy
        self.loss = soft(smoothing=self.loss.smoothing)

    def soft_target(self, outputs: np.ndarray, label: np.ndarray) -> np.ndarray:
        target = np.exp(log_probabilities(outputs[:, self._columns])).astype(np.float32)
        if len(label):
            target *= 1 - LABEL_SHARE
            target[np.arange(len(label)), label] += LABEL_SHARE
        return target

    def answer(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, self._columns].argmax(1)

    def dummy_batch(self, rows: Rows) -> Batch:
        batch, labels = super().dummy_batch(rows), len(self.labels)
        targets = [np.full((len(row), labels), 1 / labels, np.float32) for row in batch.targets]
        return replace(batch, targets=targets)


class TagStudent(ClassStudent):
    """Both models tag a word at its first token, so their outputs line up whatever their tokens."""

    name, agreement = "tag", "span_f1"

    @staticmethod
    def outputs_of(row: Row) -> int:
        return len(row.words or ())

    @classmethod
    def as_teacher(cls, task: Task) -> Task:
        return _mixed(_WholeOutputs, task)

    def prediction_targets(self, batch: Batch) -> Any:
        # A dummy batch has the targets of training.
        tags = [row.argmax(1) if row.ndim > 1 else row for row in batch.targets]
        return super().prediction_targets(replace(batch, targets=tags))


class _WholeOutputs(Task):
    def predict(self, outputs: Any, targets: Any) -> Tensor:
        return outputs


class ValueStudent(Student):
    name, agreement = "regress", "pearson"


STUDENTS = {student.name: student for student in (ClassStudent, ValueStudent, TagStudent)}
"""By the name of each task that takes `--teacher`."""


def as_student(task: Task, teacher: BaseModel, *, validates_on_labels: bool) -> Task:
    student = _mixed(STUDENTS[task.name], task)
    student.validates_on_labels = validates_on_labels
    student.learn_from(teacher)
    return student


def _mixed(mixin: type, task: Task) -> Any:
    """A copy whose class is a subclass of the task's, so that all else stays."""
    task = copy.copy(task)
    task.__class__ = type(type(task).__name__, (mixin, type(task)), {})
    return task
