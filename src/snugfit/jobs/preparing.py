"""From a user's data and options to a job: token stores, splits, a task and a recipe."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from snugfit.data.batches import Split, hold_out, hold_out_stretches
from snugfit.data.encoders.chats import ChatEncoder
from snugfit.data.encoders.hub_tokens import HubTokens
from snugfit.data.encoders.tokens import Tokens
from snugfit.data.labels import describe_match, label_order, label_warnings, match_labels
from snugfit.data.reader import Reader
from snugfit.data.store import Store, open_store
from snugfit.errors import InputError, did_you_mean
from snugfit.events import Listener, Notice, Reading
from snugfit.jobs.kinds import encoder_for, is_streamed, task_for
from snugfit.jobs.settling import settle_max_length, settle_metric, settle_recipe
from snugfit.models.names import model_name
from snugfit.models.source import Source
from snugfit.options import TrainOptions
from snugfit.recipe import Recipe, fraction_or_count
from snugfit.tasks.task import Task

_MOST_VALID_ROWS = 5000
READING_VERSION = 2
"""Raise it when a correction changes what is made of files that could be trained on before."""


@dataclass
class Job:
    model: Source
    recipe: Recipe
    task: Task
    train: Split
    valid: Split | None
    sample: np.ndarray
    rows: dict[str, Any]
    """What was read, for run.json."""

    @property
    def steps(self) -> int:
        return self.recipe.steps(len(self.train))


def with_full_names(options: TrainOptions) -> TrainOptions:
    embeddings = options.embeddings and tuple(map(model_name, options.embeddings))
    return replace(
        options, model=options.model and model_name(options.model), embeddings=embeddings
    )


def open_readers(data: Any, options: TrainOptions, *, one_label: bool = False) -> list[Reader]:
    """The training data's reader, and the validation file's if there is one."""
    given = options.given().keys() & {"valid", "valid_column", "valid_size"}
    if len(given) > 1:
        raise InputError("Give only one of --valid, --valid-column and --valid-size.")
    readers = [Reader(data, options, valid_column=options.valid_column, one_label=one_label)]
    if options.valid is not None:
        task: Any = readers[0].task
        alike = replace(options, max_rows=None, task=task)
        readers.append(Reader(options.valid, alike, one_label=one_label))
    return readers


def prepare(
    readers: list[Reader],
    options: TrainOptions,
    stack: ExitStack,
    listener: Listener,
    *,
    model: Source,
    stored: Recipe | None = None,
) -> Job:
    model.take_on(readers[0].task)
    answers, streamed = readers[0].has_answers, is_streamed(model)
    blocks = model.kind == "causal" and not answers
    length = settle_max_length(options.max_length, model, blocks=blocks)
    recipe = stored or settle_recipe(options, model, length, listener)
    model.follow(recipe)
    tokens = model.tokens(recipe.max_length, readers[0].training_texts)
    if not stored:
        _prepare_tokenizer(tokens, readers, listener)
    encoder = encoder_for(model, tokens, recipe.long, answers=answers)
    if isinstance(encoder, ChatEncoder):
        model.stop_at(encoder.stop_ids)
        for note in encoder.warnings():
            listener(Notice(note))
    stores = [
        stack.enter_context(open_store(reader, encoder, lambda *done: listener(Reading(*done))))
        for reader in readers
    ]
    for reader, store in zip(readers, stores, strict=True):
        for note in store.account.warnings():
            listener(Notice(f"{reader.name}: {note}"))
    _check_stores(stores, readers)

    held = _held_out_rows(stores, options, recipe, streamed)
    labels = _labels(stores[0], ~held, model, readers[0].name, listener)
    learnt = model.head_labels if labels else []
    if stored and set(labels) < set(model.labels) and not recipe.lora:
        # The optimizer's state has a row for each of the run's labels.
        labels = model.labels
    elif learnt and learnt != labels and not stored:
        listener(Notice(describe_match(learnt, labels, match_labels(learnt, labels))))
    train = Split(stores[0], np.flatnonzero(~held), labels, streamed=streamed)
    valid_rows = np.arange(len(stores[1])) if len(stores) > 1 else np.flatnonzero(held)
    valid = Split(stores[-1], valid_rows, labels, streamed=streamed) if len(valid_rows) else None
    _check_validation(valid, labels, readers[-1].name, recipe)

    if readers[0].task != "lm":
        model.set_labels(labels or ["value"], several=stores[0].several_labels)
    task = task_for(model.kind, tokens, labels, recipe, answers=answers, train=train)
    recipe = stored or settle_metric(recipe, options, task)
    if warning := model.disk_warning(sum(int(store.lengths.sum()) for store in stores)):
        listener(Notice(warning))
    rows = {
        "train": len(train),
        "valid": len(valid_rows),
        "skipped": sum(store.account.skipped for store in stores),
        "cut": sum(store.cut for store in stores),
        "labels": len(labels),
        "answers": answers,
        "left_out": sum(store.account.left_out for store in stores),
        "reading": READING_VERSION,
        "sources": [source for store in stores for source in store.account.sources],
        "digests": [store.digest for store in stores],
    }
    model.put_tokens_away(recipe)
    return Job(model, recipe, task, train, valid, tokens.sample, rows)


def _check_stores(stores: list[Store], readers: list[Reader]) -> None:
    sources = [source for store in stores for source in store.account.sources]
    paired = {"text-pair" in source["columns"] for source in sources if "columns" in source}
    if len(paired) > 1 and readers[0].task != "lm":
        raise InputError("Some files hold pairs of texts and others single ones. Give --text-pair.")
    if stores[-1].several_labels and not stores[0].several_labels:
        raise InputError(
            f"{readers[-1].name} has lists of labels, but the training rows have none."
        )
    for reader, store in zip(readers, stores, strict=True):
        if not len(store):
            raise InputError(f"{reader.name} has no tokens.")


def _held_out_rows(
    stores: list[Store], options: TrainOptions, recipe: Recipe, streamed: bool
) -> np.ndarray:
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
    if streamed:
        return hold_out_stretches(len(store), size)
    strata = np.zeros_like(store.labels) if store.several_labels else store.labels.clip(min=0)
    return hold_out(strata, size, recipe.seed)


def _labels(
    store: Store, trained: np.ndarray, model: Source, name: str, listener: Listener
) -> list[str]:
    if model.kind not in ("classify", "tag"):
        return []
    names = list(store.label_places)
    if one_a_row := model.kind == "classify" and not store.several_labels:
        names = [names[n] for n in np.unique(store.labels[trained])]
    labels = sorted(names, key=label_order)
    if len(labels) < 2:
        found = f"only one class, {labels[0]!r}" if labels else "no labels"
        raise InputError(
            f"{name} has {found}, and a model needs two or more. Is --label the right column?"
        )
    for warning in label_warnings(labels, len(store), one_a_row=one_a_row):
        listener(Notice(warning))
    # A head that was trained on these labels keeps its order.
    return model.labels if sorted(model.labels) == sorted(labels) else labels


def _prepare_tokenizer(tokens: Tokens, readers: list[Reader], listener: Listener) -> None:
    """For a new run. One that is resumed reads its pairs as its weights have learnt them."""
    if isinstance(tokens, HubTokens) and readers[0].has_pairs and (mark := tokens.separate_pairs()):
        listener(
            Notice(
                f"This tokenizer would join a pair's texts with nothing between them, so {mark} is "
                "put there. The saved tokenizer does the same."
            )
        )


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
