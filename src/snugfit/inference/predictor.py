"""`snugfit evaluate` and `snugfit predict`, by one model or by the average of several."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.config.options import UseOptions
from snugfit.config.user_code import Metrics, UserCode
from snugfit.data.batch import Batch
from snugfit.data.candidates import Candidates
from snugfit.data.encoders.coverage import Coverage
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.reader import Reader
from snugfit.data.roles.choice import check_same_roles
from snugfit.data.row import LONG_ROW_CHARACTERS, Row, rows_at
from snugfit.data.schema import Target
from snugfit.data.sources import digest_of_files
from snugfit.data.splits import Split
from snugfit.data.spool import Spool
from snugfit.data.store import Store, open_store
from snugfit.engine.processes import ProcessGroup
from snugfit.errors import InputError, did_you_mean, listing
from snugfit.inference.analysis import check_names, check_workbook, write_mistakes, write_report
from snugfit.inference.loader import open_budget, report_overruns
from snugfit.inference.outputs import claimed
from snugfit.inference.trained_model import TrainedModel
from snugfit.models.model_files import checksums
from snugfit.models.registry import model_name
from snugfit.records.events import Listener, Notice, Reading, progress_to
from snugfit.records.export_files import holds_an_export
from snugfit.records.results import Prediction, Scores
from snugfit.reporting.prediction_file import Identity
from snugfit.reporting.report import evaluation_page
from snugfit.reporting.workbook import is_workbook
from snugfit.tasks.confidence import CoverageCurve
from snugfit.tasks.customised import customised
from snugfit.tasks.review import Review, with_texts
from snugfit.tasks.search import CorpusSearch
from snugfit.tasks.task import Task

_PROMPTS_AT_ONCE = 64
_WEIGHT_FILES = ("*.safetensors", "*.bin")
# What encoding a long row takes: for each word to tag, for each character of a text that is
# read whole, and for each character of a text that is cut.
_WORD_BYTES, _WHOLE_TEXT_BYTES, _CUT_TEXT_BYTES = 160, 32, 4
# More for each character of references and negatives, since a row keeps every one of them.
_FURTHER_TEXT_BYTES = 12
# And the most that a word can come to by the time that its answer is written.
_ANSWERED_WORD_BYTES = 800


class Predictor:
    def __init__(
        self,
        folder: str,
        options: UseOptions,
        listener: Listener,
        group: ProcessGroup | None = None,
    ) -> None:
        """Every process of a `group` must make the same calls, and gets all the results."""
        self._options, self._listener, self.group = options, listener, group or ProcessGroup()
        # An export runs on the CPU, and starting a GPU would only take RAM.
        on_cpu = not (options.device or options.ensemble) and holds_an_export(
            Path(model_name(folder))
        )
        self._budget = open_budget(options.updated(device="cpu") if on_cpu else options, listener)
        shared = options, self._budget, listener, self.group
        self._first = first = TrainedModel(folder, *shared)
        self.task, self._members = first.task, [first]
        self._min_score()
        for name in options.ensemble or ():
            if self.task.head.type != "SequenceClassification":
                raise InputError("--ensemble averages classifiers and regression models only.")
            self._members.append(other := TrainedModel(name, *shared))
            if (other.task.kind, other.task.labels) != (self.task.kind, self.task.labels):
                raise InputError(
                    f"--ensemble {name} has another task or other labels than {folder}."
                )

    def _min_score(self, reading: Mapping[str, Any] | None = None) -> float | None:
        """That of one call, or else the predictor's. Refused if the task has no use for it."""
        min_score, task = (reading or {}).get("min_score", self._options.min_score), self.task
        if min_score is not None and "min_score" not in task.options:
            instead = " Give --threshold." * task.several_labels
            raise InputError(f"--min-score does not apply to a {task.title}.{instead}")
        return min_score

    @contextmanager
    def _computing(self) -> Iterator[None]:
        device = self._budget.device
        with device.computing(), device.limited_to(self._budget.compute.limit):
            yield

    def _averaged(self, predictions: Sequence[np.ndarray]) -> np.ndarray:
        return self.task.average(predictions) if len(predictions) > 1 else predictions[0]

    def _reader(self, data: Any, reading: Mapping[str, Any] | None, **how: Any) -> Reader:
        """`reading` holds `ReadOptions` that overrule the predictor's for this data."""
        record, options = self._first.record, self._options.updated(**reading or {})
        separator = options.label_separator or record.get("options", {}).get("label_separator")
        task = self.task
        options = options.updated(task=task.name, label_separator=separator)
        one_label = task.schema.target is Target.LABELS and not task.several_labels
        how["trained_on"] = record["rows"]["sources"][0] if record else None
        how |= {"one_label": one_label, "on_long_row": self._on_long_row}
        schema = task.prediction_schema() if how.get("purpose") == "predict" else task.schema
        return Reader(data, options, schema, **how)

    def _on_long_row(self, row: Row, place: str) -> None:
        """The plan was made before any row was read."""
        words, whole = len(row.words or ()), not (self.task.cuts_rows or row.words)
        of_text = row.size * (_WHOLE_TEXT_BYTES if whole else _CUT_TEXT_BYTES)
        of_text += _FURTHER_TEXT_BYTES * (row.size - len(row.text) - len(row.pair or ""))
        self._budget.require(
            of_text + _WORD_BYTES * words,
            f"The long row on {place}",
            total=of_text + _ANSWERED_WORD_BYTES * words,
        )

    def _report(self, reader: Reader, warnings: list[str], cut: int, rows: int) -> None:
        for note in warnings:
            self._listener(Notice(f"{reader.name}: {note}"))
        if cut:
            self._listener(Notice(f"{cut:,} of {rows:,} rows were longer than the model reads."))

    def identity(self, paths: list[Path], keep: Sequence[str]) -> Identity:
        """Differs between any two commands that could give other answers. The budget may change."""
        given = self._options.updated(ram=None, vram=None, device=None).given()
        given |= {"template": template} if (template := self._first.base.chat_template) else {}
        names = [member.base.name for member in self._members]
        files = [file for name in names for kind in _WEIGHT_FILES for file in Path(name).glob(kind)]
        weights = sorted((file.stat().st_size, file.stat().st_mtime_ns) for file in files)
        models = [(checksums(member.base.name), member.record) for member in self._members]
        return Identity(
            job=digest_of_files(paths, repr((names, weights, given, list(keep)))),
            model=digest_of_files([], repr(models)),
        )

    def _prediction_reader(
        self, data: Any, keep: Sequence[str], reading: Mapping[str, Any] | None = None
    ) -> Reader:
        tags = self.task.labels if self.task.schema.target is Target.TAGS else None
        return self._reader(data, reading, purpose="predict", keep=keep, known_tags=tags)

    def unanswered(self, data: Any, keep: Sequence[str]) -> Iterator[Prediction]:
        """Each row's kept columns, for which the model need not run."""
        return (Prediction(kept=row.kept or {}) for row in self._prediction_reader(data, keep))

    def predict(
        self,
        data: Any,
        keep: Sequence[str],
        *,
        reading: Mapping[str, Any] | None = None,
        skip: int = 0,
        only: np.ndarray | None = None,
    ) -> Iterator[Prediction]:
        """`skip` is how many rows have their answers already. `only` picks rows by their index."""
        if only is None and self._options.updated(**reading or {}).corpus:
            raise InputError("--corpus is for train and evaluate. predict reads texts, not ids.")
        reader = self._prediction_reader(data, keep, reading)
        wanted: Iterator[Row] = itertools.islice(reader, skip, None)
        wanted = wanted if only is None else rows_at(wanted, only.tolist())
        yield from self._answers(wanted, reader, skip, self._min_score(reading))

    def complete_prompts(self, data: Any, only: np.ndarray) -> Iterator[Prediction]:
        """For preferences with no prompt column. A prompt is what its two answers start with."""
        reader = self._reader(data, None)
        prompts = (
            replace(
                row,
                messages=row.messages and row.messages[: row.prompt_messages],
                kept={"chosen": row.target},
            )
            for row in rows_at(iter(reader), only.tolist())
        )
        return self._answers(prompts, reader, 0)

    def _answers(
        self, wanted: Iterator[Row], reader: Reader, first: int, min_score: float | None = None
    ) -> Iterator[Prediction]:
        done, cut = first, 0
        predictors = [member.row_predictor(first) for member in self._members]
        most_rows = _PROMPTS_AT_ONCE if self.task.generates else self.task.memory.rows_at_once
        coverage = Coverage(self._first.tokenizer, reader.place)
        for rows, examples in predictors[0][0].stream(coverage.sampling(wanted), most_rows):
            predictions: list[list[np.ndarray]] = []
            for encoder, answer in predictors:
                with self._computing():
                    predictions.append(
                        answer(Batch.of(encoder.encode(rows) if predictions else examples))
                    )
            for example, *by_member in zip(examples, *predictions, strict=True):
                yield self._answer(example, by_member, reader, min_score)
            done += len(rows)
            cut += sum(example.full_length > len(example.ids) for example in examples)
            self._listener(Reading(done, None))
            report_overruns(self._budget, self._listener)
        self._report(reader, reader.account.warnings() + coverage.warnings(), cut, done)

    def _answer(
        self,
        example: Example,
        predictions: list[np.ndarray],
        reader: Reader,
        min_score: float | None,
    ) -> Prediction:
        row, averaged = example.row, self._averaged(predictions)
        if row.skipped:
            return Prediction(skipped=row.skipped, kept=row.kept or {})
        if row.size > LONG_ROW_CHARACTERS:
            use = f"The answer to {reader.place(row.source, row.number)}"
            self._budget.require(self.task.memory.answer_bytes(averaged), use)
        answer = self.task.decode(averaged, example, self._first.tokenizer.decode)
        if min_score:
            answer = self.task.withheld(answer, averaged, min_score)
        if completion := answer.completion:
            for stop in self._first.stop_strings:
                completion = completion.partition(stop)[0]
            answer = replace(answer, completion=completion)
        return replace(answer, kept=row.kept) if row.kept else answer

    def evaluate(
        self,
        data: Any,
        *,
        reading: Mapping[str, Any] | None = None,
        metrics: Metrics | None = None,
        report: Path | None = None,
        mistakes: Path | None = None,
    ) -> Scores:
        reader = self._reader(data, reading)
        reader.refuse_unused_corpus()
        check_names(report, mistakes)
        min_score = self._min_score(reading)
        task = self._first.task_for(has_answers=reader.has_answers, roles=reader.roles)
        task = customised(task, UserCode.of(metrics=metrics))
        if mistakes and type(task).outcomes is Task.outcomes:
            raise InputError(
                f"--mistakes does not apply to --task {task.name}, which has no one answer."
            )
        with ExitStack() as stack:
            models = [*(member.base.name for member in self._members), self._options.reference]
            inputs = [*(reader.paths or ()), *(p for c in reader.collections for p in c.paths)]
            for option, path in {"--report": report, "--mistakes": mistakes}.items():
                if path:
                    stack.enter_context(claimed(path, option, inputs, models))
            splits = self._splits(reader, mistakes, stack)
            read = splits[0].store
            task, warnings = task.for_labels(read.label_places), read.account.warnings()
            check_same_roles(read.account.sources, reader.schema)
            first_stage = None
            if reader.qrels and "candidates" in task.options:
                reader = Candidates(reader, _query_ids(reader, read), self._budget.require)
                task, splits = task.for_candidates(reader), self._splits(reader, mistakes, stack)
                warnings.append(first_stage := reader.description)
            store, scorer, review = splits[0].store, task.scorer(), Review()
            covered = None if min_score is None else CoverageCurve(np.array([0, min_score]))
            self._report(reader, warnings, store.cut, store.read)
            self._check_labels(store, task, reader.name)
            search = self._corpus_search(task, reader, splits[0])
            scoring = f"Scoring the {len(store):,} rows of {reader.name}"
            self._budget.require(task.memory.scoring_bytes(splits[0]), scoring)

            def scored() -> Iterator[dict[str, Any]]:
                """Scores every batch, and yields its mistakes if they are wanted."""
                done = 0
                for predictions, batch in self._predicted(task, splits):
                    scorer.add(predictions, batch)
                    wanted = report or mistakes or covered
                    if outcomes := wanted and task.outcomes(predictions, batch):
                        review.add(outcomes, len(batch.ids))
                        if covered:
                            covered.add(outcomes.confidence, outcomes.true == outcomes.guess)
                        yield from outcomes.mistakes(done) if mistakes else ()
                    done += len(batch.ids)
                    self._listener(Reading(done, done / len(store)))

            wrong, found = Spool(scored()), scorer.scores()
            if found["loss"] is None:
                raise InputError(f"{reader.name} {task.nothing_to_score}.")
            if search:
                found = self._searched(search, task) | {"loss": found["loss"]}
            scores = Scores.of(
                found | (covered.at_highest() if covered else {}),
                scorer.label_counts(),
                rows=read.read,
                skipped=read.account.skipped,
                baseline=task.baseline(splits[0]),
            )
            if mistakes:
                write_mistakes(mistakes, wrong, task, store, reader)
            if report:
                summary = with_texts(review.summary(), splits[0])
                names = self._first.base.name, reader.name
                page = evaluation_page(
                    *names, scores, summary, type(task), task.labels, first_stage
                )
                write_report(report, page)
        report_overruns(self._budget, self._listener)
        return scores

    def _corpus_search(self, task: Task, reader: Reader, split: Split) -> CorpusSearch | None:
        if not (qrels := reader.qrels):
            return None
        encoder, query_ids = self._encoder(self._first, reader), _query_ids(reader, split.store)
        search = task.corpus_search(qrels, query_ids, encoder, progress_to(self._listener))
        if search:
            for warning in search.warnings():
                self._listener(Notice(warning))
            self._budget.require(search.nbytes, f"Searching {qrels.corpus.name}")
        return search

    def _searched(self, search: CorpusSearch, task: Task) -> dict[str, float | None]:
        def predict(batch: Batch) -> np.ndarray:
            with self._computing():
                return self._first.predict_batch(task, task.with_targets(batch, None))

        return search.scores(predict, progress_to(self._listener))

    def _predicted(self, task: Task, splits: list[Split]) -> Iterator[tuple[np.ndarray, Batch]]:
        if task.needs_reference:
            self._add_reference(task, splits[0])
        in_order = (split.in_order(task.memory.rows_at_once, like=splits[0]) for split in splits)
        for batches in zip(*in_order, strict=True):
            with self._computing():
                predictions = [
                    member.predict_batch(task, task.with_targets(batch, None))
                    for member, batch in zip(self._members, batches, strict=True)
                ]
                scored = self._first.with_generated(task, batches[0])
            yield self._averaged(predictions), scored

    def _add_reference(self, task: Task, split: Split) -> None:
        reference, parts = self._first.reference(), []
        for batch in split.in_order(task.memory.rows_at_once):
            with self._computing():
                inputs = task.with_targets(batch, None)
                parts.append(self._first.predict_batch(task, inputs, reference))
        split.computed["reference"] = np.concatenate(parts)

    def _encoder(self, member: TrainedModel, reader: Reader) -> Encoder:
        tokenizer = member.chat_tokenizer if reader.has_answers else member.tokenizer
        return member.task.encoder(
            tokenizer, member.base, member.recipe, has_answers=reader.has_answers
        )

    def _splits(self, reader: Reader, mistakes: Path | None, stack: ExitStack) -> list[Split]:
        """One for each model, since each has its own tokenizer."""
        if mistakes or len(self._members) > 1:
            reader.read_ahead()
        if mistakes and is_workbook(mistakes):
            check_workbook(reader)
        return [self._split(member, reader, stack) for member in self._members]

    def _split(self, member: TrainedModel, reader: Reader, stack: ExitStack) -> Split:
        encoder = self._encoder(member, reader)
        store = stack.enter_context(open_store(reader, encoder, progress_to(self._listener)))
        labels = self.task.for_labels(store.label_places).labels
        return Split(store, np.arange(len(store)), labels, streamed=encoder.streamed)

    def _check_labels(self, store: Store, task: Task, name: str) -> None:
        known = set(task.labels)
        for label, place in store.label_places.items() if known else ():
            if label not in known:
                raise InputError(
                    f"{name}, {place}: the model does not know the label {label!r}. It knows "
                    f"{listing(self.task.labels)}.{did_you_mean(label, known)}"
                )


def _query_ids(reader: Reader, store: Store) -> list[str]:
    assert reader.qrels
    return reader.qrels.query_ids(store.row_indices() if reader.options.max_rows else None)
