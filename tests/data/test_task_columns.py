"""The columns of seq2seq, embed and preference rows are found, and select their task."""

import pytest

import snugfit
from tests import tiny

SENTENCES = [f"The quick fox number {n} runs far" for n in range(12)]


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


def test_a_rows_prefix_is_read():
    row = {"prefix": "ask", "input_text": "a b", "target_text": "c d"}
    found = snugfit.check([row], task="seq2seq")
    assert found.examples == [{"text": "ask: a b", "target": "c d"}]


def test_any_number_of_positives_and_hard_negatives():
    rows = [
        {"query": "q", "pos": ["p", "other"], "neg": ["a", "b"]},
        {"query": "r", "pos": ["s"], "neg": []},
    ]
    found = snugfit.check(rows, task="embed")
    assert found.examples == [
        {"text": "q", "text_pair": "p", "negatives": ["a", "b"]},
        {"text": "q", "text_pair": "other", "negatives": ["a", "b"]},
        {"text": "r", "text_pair": "s"},
    ]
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
