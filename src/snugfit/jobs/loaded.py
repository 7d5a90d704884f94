"""A trained model, loaded inside a budget to read rows or to write."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.data.encoders.chats import PromptEncoder
from snugfit.data.encoders.encoder import Encoder
from snugfit.errors import InputError
from snugfit.events import Listener, Notice
from snugfit.jobs.fitting import (
    fit,
    generation_cost,
    inference_cost,
    network_demand,
    settle_precision,
)
from snugfit.jobs.kinds import encoder_for, task_for
from snugfit.jobs.resuming import stored_recipe
from snugfit.jobs.settling import settle_max_length
from snugfit.memory.budget import Budget
from snugfit.memory.pieces import Piece
from snugfit.memory.plan import Demand
from snugfit.models.names import model_name
from snugfit.models.network import TASK_OF_KIND, Network, Setup
from snugfit.models.opening import open_model
from snugfit.options import UseOptions
from snugfit.recipe import Recipe
from snugfit.tasks.task import Task
from snugfit.training.folder import read_record, record_warning
from snugfit.training.scoring import readings_of, redone_if_overflowing
from snugfit.units import MIB

# The rows in flight and the tokenizer's work on them.
_STREAMING_BYTES = 32 * MIB
_PLANNED_LENGTH = 512
_NEW_TOKENS = 128

Answer = Callable[[Batch], list[np.ndarray]]


class Loaded:
    def __init__(
        self, folder: str, options: UseOptions, budget: Budget, listener: Listener
    ) -> None:
        self._options, self._budget = options, budget
        self.split_stops: list[str] = []
        """Texts that end an answer, and are not single tokens."""
        self.record = record = read_record(Path(name := model_name(folder))) or {}
        if warning := record_warning(Path(name)):
            listener(Notice(warning))
        if record and not record["finished"]:
            step = record["best_step"] or record["step"]
            listener(Notice(f"The run in {folder} is unfinished. These are step {step}'s weights."))
        self.model = model = open_model(name)
        model.check_trained()
        if options.task not in (None, task := TASK_OF_KIND[model.kind]):
            raise InputError(f"{folder} is a model for --task {task}, not {options.task}.")
        model.follow(Recipe())
        self.precision = settle_precision(options, model, budget, listener)
        self._recipe = stored_recipe(record) if record else model.usual_recipe
        self.long = options.long or self._recipe.long
        length = options.max_length or (self._recipe.max_length if record else None)
        self.tokens = model.tokens(settle_max_length(length, model, blocks=model.kind == "causal"))
        self._answers = bool(record["rows"].get("answers") if record else model.chats)
        self.task = self.task_for(answers=self._answers)

        with budget.device.computing():
            self._fitted = fit(
                *(model, budget, self.precision, listener),
                measure=self._demand,
                setup=Setup(self.tokens.sample, self.tokens.max_length),
            )
        if self._fitted.network is None:
            raise self._fitted.plan.refusal("It would take less with a lower --max-length.")
        self.network = self._fitted.network
        self._notify = lambda message: listener(Notice(message))
        self._runner = self._fitted.runner(notify=self._notify)

    def task_for(self, *, answers: bool) -> Task:
        model = self.model
        return task_for(model.kind, self.tokens, model.labels, self._recipe, answers=answers)

    def _demand(self, network: Network) -> Demand:
        cost = inference_cost(network, self.task, self.tokens.max_length)
        writes = self.model.kind == "causal" and not network.layout.recurrent
        self._generation_cost = generation_cost(network, self.tokens.max_length) if writes else cost
        # The rows are not known yet. One that is longer still runs alone, under the watch.
        length = min(self.tokens.max_length, network.layout.reach or _PLANNED_LENGTH)
        lengths = np.full(network.layout.most_piece_tokens(self._budget.device) // length, length)
        return Demand(
            **network_demand(self.model, network),
            bookkeeping=_STREAMING_BYTES,
            cost=cost,
            inference_cost=cost,
            validation=self._generation_cost.peak([length]),
            batches=[lengths],
            longest=lengths,
        )

    def answering(self) -> tuple[Encoder, Answer]:
        """How rows are put to the model, and what gives the readings of each."""
        if self.model.kind == "causal":
            return self._generation()
        # A text to fill in is cut, since its passages would be several answers.
        long = self.long or ("start" if self.model.kind == "masked" else None)
        return encoder_for(self.model, self.tokens, long, answers=False), self._readings

    def read(self, task: Task, posed: Batch) -> np.ndarray:
        with self._refusing_nan():
            return readings_of(self.network, self._runner, task, posed)

    @contextmanager
    def _refusing_nan(self) -> Iterator[None]:
        try:
            yield
        except FloatingPointError:
            raise InputError(
                f"{self.model.name} gives outputs that are not finite numbers, so it has no "
                "answer. Its weights are damaged, or its training diverged."
            ) from None

    def _readings(self, batch: Batch) -> list[np.ndarray]:
        asked = self.task.ask(batch)
        readings = self.read(self.task, asked)
        # A row that was posed as several windows has their outputs one after another.
        whole = asked if len(asked.ids) == len(batch.ids) else batch
        return np.split(readings, self.task.output_counts(whole).cumsum()[:-1])

    def _generation(self) -> tuple[Encoder, Answer]:
        if self.model.backward:
            raise InputError(
                "A backward model reads from right to left, so it cannot go on writing."
            )
        tokens, options = self.tokens, self._options
        limit = options.max_length or self.model.length_limit() or _PLANNED_LENGTH
        most = options.max_new_tokens or min(_NEW_TOKENS, limit // 2)
        if most + len(tokens.before) + len(tokens.after) >= limit:
            raise InputError(
                f"--max-new-tokens {most} leaves no room in {limit} tokens for a prompt."
            )
        encoder = PromptEncoder(tokens.limited_to(limit - most), as_chat=self._answers)
        self.split_stops, stops = encoder.split_stops, [*tokens.end, *encoder.stop_ids]
        network = self.network
        runner = self._fitted.runner(
            self._generation_cost,
            layout=replace(network.layout, padded=True),
            context=functools.partial(network.running, generating=True),
            notify=self._notify,
        )

        def generate(batch: Batch) -> list[np.ndarray]:
            def work(piece: Piece) -> list[np.ndarray]:
                prompts = batch.take(piece.rows).ids
                write = functools.partial(network.generate, prompts, most, stops)
                return redone_if_overflowing(network, runner, write)

            with torch.no_grad(), self._refusing_nan():
                done = runner.run(batch.lengths + most, work)
            by_row = {row: ids for p, own in done for row, ids in zip(p.rows, own, strict=True)}
            return [by_row[row] for row in sorted(by_row)]

        return encoder, generate
