"""The table of tasks, and finding the right one in it."""

from typing import TYPE_CHECKING

from snugfit.data.schema import Schema
from snugfit.errors import InputError, did_you_mean, listing
from snugfit.tasks.classify import BinaryClassify, Classify
from snugfit.tasks.embed import Embed
from snugfit.tasks.lm import CausalLM, MaskedLM
from snugfit.tasks.multilabel import MultiLabel
from snugfit.tasks.preference import Preference
from snugfit.tasks.qa import QuestionAnswering
from snugfit.tasks.regress import Regress
from snugfit.tasks.rerank import Rerank
from snugfit.tasks.seq2seq import Seq2Seq
from snugfit.tasks.tag import CrfTag, Tag
from snugfit.tasks.task import Task

if TYPE_CHECKING:
    from snugfit.models.spec import BaseModel

TASKS: list[type[Task]] = [
    Classify,
    BinaryClassify,
    MultiLabel,
    Regress,
    Tag,
    CrfTag,
    CausalLM,
    MaskedLM,
    Seq2Seq,
    Embed,
    Rerank,
    QuestionAnswering,
    Preference,
]
"""Several classes may share a `--task` name. The model and the rows then decide between them."""


def find_task(
    name: str, model: "BaseModel | None" = None, *, several_labels: bool = False
) -> type[Task]:
    if not (named := [task for task in TASKS if task.name == name]):
        names = dict.fromkeys(task.name for task in TASKS)
        raise InputError(
            f"--task {name} is not one of {listing(names)}.{did_you_mean(name, names)}"
        )
    return _best([task for task in named if task.several_labels == several_labels] or named, model)


def schema_of(name: str | None) -> Schema | None:
    return find_task(name).schema if name else None


def default_task_name(schema: Schema) -> str:
    """For data whose task was not named."""
    return next(task.name for task in TASKS if task.schema == schema)


def task_of_kind(kind: str, model: "BaseModel | None" = None) -> type[Task]:
    """The task that a run's record names."""
    if not (tasks := [task for task in TASKS if task.kind == kind]):
        raise InputError(f"The model was trained for {kind!r}, a task that this snugfit lacks.")
    return _best(tasks, model)


def task_of_model(model: "BaseModel", wanted: str | None = None) -> type[Task]:
    """For a model that snugfit did not train: the task that has its saved head.

    One output may be a number or a relevance, so there the `wanted` task decides.
    """
    assert model.saved_head
    if model.saved_head.has_one_output and wanted in (Regress.name, Rerank.name):
        return find_task(wanted)
    head = model.saved_head.with_labels(())
    return _best([task for task in TASKS if task.head.with_labels(()) == head], model)


def _best(tasks: list[type[Task]], model: "BaseModel | None") -> type[Task]:
    return next((task for task in tasks if model and task.suits(model)), tasks[0])
