"""`snugfit evaluate` and `snugfit predict`: a trained model, run inside a budget."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.data.batches import Batch, Split
from snugfit.data.encoders.chats import PromptEncoder
from snugfit.data.encoders.encoder import Encoder
from snugfit.data.encoders.tokens import Tokens
from snugfit.data.reader import Reader
from snugfit.data.store import Store, open_store
from snugfit.errors import InputError, did_you_mean, listing
from snugfit.events import Listener, Notice, Reading
from snugfit.jobs.fitting import fit, inference_cost, network_demand, open_budget
from snugfit.jobs.kinds import encoder_for, task_for
from snugfit.jobs.resuming import stored_recipe
from snugfit.jobs.settling import settle_max_length
from snugfit.memory.plan import Demand
from snugfit.models.hub import load_tokenizer, model_name
from snugfit.models.network import TASK_OF_KIND, Network, Setup
from snugfit.models.transformer.pretrained import Pretrained
from snugfit.options import ReadOptions, UseOptions
from snugfit.recipe import Recipe
from snugfit.results import Prediction, Scores
from snugfit.tasks.task import Task
from snugfit.training.folder import read_record
from snugfit.training.scoring import readings_of, score
from snugfit.units import MIB

# The rows in flight and the tokenizer's work on them.
_STREAMING_BYTES = 32 * MIB
_PLANNED_LENGTH = 512
_MOST_OUTPUTS = 2**19
_PROMPTS_AT_ONCE = 64
_NEW_TOKENS = 128


class Predictor:
    def __init__(self, folder: str, options: UseOptions, listener: Listener) -> None:
        self._listener, self._options = listener, options
        self._budget, self._precision = open_budget(options, listener)
        name = model_name(folder)
        record = read_record(Path(name)) or {}
        if record and not record["finished"]:
            step = record["best_step"] or record["step"]
            listener(Notice(f"The run in {folder} is unfinished. These are step {step}'s weights."))
        self._model, tokenizer = Pretrained(name), load_tokenizer(name)
        model, self._task_name = self._model, TASK_OF_KIND[self._model.kind]
        if options.task not in (None, self._task_name):
            raise InputError(
                f"{folder} is a model for --task {self._task_name}, not {options.task}."
            )
        model.check_kind()
        model.agree_on_padding(tokenizer)
        self._recipe = stored_recipe(record) if record else Recipe()
        self._long = options.long or self._recipe.long
        length = options.max_length or (self._recipe.max_length if record else None)
        length = settle_max_length(length, model, tokenizer, blocks=model.kind == "causal")
        self._tokens = Tokens(tokenizer, length)
        self._trained_on = record["rows"]["sources"][0] if record else None
        self._separator = record.get("options", {}).get("label_separator")
        self._answers = record["rows"].get("answers") if record else tokenizer.chat_template
        self.task = self._task(answers=bool(self._answers))

        with self._budget.device.computing(self._precision):
            self._fitted = fit(
                *(model, self._budget, self._precision, listener),
                measure=self._demand,
                setup=Setup(self._tokens.sample, length),
            )
        if self._fitted.network is None:
            raise self._fitted.plan.refusal("It would take less with a lower --max-length.")
        self._network = self._fitted.network
        self._runner = self._fitted.runner(notify=lambda message: listener(Notice(message)))

    def _task(self, *, answers: bool) -> Task:
        model = self._model
        return task_for(model.kind, self._tokens, model.labels, self._recipe, answers=answers)

    def _demand(self, network: Network) -> Demand:
        cost = inference_cost(network, self.task, self._tokens.max_length)
        # The rows are not known yet. One that is longer still runs alone, under the watch.
        length = min(self._tokens.max_length, _PLANNED_LENGTH)
        lengths = np.full(self._budget.device.most_piece_tokens // length, length)
        return Demand(
            **network_demand(self._model, network),
            bookkeeping=_STREAMING_BYTES,
            cost=cost,
            inference_cost=cost,
            batches=[lengths],
            longest=lengths,
        )

    @contextmanager
    def _computing(self) -> Iterator[None]:
        device = self._budget.device
        with device.computing(self._precision), device.held_to(self._budget.working.limit):
            yield

    def _reader(self, data: Any, options: ReadOptions, **how: Any) -> Reader:
        own: dict[str, Any] = {"task": self._task_name}
        own["label_separator"] = options.label_separator or self._separator
        one_label = self._model.kind == "classify"
        return Reader(
            data, replace(options, **own), trained_on=self._trained_on, one_label=one_label, **how
        )

    def _report(self, reader: Reader, warnings: list[str], cut: int, rows: int) -> None:
        for note in warnings:
            self._listener(Notice(f"{reader.name}: {note}"))
        if cut:
            self._listener(Notice(f"{cut:,} of {rows:,} rows were longer than the model reads."))

    def predict(self, data: Any, options: ReadOptions, keep: Sequence[str]) -> Iterator[Prediction]:
        reader = self._reader(data, options, purpose="predict", keep=keep)
        kind, done, cut = self._model.kind, 0, 0
        if kind == "causal":
            encoder, answer, most_rows = *self._generation(), _PROMPTS_AT_ONCE
        else:
            # A text to fill in is cut, since its passages would be several answers.
            long = self._long or ("start" if kind == "masked" else None)
            encoder, answer = encoder_for(kind, self._tokens, long, answers=False), self._readings
            most_rows = max(1, _MOST_OUTPUTS // max(len(self.task.labels), 1))
        spell = functools.partial(
            self._tokens.tokenizer.decode,
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        for rows, examples in encoder.stream(reader, most_rows):
            with self._computing():
                readings = answer(Batch.of(examples))
            for example, own in zip(examples, readings, strict=True):
                row = example.row
                answered = (
                    Prediction(skipped=row.skipped)
                    if row.skipped
                    else self.task.decode(own, example, spell)
                )
                yield replace(answered, kept=row.kept) if row.kept else answered
            done += len(rows)
            cut += sum(example.uncut > len(example.ids) for example in examples)
            self._listener(Reading(done, None))
        self._report(reader, reader.account.warnings(), cut, done)

    def _readings(self, batch: Batch) -> list[np.ndarray]:
        asked = self.task.ask(batch)
        readings = readings_of(self._network, self._runner, self.task, asked)
        # A row that was posed as several windows has their outputs one after another.
        whole = asked if len(asked.ids) == len(batch.ids) else batch
        return np.split(readings, self.task.output_counts(whole).cumsum()[:-1])

    def _generation(self) -> tuple[Encoder, Any]:
        tokenizer = self._tokens.tokenizer
        limit = settle_max_length(self._options.max_length, self._model, tokenizer)
        most = self._options.max_new_tokens or min(_NEW_TOKENS, limit // 2)
        if most + len(self._tokens.before) + len(self._tokens.after) >= limit:
            raise InputError(
                f"--max-new-tokens {most} leaves no room in {limit} tokens for a prompt."
            )
        stops = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        runner = self._fitted.runner(padded=True)

        def generate(batch: Batch) -> list[np.ndarray]:
            with torch.no_grad():
                done = runner.run(
                    batch.lengths + most,
                    lambda piece: self._network.generate(batch.take(piece.rows).ids, most, stops),
                )
            by_row = {row: ids for p, own in done for row, ids in zip(p.rows, own, strict=True)}
            return [by_row[row] for row in sorted(by_row)]

        return PromptEncoder(Tokens(tokenizer, limit - most), as_chat=bool(self._answers)), generate

    def evaluate(self, data: Any, options: ReadOptions) -> Scores:
        reader = self._reader(data, options)
        answers = reader.has_answers
        encoder = encoder_for(self._model.kind, self._tokens, self._long, answers=answers)
        with open_store(reader, encoder, lambda *done: self._listener(Reading(*done))) as store:
            self._report(reader, store.account.warnings(), store.cut, store.read)
            self._check_labels(store, reader.name)
            rows = Split(store, np.arange(len(store)), list(self.task.labels))

            def batches() -> Iterator[Batch]:
                done = 0
                for batch in rows.in_order():
                    yield batch
                    done += len(batch.ids)
                    self._listener(Reading(done, done / len(rows)))

            with self._computing():
                scores: Any = score(
                    self._network, self._runner, self._task(answers=answers), batches()
                )
        if scores["loss"] is None:
            raise InputError(f"{reader.name} has too few tokens for the model to guess any.")
        return Scores(rows=store.read, skipped=store.account.skipped, **scores)

    def _check_labels(self, store: Store, name: str) -> None:
        known = set(self.task.labels)
        for label, place in store.label_places.items():
            if label not in known:
                raise InputError(
                    f"{name}, {place}: the model does not know the label {label!r}. It knows "
                    f"{listing(self.task.labels)}.{did_you_mean(label, known)}"
                )
