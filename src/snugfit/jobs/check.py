"""`snugfit check`: how data is read, and what in it would harm a run."""

from dataclasses import replace
from typing import Any

from snugfit.data.cells import label_order, label_warnings
from snugfit.data.encoders.encoder import Encoder, chunks
from snugfit.data.encoders.texts import TextEncoder
from snugfit.data.encoders.tokens import Tokens
from snugfit.data.reader import Reader
from snugfit.data.survey import Repeats, Survey
from snugfit.errors import listing
from snugfit.events import Listener, Reading
from snugfit.options import CheckOptions
from snugfit.results import Findings

_LONG_WORD = 200


def check(data: Any, options: CheckOptions, listener: Listener) -> Findings:
    readers = [Reader(data, options, purpose="check", valid_column=options.valid_column)]
    if options.valid is not None:
        readers.append(Reader(options.valid, replace(options, max_rows=None), purpose="check"))
    task = readers[0].task
    cuts = task in ("classify", "regress") or bool(options.long) or readers[0].has_answers
    tokens = _tokens(options.model, options.max_length, readers[0]) if options.model else None
    encoder = TextEncoder(tokens) if tokens else None
    show = 3 if options.show is None else options.show
    survey, *valid = (_surveyed(reader, encoder, show, listener) for reader in readers)

    max_length = tokens.max_length if tokens else options.max_length
    cut = (
        sum(n for length, n in survey.lengths.items() if cuts and length > max_length)
        if max_length
        else None
    )
    duplicates, conflicts = survey.repeats()
    overlap = survey.overlap((valid or [survey])[0]) if valid or options.valid_column else None
    account = readers[0].account
    findings = Findings(
        task=task,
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
    )
    findings.problems.extend(_own_problems(findings))
    findings.problems.extend(_pairs("Duplicate rows", duplicates))
    findings.problems.extend(_pairs("Rows whose text has another label elsewhere", conflicts))
    findings.problems.extend(_pairs("Validation rows whose text is trained on", overlap))
    for other in valid:
        findings.problems.extend(f"Validation: {note}" for note in other.reader.account.warnings())
        if unseen := sorted(other.labels.keys() - survey.labels.keys()):
            findings.problems.append(f"Labels that only validation has: {listing(unseen)}.")
    return findings


def _tokens(name: str, max_length: int | None, reader: Reader) -> Tokens:
    # Late, since without --model a check needs no torch.
    from snugfit.jobs.settling import settle_max_length
    from snugfit.models.names import model_name
    from snugfit.models.opening import open_model

    model = open_model(model_name(name))
    model.take_on(reader.task)
    return model.tokens(settle_max_length(max_length, model), reader.training_texts)


def _surveyed(reader: Reader, encoder: Encoder | None, show: int, listener: Listener) -> Survey:
    survey = Survey(reader, show)
    stream = encoder.stream(reader) if encoder else ((rows, None) for rows in chunks(reader))
    for rows, examples in stream:
        survey.add(rows, [example.uncut for example in examples] if examples else None)
        listener(Reading(len(survey), reader.fraction()))
    return survey


def _own_problems(findings: Findings) -> list[str]:
    problems = label_warnings(list(findings.labels), sum(findings.labels.values()))
    if findings.task == "classify" and len(findings.labels) == 1:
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
