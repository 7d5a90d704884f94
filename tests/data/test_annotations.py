"""Tagged words and labels as annotation tools export them, and labels that look wrong."""

import csv
import io
import json

import pytest

import snugfit
from snugfit.data.labels import label_warnings
from snugfit.errors import InputError

TEXT = "Nils Berg flew to Riga."
TAGGED = {
    "words": ["Nils", "Berg", "flew", "to", "Riga", "."],
    "tags": ["B-PER", "I-PER", "O", "O", "B-LOC", "O"],
}
SPANS = [(0, 9, "PER"), (18, 22, "LOC")]
OBJECTS = [{"start": start, "end": end, "label": label} for start, end, label in SPANS]
STUDIO = [{"start": a, "end": b, "text": TEXT[a:b], "labels": [label]} for a, b, label in SPANS]
TOKENS = [{"text": word, "id": n} for n, word in enumerate(TAGGED["words"])]
EXPORTS = {
    "doccano": {"id": 1, "text": TEXT, "label": SPANS, "Comments": []},
    "doccano with relations": {
        "text": TEXT,
        "entities": [
            {"id": 1, "start_offset": a, "end_offset": b, "label": n} for a, b, n in SPANS
        ],
        "relations": [],
    },
    "Prodigy": {"text": TEXT, "tokens": TOKENS, "spans": OBJECTS, "answer": "accept"},
    "spaCy's tuples": [TEXT, {"entities": SPANS}],
    "spaCy's Doc": {"text": TEXT, "ents": OBJECTS, "sents": [{"start": 0, "end": 23}]},
    "Label Studio, short": {"text": TEXT, "id": 1, "label": STUDIO, "annotator": 1},
    "Label Studio, full": {
        "id": 1,
        "data": {"text": TEXT},
        "annotations": [{"was_cancelled": False, "result": [{"value": span} for span in STUDIO]}],
    },
}


@pytest.fixture
def check(tmp_path):
    def read(content, name="rows.jsonl", **options):
        if not isinstance(content, str):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_text(content, encoding="utf-8")
        return snugfit.check(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("row", EXPORTS.values(), ids=EXPORTS)
def test_character_spans_become_tags(check, row):
    assert check([row, row]).examples == [TAGGED] * 2
    assert check(json.dumps([row, row]), "rows.json").examples == [TAGGED] * 2
    if isinstance(row, dict):
        assert check([row]).examples == [TAGGED]


def test_spans_in_a_csv_cell_become_tags(check):
    csv.writer(file := io.StringIO()).writerows([["text", "label"], [TEXT, json.dumps(STUDIO)]])
    assert check(file.getvalue(), "rows.csv").examples == [TAGGED]


@pytest.mark.parametrize(
    ("spans", "tags", "problem"),
    [
        (
            [[1, 9, "PER"]],
            ["B-PER", "I-PER", "O"],
            "span cuts a word, which was tagged whole: line 1",
        ),
        ([[4, 10, "PER"]], ["O", "B-PER", "O"], None),
        ([[5, 9, "LOC"], [0, 9, "PER"]], ["B-PER", "I-PER", "O"], "spans overlap"),
    ],
)
def test_a_span_that_does_not_fit_the_words_is_reported(check, spans, tags, problem):
    findings = check([{"text": "Nils Berg flew", "label": spans}])
    assert findings.examples[0]["tags"] == tags
    assert problem in findings.problems[0] if problem else not findings.problems


def test_offsets_from_a_browser_count_an_emoji_twice(check):
    span = {"start": 6, "end": 10, "text": "Riga", "labels": ["LOC"]}
    (example,) = check([{"text": "🛫 to Riga now", "label": [span]}]).examples
    assert example["tags"] == ["O", "O", "B-LOC", "O"]
    wrong = check([EXPORTS["doccano"], {"text": "Riga", "label": [[2, 40, "LOC"]]}])
    assert wrong.skipped == 1 and "does not match its text" in wrong.problems[0]


def test_rejected_rows_are_counted_and_are_no_error_however_many(check):
    outcomes = ["accept"] * 2 + ["reject"] * 30 + ["ignore"]
    rows = [{"text": f"t{n}", "label": "ab"[n % 2], "answer": v} for n, v in enumerate(outcomes)]
    findings = check(rows)
    assert (findings.rows, findings.skipped) == (2, 31)
    assert "Skipped 30 rows that the annotator rejected" in findings.problems[0]
    with pytest.raises(InputError, match="no row to learn from"):
        check(rows[2:])
    # When the verdict column is the label, rejected rows are kept.
    assert check(rows, label="answer").labels == {"accept": 2, "ignore": 1, "reject": 30}
    assert check([{"text": row["text"], "answer": row["answer"]} for row in rows]).rows == 33


def test_label_studios_choices_are_labels_and_its_cancelled_tasks_are_left_out(check):
    def task(choice, cancelled=False):
        annotation = {"was_cancelled": cancelled, "result": [{"value": {"choices": [choice]}}]}
        return {"data": {"text": f"a {choice} day"}, "annotations": [annotation]}

    findings = check(json.dumps([task("fine"), task("wet"), task("dry", True)]), "tasks.json")
    assert (findings.labels, findings.skipped) == ({"fine": 1, "wet": 1}, 1)


@pytest.mark.parametrize("name", ["tags.conll", "tags.txt"])
@pytest.mark.parametrize("gap", [" ", "\t", " -X- _ "])
def test_a_tag_may_have_a_space(check, name, gap):
    pairs = [("Head", "B-Job Title"), ("chef", "I-Job Title"), ("quits", "O")]
    sentence = "".join(f"{word}{gap}{tag}\n" for word, tag in pairs)
    words, tags = map(list, zip(*pairs, strict=True))
    assert check(f"{sentence}\n{sentence}", name).examples == [{"words": words, "tags": tags}] * 2


def test_numbered_words_under_a_conllu_name(check):
    (example,) = check("# text = Riga waits\n1\tRiga\tB-LOC\n2\twaits\tO\n", "a.conllu").examples
    assert example == {"words": ["Riga", "waits"], "tags": ["B-LOC", "O"]}


@pytest.mark.parametrize(
    ("line", "rows"),
    [
        (
            {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
            1,
        ),
        ([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], 1),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, 1),
        ({"tokens": ["Riga", "waits"], "ner_tags": ["B-LOC", "O"]}, 1),
        ({"data": [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}]}, 2),
        ({"text": ["a", "b"], "label": ["x", "y"]}, 2),
        ({"tokens": [["a"], ["b"]], "tags": [["O"], ["O"]]}, 2),
    ],
)
def test_one_line_is_one_row_unless_it_wraps_rows(check, line, rows):
    assert check([line]).rows == rows


@pytest.mark.parametrize(
    ("labels", "phrase"),
    [
        (["3", "17", "3,17"], "--label-separator ','"),
        (["late", "broken", "late#broken"], "--label-separator '#'"),
        (["a|b", "b|c", "c|a"], "--label-separator '|'"),
        (["late", "lost", "late, lost"], "--label-separator ','"),
        (["spam", "spam\u200b"], "look like one label"),
        (["very good", "very  good"], "look like one label"),
        (["very good", "very\u00a0good"], "look like one label"),
        ([f"Order {n} came late." for n in range(100)], "--task lm"),
        (["food/price", "food/taste", "staff/price", "N/A"], None),
        (["card arrival", "lost card", "good", "very good", "1", "-1", "1.5", "15"], None),
    ],
)
def test_suspicious_labels_are_named(labels, phrase):
    warnings = label_warnings(labels, 100, single_label=True)
    assert phrase in warnings[0] if phrase else not warnings
