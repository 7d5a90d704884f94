"""Streaming the user's data as rows, and counting every line that is skipped."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from snugfit.config.options import ReadOptions, flag
from snugfit.data.account import Account
from snugfit.data.annotations import unwrap_label_studio
from snugfit.data.cells import LeftOut, Malformed, Unusable
from snugfit.data.collection import TextCollection
from snugfit.data.columns import named_column, plain_name, verdict_column
from snugfit.data.encoders.encoder import Example
from snugfit.data.formats.objects import read_objects
from snugfit.data.formats.retrieval import refuse_qrels
from snugfit.data.nested import add_nested_columns
from snugfit.data.qrels import Qrels
from snugfit.data.roles.base import Purpose, Request, Roles
from snugfit.data.roles.choice import find_roles, guess_schema
from snugfit.data.roles.judgments import JudgmentRoles
from snugfit.data.row import LONG_ROW_CHARACTERS, Row
from snugfit.data.schema import (
    GRADED_PAIRS,
    LABELLED_TEXTS,
    MATCHING_TEXTS,
    TAGGED_WORDS,
    Schema,
    Target,
)
from snugfit.data.sources import mix_sources, open_table, paths_in, reading
from snugfit.data.spool import Spool, sample_of
from snugfit.data.squad import flatten_squad
from snugfit.data.table import Cells, Table, Unreadable, peek
from snugfit.data.unused import is_within
from snugfit.errors import InputError, did_you_mean
from snugfit.records.sources import unused_names

_COLUMN_OPTIONS = ("text", "text_pair", "label", "negative", "ignore", "label_separator")


class Reader:
    def __init__(
        self,
        data: Any,
        options: ReadOptions,
        schema: Schema | None = None,
        *,
        purpose: Purpose = "learn",
        valid_column: str | None = None,
        group: str | None = None,
        weight: str | None = None,
        shares: Sequence[Fraction] = (),
        keep: Sequence[str] = (),
        trained_on: dict[str, Any] | None = None,
        one_label: bool = False,
        resuming: bool = False,
        known_tags: Collection[str] | None = None,
        can_write: bool = False,
        can_rerank: bool = False,
        teacher_labels: Collection[str] | None = None,
        on_long_row: Callable[[Row, str], None] = lambda row, location: None,
    ) -> None:
        """With `purpose="predict"`, unusable rows are yielded too, since each needs an output.

        `trained_on` records how the model's training file was read. Its column names are reused,
        except that its column of weights is left unread. `shares` are those of `--mix`.
        With `one_label`, a row that has a list of labels is skipped. `on_long_row` is called with
        each long row and its location before tokenizing, and may raise. A tagger's `known_tags`
        help to tell a file of tagged words from a file of sentences. `can_write` says that the
        model is an encoder-decoder, for which free text is a target and not a label. With
        `can_rerank`, queries with their passages are read for a reranker, and not to embed. With
        `resuming`, doubts about the columns refuse nothing, since the run has started already.
        """
        self.options, self.valid_column, self.group = options, valid_column, group
        self.paths = paths_in(data, strings_are_texts=purpose == "predict")
        self.name = "The data"
        if self.paths:
            self.name = self.paths.sources[0].address or str(self.paths[0])
        self.weight, self.shares = weight, shares
        self.mix_sources = mix_sources(self.paths, len(shares)) if shares else []
        """With `shares`, the number of each file's source."""
        self.one_label, self.resuming, self._on_long_row = one_label, resuming, on_long_row
        self.account, self._known_tags = Account(), known_tags or teacher_labels or None
        self._data, self._purpose, self._keep = data, purpose, keep
        self.trained_on: dict[str, Any] = {"columns": {}} | (trained_on or {})
        self._ignored = [*(options.ignore or ()), *self.trained_on.get("ignored", ())]
        self._given_schema, self._can_write = schema, can_write
        self.teacher_labels = teacher_labels
        self._tables: list[Table] = []
        self._indices = itertools.count()
        self._opened: tuple[Table, list[Cells]] | None = None
        self._spool: Spool[Row] | None = None
        self._unsampled: Spool[Row] | None = None
        self._has_looked_up = False
        self._sizes = [path.stat().st_size for path in self.paths or []]
        self._for_search = GRADED_PAIRS if can_rerank else MATCHING_TEXTS
        if options.queries:
            self._given_schema = schema or self._for_search
        self._check_search_options()

    def _check_search_options(self) -> None:
        options = self.options
        if options.queries and not options.corpus:
            raise InputError("--queries needs --corpus, the file of passages.")
        if options.corpus and options.task not in (None, "embed", "rerank"):
            raise InputError(f"--corpus needs --task embed or rerank, not {options.task}.")
        if options.candidates and not (options.queries and self._given_schema == GRADED_PAIRS):
            raise InputError("--candidates needs --task rerank, --corpus and --queries.")
        columns = {name: getattr(options, name) for name in _COLUMN_OPTIONS}
        columns |= {"valid_column": self.valid_column, "group": self.group, "weight": self.weight}
        for name in (name for name, given in columns.items() if given and options.queries):
            raise InputError(f"{flag(name)} does not apply to qrels, whose columns are fixed.")

    @functools.cached_property
    def corpus(self) -> TextCollection | None:
        options = self.options
        return TextCollection(options.corpus, options.encoding) if options.corpus else None

    @functools.cached_property
    def qrels(self) -> Qrels | None:
        """With `--corpus` and `--queries`, the data as relevance judgments."""
        if self.corpus is None or not self.options.queries:
            return None
        queries = TextCollection(self.options.queries, self.options.encoding, queries=True)
        return Qrels(self.paths or self._data, self.corpus, queries, self.options)

    def _passage(self, id: str) -> str:
        """For a table that gives its passages by their ids."""
        self._has_looked_up = True
        if self.corpus is None or (text := self.corpus.text(id)) is None:
            raise Unusable("names a passage that is not in --corpus", id)
        return text

    def refuse_unused_corpus(self) -> None:
        """Call it before reading, unless the corpus is mined for hard negatives."""
        if self.corpus is None or self.qrels:
            return
        table, sample = self._first()
        with reading(self.paths[0] if self.paths else None):
            roles = self._roles(table, sample) if sample else None
        for cells in sample:
            with suppress(Unusable, InputError):
                assert roles
                roles.for_training(0, 0, cells)
        if sample and not self._has_looked_up:
            raise InputError(
                f"Nothing would read --corpus, since {self.name} gives no passage by its id. To "
                "score against a corpus, give qrels as the data, and --queries. To mine negatives "
                "from it, train with --hard-negatives."
            )

    @property
    def collections(self) -> list[TextCollection]:
        """The corpus and the queries, where they are given."""
        return list(filter(None, [self.corpus, self.qrels.queries if self.qrels else None]))

    @functools.cached_property
    def schema(self) -> Schema:
        """The given schema, or else a guess from the first table."""
        if self._given_schema:
            return self._given_schema
        table, sample = self._first()
        if self._purpose == "learn" and table.format == "text" and sample:
            raise InputError(
                f"{self.name}: It was read as plain text, which has no labels. To train a "
                "language model on it, give --task lm. If it is a table, give --format."
            )
        request = self._request(table, LABELLED_TEXTS)
        with reading(self.paths[0] if self.paths else None):
            guess = guess_schema(table, sample, request, can_write=self._can_write)
        return self._for_search if guess == MATCHING_TEXTS else guess

    @property
    def has_answers(self) -> bool:
        """Whether the rows are chats or prompt-answer pairs, with loss only on the answers."""
        return self._first_roles[1]

    @property
    def has_pairs(self) -> bool:
        """Whether the model reads two texts as one sequence."""
        take_pairs = Target.LABELS, Target.NUMBER, Target.RELEVANCE, Target.SPAN
        return self.schema.target in take_pairs and "text-pair" in self.roles

    @property
    def roles(self) -> Collection[str]:
        """Which of text, text-pair, label and negative the first table has a column for."""
        return self._first_roles[0]

    @property
    def for_validation(self) -> dict[str, Any]:
        """`trained_on` for the reader of a validation file, which need not have the weights."""
        return {"columns": {"weight": self.weight} if self.weight else {}}

    def close(self) -> None:
        """Release the table that was opened to guess the schema and columns."""
        self._opened = None

    def read_ahead(self) -> Iterator[Row]:
        """Buffer all rows on disk, so that even a generator's rows can be read twice."""
        if self._spool is None:
            self._spool = Spool(iter(self))
        return iter(self._spool)

    def before_sampling(self) -> Iterator[Row]:
        """As `read_ahead`, with the rows that `--max-rows` leaves out. Call it before that."""
        if not self.options.max_rows:
            return self.read_ahead()
        if self._unsampled is None:
            self._unsampled = Spool(self._all_rows())
            self.read_ahead()
        return iter(self._unsampled)

    def training_texts(self) -> Iterator[str]:
        rows = (row for row in self.read_ahead() if not row.held_out)
        return (text for row in rows for text in (row.text, row.pair) if text)

    def __iter__(self) -> Iterator[Row]:
        if self._spool is not None:
            return iter(self._spool)
        rows = self._all_rows() if self._unsampled is None else iter(self._unsampled)
        if self.options.max_rows:
            return sample_of(rows, self.options.max_rows, self.options.seed or 0, self.shares)
        return rows

    def place(self, source: int, number: int) -> str:
        """A row's location, such as "line 7", with the file name if there are several files."""
        table = self._tables[source]
        file = f"{self.paths[source].name} " if self.paths and len(self.paths) > 1 else ""
        return f"{file}{table.unit} {table.names[number] if table.names else number}"

    def account_for(self, examples: Iterable[Example]) -> list[Example]:
        """Record the rows that an encoder skipped or changed, and return the other examples."""
        remaining = []
        for example in examples:
            row = example.row
            if example.left_out:
                self.account.kept -= 1
                self.account.leave_out(example.left_out, self.place(row.source, row.number))
                continue
            remaining.append(example)
            for note in example.notes:
                self.account.note(note, self.place(row.source, row.number))
        return remaining

    def fraction(self) -> float | None:
        """The fraction of the input's bytes read so far, if known."""
        if not self._tables or not (bytes_read := self._tables[-1].bytes_read):
            return None
        done = sum(self._sizes[: len(self._tables) - 1]) + bytes_read()
        return min(1, done / max(sum(self._sizes), 1))

    def _open(self, path: Path | None) -> tuple[Table, list[Cells]]:
        """A table, and a sample of its rows."""
        if self.qrels:
            table = self.qrels.table(len(self._tables))
            return table, _sample(table)
        options = self.options
        given = [options.text, options.text_pair, self.valid_column]
        given += [*(options.label or ()), *(options.negative or ())]
        given += [part for name in options.label or () for part in name.split(",")]
        for trained in self.trained_on["columns"].values():
            given += [trained] if isinstance(trained, str) else trained
        with_roles = [name for name in given if name]
        named = [*with_roles, *self._keep, *filter(None, [self.group, self.weight])]
        expected = {plain_name(name) for name in (*named, *self._ignored) if not name.isdecimal()}
        expected |= {name.partition(".")[0] for name in expected}
        target = self._given_schema.target if self._given_schema else None
        with reading(path):
            if path:
                table = open_table(
                    path,
                    target,
                    expected,
                    self._known_tags,
                    format=options.format,
                    encoding=options.encoding,
                    sheet=options.sheet,
                    has_columns=bool(options.label or options.text or options.text_pair),
                )
            else:
                # Only prediction accepts bare word lists, or a single bare chat.
                table = read_objects(self._data, target if self._purpose == "predict" else None)
            table = flatten_squad(unwrap_label_studio(table), self.weight)
            sample = add_nested_columns(table, _sample(table), named)
            if not options.text and self._purpose != "predict":
                for_search = bool(options.corpus) or options.task in ("embed", "rerank")
                refuse_qrels(table, sample, for_search=for_search)
            if self.group is not None and sample:
                table.group = named_column(table, self.group, "--group")
            if self.weight is not None and sample:
                table.weight = named_column(table, self.weight, "--weight")
                table.hidden.add(table.weight)
        table.ignored = set(map(plain_name, self._ignored))
        width = len(table.columns)
        is_like_trained = table.named or self.trained_on.get("width", width) == width
        if is_like_trained and (weight := self.trained_on["columns"].get("weight")):
            table.ignored.add(plain_name(weight))
        table.hidden |= {
            n for n, name in enumerate(table.columns) if is_within(name, table.ignored)
        }
        table.verdict = verdict_column(table, sample, set(map(plain_name, with_roles)))
        table.hidden |= set() if table.verdict is None else {table.verdict}
        return table, sample

    def _first(self) -> tuple[Table, list[Cells]]:
        self._opened = self._opened or self._open(self.paths[0] if self.paths else None)
        return self._opened

    @functools.cached_property
    def _first_roles(self) -> tuple[Collection[str], bool]:
        table, sample = self._first()
        with reading(self.paths[0] if self.paths else None):
            roles = self._roles(table, sample) if sample else None
        return (set(roles.names), roles.has_answers) if roles else ((), False)

    def _all_rows(self) -> Iterator[Row]:
        takes_words = self.schema.target in (Target.TAGS, Target.ANSWER)
        paths: Sequence[Path | None] = self.paths or [None]
        for path in paths:
            table, sample = self._opened or self._open(path)
            self.close()
            with reading(path):
                if table.schema == TAGGED_WORDS and not takes_words and self._purpose == "learn":
                    task = f"--task {self.options.task}" if self.options.task else "this task"
                    raise InputError(f"It holds tagged words, which {task} cannot use.")
                yield from self._rows(table, sample, path)
        if self._purpose != "predict":
            self.account.check(self.name, self.options.max_skipped)
            self._check_ignored()
            self.account.remarks += [
                note for texts in self.collections for note in texts.warnings()
            ]

    def _check_ignored(self) -> None:
        """Only now is it known which keys the later rows have."""
        names = [name for table in self._tables for name in table.columns]
        names += unused_names(self.account.sources)
        for ignored in self.options.ignore or ():
            if not any(is_within(name, [plain_name(ignored)]) for name in names):
                hint = did_you_mean(ignored, names)
                self.account.remarks.append(f"There is no {ignored!r} for --ignore.{hint}")

    def _rows(self, table: Table, sample: list[Cells], path: Path | None) -> Iterator[Row]:
        source, account, predicting = len(self._tables), self.account, self._purpose == "predict"
        strict = self._purpose == "learn" and self.options.max_skipped is None
        self._tables.append(table)
        about = {"file": path and str(path), "format": table.format, "width": len(table.columns)}
        account.sources.append(about | table.details)
        build = None
        for number, cells in table.records:
            index = next(self._indices) if cells else 0
            try:
                if isinstance(cells, Unreadable):
                    raise Unusable(cells.reason)
                if cells and not build:
                    roles = self._roles(table, sample or [cells])
                    account.sources[-1]["columns"] = roles.names
                    account.sources[-1]["prompt_columns"] = roles.prompt_names
                    account.sources[-1] |= {"unused": roles.unused.names, "ignored": self._ignored}
                    build = roles.for_prediction if predicting else roles.for_training
                rows = self._build_rows(build, source, number, cells) if cells else []
            except Unusable as reason:
                location = self.place(source, number)
                is_id = reason.found and not isinstance(reason, Malformed)
                location += f" (id {reason.found[:60]!r})" if self.corpus and is_id else ""
                if strict and isinstance(reason, Malformed):
                    raise InputError(
                        f"The row on {location} {reason}: {reason.found[:60]!r}.\n"
                        f"Correct it, check {reason.option}, or skip such rows with "
                        "--max-skipped 0.1."
                    ) from None
                count = account.leave_out if isinstance(reason, LeftOut) else account.skip
                count(str(reason), location)
                if predicting:
                    kept = dict.fromkeys(self._keep)
                    yield Row(
                        source, number, index=index, kept=kept, skipped=f"{location} {reason}"
                    )
                continue
            account.blank += not rows
            # The notes are about the record, so the first of its rows has them all.
            for note in rows[0].notes if rows else ():
                account.note(note, self.place(source, number))
            for row in rows:
                account.kept, row.index = account.kept + 1, index
                row.mix_source = self.mix_sources[source] if self.shares else 0
                if row.size > LONG_ROW_CHARACTERS:
                    self._on_long_row(row, self.place(source, number))
                yield row

    def _build_rows(self, build: Any, source: int, number: int, cells: Cells) -> list[Row]:
        try:
            return build(source, number, cells)
        except InputError as error:
            raise InputError(f"On {self.place(source, number)}: {error}") from error

    def _roles(self, table: Table, sample: list[Cells]) -> Roles:
        request = self._request(table, self.schema)
        return (JudgmentRoles if self.qrels else find_roles)(table, sample, request)

    def _request(self, table: Table, schema: Schema) -> Request:
        named = {
            "text": self.options.text,
            "text-pair": self.options.text_pair,
            "label": self.options.label,
            "negative": self.options.negative,
            "valid-column": self.valid_column,
        }
        trained = self.trained_on["columns"]
        # Without a header, reuse the training file's column numbers only if the widths match.
        if table.named or len(table.columns) == self.trained_on.get("width"):
            for role in trained.keys() & named.keys() - {"valid-column"}:
                names = [trained[role]] if isinstance(trained[role], str) else trained[role]
                if named[role] is None and set(names) <= set(table.columns):
                    named[role] = trained[role]
        return Request(
            schema=schema,
            named=named,
            purpose=self._purpose,
            task_named=bool(self._given_schema or self.options.given().get("labels")),
            resuming=self.resuming,
            paired="text-pair" in trained and schema.target is not Target.ANSWER,
            separator=self.options.label_separator,
            one_label=self.one_label,
            keep=self._keep,
            teacher_labels=self.teacher_labels,
            passage_of=self._passage if self.options.corpus else None,
        )


def _sample(table: Table) -> list[Cells]:
    first, table.records = peek(table.records)
    return [cells for _, cells in first if cells and not isinstance(cells, Unreadable)]
