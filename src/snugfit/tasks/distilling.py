"""Tasks that learn from a teacher. `extras["teacher"]` holds its outputs for each row."""

from __future__ import annotations

import copy
from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugfit.data.batch import Batch, Rows
from snugfit.data.positives import KnownPositives
from snugfit.data.row import Row
from snugfit.data.splits import Split
from snugfit.tasks.crossentropy import CrossEntropy, OneLogitCrossEntropy, log_probabilities
from snugfit.tasks.embed import Embed, Form
from snugfit.tasks.regress import SquaredError, ValueScorer
from snugfit.tasks.rerank import RelevanceLoss
from snugfit.tasks.review import Outcomes
from snugfit.tasks.task import Scorer, Task

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor

    from snugfit.models.spec import BaseModel

LABEL_SHARE = 0.5
"""Of the target of a row that has a label. The rest is the teacher's, so the label still leads."""


class Student(Task):
    """Mixed into a task, which then learns from the teacher."""

    validates_on_labels: bool

    @staticmethod
    def outputs_of(row: Row) -> int:
        return 1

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

    def count_unlabelled(self, split: Split) -> int:
        return sum(not len(split.store.extras(row)[2]) for row in split.rows)

    @abstractmethod
    def agreement_scorer(self) -> Scorer:
        """It gives `agreement` and `loss`, with the teacher's outputs in place of labels."""

    @property
    def available_metrics(self) -> Sequence[str]:
        return super().available_metrics if self.validates_on_labels else ("agreement", "loss")

    def scorer(self) -> Scorer:
        if self.validates_on_labels:
            return super().scorer()  # type: ignore[safe-super]
        return self.agreement_scorer()

    def baseline(self, split: Split) -> dict[str, float | None]:
        return {} if self.count_unlabelled(split) else super().baseline(split)

    def outcomes(self, predictions: np.ndarray, batch: Batch) -> Outcomes | None:
        """Where the student differs from the teacher, either may be the one that is wrong."""
        return super().outcomes(predictions, batch) if self.validates_on_labels else None


class TargetStudent(Student):
    """For a task in which each row has a target, which the teacher's output stands in for."""

    agreement: ClassVar[str]
    """The score that becomes `agreement`, with the teacher's answers in place of labels."""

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

    def agreement_scorer(self) -> Scorer:
        return _Agreement(self, super(Student, self).scorer())  # type: ignore[safe-super]


class _Agreement(Scorer):
    def __init__(self, task: TargetStudent, usual: Scorer) -> None:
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


class ClassStudent(TargetStudent):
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


class ValueStudent(TargetStudent):
    name, agreement = "regress", "pearson"


class RerankStudent(TargetStudent):
    """It learns logits by their squared error. As probabilities, most passages would tie near 0."""

    name, agreement = "rerank", "spearman"

    def learn_from(self, teacher: BaseModel) -> None:
        assert isinstance(self.loss, RelevanceLoss)
        self._highest_grade, self.loss = self.loss.highest_grade, SquaredError()

    def soft_target(self, outputs: np.ndarray, label: np.ndarray) -> np.ndarray:
        logit = self.answer(outputs).astype(np.float64)
        if not len(label):
            return logit
        # The probabilities of yes and no are mixed as logarithms, since either may round to 0.
        relevance = label / self._highest_grade
        with np.errstate(divide="ignore"):
            yes, no = (
                np.logaddexp(
                    np.log(1 - LABEL_SHARE) - np.logaddexp(0, -taught), np.log(LABEL_SHARE * given)
                )
                for taught, given in ((logit, relevance), (-logit, 1 - relevance))
            )
        return yes - no

    def agreement_scorer(self) -> Scorer:
        return _Agreement(self, ValueScorer())


class EmbedStudent(Student, Embed):
    """A pair without a score counts as labelled, since its texts are known to belong together."""

    @staticmethod
    def outputs_of(row: Row) -> int:
        return 1 + bool(row.pair) + len(row.negatives)

    @staticmethod
    def width(teacher: BaseModel) -> int:
        settings = teacher.sentence_settings
        return min(settings.truncate_dim or settings.width, settings.width)

    def learn_from(self, teacher: BaseModel) -> None:
        from snugfit.tasks.contrastive import InBatchNegatives
        from snugfit.tasks.similarity import Similarity
        from snugfit.tasks.teacher_similarities import TeacherSimilarities

        known = self.loss.known if isinstance(self.loss, InBatchNegatives) else KnownPositives()
        self._width = self.width(teacher)
        self._similarities = Similarity(self.settings), Similarity(teacher.sentence_settings)
        student, taught = self._similarities
        has_scores = self.form is Form.SCORED_PAIRS
        self.loss = TeacherSimilarities(student, known, taught, LABEL_SHARE, has_scores)

    def count_unlabelled(self, split: Split) -> int:
        if self.form is not Form.PAIRS:
            return super().count_unlabelled(split)
        return sum(len(split.store.fields(row)["lengths"]) < 2 for row in split.rows)

    def with_targets(self, batch: Batch, step: int | None) -> Batch:
        inputs = super().with_targets(batch, step)
        if step is None:
            return inputs
        return inputs.with_extras(teacher=list(np.concatenate(batch.extras["teacher"])))

    def dummy_batch(self, rows: Rows) -> Batch:
        vectors = [np.ones(self._width, np.float32)] * len(rows)
        return super().dummy_batch(rows).with_extras(teacher=vectors)

    def agreement_scorer(self) -> Scorer:
        from snugfit.tasks.teacher_similarities import SimilarityAgreement

        return SimilarityAgreement(*self._similarities)


STUDENTS = {
    student.name: student
    for student in (ClassStudent, ValueStudent, TagStudent, EmbedStudent, RerankStudent)
}
"""By the name of each task that takes `--teacher`."""


def as_student(task: Task, teacher: BaseModel) -> Student:
    student = _mixed(STUDENTS[task.name], task)
    student.learn_from(teacher)
    return student


def _mixed(mixin: type, task: Task) -> Any:
    """A copy whose class is a subclass of the task's, so that all else stays."""
    task = copy.copy(task)
    task.__class__ = type(type(task).__name__, (mixin, type(task)), {})
    return task
