"""Files laid out as well-known data sets are, with the columns that come along with them."""

import pytest

import snugfit


def asked(n):
    return f"How do I keep kettle number {n}?"


def said(n):
    return f"You should dry it for {n} days."


def chat(n, **more):
    return [{"role": "user", "content": asked(n)}, {"role": "assistant", "content": said(n)} | more]


def read(row, rows=12, **options):
    """The task, and the columns that were read."""
    found = snugfit.check([row(n) for n in range(rows)], **options)
    assert found.rows == rows and not found.problems
    return found.task, *found.sources[0]["columns"].values()


@pytest.mark.parametrize(("name", "header"), [("a.tsv", True), ("a.txt", True), ("a.tsv", False)])
def test_a_numbered_table_of_ten_columns_is_not_conllu(tmp_path, name, header):
    names = ["index", *(f"about{n}" for n in range(6)), "sentence1", "sentence2", "score"]
    rows = [[n, *["none"] * 6, asked(n), said(n), n / 4] for n in range(1, 13)]
    lines = ("\t".join(map(str, row)) + "\n" for row in [names] * header + rows)
    (tmp_path / name).write_text("".join(lines))
    named = {} if header else {"text": "7", "text_pair": "8", "label": "9"}
    found = snugfit.check(tmp_path / name, task="regress", **named)
    assert found.examples[0] == {"text": asked(1), "text_pair": said(1), "value": 0.25}


@pytest.mark.parametrize("text", ["w{}", "e{}", "T{}", "{0}+{0}", "C1CC{}O", "shop{}.com"])
def test_a_short_word_with_digits_is_a_text(text):
    assert read(lambda n: {"x": text.format(n), "y": n % 2}) == ("classify", "x", "y")
    assert read(lambda n: {"anchor": text.format(n), "positive": f"p{n}"}, task="embed")


def test_a_language_model_may_learn_json():
    assert read(lambda n: {"text": f'{{"day": {n}}}'}, task="lm") == ("lm", "text")


def test_a_source_that_varies_may_be_the_label_and_a_split_may_not():
    def row(n):
        return {"text": said(n), "source": ("human", "model")[n % 2], "split": "train"}

    assert read(row) == ("classify", "text", "source")
    with pytest.raises(snugfit.InputError, match="Several columns could be the label"):
        read(lambda n: row(n) | {"genre": "abc"[n % 3]})
    with pytest.raises(snugfit.InputError, match="Cannot find a column for the label"):
        read(lambda n: row(n) | {"source": "web"})


def test_under_a_labels_name_long_labels_and_a_few_single_ones_are_classes(model_folder, tmp_path):
    opinion = "I {} with everything that this review says about the shop and its staff"
    assert read(lambda n: {"text": said(n), "label": opinion.format(("agree", "differ")[n % 2])})
    rows = [{"text": f"w{n} w{n + 1}", "label": n} for n in range(10)]
    snugfit.train(rows, model=model_folder(), out=tmp_path / "out", max_steps=1, valid_size=0)
    assert len(snugfit.load(tmp_path / "out").labels) == 10


def test_summaries_are_no_classes_however_few_or_listed():
    with pytest.raises(snugfit.InputError, match="--task seq2seq"):
        read(lambda n: {"text": asked(n), "summary": said(n)}, rows=3)
    with pytest.raises(snugfit.InputError, match="--task seq2seq"):
        read(lambda n: {"text": asked(n), "label": [said(n)]})


def test_completions_and_chats_select_a_language_model():
    assert read(lambda n: {"prompt": "Say", "completion": f"<{n}>"}, rows=2)[0] == "lm"
    assert read(lambda n: {"prompt": asked(n), "completion": "ab"[n % 2]})[0] == "classify"
    with_category = read(lambda n: {"prompt": asked(n), "messages": chat(n), "category": n % 2})
    assert with_category == ("lm", "messages")


@pytest.mark.parametrize("names", [("query", "passage"), ("sentence_A", "sentence_B")])
def test_a_labelled_pair_is_found(names):
    found = read(lambda n: {names[0]: asked(n), names[1]: said(n), "label": n % 2})
    assert found == ("classify", *names, "label")


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("lm", lambda n: {"messages": chat(n), "custom_instruction": False, "num_documents": n}),
        ("lm", lambda n: {"messages": chat(n, markdown={"answer": "**Dry** it."})}),
        ("lm", lambda n: {"messages": chat(n), "document": {"language": "lv", "author": "Ann"}}),
        ("classify", lambda n: {"text": said(n), "sentence": said(n).upper(), "label": n % 2}),
        ("seq2seq", lambda n: {"Text": asked(n), "Summary": said(n), "Score": n % 5}),
        ("embed", lambda n: {"question": asked(n), "answer": said(n), "category": n % 4}),
        ("embed", lambda n: {"anchor": asked(n), "positive": said(n), "fold": n % 2}),
        ("embed", lambda n: {"anchor": asked(n), "positive": said(n), "negative_type": "hard"}),
        (
            "preference",
            lambda n: {
                "chosen": f"{asked(n)} Dry it.",
                "rejected": f"{asked(n)} Do not.",
                "author": f"Ann of house {n}",
                "labelling_prompt": "Rate both answers.",
            },
        ),
    ],
)
def test_what_is_said_about_a_row_stops_nothing(task, row):
    assert read(row, task=task)[0] == task


@pytest.mark.parametrize(
    ("task", "more", "phrase"),
    [
        ("classify", lambda n: {"label": n % 2, "endings": [f"oil {n}", "no"]}, "join each list"),
        ("seq2seq", lambda n: {"target": asked(n), "answers": {"text": ["dry"]}}, "an answer"),
        ("embed", lambda n: {"positive": asked(n), "distance": n / 9}, "opposite of a `score`"),
    ],
)
def test_choices_answers_and_distances_are_not_dropped(task, more, phrase):
    first = {"classify": "text", "seq2seq": "source", "embed": "anchor"}[task]
    with pytest.raises(snugfit.InputError, match=phrase):
        read(lambda n: {first: said(n)} | more(n), task=task)
