"""The head that a run trains. A trained one is kept unless the data's labels cannot use it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from snugfit.data.cells import as_declared_labels
from snugfit.data.head_labels import describe_change, fit_labels
from snugfit.data.labels import label_order, label_warnings, low_and_high
from snugfit.data.reader import Reader
from snugfit.data.schema import Target
from snugfit.data.store import Store
from snugfit.errors import InputError, did_you_mean, listing
from snugfit.models.head import BINARY, Head
from snugfit.models.spec import BaseModel
from snugfit.tasks.classify import BinaryClassify, Classify
from snugfit.tasks.task import Task

Warn = Callable[[str], None]


class HeadChoice(NamedTuple):
    task: type[Task]
    head: Head
    labels: list[str]
    """Empty unless the task has classes or tags."""


def choose_head(
    task: type[Task],
    base: BaseModel,
    stores: list[Store],
    readers: list[Reader],
    trained: np.ndarray,
    declared: Sequence[str] | None,
    warn: Warn,
    *,
    resumed: bool,
    taught: Sequence[str] = (),
) -> HeadChoice:
    """`trained` marks the rows whose labels count. `declared` is `--labels`.

    `taught` are a teacher's labels, which the rows and `declared` are known to agree with.
    """
    tell: Warn = (lambda message: None) if resumed else warn
    if readers[0].schema.target not in (Target.LABELS, Target.TAGS):
        if declared:
            raise InputError(
                "--labels needs --task classify or tag. To name a column, give --label."
            )
        _tell_if_replaced(base, task.head, tell)
        return HeadChoice(task, task.head, [])
    if taught:
        found = declared = list(as_declared_labels(declared) if declared else taught)
    elif declared:
        found = _declared_labels(stores, readers, declared, warn)
    else:
        found = _training_labels(stores[0], trained, readers[0], warn)
    head = _head_for(found, task, base, tell, declared=bool(declared))
    return HeadChoice(BinaryClassify if head.is_binary else task, head, list(head.labels))


def _declared_labels(
    stores: list[Store], readers: list[Reader], given: Sequence[str], warn: Warn
) -> list[str]:
    labels = as_declared_labels(given)
    for store, reader in zip(stores, readers, strict=True):
        for label, place in store.label_places.items():
            if label not in labels:
                raise InputError(
                    f"{reader.name}, {place}: the label {label!r} is not among --labels "
                    f"{listing(labels)}.{did_you_mean(label, labels)}"
                )
    if unused := [label for label in labels if label not in stores[0].label_places]:
        warn(f"--labels has {listing(unused)}, which no training row has to learn from.")
    return list(labels)


def _training_labels(store: Store, trained: np.ndarray, reader: Reader, warn: Warn) -> list[str]:
    names = list(store.label_places)
    if single_label := reader.schema.target is Target.LABELS and not store.several_labels:
        names = [names[n] for n in np.unique(store.labels[trained])]
    labels = sorted(names, key=label_order)
    # Even a trained head would learn from these only to give one answer to everything.
    if len(labels) < 2:
        found = f"only one class, {labels[0]!r}" if labels else "no labels"
        raise InputError(
            f"{reader.name} has {found}, and a model needs two or more. "
            "Is --label the right column?"
        )
    for warning in label_warnings(labels, len(store), single_label=single_label):
        warn(warning)
    return labels


def _head_for(
    found: list[str], task: type[Task], base: BaseModel, tell: Warn, *, declared: bool
) -> Head:
    # A resumed run's optimizer state belongs to the head that it had, however that was chosen.
    if (had := base.resumed_head) and set(found) <= set(had.labels):
        return (BINARY if had.is_binary else task.head).with_labels(had.labels)
    if task is Classify and (pair := _labels_of_one_output(found, base, declared=declared)):
        return BINARY.with_labels(pair)
    saved = list(base.saved_head.labels) if base.saved_head else []
    is_same = saved == found if declared else sorted(saved) == sorted(found)
    if is_same or not (learnt := base.learnt_labels(task.head)):
        head = task.head.with_labels(saved if is_same else found)
        _tell_if_replaced(base, head, tell)
        return head
    fitted = fit_labels(learnt, found, declared=declared)
    tell(describe_change(learnt, found, fitted))
    return replace(task.head, labels=tuple(fitted.labels), learnt_rows=fitted.rows)


def _labels_of_one_output(found: list[str], base: BaseModel, *, declared: bool) -> Sequence[str]:
    """The labels for a low and a high value, if the model has one output that can give them."""
    if not (base.supports_binary_head and (learnt := base.learnt_labels(BINARY))):
        return ()
    if len(learnt) == 2:
        labels, rows = fit_labels(learnt, found, declared=False)
        if len(labels) == len(rows) == 2:
            return labels
    return low_and_high(found) or (found if declared and len(found) == 2 else ())


def _tell_if_replaced(base: BaseModel, head: Head, tell: Warn) -> None:
    saved = base.saved_head
    if not saved or saved.type != head.type or head.can_start_from(saved):
        return
    if base.learnt_labels(saved):
        outputs = "one output" if saved.has_one_output else f"{len(saved.labels):,} outputs"
        text = f"The model's head has {outputs}, so these labels get a new one."
        has_two_classes = head == Classify.head.with_labels(head.labels[:2])
        if has_two_classes and base.supports_binary_head:
            text += " To keep it, give --labels with the label for a low output first."
        tell(text)
