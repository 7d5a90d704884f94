"""Tevatron's and DPR's files give the rows of the same passages in plain lists."""

import json

import pandas as pd
import pytest

import snugfit
from snugfit.config.options import ReadOptions
from snugfit.data.reader import Reader
from snugfit.data.schema import GRADED_PAIRS, MATCHING_TEXTS

# Each query's positives, and its negatives.
IDS = {f"what is w{n}": (range(n, n + 1 + n % 3), range(20, 20 + n % 4)) for n in range(8)}
EXPECTED = [
    (query, f"Title {n} all about w{n}", [f"Title {m} all about w{m}" for m in negatives])
    for query, (positives, negatives) in IDS.items()
    for n in positives
]
KINDS = ("positive", "negative")


def passages(ids, id_key="docid"):
    return [{id_key: f"d{n}", "title": f"Title {n}", "text": f"all about w{n}"} for n in ids]


TEVATRON = [
    {"query_id": str(n), "query": query, "positive_passages": passages(positives)}
    | {"negative_passages": passages(negatives)}
    for n, (query, (positives, negatives)) in enumerate(IDS.items())
]
DPR = [
    {"dataset": "nq", "question": query, "answers": ["w1"]}
    | {"positive_ctxs": [p | {"score": 1000, "title_score": 1} for p in passages(good, "psg_id")]}
    | {"negative_ctxs": passages(bad[:1], "psg_id"), "hard_negative_ctxs": passages(bad[1:], "id")}
    for query, (good, bad) in IDS.items()
]


def read(data, **options):
    reader = Reader(data, ReadOptions(**options))
    assert reader.schema == MATCHING_TEXTS
    return [(row.text, row.pair, list(row.negatives)) for row in reader], reader.account


@pytest.mark.parametrize("records", [TEVATRON, DPR], ids=["tevatron", "dpr"])
@pytest.mark.parametrize("suffix", ["json", "jsonl", "parquet", "csv"])
def test_every_positive_and_every_negative_is_read_with_its_title(records, suffix, tmp_path):
    path, frame = tmp_path / f"train.{suffix}", pd.DataFrame(records)
    if suffix == "json":
        path.write_text(json.dumps(records, indent=4))
    elif suffix == "jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        getattr(frame, f"to_{suffix}")(path, index=False)
    rows, account = read(path)
    assert rows == EXPECTED and not account.warnings()


def test_passages_may_be_stored_as_a_list_for_each_key():
    def by_key(objects):
        return {key: [one[key] for one in objects] for key in ("docid", "title", "text")}

    names = ("positive_passages", "negative_passages")
    assert read([row | {n: by_key(row[n]) for n in names} for row in TEVATRON])[0] == EXPECTED


def test_what_is_not_trained_on_is_reported():
    empty = {"negative_ctxs": [{"title": "", "text": " "}], "hard_negative_ctxs": []}
    records = [DPR[0] | empty, *DPR[1:], *[DPR[0] | {"positive_ctxs": []}] * 20]
    rows, account = read(records)
    assert rows == EXPECTED
    skipped, emptied = account.warnings()
    assert skipped.startswith("Skipped 20 rows, each of which has an empty list of positives")
    assert emptied == "A row whose empty passages are left out: row 1"
    assert {"answers", "positive_ctxs.score"} <= set(snugfit.check(DPR).unused)


@pytest.mark.parametrize(
    ("negative", "message"),
    [({"docid": "d1"}, "row 3.* such as 'd1'.*--corpus"), ({"url": "x"}, "row 3 .* no `text`")],
)
def test_a_passage_without_a_text_is_refused(negative, message):
    with pytest.raises(snugfit.InputError, match=message):
        read([*TEVATRON[:2], TEVATRON[2] | {"negative_passages": [negative]}])


@pytest.mark.parametrize("as_objects", [False, True], ids=["ids", "objects"])
def test_passages_may_be_given_by_their_ids_in_a_corpus(tmp_path, as_objects):
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text("\n".join(map(json.dumps, passages(range(24)))))
    keys = [f"{kind}_{'passages' if as_objects else 'document_ids'}" for kind in KINDS]

    def record(query, *both):
        cells = ([{"docid": f"d{n}"} if as_objects else f"d{n}" for n in ids] for ids in both)
        return {"query_text": query, **dict(zip(keys, cells, strict=True))}

    records = [record(query, *both) for query, both in IDS.items()] + [record("lost", [1], [99])]
    rows, account = read(records, corpus=str(corpus), max_skipped=0.2)
    assert rows == EXPECTED
    assert account.warnings() == [
        "Skipped a row that names a passage that is not in --corpus: row 9 (id 'd99')"
    ]
    Reader(records, ReadOptions(corpus=str(corpus))).refuse_unused_corpus()
    with pytest.raises(snugfit.InputError, match="Nothing would read --corpus"):
        Reader(TEVATRON, ReadOptions(corpus=str(corpus))).refuse_unused_corpus()


@pytest.mark.parametrize(
    ("key", "marks"), [("label", [2, 0]), ("has_answer", [True, False]), ("score", [81.5, 70])]
)
def test_a_passages_own_mark_is_its_grade_or_is_refused(key, marks):
    objects = [{"text": f"about w{n}", "score": 9, key: mark} for n, mark in enumerate(marks)]
    records = [{"query": query, "passages": objects} for query in IDS]

    def grades(schema, **options):
        reader = Reader(records, ReadOptions(text="query", text_pair="passages", **options), schema)
        return [row.value for row in reader]

    if key != "score":
        assert grades(GRADED_PAIRS) == marks * len(IDS)
    for schema in (MATCHING_TEXTS, GRADED_PAIRS)[: 1 + (key == "score")]:
        with pytest.raises(snugfit.InputError, match=f"own marks in 'passages.{key}'"):
            grades(schema)
    ignored = (f"passages.{key}", "passages.score")
    assert grades(GRADED_PAIRS, ignore=ignored) == [1] * 2 * len(IDS)
