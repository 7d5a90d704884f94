"""Every column and nested key is read or named, and one that bears on the task is never dropped."""

import json

import pytest

import snugfit
from snugfit.config.options import ReadOptions
from snugfit.data.reader import Reader
from tests import tiny

THINGS = ["kettle", "bicycle", "fern", "tent", "guitar", "oak table", "hose", "laptop", "boot"]
BAD = "Throw it away."


def turn(role, content, **more):
    return {"role": role, "content": content} | more


def rows_of(kind, **more):
    """A value of `more` may be a function of the row's number."""
    rows = []
    for n, thing in enumerate(THINGS):
        asked, answer = f"How do I keep my {thing}?", f"You should dry the {thing} well."
        row = {
            "classify": {"text": asked, "label": "ab"[n % 2]},
            "regress": {"text": asked, "score": n / 4},
            "lm": {"messages": [turn("user", asked), turn("assistant", answer)]},
            "seq2seq": {"source": asked, "target": answer},
            "embed": {"question1": asked, "question2": answer},
            "qa": {"question": asked, "context": answer, "answer": thing},
            "preference": {"prompt": asked, "chosen": f" {answer}", "rejected": f" {BAD}"},
        }[kind]
        rows.append(row | {key: v(n) if callable(v) else v for key, v in more.items()})
    return rows


def sentence(n):
    return f"The shop on street {n} shuts at nine."


@pytest.mark.parametrize(
    "task", ["classify", "regress", "lm", "seq2seq", "embed", "qa", "preference"]
)
def test_an_id_a_date_or_a_source_is_named_and_stops_nothing(task):
    meta = {"label_source": "web", "weight": 1, "seen": {"on": "2024-05-01"}}
    found = snugfit.check(rows_of(task, id=int, date="2024-05-01", meta=meta), task=task)
    assert found.unused == ["id", "date", "meta.label_source", "meta.weight", "meta.seen.on"]
    assert (found.rows, found.problems) == (9, [])


def test_check_and_training_show_the_unused_columns(command, write_csv, model_folder, tmp_path):
    data = write_csv([row | {"shop": "north"} for row in tiny.records()])
    assert json.loads(command("check", data, "--json").out)["unused"] == ["shop"]
    assert "Not used\n  'shop'" in command("check", data).out
    job = ["--model", model_folder(), "--out", tmp_path / "out", "--max-steps", 1]
    assert "Unused   'shop'" in command("train", data, *job).err


@pytest.mark.parametrize(
    ("task", "name", "value", "option"),
    [
        ("classify", "sample_weight", lambda n: n + 1, "--label label"),
        ("classify", "aspect", lambda n: ("price", "staff")[n % 2], "--text-pair aspect"),
        ("classify", "goldLabel", "b", "--label goldLabel"),
        ("regress", "label", 0.3, "--label label"),
        ("lm", "context", sentence, "--text-pair context"),
        ("lm", "retrieved_docs", sentence, "--text-pair retrieved_docs"),
        ("lm", "label", lambda n: n < 5, "--text messages"),
        ("lm", "reward", lambda n: n / 9, "--text messages"),
        ("lm", "response", sentence, "--label response"),
        ("seq2seq", "system", "Be brief.", "--text-pair system"),
        ("seq2seq", "ref2", sentence, "a --label for each"),
        ("embed", "same_intent", lambda n: n % 2, "--label same_intent"),
        ("embed", "agreed", lambda n: n % 2, "--label agreed"),
        ("embed", "target", lambda n: n % 3, "--label target"),
        ("embed", "gold_label", lambda n: ("entailment", "neutral")[n % 2], "--label gold_label"),
        ("embed", "negative_passage", sentence, "--negative negative_passage"),
        ("qa", "unanswerable", lambda n: n == 3, "--label answer"),
        ("preference", "passage", sentence, "--text-pair passage"),
        ("preference", "weight", 2, "--negative rejected"),
    ],
)
def test_a_column_that_bears_on_the_task_is_refused_until_settled(task, name, value, option):
    rows = rows_of(task, **{name: value})
    with pytest.raises(snugfit.InputError, match=f"'{name}' looks like") as refusal:
        snugfit.check(rows, task=task)
    assert option in str(refusal.value) and f"--ignore {name}" in str(refusal.value)
    found = snugfit.check(rows, task=task, ignore=name)
    assert (found.rows, found.unused, found.problems) == (9, [name], [])


def test_naming_the_columns_settles_it_too():
    found = snugfit.check(rows_of("classify", weight=3, query=sentence), text="text", label="label")
    assert (found.unused, found.problems) == (["weight", "query"], [])
    (problem,) = snugfit.check(rows_of("lm", weight=2), ignore="wieght").problems
    assert "Did you mean weight?" in problem


def test_a_copy_of_what_is_read_bears_on_nothing():
    rows = [
        row
        | {"chosen": chat["messages"], "rejected": [chat["messages"][0], turn("assistant", BAD)]}
        for row, chat in zip(rows_of("preference", score_chosen=float), rows_of("lm"), strict=True)
    ]
    found = snugfit.check([row | {"messages": row["chosen"]} for row in rows])
    assert (found.rows, found.unused, found.problems) == (9, ["score_chosen", "messages"], [])
    labels = rows_of("classify", label=lambda n: n % 2, gold_label=lambda n: "ab"[n % 2])
    assert snugfit.check(labels).unused == ["gold_label"]


def test_keys_in_later_rows_in_objects_and_in_turns_count_too():
    many = rows_of("lm") * 112
    late = {"messages": [turn("user", "Hi", lang="en"), turn("assistant", "Yes")], "shop": 4}
    assert snugfit.check([*many, late]).unused == ["shop", "messages.lang"]
    assert snugfit.check([*many, late | {"weight": 0}]).skipped == 1
    with pytest.raises(snugfit.InputError, match="row 1009: 'rejected' looks like a rejected"):
        snugfit.check([*many, late | {"rejected": BAD}])
    late["messages"][0]["context"] = sentence(1)
    with pytest.raises(snugfit.InputError, match=r"'messages\.context' looks like"):
        snugfit.check([late])
    nested = [{"text": sentence(n), "shop": "x", "meta": {"label": n % 2}} for n in range(9)]
    with pytest.raises(snugfit.InputError, match=r"--label meta\.label"):
        snugfit.check(nested)


@pytest.mark.parametrize("mark", [int, bool, lambda is_one: ("no", "yes")[is_one]])
def test_is_duplicate_is_the_score_of_a_pair(write_csv, mark):
    data = write_csv(rows_of("embed", qid1=int, is_duplicate=lambda n: mark(n % 2)))
    found = snugfit.check(data, task="embed")
    assert ([row["value"] for row in found.examples], found.unused) == ([0, 1, 0], ["qid1"])
    assert "value" not in snugfit.check(rows_of("embed", is_duplicate=1), task="embed").examples[0]


ASKED, GOOD = turn("user", "Care tip?\n\na fern"), turn("assistant", "Water it.")
PLAIN = {"chosen": " Water it.", "rejected": f" {BAD}"}


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Care tip?", "input": "a fern"} | PLAIN,
        {"prompt": "Care tip?", "context": "a fern"} | PLAIN,
        {"text": ASKED["content"]} | PLAIN,
        {"messages": [ASKED, GOOD], "rejected_response": BAD},
        {"messages": [ASKED], "chosen": "Water it.", "rejected": BAD},
        {"query": ASKED["content"], "response": " Water it.", "rejected_response": f" {BAD}"},
        {
            "input": {"messages": [ASKED], "tools": [], "parallel_tool_calls": True},
            "preferred_output": [GOOD],
            "non_preferred_output": [turn("assistant", BAD)],
        },
    ],
)
def test_preferences_keep_their_whole_prompt_in_every_layout(row):
    found = snugfit.check([row])
    (example,) = found.examples
    assert (found.task, found.problems, example["text"]) == ("preference", [], ASKED["content"])
    assert [example["target"].strip(), example["negatives"][0].strip()] == ["Water it.", BAD]
    assert found.unused == ["input.parallel_tool_calls"] * ("preferred_output" in row)


def test_a_prompt_under_an_unknown_name_is_not_dropped():
    rows = [
        {"problem": sentence(n), "chosen": "You should go.", "rejected": "You should stay."}
        for n in range(4)
    ]
    with pytest.raises(snugfit.InputError, match="--text problem"):
        snugfit.check(rows)
    assert snugfit.check(rows, text="problem").examples[0]["text"] == sentence(0)


def test_a_context_reaches_a_prompt_that_is_named_or_is_a_list_of_turns():
    alpaca = {"instruction": "Care tip?", "input": "a fern", "output": "Water it."}
    turns = {"prompt": [turn("user", "Care tip?")], "context": "a fern", "completion": [GOOD]}
    for row, options in ((alpaca, {"text": "instruction", "label": "output"}), (turns, {})):
        assert snugfit.check([row], task="lm", **options).examples[0]["messages"] == [ASKED, GOOD]


def test_label_studios_spans_answer_its_questions():
    def task(cancelled=False):
        span = {"start": 4, "end": 8, "text": "shop", "labels": ["Answer"]}
        done = {"was_cancelled": cancelled, "result": [{"value": span}]}
        return {"id": 1, "data": {"text": sentence(1), "question": "What?"}, "annotations": [done]}

    found = snugfit.check([task(), task(cancelled=True)])
    assert (found.task, found.rows, found.skipped, found.unused) == ("qa", 1, 1, ["id"])
    answers = [{"text": "shop", "start": 4}]
    assert found.examples == [{"text": "What?", "text_pair": sentence(1), "answers": answers}]


def test_a_run_that_has_started_is_only_warned():
    reader = Reader(rows_of("classify", weight=2), ReadOptions(), resuming=True)
    assert len(list(reader)) == 9
    assert "9 rows whose 'weight' looks like a weight" in reader.account.warnings()[0]
