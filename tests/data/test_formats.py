import gzip
import json

import datasets
import openpyxl
import pandas as pd
import pytest

import snugfit
from snugfit.data import text as text_files

ROWS = [
    ("The crème brûlée was superb, truly", "good"),
    ("A café with no coffee; odd", "bad"),
    ('They call it "fresh" fish', "bad"),
    ("Señor Ruiz cooks à la minute", "good"),
    ("We waited for two hours", "bad"),
    ("A déjà vu of the best kind", "good"),
]
EXPECTED = [{"text": text, "label": label} for text, label in ROWS]
FRAME = pd.DataFrame(EXPECTED)
CSV = FRAME.to_csv(index=False, lineterminator="\n")
JSON_LINES = "".join(json.dumps(row) + "\n" for row in EXPECTED)


@pytest.fixture
def read(tmp_path):
    def check(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return snugfit.check(tmp_path / name, show=10_000, **options)

    return check


SAVED_AS = {
    "plain.csv": CSV,
    "windows.CSV": CSV.replace("\n", "\r\n").encode("cp1252"),
    "old mac.csv": CSV.replace("\n", "\r"),
    "doubled line ends.csv": CSV.replace("\n", "\r\r\n"),
    "marked.csv": CSV.encode("utf-8-sig"),
    "unicode.txt": FRAME.to_csv(sep="\t", index=False).encode("utf-16"),
    "semicolons.csv": "sep=;\n" + FRAME.to_csv(sep=";", index=False),
    "pipes.txt": FRAME.to_csv(sep="|", index=False),
    "commas.tsv": CSV,
    "indexed.csv": FRAME.to_csv(),
    "no header.csv": FRAME.to_csv(index=False, header=False),
    "no header.txt": FRAME[["label", "text"]].to_csv(sep="\t", index=False, header=False),
    "shouting.csv": CSV.replace("text,label", " TEXT , Label "),
    "other names.csv": CSV.replace("text,label", "Kommentar,Urteil"),
    "titled.csv": "Guest book,\nExported on Monday,\n,\n" + CSV + ",\n\n",
    "unquoted.tsv": "".join(f"{text}\t{label}\n" for text, label in [("text", "label"), *ROWS]),
    "escaped.csv": CSV.replace('""', '\\"'),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": JSON_LINES + "\n",
    "lines.json": JSON_LINES,
    "lines.txt": JSON_LINES,
    "array.json": json.dumps(EXPECTED),
    "array.jsonl": json.dumps(EXPECTED, indent=2),
    "wrapped.json": json.dumps({"version": 2, "data": EXPECTED}, indent=1),
    "columns.json": FRAME.to_json(),
    "split.json": FRAME.to_json(orient="split"),
    "index.json": FRAME.to_json(orient="index"),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "table.parquet": FRAME.to_parquet(),
    "fasttext.txt": "".join(f"__label__{label} {text}\r\n" for text, label in ROWS),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_however_it_was_saved_it_reads_the_same(read, name):
    findings = read(name, SAVED_AS[name])
    assert (findings.examples, findings.skipped) == (EXPECTED, 0)


@pytest.mark.parametrize(
    "data",
    [
        FRAME,
        EXPECTED,
        ROWS,
        iter(EXPECTED),
        FRAME.to_dict("list"),
        datasets.Dataset.from_pandas(FRAME),
    ],
    ids=lambda data: type(data).__name__,
)
def test_python_objects(data):
    assert snugfit.check(data, show=9).examples == EXPECTED


def test_a_data_sets_classes_keep_their_names(tmp_path):
    data = datasets.Dataset.from_list(EXPECTED).class_encode_column("label")
    data.to_parquet(tmp_path / "rows.parquet")
    for source in (data, tmp_path / "rows.parquet"):
        assert snugfit.check(source, show=9).examples == EXPECTED


def test_a_workbook_with_a_title_and_other_sheets(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this export"])
    for title in ("2024", "2025"):
        sheet = book.create_sheet(title)
        for row in [["Guest book"], [], ["Text", "Label"], *ROWS]:
            sheet.append(row)
        book.save(tmp_path / f"{title}.xlsx")
    assert snugfit.check(tmp_path / "2024.xlsx", show=9).examples == EXPECTED
    with pytest.raises(snugfit.InputError, match="--sheet: '2024', '2025'"):
        snugfit.check(tmp_path / "2025.xlsx")
    assert snugfit.check(tmp_path / "2025.xlsx", sheet="2025").rows == 6


def test_a_folder_for_each_class(tmp_path):
    for number, (text, label) in enumerate(ROWS):
        (tmp_path / label).mkdir(exist_ok=True)
        (tmp_path / label / f"{number}.txt").write_text(text + "\n", encoding="utf-8")
    (tmp_path / "good" / ".DS_Store").write_bytes(b"\0\1")
    (tmp_path / "README").write_text("About these files")
    findings = snugfit.check(tmp_path, show=9)
    assert findings.examples == sorted(EXPECTED, key=lambda row: row["label"])
    assert findings.problems == ["Skipped a row that has no label: file README"]


def test_several_files_and_a_glob(tmp_path):
    (tmp_path / "a.csv").write_text(CSV, encoding="utf-8")
    (tmp_path / "b.jsonl").write_text(JSON_LINES + "{broken\n")
    for data in (str(tmp_path / "*"), [tmp_path / "a.csv", tmp_path / "b.jsonl"]):
        findings = snugfit.check(data, show=99)
        assert findings.examples == EXPECTED * 2 and "b.jsonl line 7" in findings.problems[0]


def test_cells_stay_text_and_whole_floats_are_one_label(read):
    findings = read("rows.csv", "text,label\nnull,007\nNA,1.0\nnan, 1\nNone,\n")
    assert [row["text"] for row in findings.examples] == ["null", "NA", "nan"]
    assert findings.labels == {"1": 2, "007": 1}
    assert findings.problems == ["Skipped a row that has no label: line 5"]


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("closed", [True, False])
def test_a_stray_quote_far_down_swallows_nothing(read, separator, closed):
    texts = [f"row number {number}" for number in range(3000)]
    texts[2000] = '"Never again'
    texts[2500] = 'A pizza of 12"' if closed else "A pizza"
    lines = [f"{text}{separator}{'ab'[n >= 1500]}\n" for n, text in enumerate(texts)]
    findings = read("rows.csv", f"text{separator}label\n" + "".join(lines))
    assert [row["text"] for row in findings.examples] == texts


def test_a_quoted_cell_may_be_a_separator_and_a_line_end(read):
    findings = read("rows.csv", 'text;label\nword;yes\n";\n";no\n')
    assert [row["text"] for row in findings.examples] == ["word", ";\n"]


def test_the_first_accent_may_come_late(read):
    padding = "".join(f"It was fine {number},good\n" for number in range(20_000))
    findings = read("rows.csv", (CSV[:11] + padding + CSV[11:]).encode("latin-1"), max_length=1)
    assert findings.rows == 20_006 and findings.longest_rows[0]["start"] == ROWS[5][0]


def test_an_accent_after_the_part_that_was_examined_is_never_garbled(read, monkeypatch):
    monkeypatch.setattr(text_files, "_DETECTION_BYTES", 100)
    rows = "text,label\n" + "plain,good\n" * 20 + "the café was shut,bad\n"
    assert read("rows.csv", rows).examples[-1]["text"] == "the café was shut"
    with pytest.raises(snugfit.InputError, match=r"Line 22 .*--encoding"):
        read("rows.csv", rows.encode("latin-1"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\x1b[31mdisk full\x1b(B\x1b[m \x01\x02", "utf-8"),
        ("とても良いレストランでした", "iso-2022-jp"),
        ("plain words only", "utf-16-le"),
    ],
)
def test_bytes_below_128_may_be_ascii_or_another_encoding(read, text, encoding):
    findings = read("rows.csv", f"text,label\n{text},a\nmore words,b\n".encode(encoding))
    assert (findings.examples[0]["text"], findings.sources[0]["encoding"]) == (text, encoding)


@pytest.mark.parametrize("more", [0, 5000])
def test_a_byte_that_does_not_decode_names_its_line(read, more):
    content = CSV.encode() + b"plain,good\n" * more + b"caf\xe9,bad\n"
    with pytest.raises(snugfit.InputError, match=rf"Line {8 + more} has a byte that is not utf-8"):
        read("rows.csv", content, encoding="utf-8")


def test_a_json_array_may_hold_nan_a_pasted_tab_and_a_trailing_comma(read):
    content = '[{"text": "a\tb", "label": "x", "note": NaN},\n{"text": "c", "label": "y"},]'
    assert [row["text"] for row in read("rows.json", content).examples] == ["a\tb", "c"]


def test_an_unusual_encoding_is_read_with_a_warning(read):
    rows = "text,label\nОчень хороший ресторан и вкусная еда,да\nМы ждали целый час,нет\n"  # noqa: RUF001
    findings = read("rows.csv", rows.encode("cp1251"))
    assert (
        findings.labels == {"да": 1, "нет": 1} and "guessed as windows-1251" in findings.problems[0]
    )
    assert read("rows.csv", rows.encode("cp1251"), encoding="cp1251").problems == []


def test_half_an_emoji_does_not_cost_its_row(read):
    assert read("rows.jsonl", '{"text": "cut \\ud83d", "label": 1}\n').examples == [
        {"text": "cut \ufffd", "label": "1"}
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "two.csv",
            "p,q,r\nthe tea was cold,so was the room,x\nall went very well,we had fun,y\n",
            "--text",
        ),
        ("two.csv", "text,topic,sentiment\nsome words,a,b\n", "--label"),
        ("twice.csv", "text,text,label\nsome words,more,b\n", "--text"),
        ("none.csv", "", "empty"),
        ("binary.csv", bytes(range(128)), "not text"),
        ("header.csv", "text,label\n", "empty"),
        ("gaps.csv", "text,label\n" + "rated,a\n" * 50 + "unrated,\n" * 20, "20 of 70 rows"),
        ("cut.csv.gz", gzip.compress(CSV.encode())[:-12], "cut short"),
        ("cut.json", json.dumps(EXPECTED)[:-30], "not valid JSON"),
        ("cut.parquet", FRAME.to_parquet()[:-30], "Parquet"),
        ("old.xls", b"\xd0\xcf\x11\xe0" + bytes(99), "Save it as .xlsx"),
        ("splits.json", json.dumps({"train": EXPECTED, "test": EXPECTED}), "'train', 'test'"),
    ],
)
def test_what_is_ambiguous_or_damaged_names_its_cause(read, name, content, message):
    with pytest.raises(snugfit.InputError, match=message):
        read(name, content)


def test_plain_text_is_a_row_a_line(read):
    findings = read("book.txt", "First, a line.\n\n Then, another.\n")
    assert findings.examples == [{"text": "First, a line."}, {"text": " Then, another."}]
    assert (findings.task, findings.blank) == ("lm", 1)


TAGGED = [
    {"words": ["#oslo", "is", "cold"], "tags": ["B-LOC", "O", "O"]},
    {"words": ["#", "1"], "tags": ["O", "O"]},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tabs.conll", "#oslo\tB-LOC\nis\tO\ncold\tO\n\t\n\n#\tO\n1\tO"),
        ("unnamed.txt", "-DOCSTART- O\r\n\r\n#oslo  B-LOC\r\nis O\r\ncold O\r\n\r\n# O\r\n1 O\r\n"),
        ("headed.tsv", "word\ttag\n#oslo\tB-LOC\nis\tO\ncold\tO\n\n#\tO\n1\tO\n"),
        ("numbered.iob", "# id = 7\n1 #oslo B-LOC\n2 is O\n3 cold O\n\n# id = 8\n1 # O\n2 1 O\n"),
        ("lists.jsonl", "".join(json.dumps(row) + "\n" for row in TAGGED)),
    ],
)
def test_tagged_sentences(read, name, content):
    findings = read(name, content, task="tag" if name == "lists.jsonl" else None)
    assert (findings.examples, findings.labels) == (TAGGED, {"B-LOC": 1, "O": 4})


def test_a_word_without_a_tag_is_not_dropped_quietly(read):
    findings = read("rows.conll", "a O\nb O\n\nc O\nd\n\ne O\n")
    assert (findings.rows, findings.skipped) == (2, 1) and "line 5" in findings.problems[0]


def test_conllu_gives_words_not_ranges(read):
    words = [
        ("1-2", "du", "_"),
        ("1", "de", "ADP"),
        ("2", "le", "DET"),
        ("2.1", "x", "_"),
        ("3", "5 000", "NUM"),
    ]
    lines = [f"{number}\t{form}\t{form.upper()}\t{tag}" + "\t_" * 6 for number, form, tag in words]
    content = "\n".join(["# text = du 5 000", *lines, ""])
    sentence = {"words": ["de", "le", "5 000"], "tags": ["ADP", "DET", "NUM"]}
    assert read("rows.txt", content).examples == [sentence]
    assert read("rows.conllu", content, label="lemma").examples[0]["tags"] == ["DE", "LE", "5 000"]
