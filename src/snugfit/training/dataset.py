"""From readers to training and validation rows."""

from collections.abc import Sequence
from contextlib import ExitStack
from fractions import Fraction
from typing import Any

import numpy as np

from snugfit.config.recipe import Recipe
from snugfit.data.encoders.encoder import Encoder
from snugfit.data.reader import Reader
from snugfit.data.roles.choice import check_same_roles
from snugfit.data.splits import Mix, Split
from snugfit.data.store import Store, open_store
from snugfit.errors import InputError, did_you_mean
from snugfit.records.events import Listener, Notice, progress_to


def open_stores(
    readers: list[Reader], encoder: Encoder, stack: ExitStack, listener: Listener
) -> list[Store]:
    for warning in encoder.warnings():
        listener(Notice(warning))
    stores = [
        stack.enter_context(open_store(reader, encoder, progress_to(listener)))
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
    check_same_roles(sources, readers[0].schema, has_teacher=readers[0].teacher_labels is not None)
    if stores[-1].several_labels and not stores[0].several_labels:
        raise InputError(
            f"{readers[-1].name} has lists of labels, but the training rows have none."
        )
    return stores


def splits(
    stores: list[Store],
    held_out: np.ndarray,
    labels: list[str],
    shares: Sequence[Fraction],
    *,
    streamed: bool,
) -> tuple[Split, Split | None]:
    train = Split(stores[0], np.flatnonzero(~held_out), labels, streamed=streamed, shares=shares)
    rows = np.arange(len(stores[1])) if len(stores) > 1 else np.flatnonzero(held_out)
    return train, Split(stores[-1], rows, labels, streamed=streamed) if len(rows) else None


def mixed_sources(train: Split, reader: Reader, recipe: Recipe) -> list[dict[str, Any]]:
    """With `--mix`: each source's share, its training rows, and the run's passes over them."""
    if not train.shares:
        return []
    order = train.order(recipe.batch_size, recipe.seed)
    assert reader.paths and isinstance(order, Mix)
    drawn, found = order.drawn(recipe.steps(len(train))), []
    for n, (source, rows) in enumerate(zip(reader.paths.sources, train.by_source(), strict=True)):
        if not len(rows):
            raise InputError(
                f"--mix gives a share to {source.name}, but none of its rows is left to train on: "
                "they are skipped, held out for validation or not in the sample of --max-rows."
            )
        about = {"source": source.name, "share": float(train.shares[n]), "rows": len(rows)}
        found.append(about | {"passes": drawn[n] / len(rows)})
    return found


def check_validation(valid: Split | None, labels: list[str], name: str, recipe: Recipe) -> None:
    if valid is None:
        if recipe.calibrate:
            raise InputError("--calibrate needs validation rows. Give --valid or --valid-size.")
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
