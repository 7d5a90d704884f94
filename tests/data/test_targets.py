"""Labels, scores, pairs and chats in the forms that people save them."""

import json

import numpy as np
import pandas as pd
import pytest

import snugfit

TEXTS = ["the first text here", "a second text follows", "and then the third"]
LISTS = [["a", "b"], [], ["b"]]
CHAT = [{"role": "user", "content": "Hi there"}, {"role": "assistant", "content": "Hello"}]


def shown(data, key, **options):
    findings = snugfit.check(data, **options)
    assert not findings.skipped
    return [example[key] for example in findings.examples]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"labels": LISTS}, {}),
        ({"labels": [np.array(labels) for labels in LISTS]}, {}),
        ({"labels": ["a; b;a", "", "b"]}, {"label_separator": ";"}),
        ({"a": [1, 0, 0], "b": [1.0, None, 1.0]}, {"label": ["a", "b"]}),
        ({"a": [True, False, False], "b": ["yes", "no", "Yes"]}, {"label": "a,b"}),
    ],
)
@pytest.mark.parametrize("saved", [False, True])
def test_multi_label_formats(tmp_path, columns, options, saved):
    frame = pd.DataFrame({"text": TEXTS} | columns)
    frame.to_csv(tmp_path / "rows.csv")
    assert shown(tmp_path / "rows.csv" if saved else frame, "labels", **options) == LISTS


def test_multi_hot_vectors_are_not_lists_of_labels():
    flags, numbers = [[0, 1, 1], [0, 0, 0], [1, 0, 0]], [[0, 1], [1], [2, 0]]
    assert shown({"text": TEXTS, "labels": flags}, "labels") == [["1", "2"], [], ["0"]]
    assert shown({"text": TEXTS, "labels": numbers}, "labels") == [["0", "1"], ["1"], ["2", "0"]]


def test_scores_with_a_decimal_comma(tmp_path):
    rows = zip(TEXTS, ["3,5", "0,125", "-1e-2"], strict=True)
    (data := tmp_path / "rows.csv").write_text("text;score\n" + "\n".join(map(";".join, rows)))
    assert shown(data, "value", task="regress") == [3.5, 0.125, -0.01]


def test_a_pair_under_its_usual_names():
    columns = {"premise": TEXTS, "hypothesis": TEXTS[::-1], "label": ["x", "y", "x"]}
    assert shown(columns, "text_pair") == TEXTS[::-1]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"messages": json.dumps(CHAT)},
        {"messages": repr(CHAT)},
        {
            "conversations": [
                {"from": "human", "value": "Hi there"},
                {"from": "gpt", "value": "Hello"},
            ]
        },
        {"prompt": "Hi there", "completion": "Hello"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"instruction": "Hi there", "input": "", "output": "Hello"},
    ],
)
def test_chats_and_prompt_answer_pairs(write_csv, row):
    assert shown([row], "messages", task="lm") == [CHAT]
    assert shown(write_csv([row] * 3), "messages", task="lm") == [CHAT] * 3


def test_lists_of_messages_or_of_tagged_words_name_their_task():
    assert snugfit.check([{"messages": CHAT}]).task == "lm"
    assert snugfit.check([{"tokens": ["a"], "ner_tags": ["O"]}]).task == "tag"


@pytest.mark.parametrize("gap", [", ", ",\xa0", "\t"])
def test_a_csv_of_word_lists_is_known_by_its_header_and_is_a_corpus_too(write_csv, gap):
    data = write_csv(
        [{"words": f"['a{n}'{gap}'b']", "tags": f"['O'{gap}'B-{n}']"} for n in range(9)]
    )
    assert snugfit.check(data).examples[0] == {"words": ["a0", "b"], "tags": ["O", "B-0"]}
    assert snugfit.check(data, task="lm").rows == 9
