"""`snugfit evaluate` and `snugfit predict`, by one model or by the average of several."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from snugfit.data.batches import Batch, Split
from snugfit.data.reader import Reader
from snugfit.data.store import Store, open_store
from snugfit.errors import InputError, did_you_mean, listing
from snugfit.events import Listener, Notice, Reading
from snugfit.jobs.fitting import open_budget
from snugfit.jobs.kinds import encoder_for, is_streamed
from snugfit.jobs.loaded import Loaded
from snugfit.models.network import PER_TOKEN, TASK_OF_KIND
from snugfit.options import ReadOptions, UseOptions
from snugfit.results import Prediction, Scores
from snugfit.training.scoring import readings_of

_MOST_OUTPUTS = 2**19
_PROMPTS_AT_ONCE = 64


class Predictor:
    def __init__(self, folder: str, options: UseOptions, listener: Listener) -> None:
        self._listener, self._budget = listener, open_budget(options, listener)
        self._first = first = Loaded(folder, options, self._budget, listener)
        self.task, self._kind, self._members = first.task, first.model.kind, [first]
        for name in options.ensemble or ():
            if self._kind in PER_TOKEN:
                raise InputError("--ensemble averages classifiers and regression models only.")
            self._members.append(other := Loaded(name, options, self._budget, listener))
            if (other.model.kind, other.task.labels) != (self._kind, self.task.labels):
                raise InputError(
                    f"--ensemble {name} has another task or other labels than {folder}."
                )

    @contextmanager
    def _computing(self, member: Loaded) -> Iterator[None]:
        device = self._budget.device
        with device.computing(member.precision), device.held_to(self._budget.working.limit):
            yield

    def _averaged(self, readings: Sequence[np.ndarray]) -> np.ndarray:
        return self.task.average(readings) if len(readings) > 1 else readings[0]

    def _reader(self, data: Any, options: ReadOptions, **how: Any) -> Reader:
        record = self._first.record
        separator = options.label_separator or record.get("options", {}).get("label_separator")
        own: dict[str, Any] = {"task": TASK_OF_KIND[self._kind], "label_separator": separator}
        how["trained_on"] = record["rows"]["sources"][0] if record else None
        return Reader(data, replace(options, **own), one_label=self._kind == "classify", **how)

    def _report(self, reader: Reader, warnings: list[str], cut: int, rows: int) -> None:
        for note in warnings:
            self._listener(Notice(f"{reader.name}: {note}"))
        if cut:
            self._listener(Notice(f"{cut:,} of {rows:,} rows were longer than the model reads."))

    def predict(self, data: Any, options: ReadOptions, keep: Sequence[str]) -> Iterator[Prediction]:
        reader, done, cut = self._reader(data, options, purpose="predict", keep=keep), 0, 0
        ways = [member.answering() for member in self._members]
        most_rows = max(1, _MOST_OUTPUTS // max(len(self.task.labels), 1))
        most_rows = _PROMPTS_AT_ONCE if self._kind == "causal" else most_rows
        for rows, examples in ways[0][0].stream(reader, most_rows):
            readings: list[list[np.ndarray]] = []
            for member, (encoder, answer) in zip(self._members, ways, strict=True):
                with self._computing(member):
                    readings.append(
                        answer(Batch.of(encoder.encode(rows) if readings else examples))
                    )
            for example, *own in zip(examples, *readings, strict=True):
                row = example.row
                answered = (
                    Prediction(skipped=row.skipped)
                    if row.skipped
                    else self.task.decode(self._averaged(own), example, self._first.tokens.spell)
                )
                yield replace(answered, kept=row.kept) if row.kept else answered
            done += len(rows)
            cut += sum(example.uncut > len(example.ids) for example in examples)
            self._listener(Reading(done, None))
        self._report(reader, reader.account.warnings(), cut, done)

    def evaluate(self, data: Any, options: ReadOptions) -> Scores:
        reader, done = self._reader(data, options), 0
        answers = reader.has_answers
        task = self._first.task_for(answers=answers)
        if len(self._members) > 1:
            reader.read_ahead()
        with ExitStack() as stack:
            splits = [self._split(member, reader, answers, stack) for member in self._members]
            store, scorer = splits[0].store, task.scorer()
            self._report(reader, store.account.warnings(), store.cut, store.read)
            self._check_labels(store, reader.name)
            for batches in zip(*(split.in_order() for split in splits), strict=True):
                readings = []
                for member, batch in zip(self._members, batches, strict=True):
                    with self._computing(member):
                        posed = task.pose(batch, None)
                        readings.append(readings_of(member.network, member.runner, task, posed))
                scorer.add(self._averaged(readings), batches[0])
                done += len(batches[0].ids)
                self._listener(Reading(done, done / len(store)))
        scores: Any = scorer.scores()
        if scores["loss"] is None:
            raise InputError(f"{reader.name} has too few tokens for the model to guess any.")
        return Scores(rows=store.read, skipped=store.account.skipped, **scores)

    def _split(self, member: Loaded, reader: Reader, answers: bool, stack: ExitStack) -> Split:
        encoder = encoder_for(member.model, member.tokens, member.long, answers=answers)
        opened = open_store(reader, encoder, lambda *done: self._listener(Reading(*done)))
        store, labels = stack.enter_context(opened), list(self.task.labels)
        return Split(store, np.arange(len(store)), labels, streamed=is_streamed(member.model))

    def _check_labels(self, store: Store, name: str) -> None:
        known = set(self.task.labels)
        for label, place in store.label_places.items():
            if label not in known:
                raise InputError(
                    f"{name}, {place}: the model does not know the label {label!r}. It knows "
                    f"{listing(self.task.labels)}.{did_you_mean(label, known)}"
                )
