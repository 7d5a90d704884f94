import numpy as np
import pytest
import transformers

from snugfit.config.options import ReadOptions
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.texts import TextEncoder
from snugfit.data.reader import Reader
from snugfit.data.store import open_store
from tests import tiny


def stored(data, tokenizer=None, max_length=16, **options):
    encoder = TextEncoder(
        HubTokenizer(tokenizer or tiny.tokenizer(), max_length), options.get("long")
    )
    with open_store(Reader(data, ReadOptions.of(options)), encoder, lambda *done: None) as store:
        return store, [store.ids(row, row + 1).tolist() for row in range(len(store))]


def test_rows_match_the_tokenizers_ids_and_truncation():
    rows = [*tiny.records(5000), {"text": "w7 " * 500_000, "label": "cat"}]
    store, ids = stored(rows)
    texts = [row["text"][:1000] for row in rows]
    assert ids == tiny.tokenizer()(texts, truncation=True, max_length=16)["input_ids"]
    assert store.cut == sum(len(text.split()) > 14 for text in texts)


def test_a_long_text_is_read_as_far_as_its_tokens_need():
    _, ids = stored([{"text": " " * 100_000 + "w1 w2", "label": "a"}])
    assert ids == [[0, 5, 6, 2]]


def test_a_tokenizer_without_a_fast_version(tmp_path):
    (tmp_path / "vocab.txt").write_text("lo@@ 1\nw 1\nlow 1\ner 1\nlow@@ 1\n")
    (tmp_path / "bpe.codes").write_text("l o 1\nlo w</w> 1\nlo w 1\ne r</w> 1\n")
    tokenizer = transformers.BertweetTokenizer(f"{tmp_path}/vocab.txt", f"{tmp_path}/bpe.codes")
    texts = ["low lower", "lower " * 30, "unknown"]
    (data := tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"{t},a\n" for t in texts))
    assert (
        stored(data, tokenizer)[1] == tokenizer(texts, truncation=True, max_length=16)["input_ids"]
    )
    assert stored(data, tokenizer)[0].reused


def test_a_store_is_reused_only_while_nothing_has_changed(write_csv):
    data, other_tokenizer = write_csv(tiny.records()), tiny.tokenizer()
    other_tokenizer.add_tokens(["new"])
    assert [stored(data)[0].reused, stored(data, seed=3)[0].reused] == [False, True]
    assert not stored(data, max_length=17)[0].reused
    assert not stored(data, other_tokenizer)[0].reused
    assert not stored(data, text="text", label="label")[0].reused
    data.write_bytes(data.read_bytes().replace(b"w1 ", b"w2 "))
    assert not stored(data)[0].reused


def test_a_sample_of_a_sorted_file_is_uniform_and_follows_the_seed():
    rows = [{"text": f"w{n % 100}", "label": n // 2000} for n in range(4000)]
    (store, ids), (_, again), (_, other) = (stored(rows, max_rows=400, seed=s) for s in (0, 0, 1))
    assert len(store) == 400 and np.mean(store.labels) == pytest.approx(0.5, abs=0.08)
    assert ids == again != other
