"""From readers to training and validation rows, and the labels that the head will have."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from snugfit.config.recipe import Recipe
from snugfit.data.cells import as_declared_labels
from snugfit.data.encoders.encoder import Encoder
from snugfit.data.labels import describe_match, label_order, label_warnings, match_labels
from snugfit.data.reader import Reader
from snugfit.data.roles.choice import check_same_roles
from snugfit.data.schema import Target
from snugfit.data.splits import Split
from snugfit.data.store import Store, open_store
from snugfit.errors import InputError, did_you_mean, listing
from snugfit.models.head import Head
from snugfit.models.spec import BaseModel
from snugfit.records.events import Listener, Notice, Reading


def open_stores(
    readers: list[Reader], encoder: Encoder, stack: ExitStack, listener: Listener
) -> list[Store]:
    for warning in encoder.warnings():
        listener(Notice(warning))
    stores = [
        stack.enter_context(open_store(reader, encoder, lambda *done: listener(Reading(*done))))
        for reader in readers
    ]
    for reader, store in zip(readers, stores, strict=True):
        if store.mostly_lost:
            raise InputError(f"{reader.name}: {store.mostly_lost}")
        for warning in store.account.warnings():
            listener(Notice(f"{reader.name}: {warning}"))
        if not len(store):
            raise InputError(f"{reader.name} has no tokens.")
    sources = [source for store in stores for source in store.account.sources]
    check_same_roles(sources, readers[0].schema)
    if stores[-1].several_labels and not stores[0].several_labels:
        raise InputError(
            f"{readers[-1].name} has lists of labels, but the training rows have none."
        )
    return stores


def declared_labels(stores: list[Store], readers: list[Reader], given: Sequence[str]) -> list[str]:
    """From `--labels`."""
    if readers[0].schema.target not in (Target.LABELS, Target.TAGS):
        raise InputError("--labels needs --task classify or tag. To name a column, give --label.")
    labels = as_declared_labels(given)
    for store, reader in zip(stores, readers, strict=True):
        for label, place in store.label_places.items():
            if label not in labels:
                raise InputError(
                    f"{reader.name}, {place}: the label {label!r} is not among --labels "
                    f"{listing(labels)}.{did_you_mean(label, labels)}"
                )
    return list(labels)


def training_labels(
    store: Store, trained: np.ndarray, reader: Reader, warn: Callable[[str], None]
) -> list[str]:
    if reader.schema.target not in (Target.LABELS, Target.TAGS):
        return []
    names = list(store.label_places)
    if single_label := reader.schema.target is Target.LABELS and not store.several_labels:
        names = [names[n] for n in np.unique(store.labels[trained])]
    labels = sorted(names, key=label_order)
    if len(labels) < 2:
        found = f"only one class, {labels[0]!r}" if labels else "no labels"
        raise InputError(
            f"{reader.name} has {found}, and a model needs two or more. "
            "Is --label the right column?"
        )
    for warning in label_warnings(labels, len(store), single_label=single_label):
        warn(warning)
    return labels


def head_labels(
    labels: list[str],
    base: BaseModel,
    head: Head,
    stored: Recipe | None,
    warn: Callable[[str], None],
    *,
    keep_order: bool,
) -> list[str]:
    """The data's labels in the order that the head will have them."""
    saved = list(base.saved_head.labels) if base.saved_head and labels else []
    # A resumed run keeps a label whose rows are now left out, since its optimizer state has it.
    same = saved == labels if keep_order else sorted(saved) == sorted(labels)
    if same or (stored and not stored.lora and set(labels) < set(saved)):
        return saved
    if labels and not stored and (learnt := base.learnt_labels(head)):
        warn(describe_match(learnt, labels, match_labels(learnt, labels)))
    return labels


def splits(
    stores: list[Store], held_out: np.ndarray, labels: list[str], *, streamed: bool
) -> tuple[Split, Split | None]:
    train = Split(stores[0], np.flatnonzero(~held_out), labels, streamed=streamed)
    rows = np.arange(len(stores[1])) if len(stores) > 1 else np.flatnonzero(held_out)
    return train, Split(stores[-1], rows, labels, streamed=streamed) if len(rows) else None


def check_validation(valid: Split | None, labels: list[str], name: str, recipe: Recipe) -> None:
    if valid is None:
        fits = recipe.schedule == "plateau" or recipe.threshold == "auto"
        if recipe.patience or recipe.valid_every or fits:
            raise InputError(
                "--patience, --valid-every, --schedule plateau and --threshold auto need "
                "validation rows. Give --valid or --valid-size."
            )
        return
    known = set(labels)
    for label, place in valid.store.label_places.items() if labels else ():
        if label not in known:
            raise InputError(
                f"{name}, {place}: the label {label!r} is in the validation rows but in no "
                f"training row.{did_you_mean(label, labels)} Correct it, add training rows, or "
                "declare every label with --labels."
            )
