"""`snugfit evaluate` and `snugfit predict`: a trained model, run inside a budget."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.data.batches import Batch
from snugfit.data.reader import Reader
from snugfit.data.roles import Row
from snugfit.data.tokenizing import Encoder
from snugfit.errors import InputError, did_you_mean, listing
from snugfit.events import Listener, Notice, Reading
from snugfit.jobs.fitting import fit, inference_cost, open_budget
from snugfit.jobs.preparing import settle_max_length
from snugfit.memory.plan import Demand
from snugfit.models.hub import load_tokenizer, model_name
from snugfit.models.network import Network
from snugfit.models.transformer.pretrained import Pretrained
from snugfit.options import ReadOptions, UseOptions
from snugfit.results import Prediction, Scores
from snugfit.tasks.classify import Classify
from snugfit.training.folder import read_record
from snugfit.training.scoring import outputs_of
from snugfit.units import MIB

# The rows in flight and the tokenizer's work on them.
_STREAMING_BYTES = 32 * MIB
_PLANNED_LENGTH = 512
_MOST_OUTPUTS = 2**19


class Predictor:
    def __init__(self, folder: str, options: UseOptions, listener: Listener) -> None:
        self._listener = listener
        self._budget, self._precision = open_budget(options, listener)
        name = model_name(folder)
        record = read_record(Path(name)) or {}
        if record and not record["finished"]:
            step = record["best_step"] or record["step"]
            listener(Notice(f"The run in {folder} is unfinished. These are step {step}'s weights."))
        model, tokenizer = Pretrained(name), load_tokenizer(name)
        if len(model.labels) < 2 or model.config.problem_type == "multi_label_classification":
            raise InputError(f"{folder} is not a classifier that gives one label a row.")
        model.agree_on_padding(tokenizer)
        trained_length = record["recipe"]["max_length"] if record else None
        max_length = settle_max_length(options.max_length or trained_length, model, tokenizer)
        self._trained_on = record["rows"]["sources"][0] if record else None
        self._encoder = Encoder(tokenizer, max_length)
        self.task = Classify(model.labels)

        def measure(network: Network) -> Demand:
            cost = inference_cost(network, max_length)
            # The rows are not known yet. One that is longer still runs alone, under the watch.
            length = min(max_length, _PLANNED_LENGTH)
            lengths = np.full(self._budget.device.most_piece_tokens // length, length)
            return Demand(
                weights=network.weight_bytes(),
                loading=model.loading_bytes(network.weight_bytes()),
                bookkeeping=_STREAMING_BYTES,
                cost=cost,
                inference_cost=cost,
                batches=[lengths],
                longest=lengths,
            )

        with self._budget.device.computing(self._precision):
            fitted = fit(
                *(model, self._budget, self._precision, listener),
                measure=measure,
                max_length=max_length,
                sample=self._encoder.sample,
                active_ids=None,
            )
        if fitted.network is None:
            raise fitted.plan.refusal("It would take less with a lower --max-length.")
        self._network = fitted.network
        self._runner = fitted.runner(notify=lambda message: listener(Notice(message)))

    def _outputs(self, reader: Reader) -> Iterator[tuple[Sequence[Row], list[np.ndarray]]]:
        device, done, cut = self._budget.device, 0, 0
        most_rows = max(1, _MOST_OUTPUTS // len(self.task.labels))
        for rows, encoded in self._encoder.stream(reader, most_rows):
            batch = Batch([np.array(ids) for ids in encoded.ids], np.empty(len(rows)))
            with device.computing(self._precision), device.held_to(self._budget.working.limit):
                outputs = outputs_of(self._network, self._runner, batch)
            yield rows, outputs
            done += len(rows)
            cut += sum(length > self._encoder.max_length for length in encoded.uncut)
            self._listener(Reading(done, reader.fraction()))
        for note in reader.account.warnings():
            self._listener(Notice(f"{reader.name}: {note}"))
        if cut:
            limit = self._encoder.max_length
            self._listener(Notice(f"{cut:,} of {done:,} rows were cut to {limit} tokens."))

    def predict(self, data: Any, options: ReadOptions, keep: Sequence[str]) -> Iterator[Prediction]:
        reader = Reader(data, options, purpose="predict", keep=keep, trained_on=self._trained_on)
        for rows, outputs in self._outputs(reader):
            for row, output in zip(rows, outputs, strict=True):
                answer = (
                    Prediction(skipped=row.skipped) if row.skipped else self.task.decode(output)
                )
                yield replace(answer, kept=row.kept) if row.kept else answer

    def evaluate(self, data: Any, options: ReadOptions) -> Scores:
        reader = Reader(data, options, trained_on=self._trained_on)
        numbers = {label: number for number, label in enumerate(self.task.labels)}
        scorer, scored = self.task.scorer(), 0
        for rows, outputs in self._outputs(reader):
            for row in rows:
                if row.label not in numbers:
                    raise InputError(
                        f"{reader.name}, {reader.place(row.source, row.number)}: the model does "
                        f"not know the label {row.label!r}. It knows {listing(numbers)}."
                        + did_you_mean(str(row.label), numbers)
                    )
            scorer.add(np.stack(outputs), np.array([numbers[str(row.label)] for row in rows]))
            scored += len(rows)
        scores: dict[str, Any] = scorer.scores()
        return Scores(rows=scored, skipped=reader.account.skipped, **scores)
