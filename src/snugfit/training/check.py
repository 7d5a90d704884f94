"""`snugfit check`: how data is read, and what in it would harm a run."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from snugfit.config.options import CheckOptions, RowOptions
from snugfit.data.cells import as_declared_labels
from snugfit.data.encoders.chats import ChatEncoder
from snugfit.data.encoders.coverage import Coverage
from snugfit.data.encoders.encoder import Encoder, chunks
from snugfit.data.encoders.texts import TextEncoder
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.labels import label_order, label_warnings
from snugfit.data.reader import Reader
from snugfit.data.schema import Target
from snugfit.data.sources import training_files
from snugfit.data.survey import Repeats, Survey
from snugfit.errors import InputError, listing
from snugfit.records.events import Listener, Reading
from snugfit.records.results import Findings
from snugfit.records.sources import unused_names
from snugfit.tasks.registry import default_task_name, find_task, schema_of
from snugfit.tasks.task import Task
from snugfit.training.token_options import model_and_tokenizer

if TYPE_CHECKING:
    from snugfit.models.spec import BaseModel
    from snugfit.training.teacher import Teacher

_LONG_WORD = 200
_SEVERAL_SEQUENCES = (Target.TEXT, Target.MATCH, Target.SPAN, Target.PREFERENCE)


def check(data: Any, options: CheckOptions, listener: Listener) -> Findings:
    data, valid_data = training_files(data, options.valid)
    model = _model(options.model)
    teacher = _teacher(options, model)
    options = options.updated(task=teacher.task) if teacher else options
    schema = schema_of(options.task)
    how: dict[str, Any] = {
        "purpose": "check",
        "teacher_labels": teacher.labels if teacher else None,
        "can_write": bool(model and model.is_encoder_decoder),
        "can_rerank": bool(model and model.can_rerank),
    }
    columns: dict[str, Any] = {"valid_column": options.valid_column, "group": options.group}
    readers = [Reader(data, options, schema, weight=options.weight, **columns, **how)]
    if options.valid is not None:
        unsampled = options.updated(max_rows=None)
        how["trained_on"] = readers[0].for_validation
        readers.append(Reader(valid_data, unsampled, readers[0].schema, **how))
    task = find_task(options.task or default_task_name(readers[0].schema), model)
    if options.weight:
        task.check_takes_weights()
    given = options.given(RowOptions) | {"add_tokens": options.add_tokens}
    if not model and (options.chat_template or options.add_tokens):
        raise InputError("--chat-template and --add-tokens need --model.")
    tokenizer, encoder = _encoding(given, model, task, readers[0]) if model else (None, None)
    show = 3 if options.show is None else options.show
    survey, *valid = (_surveyed(reader, encoder, show, listener) for reader in readers)
    for each in (survey, *valid):
        if teacher:
            teacher.check_rows(each.reader, set(each.labels), several_labels=each.several_labels)

    max_length, cut = tokenizer.max_length if tokenizer else options.max_length, None
    if task.schema.target in _SEVERAL_SEQUENCES:
        # The limit is for each of a row's sequences, so only an encoder can count the cuts.
        cut = survey.cut if encoder else None
    elif max_length:
        cuts = task.cuts_rows or bool(options.long) or readers[0].has_answers
        cut = sum(n for length, n in survey.lengths.items() if cuts and length > max_length)
    duplicates, conflicts = survey.repeats()
    overlap = survey.overlap((valid or [survey])[0]) if valid or options.valid_column else None
    account = readers[0].account
    findings = Findings(
        task=task.name,
        sources=account.sources,
        rows=len(survey),
        skipped=account.skipped,
        blank=account.blank,
        labels={label: survey.labels[label] for label in sorted(survey.labels, key=label_order)},
        examples=survey.examples,
        length_unit="tokens" if encoder else "words",
        lengths={"median": survey.percentile(50), "p95": survey.percentile(95)}
        | {"longest": max(survey.lengths)},
        histogram=survey.histogram(),
        max_length=max_length,
        cut=cut,
        longest_rows=survey.longest_rows(),
        longest_words=survey.longest_words(),
        duplicates=duplicates.rows,
        conflicts=conflicts.rows,
        overlap=overlap.rows if overlap else None,
        problems=account.warnings(),
        unused=unused_names(source for reader in readers for source in reader.account.sources),
    )
    findings.problems.extend(encoder.warnings() if encoder else ())
    # A teacher has every label, however few of them the rows have.
    classes = task.schema.target is Target.LABELS and not teacher
    findings.problems.extend(_problems(findings, classes=classes, several=survey.several_labels))
    findings.problems.extend(_pairs("Duplicate rows", duplicates))
    # A source may well have several good targets, and a prompt several pairs of answers.
    if task.schema.target not in (Target.TEXT, Target.PREFERENCE):
        findings.problems.extend(_pairs("Rows whose text has another label elsewhere", conflicts))
    findings.problems.extend(_pairs("Validation rows whose text is trained on", overlap))
    declared = as_declared_labels(options.labels).keys() if options.labels else None
    for surveyed in (survey, *valid):
        if declared and (unknown := sorted(surveyed.labels.keys() - declared)):
            findings.problems.append(
                f"{surveyed.reader.name} has labels that --labels lacks: {listing(unknown)}."
            )
    for other in valid:
        findings.problems.extend(f"Validation: {note}" for note in other.reader.account.warnings())
        if not (declared or teacher) and (
            unseen := sorted(other.labels.keys() - survey.labels.keys())
        ):
            findings.problems.append(f"Labels that only validation has: {listing(unseen)}.")
    return findings


def _model(name: str | None) -> "BaseModel | None":
    if not name:
        return None
    # Imported late, since without --model a check needs no torch.
    from snugfit.models.registry import model_name, open_model

    return open_model(model_name(name))


def _teacher(options: CheckOptions, student: "BaseModel | None") -> "Teacher | None":
    if not options.teacher:
        return None
    from snugfit.training.teacher import Teacher

    teacher = Teacher.open(options.teacher, options.task, student)
    teacher.check_options(options.given())
    return teacher


def _encoding(
    given: Mapping[str, Any], model: "BaseModel", task: type[Task], reader: Reader
) -> tuple[Tokenizer, Encoder]:
    """`given` holds those of the `RowOptions` that the user gave."""
    model.check_head(task.head, task.name)
    recipe, max_length = replace(model.default_recipe(task.head), **given), given.get("max_length")
    model, tokenizer = model_and_tokenizer(model, task.head, recipe, max_length, reader)
    if not (reader.has_answers or task.schema.target in _SEVERAL_SEQUENCES):
        return tokenizer, TextEncoder(tokenizer)
    default = task.default_max_length(tokenizer.max_length, has_answers=reader.has_answers)
    tokenizer = tokenizer.limited_to(max_length or default)
    return tokenizer, task.encoder(tokenizer, model, recipe, has_answers=reader.has_answers)


def _surveyed(reader: Reader, encoder: Encoder | None, show: int, listener: Listener) -> Survey:
    survey = Survey(reader, show)
    coverage = Coverage(encoder.tokenizer if encoder else None, reader.place)
    read = coverage.sampling(reader)
    stream = encoder.stream(read) if encoder else ((rows, None) for rows in chunks(read))
    for rows, examples in stream:
        if examples is None:
            survey.add(rows, None)
        else:
            kept, shown = reader.account_for(examples), len(survey.examples)
            # A row has an example for each of its references.
            kept = [next(same) for _, same in itertools.groupby(kept, lambda e: id(e.row))]
            survey.add([example.row for example in kept], [example.full_length for example in kept])
            survey.cut += sum(example.full_length > len(example.ids) for example in kept)
            for sample, example in zip(survey.examples[shown:], kept, strict=False):
                if isinstance(encoder, ChatEncoder):
                    sample |= _as_the_model_sees(encoder.stretches(example))
        listener(Reading(len(survey), reader.fraction()))
    if not len(survey):
        reader.account.check(reader.name, 1.0)
    reader.account.remarks += coverage.warnings()
    return survey


def _as_the_model_sees(stretches: list[tuple[str, bool]]) -> dict[str, Any]:
    texts = [text for text, _ in stretches]
    starts = itertools.accumulate(map(len, texts), initial=0)
    return {
        "rendered": "".join(texts),
        "trained": [text for text, learnt in stretches if learnt],
        "trained_starts": [n for n, (_, learnt) in zip(starts, stretches, strict=False) if learnt],
    }


def _problems(findings: Findings, *, classes: bool, several: bool) -> list[str]:
    single_label = classes and not several
    problems = label_warnings(list(findings.labels), findings.rows, single_label=single_label)
    if classes and len(findings.labels) == 1:
        problems.append(f"There is only one class, {listing(findings.labels)}.")
    if findings.cut:
        problems.append(
            f"--max-length {findings.max_length} cuts {findings.cut:,} of {findings.rows:,} rows"
            + (
                "."
                if findings.length_unit == "tokens"
                else ", counting words. --model counts tokens."
            )
        )
    if (word := findings.longest_words[0])["length"] > _LONG_WORD:
        problems.append(f"A word of {word['length']:,} characters is on {word['place']}.")
    return problems


def _pairs(title: str, repeats: Repeats | None) -> list[str]:
    if not repeats or not repeats.rows:
        return []
    examples = "; ".join(f"{first} and {second}" for first, second in repeats.examples)
    return [f"{title}: {repeats.rows:,}, such as {examples}."]
