"""From a user's data and options to a job: token stores, splits, a task and a recipe."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.data.batches import Split, hold_out
from snugfit.data.cells import label_order, label_warnings
from snugfit.data.reader import Reader
from snugfit.data.store import Store, open_store
from snugfit.data.tokenizing import Encoder
from snugfit.disk import writing_to
from snugfit.errors import InputError, did_you_mean, listing
from snugfit.events import Listener, Notice, Reading
from snugfit.models.hub import load_tokenizer
from snugfit.models.transformer.pretrained import Pretrained
from snugfit.options import TrainOptions
from snugfit.recipe import Recipe, fraction_or_count
from snugfit.tasks.classify import Classify
from snugfit.tasks.task import Task

_MOST_VALID_ROWS = 5000


@dataclass
class Job:
    model: Pretrained
    recipe: Recipe
    task: Task
    train: Split
    valid: Split | None
    sample: np.ndarray
    tokenizer_files: dict[str, bytes]
    """The tokenizer itself is let go, since it can hold hundreds of megabytes."""
    rows: dict[str, Any]
    """What was read, for run.json."""

    @property
    def steps(self) -> int:
        return self.recipe.steps(len(self.train))


def open_readers(data: Any, options: TrainOptions) -> list[Reader]:
    """The training data's reader, and the validation file's if there is one."""
    given = options.given().keys() & {"valid", "valid_column", "valid_size"}
    if len(given) > 1:
        raise InputError("Give only one of --valid, --valid-column and --valid-size.")
    readers = [Reader(data, options, valid_column=options.valid_column)]
    if options.valid is not None:
        readers.append(Reader(options.valid, replace(options, max_rows=None)))
    return readers


def settle_max_length(asked: int | None, model: Pretrained, tokenizer: Any) -> int:
    limit = model.length_limit(tokenizer)
    if asked and limit and asked > limit:
        raise InputError(f"--max-length {asked} is more than the {limit} that {model.name} takes.")
    return asked or limit or Recipe.max_length


def prepare(
    readers: list[Reader],
    options: TrainOptions,
    stack: ExitStack,
    listener: Listener,
    *,
    model: Pretrained,
    tokenizer_from: str,
    stored: Recipe | None = None,
) -> Job:
    tokenizer = load_tokenizer(tokenizer_from)
    model.agree_on_padding(tokenizer)
    recipe = stored or _settle_recipe(options, model, tokenizer, listener)
    encoder = Encoder(tokenizer, recipe.max_length)
    stores = [
        stack.enter_context(open_store(reader, encoder, lambda *done: listener(Reading(*done))))
        for reader in readers
    ]
    for reader, store in zip(readers, stores, strict=True):
        for note in store.account.warnings():
            listener(Notice(f"{reader.name}: {note}"))

    held = _held_out_rows(stores, options, recipe)
    labels = _labels(stores[0], ~held, model, readers[0].name, listener)
    train = Split(stores[0], np.flatnonzero(~held), labels)
    valid_rows = np.arange(len(stores[1])) if len(stores) > 1 else np.flatnonzero(held)
    valid = Split(stores[-1], valid_rows, labels) if len(valid_rows) else None
    _check_validation(valid, labels, readers[-1].name, recipe)

    model.set_labels(labels)
    if recipe.dropout is not None:
        model.set_dropout(recipe.dropout)
    rows = {
        "train": len(train),
        "valid": len(valid_rows),
        "skipped": sum(store.account.skipped for store in stores),
        "cut": sum(store.cut for store in stores),
        "labels": len(labels),
        "sources": [source for store in stores for source in store.account.sources],
        "digests": [store.digest for store in stores],
    }
    files = _saved(tokenizer)
    return Job(model, recipe, Classify(labels), train, valid, encoder.sample, files, rows)


def _settle_recipe(
    options: TrainOptions, model: Pretrained, tokenizer: Any, listener: Listener
) -> Recipe:
    usual = replace(model.usual_recipe, metric=Classify.metrics[0])
    if options.schedule == "one-cycle":
        usual = replace(usual, warmup=0.3)
    max_length = settle_max_length(options.max_length, model, tokenizer)
    recipe = replace(replace(usual, **options.given(Recipe)), max_length=max_length)
    if recipe.metric not in Classify.metrics:
        raise InputError(
            f"--metric {recipe.metric} is not one of {listing(Classify.metrics)}."
            + did_you_mean(recipe.metric, Classify.metrics)
        )
    if not usual.lr / 30 <= recipe.lr <= usual.lr * 10:
        effect = "often learns nothing" if recipe.lr > usual.lr else "learns very slowly"
        listener(
            Notice(
                f"--lr {recipe.lr:g} is far from the {usual.lr:g} that is usual for "
                f"{model.config.model_type} models. Such a run {effect}."
            )
        )
    return recipe


def _held_out_rows(stores: list[Store], options: TrainOptions, recipe: Recipe) -> np.ndarray:
    store = stores[0]
    if options.valid_column or len(stores) > 1:
        held = store.held_out.astype(bool)
        if options.valid_column and (held.all() or not held.any()):
            marked = "every" if held.all() else "no"
            raise InputError(f"--valid-column {options.valid_column} marks {marked} row.")
        return held
    if recipe.valid_size is None:
        size = min(len(store) // 10, _MOST_VALID_ROWS)
    elif (size := fraction_or_count(recipe.valid_size, len(store))) >= len(store):
        raise InputError(f"--valid-size {recipe.valid_size:g} leaves none of {len(store)} rows.")
    return hold_out(store.labels, size, recipe.seed)


def _labels(
    store: Store, trained: np.ndarray, model: Pretrained, name: str, listener: Listener
) -> list[str]:
    names = list(store.label_places)
    labels = sorted((names[n] for n in np.unique(store.labels[trained])), key=label_order)
    if len(labels) < 2:
        raise InputError(
            f"{name} has only one class, {labels[0]!r}, and a classifier needs two or more. "
            "Is --label the right column?"
        )
    for warning in label_warnings(labels, int(trained.sum())):
        listener(Notice(warning))
    # A head that was trained on these labels keeps its order.
    return model.labels if sorted(model.labels) == sorted(labels) else labels


def _check_validation(valid: Split | None, labels: list[str], name: str, recipe: Recipe) -> None:
    if valid is None:
        if recipe.patience or recipe.valid_every or recipe.schedule == "plateau":
            raise InputError(
                "--patience, --valid-every and --schedule plateau need validation rows. "
                "Give --valid or --valid-size."
            )
        return
    known = set(labels)
    for label, place in valid.store.label_places.items():
        if label not in known:
            raise InputError(
                f"{name}, {place}: the label {label!r} is in the validation rows but in no "
                f"training row.{did_you_mean(label, labels)} Correct it, or add training rows."
            )


def _saved(tokenizer: Any) -> dict[str, bytes]:
    with writing_to(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}
