"""What a standard writer writes is read back whole, and damage is never met with a traceback."""

import csv
import gzip
import io
import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snugfit
from benchmarks.outside import SNUGFIT, measure
from snugfit.data import limits
from snugfit.system.units import MIB

SEEDED = settings(derandomize=True, deadline=None, max_examples=60, database=None)
PARTS = [
    "word",
    "é",
    "日本",
    "😀",
    " ",
    ",",
    ";",
    "|",
    "\t",
    '"',
    "'",
    "\\",
    "\n",
    "\r\n",
    "007",
    "#",
    "{",
]
TEXTS = st.lists(st.sampled_from(PARTS), min_size=1, max_size=8).map("".join).filter(str.strip)
ROWS = st.lists(
    st.fixed_dictionaries({"text": TEXTS, "label": st.sampled_from(["yes", "no", "007", "a, b"])}),
    min_size=1,
    max_size=12,
)


def delimited(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), ["text", "label"], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def workbook(rows):
    pd.DataFrame(rows).to_excel(content := io.BytesIO(), index=False)
    return content.getvalue()


WRITERS = {
    "commas.csv": delimited,
    "semicolons.csv": lambda rows: delimited(rows, delimiter=";"),
    "quoted.csv": lambda rows: delimited(rows, quoting=csv.QUOTE_ALL),
    "tabs.tsv": lambda rows: delimited(rows, delimiter="\t"),
    "zipped.csv.gz": lambda rows: gzip.compress(delimited(rows), mtime=0),
    "rows.jsonl": lambda rows: "\n".join(json.dumps(r, ensure_ascii=False) for r in rows).encode(),
    "rows.json": lambda rows: json.dumps(rows, indent=1).encode(),
    "rows.parquet": lambda rows: pd.DataFrame(rows).to_parquet(),
    "rows.xlsx": workbook,
}


def check(name, content, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content)
        return snugfit.check(Path(folder, name), show=10_000, **options)


@pytest.mark.parametrize("name", WRITERS)
@SEEDED
@given(rows=ROWS)
def test_what_a_writer_writes_is_read_back_whole(name, rows):
    if name == "rows.xlsx":
        # XML itself turns the one line end into the other.
        rows = [row | {"text": row["text"].replace("\r\n", "\n")} for row in rows]
    assert check(name, WRITERS[name](rows)).examples == rows


@pytest.mark.parametrize("name", WRITERS)
@SEEDED
@given(rows=ROWS, at=st.floats(0, 1), lost=st.integers(0, 40), noise=st.binary(max_size=6))
def test_damage_gives_a_clear_error_or_a_count(name, rows, at, lost, noise):
    content = WRITERS[name](rows)
    start = int(at * len(content))
    try:
        findings = check(name, content[:start] + noise + content[start + lost :])
    except snugfit.InputError as error:
        assert name in str(error)
    else:
        assert findings.rows == len(findings.examples) > 0
        assert bool(findings.skipped) == any("Skipped" in line for line in findings.problems)


@SEEDED
@given(
    st.lists(
        st.lists(st.sampled_from(["#", "#a", '"', "é", "1", "a\xa0b"]), min_size=1), min_size=1
    )
)
def test_every_word_of_a_column_file_is_read(sentences):
    content = "\n".join("".join(f"{word}\tO\n" for word in words) for words in sentences)
    found = check("rows.conll", content.encode(), encoding="utf-8")
    assert [row["words"] for row in found.examples] == sentences


def test_a_json_array_is_read_across_its_buffers():
    rows = [{"text": "long " * (n % 50 * 40 + 1), "label": str(n % 7)} for n in range(300)]
    assert check("rows.json", json.dumps(rows).encode()).examples == rows


PAST_A_LIMIT = {
    "line.csv.gz": lambda: [b"text,label\n", *[b"a" * MIB] * 600],
    "cell.csv.gz": lambda: [b"text,label\n", b"a" * (limits.CELL_CHARACTERS + 1), b",x\n"],
    "quote.csv.gz": lambda: [b'text,label\nfine,x\n"a,b,', *[b"word\n" * MIB] * 120],
    "string.json.gz": lambda: [b'[{"text": "', *[b"a" * MIB] * 600],
    "nested.jsonl.gz": lambda: [b'{"text": "a", "label": 1}\n', b"[" * MIB, b"\n"],
    "nested.json.gz": lambda: [b'[{"text": ', b"[" * 200, b"]" * 200, b"}]"],
    "columns.csv.gz": lambda: [b"text,label" + b",c" * 30_000 + b"\n"] * 2,
    "labels.csv.gz": lambda: [b"text,label\n", *(b"a,%d\n" % n for n in range(60_000))],
    "sentence.conll.gz": lambda: [b"word O\n" * MIB] * 80,
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's high-water mark")
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_in_little_memory(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        parts = PAST_A_LIMIT[name]()
        zipped = {part: gzip.compress(part, 1) for part in set(parts)}
        file.writelines(zipped[part] for part in parts)
    refused = measure([*SNUGFIT, "check", tmp_path / name])
    assert refused.status == 2 and "past the limit" in refused.stderr
    assert refused.peak_bytes < 400 * MIB
