"""A text is a text and a label is a label: numbers, ids, objects and lists are told apart."""

import pytest

import snugfit
from tests import tiny

TEXTS = [f"The quick fox number {n} runs far" for n in range(12)]
OTHERS = [f"A slow dog called {n} stays near" for n in range(12)]


def test_nested_keys_can_be_named_in_any_format(write_csv):
    rows = [{"translation": {"en": text, "de": "Ein Fuchs", "fr.ca": text[::-1]}} for text in TEXTS]
    with pytest.raises(snugfit.InputError, match=r"'translation\.en', 'translation\.de'"):
        snugfit.check(rows, task="seq2seq")
    for data in (rows, write_csv(rows)):
        found = snugfit.check(data, text="translation.en", label="translation.fr.ca")
        assert found.examples[0] == {"text": TEXTS[0], "target": TEXTS[0][::-1]}
        assert (found.task, found.unused) == ("seq2seq", ["translation.de"])


def test_evaluate_and_predict_find_the_nested_keys_of_training(model_folder, tmp_path):
    rows = [{"row": row | {"weight": 2}, "by": {"n": n}} for n, row in enumerate(tiny.records(9))]
    options = {"text": "row.text", "label": "row.label", "max_steps": 1, "valid_size": 0}
    snugfit.train(rows, model=model_folder(), out=tmp_path / "out", **options)
    model = snugfit.load(tmp_path / "out")
    assert model.evaluate(rows) == model.evaluate(tiny.records(9))
    assert [answer.kept for answer in model.predict(rows[:2], keep="by.n")] == [
        {"by.n": 0},
        {"by.n": 1},
    ]


@pytest.mark.parametrize(
    ("name", "cell", "kind"),
    [
        ("text", lambda n: n * 1.5, "numbers"),
        ("text", lambda n: f"101 {2000 + n} 102", "numbers"),
        ("text", lambda n: f"{n:08x}-aaaa-bbbb-cccc", "ids"),
        ("text", lambda n: f'{{"body": "fox {n}"}}', "objects"),
        ("text", lambda n: f"2024-05-{n + 10}T10:00:00+01:00", "numbers"),
        ("text", lambda n: n % 2 == 0, "flags"),
        ("item", lambda n: f"doc_{n}", "ids"),
        ("item", lambda n: f"D1555{n}", "ids"),
        ("item", lambda n: f"scans/{n}.png", "file names"),
    ],
)
def test_what_is_no_text_is_read_only_if_it_is_named(name, cell, kind):
    rows = [{name: cell(n), "label": n % 2} for n in range(12)]
    with pytest.raises(snugfit.InputError, match=rf"(?s)holds {kind}.*--text"):
        snugfit.check(rows)
    assert (
        f"holds {kind}, which the model reads as text" in snugfit.check(rows, text=name).problems[0]
    )


def test_a_date_is_neither_the_label_nor_its_rival():
    rows = [{"text": text, "date": f"2024-05-0{n % 3 + 1}"} for n, text in enumerate(TEXTS)]
    with pytest.raises(snugfit.InputError, match="Cannot find a column for the label"):
        snugfit.check(rows)
    with pytest.raises(snugfit.InputError, match="holds dates"):
        snugfit.check([{"text": row["text"], "seen": row["date"]} for row in rows])
    found = snugfit.check([row | {"source": "web", "stars": n % 2} for n, row in enumerate(rows)])
    assert (found.labels, found.unused) == ({"0": 6, "1": 6}, ["date", "source"])


def test_token_ids_are_no_words():
    with pytest.raises(snugfit.InputError, match="holds numbers"):
        snugfit.check([{"tokens": [101, n, 102], "tags": [0, 1, 0]} for n in range(4)])


def test_ids_are_no_passages():
    rows = [{"query": text, "positive": 100 + n} for n, text in enumerate(TEXTS)]
    for options in ({}, {"text": "query", "text_pair": "positive"}):
        with pytest.raises(snugfit.InputError, match="holds numbers"):
            snugfit.check(rows, task="embed", **options)


@pytest.mark.parametrize(
    ("label", "phrase"),
    [
        (lambda n: [n / 20, 1 - n / 20], "a probability or a count"),
        (lambda n: f"[{n + 1}e-05, 0.9]", "a probability or a count"),
        (lambda n: [n, 0, 0], "a probability or a count"),
        (lambda n: {"good": n / 20}, "--label label.KEY"),
        (lambda n: n / 7, "--task regress"),
    ],
)
def test_what_is_no_label_is_refused(write_csv, label, phrase):
    rows = [{"text": text, "label": label(n)} for n, text in enumerate(TEXTS)]
    for data in (rows, write_csv(rows)):
        with pytest.raises(snugfit.InputError, match=phrase):
            snugfit.check(data)


def test_sentences_are_not_trained_as_classes(model_folder, tmp_path):
    assert snugfit.check({"query": [t[-12:] for t in TEXTS], "passage": OTHERS}).task == "embed"
    terms = {"term": [f"fox {n}" for n in range(12)], "meaning": OTHERS}
    with pytest.raises(snugfit.InputError, match="--task embed"):
        snugfit.check(terms)
    assert len(snugfit.check(terms, task="classify").labels) == 12
    with pytest.raises(snugfit.InputError, match="--task seq2seq"):
        snugfit.train({"text": TEXTS, "label": OTHERS}, model=model_folder(), out=tmp_path / "out")


def test_numbered_classes_are_no_similarity_scores():
    def pairs(first, second, name, values):
        return [{first: TEXTS[0], second: OTHERS[n % 12], name: v} for n, v in enumerate(values)]

    for rows in (
        pairs("premise", "hypothesis", "label", [0, 1, 2]),
        pairs("premise", "hypothesis", "label", [0, 1]),
        pairs("sentence1", "sentence2", "label", [0] * 1000 + [1, 2]),
    ):
        with pytest.raises(snugfit.InputError, match="look like classes"):
            snugfit.check(rows, task="embed")
    assert snugfit.check(rows, task="embed", label="label").rows == 1002
    for name, values in {"label": [0, 1, 2, 4.5], "relevance": [0, 1, 2]}.items():
        found = snugfit.check(pairs("query", "passage", name, values), task="embed", show=4)
        assert [row["value"] for row in found.examples] == values


def test_each_rejected_answer_makes_a_pair(write_csv):
    row = {"prompt": "Well?", "chosen": " Yes"}
    listed = [row | {"rejected": [" No", " Never"]}]
    for data in (listed, write_csv(listed), [row | {"rejected_1": " No", "rejected_2": " Never"}]):
        assert snugfit.check(data).examples == [
            {"text": "Well?", "target": " Yes", "negatives": [no]} for no in (" No", " Never")
        ]
    turns = [{"role": "assistant", "content": no} for no in ("No", "Never")]
    for rejected in (turns, [[turn] for turn in turns]):
        found = snugfit.check([row | {"rejected": rejected}])
        assert [pair["negatives"] for pair in found.examples] == [["No"], ["Never"]]
    found = snugfit.check([row | {"rejected": [" Yes", " No"]}])
    assert found.rows == 1 and "same chosen and rejected answer, which was" in found.problems[0]
    lists = {"prompt": "List:", "chosen": ' ["a", "b"]', "rejected": ' ["c", "d"]'}
    assert snugfit.check([lists]).examples[0]["negatives"] == [lists["rejected"]]


def test_references_may_be_a_list_or_several_columns(write_csv):
    listed = [{"source": text, "target": [OTHERS[n], text]} for n, text in enumerate(TEXTS)]
    columns = {"source": TEXTS, "a": OTHERS, "b": TEXTS}
    named = {"task": "seq2seq", "label": ["a", "b"]}
    for data, options in ((listed, {}), (write_csv(listed), {}), (columns, named)):
        found = snugfit.check(data, **options)
        assert (found.rows, found.examples[0]["references"]) == (12, [OTHERS[0], TEXTS[0]])
    as_json = write_csv([{"source": "Name two.", "target": '["a fox", "a dog"]'}])
    assert snugfit.check(as_json, task="seq2seq").examples[0]["target"] == '["a fox", "a dog"]'
    with pytest.raises(snugfit.InputError, match="lists of words"):
        snugfit.check([{"source": t, "target": t.split()} for t in TEXTS], task="seq2seq")


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["2,615", "3,5"], [2.615, 3.5]),
        (["1.234,5", "2,615"], [1234.5, 2.615]),
        (["2,615", "3.5"], [3.5]),
        (["1.234", "950,5"], [950.5]),
        (["1.234", "0,5"], [1.234, 0.5]),
    ],
)
def test_a_scores_neighbours_show_what_its_comma_means(cells, values):
    found = snugfit.check({"text": TEXTS[:2], "score": cells}, task="regress")
    assert [row["value"] for row in found.examples] == values


def test_offsets_that_count_a_windows_line_end_as_one_are_moved():
    context = "Rinse it.\r\nThen rinse it\r\nand dry it."
    answers = {"text": ["rinse it\nand dry"], "answer_start": [15]}
    found = snugfit.check([{"question": "How?", "context": context, "answers": answers}])
    assert found.examples[0]["answers"] == [{"text": "rinse it\r\nand dry", "start": 16}]
    assert not found.problems
    found = snugfit.check([{"text": "Hi\r\n\r\nto Riga now", "label": [[7, 11, "LOC"]]}])
    assert (found.examples[0]["tags"], found.problems) == (["O", "O", "B-LOC", "O"], [])


def test_a_taggers_offsets_index_the_files_own_text(model_folder, tmp_path):
    text = "\r\n".join(f"w{n} w{n + 50}" for n in range(20))
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_bytes(text.encode())
    (answer,) = snugfit.load(model_folder("bert", "tag")).predict(tmp_path / "notes")
    assert answer.spans[-1]["start"] > 20
    assert all(text[span["start"] : span["end"]] == span["text"] for span in answer.spans)
