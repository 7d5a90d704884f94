"""The first half of set-up, in a straight line: options → task → data → ModelSpec."""

import functools
import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.config.options import RecipeOptions, TrainOptions
from snugfit.config.recipe import Recipe, shares_of
from snugfit.config.user_code import UserCode
from snugfit.data.candidates import Candidates
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.reader import Reader
from snugfit.data.sources import full_name
from snugfit.data.splits import Split
from snugfit.data.store import Store, open_store
from snugfit.errors import InputError
from snugfit.models.registry import model_name
from snugfit.models.spec import BaseModel, ModelSpec, TrainingSetup
from snugfit.records.events import Listener, Notice, progress_to
from snugfit.records.run_files import CHECKPOINT_FOLDER
from snugfit.tasks.customised import customised
from snugfit.tasks.registry import default_task_name, find_task, schema_of
from snugfit.tasks.search import CorpusSearch
from snugfit.tasks.task import Task, TaskContext
from snugfit.training import dataset, defaults, holdout, little_data
from snugfit.training.head_choice import choose_head
from snugfit.training.mining import Mining, recipe_for_mining, with_negatives
from snugfit.training.teacher import Teacher
from snugfit.training.teaching import Teaching
from snugfit.training.token_options import model_and_tokenizer

READING_VERSION = 3
"""Raise it when a correction changes how a file is read that could be trained on before."""

_LEAST_ROWS_TO_CHOOSE_BY = 10


@dataclass(frozen=True)
class Job:
    base: BaseModel
    spec: ModelSpec
    recipe: Recipe
    task: Task
    tokenizer: Tokenizer
    """Without its vocabulary, which can take hundreds of MiB."""
    store: Store
    """Every row of the training data, as it was read."""
    train: Split
    valid: Split | None
    rows: dict[str, Any]
    """What was read, for run.json."""
    code: UserCode
    teaching: Teaching | None = None
    mining: Mining | None = None
    search: CorpusSearch | None = None
    """If validation ranks a whole corpus."""

    @property
    def steps(self) -> int:
        return self.recipe.steps(len(self.train))

    @functools.cached_property
    def baseline(self) -> dict[str, float | None]:
        return self.task.baseline(self.valid) if self.valid else {}

    @property
    def keeps_best(self) -> bool:
        """False if the best of several validations would be luck, unless `--patience` wants it."""
        rows = len(self.valid or ())
        several = self.recipe.steps_between_validations(len(self.train)) < self.steps
        return not (0 < rows < _LEAST_ROWS_TO_CHOOSE_BY and several and not self.recipe.patience)


def with_full_names(options: TrainOptions) -> TrainOptions:
    embeddings = tuple(map(model_name, options.embeddings)) or None
    if (template := options.chat_template) and os.path.exists(path := os.path.expanduser(template)):
        # Not resolved, since a link in the Hub's cache leads to a name without its suffix.
        options = options.updated(chat_template=os.path.abspath(path))  # noqa: PTH100
    texts = {"corpus": options.corpus, "queries": options.queries}
    options = options.updated(**{key: full_name(name) for key, name in texts.items() if name})
    model, teacher = (name and model_name(name) for name in (options.model, options.teacher))
    return options.updated(model=model, teacher=teacher, embeddings=embeddings)


def open_readers(
    data: Any,
    options: TrainOptions,
    base: BaseModel,
    task: str | None,
    teacher: Teacher | None,
    *,
    one_label: bool,
    resuming: bool,
) -> list[Reader]:
    """A reader for the training data, and one for the validation file if there is one."""
    if len(options.given().keys() & {"valid", "valid_column", "valid_size", "folds"}) > 1:
        raise InputError("Give only one of --valid, --valid-column, --valid-size and --folds.")
    how: dict[str, Any] = {"one_label": one_label, "can_write": base.is_encoder_decoder}
    how |= {"resuming": resuming, "group": options.group, "can_rerank": base.can_rerank}
    if teacher:
        teacher.check_options(options.given())
        task, how["teacher_labels"] = teacher.task, teacher.labels
    train = Reader(
        *(data, options, schema_of(task)),
        valid_column=options.valid_column,
        weight=options.weight,
        shares=shares_of(options.mix),
        **how,
    )
    if options.valid is None:
        return [train]
    unsampled, how["trained_on"] = options.updated(max_rows=None), train.for_validation
    return [train, Reader(options.valid, unsampled, train.schema, **how)]


def prepare_job(
    readers: list[Reader],
    options: TrainOptions,
    base: BaseModel,
    teacher: Teacher | None,
    stored: Recipe | None,
    stack: ExitStack,
    listener: Listener,
    code: UserCode,
) -> Job:
    """`stored` is the recipe of the run that is being resumed. `stack` closes the token stores."""

    def warn(message: str) -> None:
        listener(Notice(message))

    reader, has_answers = readers[0], readers[0].has_answers
    task_class = find_task(options.task or default_task_name(reader.schema), base)
    base.check_head(task_class.head, task_class.name)
    given, no_merge = options.given(RecipeOptions), bool(options.no_merge)
    recipe = stored or defaults.new_recipe(given, base, task_class, warn, no_merge=no_merge)

    length = stored.max_length if stored else options.max_length
    base, tokenizer = model_and_tokenizer(
        base, task_class.head, recipe, length, reader, resuming=bool(stored)
    )
    length = length or task_class.default_max_length(tokenizer.max_length, has_answers=has_answers)
    tokenizer, recipe = tokenizer.limited_to(length), replace(recipe, max_length=length)
    # A resumed run must go on reading pairs as its weights have learnt them.
    if reader.has_pairs and not stored:
        _separate_pairs(tokenizer, warn)
    encoder = task_class.encoder(tokenizer, base, recipe, has_answers=has_answers)
    recipe = recipe_for_mining(readers, recipe, is_new=not stored)
    for each in readers if teacher else ():
        # The teacher reads the rows too, with its own tokenizer.
        each.read_ahead()
    stores = dataset.open_stores(readers, encoder, stack, listener)
    if teacher:
        for each, store in zip(readers, stores, strict=True):
            teacher.check_rows(each, store.label_places, several_labels=store.several_labels)

    # Only the rows show whether a classifier has several labels a row.
    task_class = find_task(task_class.name, base, several_labels=stores[0].several_labels)
    if not stored:
        recipe = little_data.adapted(recipe, options, base, task_class, stores, readers, code)
    held_out = holdout.held_out_rows(
        stores, recipe, reader.valid_column, warn, streamed=encoder.streamed
    )
    # Every fold's model gets every label, even one whose only row it holds out.
    trained = ~held_out | bool(recipe.folds)
    task_class, head, labels = choose_head(
        *(task_class, base, stores, readers, trained, options.labels, warn),
        resumed=bool(stored),
        taught=teacher.labels if teacher else (),
    )
    train, valid = dataset.splits(
        stores, held_out, labels, reader.shares, streamed=encoder.streamed
    )
    mining = None
    if recipe.hard_negatives:
        resumed_from = Path(options.out or "").expanduser() / CHECKPOINT_FOLDER if stored else None
        train, valid, mining = with_negatives(
            readers, train, valid, recipe, encoder, base, resumed_from, stack, listener
        )
    mix = dataset.mixed_sources(train, reader, recipe)
    dataset.check_validation(valid, labels, readers[-1].name, recipe)

    for split in filter(None, (train, valid)) if task_class.needs_reference else ():
        # Filled in before step 1, by `training/reference.py`.
        split.computed["reference"] = np.zeros((len(split), 2), dtype=np.float32)
    recipe = stored or task_class.recipe_for_rows(recipe, train)
    if recipe.max_target_length and not stored and "max_target_length" not in given:
        recipe = defaults.with_target_length(recipe, stores)
    sources = [source for store in stores for source in store.account.sources]
    # With a teacher, the first file may lack the labels that the others have.
    roles = {role for source in sources for role in source.get("columns", ())}
    context = TaskContext(labels, recipe, tokenizer, base, has_answers, roles, train)
    context = replace(context, has_qrels=bool(reader.qrels))
    task, teaching = task_class.create(context), None
    if teacher:
        task = student = teacher.student_of(task, train, valid, recipe, code, warn)
        to_agree_on = [(readers[-1], valid)] if valid and not student.validates_on_labels else []
        teaching = Teaching(teacher, [(mining.rows if mining else reader, train), *to_agree_on])
    task = customised(task, code)
    defaults.refuse_unused_with_rows(recipe, task, code, base, has_answers=has_answers)
    search, judged, first_stage = None, "", None
    if valid and (qrels := readers[-1].qrels):
        queries = qrels.query_ids(None if readers[1:] else valid.store.row_indices()[valid.rows])
        search = task.corpus_search(qrels, queries, encoder, progress_to(listener))
        judged = qrels.digest(queries)
        if "candidates" in task.options:
            found = Candidates(readers[-1], queries)
            task, first_stage = task.for_candidates(found), found.description
            store = stack.enter_context(open_store(found, encoder, progress_to(listener)))
            valid, judged = Split(store, np.arange(len(store)), ()), f"{judged}-{found.depth}"
    for message in task.warnings() + (search.warnings() if search else []):
        warn(message)
    recipe = stored or defaults.with_metric(recipe, given.get("metric"), task)
    active_ids, examples = train.distinct_ids(), task.examples_to_write(train)
    training = TrainingSetup(recipe, active_ids, encoder.stop_ids, examples)
    spec = base.spec(head, tokenizer, training)
    if warning := spec.disk_warning(sum(int(store.lengths.sum()) for store in stores)):
        warn(warning)
    rows = {
        "train": len(train),
        "valid": len(valid or ()),
        "read": sum(store.read for store in stores),
        "skipped": sum(store.account.skipped for store in stores),
        "cut": sum(store.cut for store in stores),
        "labels": len(labels),
        "answers": has_answers,
        "left_out": sum(store.account.left_out for store in stores),
        "reading": READING_VERSION,
        "sources": sources,
        "digests": [store.digest for store in stores],
        "held_out": hashlib.sha256(np.packbits(held_out).tobytes()).hexdigest(),
        "valid_digest": judged or (valid and holdout.content_digest(valid)),
        "search_digest": judged,
        "first_stage": first_stage,
        "overlap": holdout.overlap(stores, held_out),
        "mix": mix,
        "negatives": mining and mining.summary,
    }
    tokenizer = tokenizer.without_vocabulary()
    return Job(
        base,
        spec,
        recipe,
        task,
        tokenizer,
        stores[0],
        train,
        valid,
        rows,
        code,
        teaching,
        mining,
        search,
    )


def _separate_pairs(tokenizer: Tokenizer, warn: Callable[[str], None]) -> None:
    if isinstance(tokenizer, HubTokenizer) and (token := tokenizer.separate_pairs()):
        warn(
            f"This tokenizer would join a pair's texts with nothing between them, so {token} is "
            "put there. The saved tokenizer does the same."
        )
