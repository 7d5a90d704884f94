"""Questions with answers in a context, as SQuAD, the Hub and spreadsheets save them."""

import json

import datasets
import pytest

import snugfit
from snugfit.data import limits

CONTEXT = "Añez 😀 met Bo in 1990. Bo left in week 1.\nThen Bo came back."


def question(answers, **more):
    return {"question": "Who?", "context": CONTEXT, "answers": answers} | more


def first_answer(row):
    found = snugfit.check([row] + [question([{"text": "met", "answer_start": 7}])] * 3, task="qa")
    return found.examples[0]["answers"][:1], "\n".join(found.problems)


@pytest.mark.parametrize(
    ("text", "given", "start", "corrected"),
    [
        ("Bo", 23, 23, False),
        (" Bo ", 22, 23, False),
        ("1990", 3, 17, True),
        ("Bo", 24, 23, True),
        # Counted in UTF-8's bytes.
        ("Bo", 27, 23, True),
        # Not the first digit of 1990.
        ("1", 5, 39, True),
    ],
)
def test_an_offset_is_repaired_where_that_is_certain(text, given, start, corrected):
    answers, problems = first_answer(question({"text": [text], "answer_start": [given]}))
    assert answers == [{"text": text.strip(), "start": start}]
    assert ("which was corrected: row 1" in problems) == corrected


@pytest.mark.parametrize(
    ("text", "given", "reason"),
    [
        ("Bo", 33, "occurs several times, but not at its offset"),
        ("Cy", 0, "is not in its context"),
        (None, 23, "with an offset but no text"),
    ],
)
def test_an_offset_that_cannot_be_repaired_is_reported(text, given, reason):
    assert f"{reason}: row 1" in first_answer(question([{"text": text, "answer_start": given}]))[1]


def test_squad_reads_the_same_however_it_is_saved(tmp_path, monkeypatch):
    qas = [
        {"id": "a", "question": "Who?", "answers": [{"text": "Bo", "answer_start": 23}]},
        {
            "id": "b",
            "question": "Why?",
            "answers": [],
            "is_impossible": True,
            "plausible_answers": [{"text": "met"}],
        },
    ]
    articles = [{"title": "T", "paragraphs": [{"context": CONTEXT, "qas": qas}]}] * 400
    hub = [
        question({"text": ["Bo"], "answer_start": [23]}),
        question({"text": [], "answer_start": []}, question="Why?"),
    ]
    flat = [
        {"question": "Who?", "context": CONTEXT, "answer": "Bo", "answer_start": 23},
        {"question": "Why?", "context": CONTEXT, "answer": "", "answer_start": None},
    ]
    datasets.Dataset.from_list(hub * 400).to_csv(tmp_path / "hub.csv")
    datasets.Dataset.from_list(hub * 400).to_parquet(tmp_path / "hub.parquet")
    datasets.Dataset.from_list(flat * 400).to_csv(tmp_path / "flat.csv")
    (tmp_path / "first.json").write_text(json.dumps({"version": "v2.0", "data": articles}))
    (tmp_path / "last.json").write_text(json.dumps({"data": articles, "version": "1.1"}, indent=1))
    (tmp_path / "paragraphs.json").write_text(
        json.dumps([article["paragraphs"][0] for article in articles])
    )
    # SQuAD's files are past this limit, so they must be read an article at a time.
    monkeypatch.setattr(limits, "LINE_CHARACTERS", 100_000)
    expected = [
        {"text": "Who?", "text_pair": CONTEXT, "answers": [{"text": "Bo", "start": 23}]},
        {"text": "Why?", "text_pair": CONTEXT, "answers": []},
    ]
    for data in (*tmp_path.iterdir(), hub * 400, {"version": 1, "data": articles}):
        found = snugfit.check(data, show=2)
        assert (found.task, found.rows, found.examples) == ("qa", 800, expected), data
