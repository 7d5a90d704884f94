"""Files for seq2seq, embed, qa and preference, as people save them."""

import json

import datasets
import pytest

import snugfit
from snugfit.data import limits
from tests import tiny

CONTEXT = "Añez 😀 met Bo in 1990. Bo left in week 1.\nThen Bo came back."
SENTENCES = [f"The quick fox number {n} runs far" for n in range(12)]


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
def test_and_is_otherwise_reported(text, given, reason):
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
        json.dumps([own["paragraphs"][0] for own in articles])
    )
    # SQuAD's own files are past this limit, so they must be read an article at a time.
    monkeypatch.setattr(limits, "LINE_CHARACTERS", 100_000)
    expected = [
        {"text": "Who?", "text_pair": CONTEXT, "answers": [{"text": "Bo", "start": 23}]},
        {"text": "Why?", "text_pair": CONTEXT, "answers": []},
    ]
    for data in (*tmp_path.iterdir(), hub * 400, {"version": 1, "data": articles}):
        found = snugfit.check(data, show=2)
        assert (found.task, found.rows, found.examples) == ("qa", 800, expected), data


@pytest.mark.parametrize(
    ("names", "task"),
    [
        (("anchor", "positive"), "embed"),
        (("query", "positive", "negative"), "embed"),
        (("prompt", "chosen", "rejected"), "preference"),
        (("source", "target"), "seq2seq"),
        (("article", "highlights"), "seq2seq"),
    ],
)
def test_usual_names_select_their_task(write_csv, names, task):
    rows = [{name: f"{text} {name}s" for name in names} for text in SENTENCES]
    for data in (rows, write_csv(rows)):
        found = snugfit.check(data)
        assert (found.task, found.rows) == (task, 12)
        assert found.examples[0]["text"] == rows[0][names[0]]


def test_labels_under_such_names_stay_labels(write_csv):
    for names in (("sentence", "positive"), ("source", "target")):
        rows = [dict(zip(names, (text, n % 2), strict=True)) for n, text in enumerate(SENTENCES)]
        assert snugfit.check(write_csv(rows)).task == "classify"
    rows = [
        {"question": text, "passage": text, "answer": n % 2 == 0}
        for n, text in enumerate(SENTENCES)
    ]
    assert snugfit.check(rows, text="question", text_pair="passage").task == "classify"


def test_two_unknown_columns_of_text_name_the_tasks(write_csv, model_folder):
    data = write_csv([{"english": text, "french": f"Le {text}"} for text in SENTENCES])
    with pytest.raises(snugfit.InputError, match=r"(?s)--task seq2seq.*--task embed"):
        snugfit.check(data)
    for found in (
        snugfit.check(data, task="seq2seq"),
        snugfit.check(data, model=model_folder("t5", "seq2seq")),
    ):
        assert found.rows == 12 and found.examples[0] == {
            "text": SENTENCES[0],
            "target": f"Le {SENTENCES[0]}",
        }


def test_a_rows_prefix_is_read_and_a_column_that_is_not_is_named():
    row = {"prefix": "ask", "input_text": "a b", "target_text": "c d", "system": "Be brief."}
    found = snugfit.check([row], task="seq2seq")
    assert found.examples == [{"text": "ask: a b", "target": "c d"}]
    assert "'system' looks like part of the prompt" in found.problems[0]


def test_any_number_of_hard_negatives():
    rows = [
        {"query": "q", "pos": ["p", "other"], "neg": ["a", "b"]},
        {"query": "r", "pos": ["s"], "neg": []},
    ]
    found = snugfit.check(rows, task="embed")
    assert found.examples == [
        {"text": "q", "text_pair": "p", "negatives": ["a", "b"]},
        {"text": "r", "text_pair": "s"},
    ]
    assert "only the first is used" in found.problems[0]
    unnamed = snugfit.check(
        [(text, f"{text} too", f"not {text}") for text in SENTENCES], task="embed"
    )
    assert unnamed.examples[0]["negatives"] == [f"not {SENTENCES[0]}"]


def test_a_preferences_prompt_is_found_wherever_it_is():
    user, good, bad = (
        {"role": "user", "content": "Q"},
        *({"role": "assistant", "content": c} for c in "AB"),
    )
    for row in (
        {"prompt": [user], "chosen": [good], "rejected": [bad]},
        {"prompt": [user], "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": [user, good], "rejected": [user, bad]},
        {"chosen": [user, good], "rejected": [user, bad]},
    ):
        (example,) = snugfit.check([row]).examples
        assert (example["messages"], example["negatives"]) == ([user, good], ["B"])
    for row in (
        {"chosen": "Is it? Yes", "rejected": "Is it? Yo"},
        {"prompt": "Is it?", "chosen": "Yes", "rejected": "Yo"},
    ):
        assert snugfit.check([row]).examples == [
            {"text": "Is it?", "target": " Yes", "negatives": [" Yo"]}
        ]
    rows = [*tiny.rows_for("preference", 3), {"prompt": "Q", "chosen": "A", "rejected": "A"}]
    assert "the same chosen and rejected answer: row 4" in snugfit.check(rows).problems[0]
