"""Formatting the result of `check` for the terminal."""

import textwrap
from typing import Any

from snugfit.records.results import Findings
from snugfit.reporting.summaries import source_line, unused_line

_BAR = 30
_MAX_LABELS = 20
_KEPT = 200  # characters at each end of a long segment


def findings_summary(findings: Findings) -> str:
    lengths, unit = findings.lengths, findings.length_unit
    counts = f"{findings.rows:,} rows for --task {findings.task}, {findings.skipped:,} skipped"
    common = sorted(findings.labels.items(), key=lambda item: -item[1])
    rest = [f"and {len(common) - _MAX_LABELS:,} more"] if len(common) > _MAX_LABELS else []
    bins = [(f"{part['from']:,} to {part['to']:,}", part["rows"]) for part in findings.histogram]
    marked = any("trained" in example for example in findings.examples)
    first_rows = "First rows" + " as the model sees them (the loss covers the text in ⟦ ⟧)" * marked
    spread = f"median {lengths['median']:,}, 95% within {lengths['p95']:,}"
    sections = {
        "Read": [*map(source_line, findings.sources), f"{counts}, {findings.blank:,} blank"],
        "Not used": [unused_line(findings.unused)] * bool(findings.unused),
        first_rows: [_example(example) for example in findings.examples],
        f"Labels ({len(common):,})": _bars(common[:_MAX_LABELS]) + rest,
        f"Lengths in {unit} ({spread})": _bars(bins),
        f"Longest rows, in {unit}": list(map(_longest, findings.longest_rows)),
        "Longest words, in characters": list(map(_longest, findings.longest_words)),
        "Problems": findings.problems or ["None found."],
    }
    shown = {title: "\n".join(lines) for title, lines in sections.items() if lines}
    return "\n\n".join(f"{title}\n{textwrap.indent(body, '  ')}" for title, body in shown.items())


def _short(text: str, limit: int) -> str:
    text = " ".join(text[: 2 * limit].split())
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _chat(example: dict[str, Any]) -> str:
    """Bracket the trained text. Long segments lose their middle, as the boundaries matter most."""

    def shown(text: str) -> str:
        return text if len(text) <= 2 * _KEPT else f"{text[:_KEPT]} … {text[-_KEPT:]}"

    text, parts, done = example["rendered"], [], 0
    for start, trained in zip(example["trained_starts"], example["trained"], strict=True):
        parts += [shown(text[done:start]), f"⟦{shown(trained)}⟧"]
        done = start + len(trained)
    return "".join([*parts, shown(text[done:])]) + "\n"


def _example(example: dict[str, Any]) -> str:
    if "trained" in example:
        return _chat(example)
    if "words" in example:
        tagged = zip(example["words"], example["tags"], strict=True)
        return _short(" ".join(f"{word}/{tag}" for word, tag in tagged), 76)
    target = next((example[key] for key in ("label", "labels", "value") if key in example), None)
    if "answers" in example:
        target = [answer["text"] for answer in example["answers"][:1]] or "no answer"
    target = ", ".join(target) if isinstance(target, list) else target
    label = "" if target is None else f"[{_short(str(target), 30)}] "
    texts = [example[key] for key in ("text", "text_pair", "target") if key in example]
    texts += example.get("negatives", [])[:1]
    width = (79 - len(label)) // len(texts) - 3
    return label + " | ".join(_short(text, width) for text in texts)


def _bars(counts: list[tuple[str, int]]) -> list[str]:
    named = [(_short(name, 36), count) for name, count in counts]
    width = max((len(name) for name, _ in named), default=0)
    most = max((count for _, count in named), default=1)
    return [f"{name:<{width}} {n:>9,} {'█' * round(_BAR * n / most)}".rstrip() for name, n in named]


def _longest(item: dict[str, Any]) -> str:
    return f"{item['length']:>7,}  {item['place']}: {_short(item['start'], 50)}"
