"""Which rows get equal keys, so that a split keeps them together."""

import pytest

import snugfit
from snugfit.config.options import ReadOptions
from snugfit.data.encoders.corpus import BlockEncoder, PassageEncoder
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.texts import TextEncoder
from snugfit.data.reader import Reader
from snugfit.data.store import open_store
from snugfit.tasks.registry import schema_of
from tests import tiny

TOKENS = HubTokenizer(tiny.tokenizer(), 16)
ASKED = "w1 w2 w3 w4 w5 w6 w7 w8 w9"


def stored(data, task=None, group=None, encoder=None):
    """For each of the two keys, every row's first row with that key. Also the digest."""
    reader = Reader(data, ReadOptions(), schema_of(task), group=group)
    with open_store(reader, encoder or TextEncoder(TOKENS), lambda *done: None) as store:
        columns = store.groups().T.tolist()
    return *([keys.index(key) if key else None for key in keys] for keys in columns), store.digest


def chat(*texts):
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return {"messages": turns}


@pytest.mark.parametrize(
    ("task", "names", "rows"),
    [
        ("classify", "text label", [("w1 w2", "a"), ("w1", "a"), (" w1  w2\n", "b")]),
        ("regress", "text1 text2 score", [("w1", "w2", 1), ("w1", "w3", 1), ("w1", "w2", 2)]),
        ("seq2seq", "source target", [("w1", "w2"), ("w3", "w2"), ("w1", "w4")]),
        ("lm", "prompt completion", [("w1", "w2"), ("w3", "w2"), ("w1", "w4")]),
        ("embed", "query positive", [("w1", "w2"), ("w3", "w2"), ("w1", "w4")]),
        ("qa", "question context answer", [("a", "b c", "b"), ("a", "b", "b"), ("d", "b c", "c")]),
        ("preference", "prompt chosen rejected", [tuple("abc"), tuple("dbc"), tuple("aef")]),
    ],
)
def test_equal_inputs_share_a_key_whatever_their_targets(task, names, rows):
    records = [dict(zip(names.split(), row, strict=True)) for row in rows]
    assert stored(records, task)[:2] == ([0, 1, 0], [None] * 3)


def test_the_cuts_of_one_chat_share_a_key_but_chats_with_one_greeting_do_not():
    rows = [chat(ASKED, "a"), chat(ASKED, "a", "b", "c"), *(chat("Hi", "a", q, "c") for q in "xy")]
    assert stored(rows, "lm")[0] == [0, 0, 2, 3]


def test_a_group_may_be_nested_or_missing_and_leaves_the_digest_alone():
    users = [7, "7.0", None, "", "ann"]
    rows = [row | {"by": {"user": user}} for row, user in zip(tiny.records(5), users, strict=True)]
    _, groups, digest = stored(rows, group="by.user")
    assert (groups, digest) == ([0, 0, None, None, 4], stored(rows)[2])
    with pytest.raises(snugfit.InputError, match=r"for --group.*Did you mean by\.user"):
        snugfit.check(rows, group="by.usr")


def test_a_group_is_no_rival_to_the_label_and_may_be_the_text():
    rows = [{"text": f"w{n}", "author": n % 2, "stars": n % 3} for n in range(9)]
    assert snugfit.check(rows, group="author").sources[0]["columns"]["label"] == "stars"
    assert stored(tiny.records(3), group="text")[1] == [0, 1, 2]


def test_passages_keep_their_rows_key_and_a_block_holds_one_group():
    rows = [{"text": f"w{n} " * 20, "book": book} for n, book in enumerate("aab")]
    assert stored(rows, "lm", encoder=PassageEncoder(TOKENS))[0] == [0, 0, 2, 2, 4, 4]
    inputs, books, _ = stored(rows, "lm", "book", BlockEncoder(TOKENS, None))
    assert (inputs, books) == ([None] * 5, [0, 0, 0, 3, 3])
