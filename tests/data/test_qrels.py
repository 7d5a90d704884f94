"""Qrels, with their corpus and queries, in the forms that benchmarks ship them in."""

import gzip
import json

import pandas as pd
import pytest

import snugfit
from snugfit.config.options import ReadOptions
from snugfit.data.reader import Reader
from snugfit.errors import InputError

PASSAGES = {"007": "Bond a spy, or a loan", "7": '"Seven is prime', "d 3": "NA", "x": ""}
BEIR_CORPUS = [
    {"_id": "007", "title": "Bond", "text": "a spy, or a loan", "metadata": {}},
    {"_id": 7, "title": "", "text": '"Seven is prime'},
    {"_id": "d 3", "title": "NA", "text": None},
    {"_id": "x", "title": "", "text": ""},
]
FILES = {
    "corpus": "".join(json.dumps(row) + "\n" for row in BEIR_CORPUS),
    "queries": '{"_id": "1", "text": "who"}\n{"_id": "01", "text": "what"}\n',
    "qrels": "query-id\tcorpus-id\tscore\n1\t007\t2\n1\t7\t0\n01\t7\t1\n",
}
PAIRS = [("who", PASSAGES["007"]), ("what", PASSAGES["7"])]


@pytest.fixture
def reader(tmp_path):
    def read(*changed, **options):
        """Each of `changed` is a file's name, which starts with its role, and its content."""
        paths = {}
        for name, content in (*FILES.items(), *changed):
            paths[name.partition(".")[0]] = path = tmp_path / name
            content = content.encode()
            path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return Reader(paths.pop("qrels"), ReadOptions.of(paths | options))

    return read


def pairs(reader):
    return [(row.text, row.pair) for row in reader]


@pytest.mark.parametrize(
    "file",
    [
        ("corpus.jsonl.gz", FILES["corpus"]),
        ("corpus.json", json.dumps([{"id": id, "contents": t} for id, t in PASSAGES.items()])),
        ("corpus.tsv", "".join(f"{id}\t{text}\r\n" for id, text in PASSAGES.items())),
        ("corpus.tsv", pd.DataFrame(BEIR_CORPUS).to_csv(sep="\t", index=False)),
        ("corpus.csv", pd.DataFrame(BEIR_CORPUS).to_csv()),
        ("queries.tsv", "1\twho\n01\twhat\n"),
        ("queries.tsv", "1\twho\t\n01\twhat\t\n"),
        ("queries.csv", "qid,query\n1,who\n01,what\n"),
        ("qrels.txt", "1 0 007 2\n1  0  7 0\n\n01 Q0 7 1\n"),
        ("qrels.tsv", "1\t0\t007\t2\n1\t0\t7\t0\n01\t0\t7\t1\n"),
        ("qrels.tsv", "1\t007\t2\n1\t7\t0\n01\t7\t1\n"),
        ("qrels.csv", "\ufeffrelevance;doc_id;query_id\n2;007;1\n0;7;1\n1;7;01\n"),
        ("qrels.txt", "qid iteration docno rel\n1 0 007 2\n1 0 7 0\n01 0 7 1\n"),
    ],
    ids=lambda file: file[0],
)
def test_every_form_gives_the_same_texts_and_grades(reader, file):
    read = reader(file)
    assert pairs(read) == PAIRS and dict(read.corpus.items()) == PASSAGES
    assert read.qrels.grades("1") == {"007": 2, "7": 0} and read.qrels.query_ids() == ["01", "1"]
    assert read.qrels.digest(["01", "1"]) == reader().qrels.digest(["01", "1"])


def test_quotes_in_raw_text_never_join_passages(reader):
    texts = {"1": '"An open quote', "2": "in between", "3": 'and its end"', "7": "last"}
    lines = "".join(f"{id}\t{text}\n" for id, text in texts.items())
    assert dict(reader(("corpus.tsv", lines)).corpus.items()) == texts
    with pytest.raises(InputError, match="Line 2 opens a quote that takes in the rows after it"):
        list(reader(("corpus.tsv", "id\ttext\n" + lines)))


def test_a_title_that_only_late_passages_have_is_read(reader):
    early = "".join(json.dumps({"_id": f"e{n}", "text": "early"}) + "\n" for n in range(1200))
    assert pairs(reader(("corpus.jsonl", early + FILES["corpus"]))) == PAIRS


def test_a_second_text_of_the_passages_is_not_lost_in_silence(reader):
    corpus = '{"_id": "7", "abstract": "short", "body": "long", "url": "a.org"}'
    for _ in ("read", "cached"):
        (warning,) = reader(("corpus.jsonl", corpus)).corpus.warnings()
        assert warning.endswith("loses 'abstract'.")


def test_a_header_lets_a_grade_be_any_number(reader):
    qrels = reader(("qrels", "qid\tpid\tgrade\n1\t7\t100\n1\t007\t0.5\n")).qrels
    assert qrels.grades("1") == {"7": 100, "007": 0.5}


def test_half_of_an_emoji_does_not_stop_a_corpus(reader):
    corpus = reader(
        ("corpus.jsonl", FILES["corpus"] + '{"_id": "e", "text": "cut \\ud83d"}')
    ).corpus
    assert corpus.text("e").startswith("cut ")


def test_missing_ids_are_named_and_their_grades_are_kept(reader):
    read = reader(("qrels", FILES["qrels"] + "1\tlost\t1\n9\t7\t1\n1\tx\t1\n1\t007\t2\n"))
    assert pairs(read) == PAIRS and read.qrels.grades("1")["lost"] == 1
    assert read.qrels.query_ids() == ["01", "1"]
    warnings = "\n".join(read.account.warnings())
    assert "passage that is not in --corpus: line 5 (id 'lost')" in warnings
    assert "query that is not in --queries: line 6 (id '9')" in warnings
    assert "passage that is empty in --corpus: line 7 (id 'x')" in warnings
    assert "repeats an earlier judgment: line 8" in warnings


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (("qrels", "1 0 D7 1\n"), "No passage id is in .*corpus. The first is 'D7'"),
        (("qrels", "1 Q0 7 1 0.93 bm25\n"), "like a TREC run's results"),
        (("qrels.tsv", "1\t007\t7\n"), "Line 1 ends in 7, which looks like an id"),
        (("qrels.tsv", "1\t007\t7\t23.5\n"), "Line 1 ends in 23.5"),
        (("qrels", "1 0 7 1\n1 0 7 0\n"), "the grade 0 on line 2, and 1 before"),
        (("qrels.csv", "qid,pid,verdict\n1,7,0\n"), "Its columns are .*verdict"),
        (
            ("corpus.tsv", "7\tone\n7\tanother\n"),
            "'7' has one text on line 1 and another on line 2",
        ),
        (("corpus.tsv", "7\ta.org\tPrimes\tSeven is one\n"), "Line 1 is not an id and a text"),
        (("corpus", FILES["corpus"] + '{"_id": "cut'), "Line 5 is not one valid JSON value"),
        (("corpus.jsonl", '{"_id": "7", "words": "one"}\n'), "needs a column of ids"),
        (("queries", ""), "is empty"),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_files_that_would_give_wrong_scores_are_refused(reader, file, message):
    with pytest.raises(InputError, match=message):
        list(reader(file))


@pytest.mark.parametrize(
    ("qrels", "options", "message"),
    [
        (FILES["qrels"], {"corpus": None, "queries": None}, "It is a qrels file"),
        (FILES["qrels"], {"queries": None}, "It is a qrels file"),
        ("1 0 007 2\n1 0 7 0\n", {"queries": None}, "It is a qrels file"),
        (
            "1\t0\t7\t1\n01\t0\t7\t1\n",
            {"corpus": None, "queries": None, "task": "embed"},
            "a qrels",
        ),
        (FILES["qrels"], {"corpus": None}, "--queries needs --corpus"),
        (FILES["qrels"], {"task": "classify"}, "--corpus needs --task embed or rerank"),
        (FILES["qrels"], {"label": "score"}, "--label does not apply to qrels"),
    ],
    ids=range(7),
)
def test_ids_are_never_read_as_texts(reader, qrels, options, message):
    with pytest.raises(InputError, match=message):
        list(reader(("qrels", qrels), **options))


def test_check_reads_a_frame_of_judgments_and_a_corpus_in_several_files(reader, tmp_path):
    queries = reader().options.queries
    for n, row in enumerate(BEIR_CORPUS):
        pd.DataFrame([row]).drop(columns="metadata", errors="ignore").to_parquet(
            tmp_path / f"part-{n}.parquet"
        )
    frame = pd.DataFrame({"query-id": [1.0, 1.0], "corpus-id": ["007", "7"], "score": [2, 0]})
    findings = snugfit.check(frame, corpus=tmp_path / "part-*.parquet", queries=queries)
    assert (findings.task, findings.rows, findings.skipped, findings.unused) == ("embed", 1, 1, [])
