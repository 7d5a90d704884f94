"""One trained model, loaded inside a budget to predict or to generate."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.data.encoders.chats import PromptEncoder
from snugfit.data.encoders.encoder import Encoder
from snugfit.engine.budget import Budget
from snugfit.engine.cost import Cost
from snugfit.engine.microbatch import MicroBatch
from snugfit.engine.plan import MemoryNeeds
from snugfit.engine.runner import Runner
from snugfit.errors import InputError
from snugfit.events import Listener, Notice
from snugfit.inference import loader
from snugfit.inference.forward import predict_batch, retry_in_fp32
from snugfit.models.network import Network
from snugfit.models.registry import model_name, open_model
from snugfit.models.sampling import Sampler
from snugfit.options import UseOptions, flag
from snugfit.run_files import (
    ADAPTER_CONFIG,
    ADAPTER_FOLDER,
    Record,
    read_record,
    record_warning,
    stored_recipe,
)
from snugfit.tasks.registry import task_of_kind, task_of_model
from snugfit.tasks.task import Task, TaskContext
from snugfit.units import MIB

# For the rows that have been read but not yet answered, and the tokenizer's work on them.
_STREAMING_BYTES = 32 * MIB
_PLANNED_LENGTH = 512
_NEW_TOKENS = 128

PredictRows = Callable[[Batch], list[np.ndarray]]


def _record_of(name: str, listener: Listener) -> Record:
    folder = Path(name)
    if folder.name == ADAPTER_FOLDER and (folder / ADAPTER_CONFIG).exists():
        folder = folder.parent
    record = read_record(folder) or {}
    if warning := record_warning(folder):
        listener(Notice(warning))
    if record and not record["finished"]:
        step = record["best_step"] or record["step"]
        listener(Notice(f"The run in {name} is unfinished. These are step {step}'s weights."))
    return record


class TrainedModel:
    def __init__(
        self, folder: str, options: UseOptions, budget: Budget, listener: Listener
    ) -> None:
        self._options, self._budget = options, budget
        self._warn = lambda message: listener(Notice(message))
        self.stop_strings: list[str] = []
        """Texts that end a generated answer and are not single tokens."""
        self.record = record = _record_of(name := model_name(folder), listener)
        self.base = base = open_model(name)
        if not (head := base.saved_head):
            raise InputError(f"{name} is a new model. Train it first: snugfit train.")
        self._task_class = task = (
            task_of_kind(record["kind"], base) if record else task_of_model(base)
        )
        base.check_head(head, task.name)
        if options.task not in (None, task.name):
            raise InputError(f"{folder} is a model for --task {task.name}, not {options.task}.")
        for option in ("temperature", "top_p"):
            if option in options.given() and not task.generates:
                raise InputError(f"{flag(option)} applies only to a model that generates text.")
        precision = loader.choose_precision(options, base, budget, listener)

        self._recipe = recipe = stored_recipe(record) if record else base.default_recipe(head)
        self.long = options.long or recipe.long
        length = options.max_length or (recipe.max_length if record else None)
        tokenizer = base.tokenizer(head, recipe, length)
        default = task.default_max_length(tokenizer.max_length, has_answers=False)
        self.tokenizer = tokenizer.limited_to(length or default)
        chats = record["rows"].get("answers") if record else tokenizer.has_chat_template
        self._labels, self._is_chat_model = head.labels, bool(chats)
        self.task = self.task_for(has_answers=self._is_chat_model)

        self._spec = base.spec(head, self.tokenizer, None)
        with budget.device.computing():
            planned = loader.plan_and_load(self._spec, budget, precision, self._needs, listener)
        if planned.network is None:
            raise planned.plan.refusal("It would take less with a lower --max-length.")
        self._plan, self._network = planned.plan, planned.network
        module, context = planned.network.module, planned.network.running
        self._offload = functools.partial(
            loader.offload_weights, planned.network, budget, planned.plan
        )
        self._runner = Runner(
            module,
            budget,
            self._plan,
            context=context,
            offload_weights=self._offload,
            warn=self._warn,
        )

    def task_for(self, *, has_answers: bool) -> Task:
        context = TaskContext(list(self._labels), self._recipe, self.tokenizer, has_answers)
        return self._task_class.create(context)

    def _needs(self, network: Network) -> MemoryNeeds:
        layout, max_length = network.layout, self.tokenizer.max_length
        cost = loader.inference_cost(network, self.task, max_length)
        has_cache = self.task.generates and not self.base.carries_state
        self._generation_cost = _generation_cost(network, max_length) if has_cache else cost
        # The rows are not known yet. One that is longer than planned runs alone, and is monitored.
        length = min(max_length, layout.chunk_length or _PLANNED_LENGTH)
        tokens = layout.size_factor * self._budget.device.max_micro_batch_tokens
        lengths = np.full(tokens // length, length)
        return MemoryNeeds(
            **loader.model_needs(self._spec, network, self._budget),
            training=False,
            # A forward pass is a third of training's arithmetic. Generation has one for each token.
            passes=3 * (_NEW_TOKENS if self.task.generates else 1),
            batches=[lengths],
            longest=lengths,
            cost=cost,
            validation=self._generation_cost.peak([length]),
            bookkeeping=_STREAMING_BYTES,
            staging=network.embedding_bytes,
        )

    def predict_batch(self, task: Task, batch: Batch) -> np.ndarray:
        with self._refusing_nan():
            return predict_batch(self._network, self._runner, task, batch)

    @contextmanager
    def _refusing_nan(self) -> Iterator[None]:
        try:
            yield
        except FloatingPointError:
            raise InputError(
                f"{self.base.name} gives outputs that are not finite numbers, so it has no "
                "answer. Its weights are damaged, or its training diverged."
            ) from None

    def row_predictor(self, first_row: int = 0) -> tuple[Encoder, PredictRows]:
        """An encoder for unlabelled rows, and a function that gives each row's predictions."""
        if self.task.generates:
            return self._generator(first_row)
        return self.task.prediction_encoder(self.tokenizer, self.base, self.long), self._by_row

    def _by_row(self, batch: Batch) -> list[np.ndarray]:
        inputs = self.task.without_targets(batch)
        predictions = self.predict_batch(self.task, inputs)
        # If a row became several windows, their outputs follow one another.
        rows = inputs if len(inputs.ids) == len(batch.ids) else batch
        return np.split(predictions, self.task.output_counts(rows).cumsum()[:-1])

    def _generator(self, first_row: int) -> tuple[Encoder, PredictRows]:
        tokenizer, options, network = self.tokenizer, self._options, self._network
        if tokenizer.backward:
            raise InputError(
                "A backward model reads from right to left, so it cannot go on writing."
            )
        limit = options.max_length or tokenizer.model_limit or _PLANNED_LENGTH
        new_tokens = options.max_new_tokens or min(_NEW_TOKENS, limit // 2)
        if new_tokens + len(tokenizer.before) + len(tokenizer.after) >= limit:
            raise InputError(
                f"--max-new-tokens {new_tokens} leaves no room in {limit} tokens for a prompt."
            )
        encoder = PromptEncoder(
            tokenizer.limited_to(limit - new_tokens), as_chat=self._is_chat_model
        )
        self.stop_strings, stops = encoder.stop_strings, [*tokenizer.end, *encoder.stop_ids]
        layout = replace(network.layout, padded=True)
        needs = replace(self._plan.needs, layout=layout, cost=self._generation_cost)
        context = functools.partial(network.running, generating=True)
        plan = replace(self._plan, needs=needs)
        runner = Runner(
            network.module,
            self._budget,
            plan,
            context=context,
            offload_weights=self._offload,
            warn=self._warn,
        )

        row_numbers = itertools.count(first_row)

        def generate(batch: Batch) -> list[np.ndarray]:
            numbers = np.array([next(row_numbers) for _ in batch.ids])

            def work(micro_batch: MicroBatch) -> list[np.ndarray]:
                prompts, rows = batch.take(micro_batch.rows).ids, numbers[micro_batch.rows]
                return retry_in_fp32(
                    network,
                    runner,
                    lambda: network.generate(prompts, new_tokens, stops, _sampler(options, rows)),
                )

            with torch.no_grad(), self._refusing_nan():
                done = runner.run(batch.lengths + new_tokens, work)
            by_row = dict(pair for m, ids in done for pair in zip(m.rows, ids, strict=True))
            return [by_row[row] for row in sorted(by_row)]

        return encoder, generate


def _sampler(options: UseOptions, rows: np.ndarray) -> Sampler | None:
    """None for greedy decoding. A row's draws depend only on the seed and its place in the file."""
    if options.temperature == 0 or (options.temperature is None and options.top_p is None):
        return None
    generators = [np.random.default_rng([options.seed or 0, row]) for row in rows.tolist()]
    return Sampler(options.temperature or 1.0, options.top_p or 1.0, generators)


def _generation_cost(network: Network, max_length: int) -> Cost:
    """Unlike a plain forward pass, generation keeps every layer's keys and values."""

    @torch.no_grad()
    def work(lengths: list[int]) -> None:
        network.generate(network.dummy_rows(lengths), 1, ())

    network.module.eval()
    return loader.measure_cost(network, work, max_length, set(), generating=True)
