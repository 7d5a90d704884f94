"""The model that `--teacher` names, and whether it can teach these rows to this student."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from snugfit.config.options import flag
from snugfit.config.recipe import Recipe
from snugfit.config.user_code import UserCode
from snugfit.data.cells import as_declared_labels
from snugfit.data.reader import Reader
from snugfit.data.splits import Split
from snugfit.errors import InputError, did_you_mean, listing
from snugfit.models.head import EMBEDDING
from snugfit.models.registry import model_name, open_model
from snugfit.models.spec import BaseModel
from snugfit.records.export_files import holds_an_export
from snugfit.records.run_files import ADAPTER_FOLDER, read_record
from snugfit.tasks.distilling import STUDENTS, Student, as_student
from snugfit.tasks.embed import Embed
from snugfit.tasks.registry import find_task, task_of_kind, task_of_model
from snugfit.tasks.task import Task

_TASKS = listing(STUDENTS).replace("'", "")


@dataclass(frozen=True)
class Teacher:
    name: str
    base: BaseModel
    task: str
    labels: tuple[str, ...]
    """Empty unless it gives classes or tags."""
    reads_pairs: bool | None
    """None if snugfit did not train it."""

    @classmethod
    def open(cls, name: str, task: str | None, student: BaseModel | None) -> Self:
        """Reads only its config. Without a `task`, the student gets the teacher's."""
        if task and find_task(task).name not in STUDENTS:
            raise InputError(f"--teacher does not apply to --task {task}, only to {_TASKS}.")
        if holds_an_export(folder := Path(name := model_name(name))):
            raise InputError(f"--teacher {name} is an export. Name the model that it came from.")
        base = open_model(name)
        record = read_record(folder.parent if folder.name == ADAPTER_FOLDER else folder)
        head = base.saved_head
        if not head or not (record or head == EMBEDDING or base.learnt_labels(head)):
            raise InputError(
                f"--teacher {name} has no trained head for any of {_TASKS}, so it has nothing to "
                "teach. Train it on your labelled rows first: snugfit train."
            )
        taught = task_of_kind(record["kind"], base) if record else task_of_model(base, task)
        if taught.name not in STUDENTS or taught.several_labels:
            what = "several labels a row" if taught.several_labels else f"--task {taught.name}"
            raise InputError(f"--teacher {name} is a model for {what}, which cannot be distilled.")
        if task not in (None, taught.name):
            raise InputError(f"--teacher {name} is a model for --task {taught.name}, not {task}.")
        if base.has_crf or (student and student.has_crf):
            raise InputError("--teacher does not apply to a CRF, which scores whole sentences.")
        labels = head.labels if taught.name in ("classify", "tag") else ()
        if len(set(labels)) < len(labels):
            raise InputError(f"--teacher {name} has a label twice: {listing(labels)}.")
        columns = record["rows"]["sources"][0].get("columns") if record else None
        return cls(name, base, taught.name, labels, "text-pair" in columns if columns else None)

    def check_options(self, given: Mapping[str, Any]) -> None:
        for name in given.keys() & {"class_weights", "label_separator"}:
            raise InputError(f"{flag(name)} does not go with --teacher. Leave it out.")
        declared = as_declared_labels(given["labels"]) if "labels" in given else self.labels
        if self.labels and (different := sorted({*declared} ^ {*self.labels})):
            raise InputError(
                f"--labels must be the teacher's labels, and differs in {listing(different)}."
            )

    def check_rows(self, reader: Reader, labels: Collection[str], *, several_labels: bool) -> None:
        """`labels` are those of the rows, with their places if it is a mapping."""
        if several_labels:
            raise InputError(f"{reader.name} has lists of labels, but --teacher gives one a row.")
        if self.task != "embed" and self.reads_pairs not in (None, reader.has_pairs):
            kinds = ("single texts", "pairs of texts")
            raise InputError(
                f"--teacher {self.name} was trained on {kinds[not reader.has_pairs]}, but "
                f"{reader.name} has {kinds[reader.has_pairs]}. Check --text and --text-pair."
            )
        known = set(self.labels)
        for label in (label for label in labels if known and label not in known):
            place = f", {labels[label]}" if isinstance(labels, Mapping) else ""
            by_case = [theirs for theirs in known if theirs.casefold() == label.casefold()]
            hint = f" Did you mean {by_case[0]}?" if by_case else did_you_mean(label, known)
            raise InputError(
                f"{reader.name}{place}: the teacher does not know the label {label!r}. It knows "
                f"{listing(self.labels)}.{hint}\nSpell the labels as the teacher does, or leave "
                "their column out with --ignore."
            )

    def student_of(
        self,
        task: Task,
        train: Split,
        valid: Split | None,
        recipe: Recipe,
        code: UserCode,
        warn: Callable[[str], None],
    ) -> Student:
        student = as_student(task, self.base)
        unlabelled = student.count_unlabelled(valid) if valid else 0
        student.validates_on_labels = not unlabelled
        if recipe.folds and (unlabelled or student.count_unlabelled(train)):
            raise InputError("--folds scores rows by their labels, so every row needs one.")
        if isinstance(task, Embed) and recipe.batch_size * task.fullest_row[0] < 3:
            raise InputError("A student ranks a batch's other texts, so raise --batch-size to 3.")
        if valid and unlabelled:
            for option, given in (("metrics", code.metrics), ("--calibrate", recipe.calibrate)):
                if given:
                    raise InputError(
                        f"{option} needs a label in every validation row. Give --valid a file."
                    )
            warn(
                f"{unlabelled:,} of the {len(valid):,} validation rows have no label, so the "
                "scores measure agreement with the teacher, and not how often the model is right. "
                "For that, give --valid a file of labelled rows."
            )
        return student
