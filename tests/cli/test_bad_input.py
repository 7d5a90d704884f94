import json
import re
import shutil

import pytest

import snugfit
from tests import tiny


@pytest.fixture
def train(command, model_folder, write_csv, tmp_path):
    def run(*options, rows=None, data=None, model=None):
        data = data or write_csv(rows or tiny.records())
        model, out = model or model_folder(), tmp_path / "out"
        return command("train", data, "--model", model, "--out", out, "--max-steps", 1, *options)

    return run


def assert_refused(outcome, *phrases, status=2):
    assert outcome.status == status
    assert outcome.out == "" and "Traceback" not in outcome.err
    for phrase in phrases:
        assert phrase in outcome.err


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        (["--text", "txt"], ["no column 'txt'", "Did you mean text?"]),
        (["--label", "7"], ["no column '7'", "'text', 'label'"]),
        (["--text", "0", "--label", "text"], ["the same column"]),
        (["--bach-size", "8"], ["--bach-size", "--batch-size"]),
        (["--batch-size", "0"], ["--batch-size", "above 0"]),
        (["--lr", "fast"], ["--lr", "fast"]),
        (["--lr", "nan"], ["--lr"]),
        (["--dropout", "1"], ["below 1"]),
        (["--ram", "2"], ["--ram 2", "2GiB"]),
        (["--time-limit", "soon"], ["90m"]),
        (["--device", "cuda:99"], ["cuda:99", "not available"]),
        (["--metric", "acuracy"], ["Did you mean accuracy?"]),
        (["--max-length", "129"], ["more than the 128"]),
        (["--max-length", "2"], ["no room"]),
        (["--valid-size", "48"], ["leaves none"]),
        (["--valid-size", "0", "--patience", "2"], ["need validation rows"]),
        (["--valid-size", "2", "--valid-column", "x"], ["only one of"]),
        (["--class-weights", "cats=2"], ["'cats'", "Did you mean cat?"]),
        (["--class-weights", "2,1,1"], ["spam=3"]),
        (["--freeze", "3"], ["the model's 2 layers"]),
        (["--freeze", "top"], ["embeddings"]),
        (["--freeze", "all", "--lora", "4"], ["no layer"]),
        (["--momentum", "0.9"], ["needs --optimizer sgd"]),
        (["--mask-rate", "0.3"], ["needs --task lm"]),
        (["--encoding", "utf-9"], ["utf-9 is unknown"]),
        (["--config", "nowhere.toml"], ["nowhere.toml"]),
    ],
)
def test_a_bad_option_is_explained_and_leaves_nothing(train, tmp_path, options, phrases):
    assert_refused(train(*options), *phrases)
    assert not (tmp_path / "out").exists()


def test_a_missing_file_suggests_its_neighbour(train, write_csv, tmp_path):
    write_csv(tiny.records(), "reviews.csv")
    assert_refused(train(data=tmp_path / "review.csv"), "no file", "Did you mean reviews.csv?")


def test_a_missing_model(train, tmp_path):
    assert_refused(train(model=tmp_path / "no" / "model"), "Cannot load the model", "not a folder")


@pytest.mark.parametrize(
    ("file", "content", "phrase"),
    [
        ("model.safetensors", b"not weights", "damaged"),
        ("model.safetensors", None, "Cannot load the model in the folder"),
        ("config.json", b"{", "Cannot load the model in the folder"),
        ("tokenizer.json", None, "tokenizer"),
    ],
)
def test_a_damaged_model(train, model_folder, tmp_path, file, content, phrase):
    broken = shutil.copytree(model_folder(), tmp_path / "broken")
    (broken / file).unlink()
    if content:
        (broken / file).write_bytes(content)
    assert_refused(train(model=broken), phrase)


def test_one_class(train):
    assert_refused(train(rows=[row | {"label": "cat"} for row in tiny.records()]), "one class")


def test_a_label_first_seen_in_validation(train, write_csv):
    valid = write_csv([*tiny.records(3), {"text": "w1", "label": "cats"}], "valid.csv")
    assert_refused(train("--valid", valid), "valid.csv, line 5", "'cats'", "Did you mean cat?")


def test_too_small_a_budget_names_the_least(train, tmp_path):
    refusal = train("--ram", "100MiB")
    assert_refused(refusal, "does not fit in --ram 100MiB", "smaller model", status=3)
    assert int(re.search(r"least that works is --ram (\d+)MiB", refusal.err)[1]) > 100
    assert not (tmp_path / "out").exists()


def test_a_folder_of_something_else_is_kept(train, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "README.md").write_text("mine")
    tiny.model("bert").config.save_pretrained(tmp_path / "out")
    (tmp_path / "out" / "pytorch_model.bin").write_text("the other model's")
    assert_refused(train(), "holds something else", "--overwrite")
    assert_refused(train("--overwrite", "--text", "nope"), "no column")
    assert (tmp_path / "out" / "pytorch_model.bin").exists()
    assert train("--overwrite").status == 0
    assert (tmp_path / "out" / "README.md").read_text() == "mine"
    assert not (tmp_path / "out" / "pytorch_model.bin").exists()


def test_a_model_is_not_trained_over_itself(train, tmp_path):
    train()
    assert_refused(train("--overwrite", model=tmp_path / "out"), "same folder")


def test_a_newer_format_is_named(train, command, tmp_path):
    train()
    record = json.loads((tmp_path / "out" / "run.json").read_text())
    (tmp_path / "out" / "run.json").write_text(json.dumps(record | {"format_version": 99}))
    assert_refused(command("train", "--out", tmp_path / "out"), "newer snugfit")


def test_an_unknown_keyword_names_the_nearest():
    with pytest.raises(snugfit.InputError, match="Did you mean batch_size"):
        snugfit.train([], bach_size=8)


def test_warnings(train, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    warned = train("--lr", "1e-3").err
    assert "NVIDIA GPU" in warned and "--lr 0.001 is far from the 3e-05" in warned


@pytest.mark.parametrize("score", ["high", "nan", "inf", "1,234", "1e99"])
def test_a_score_that_is_no_number(train, score):
    rows = [*tiny.rows_for("regress"), {"text": "w1", "label": score}]
    assert_refused(train("--task", "regress", rows=rows), "line 50 has a score", repr(score))
    skipping = train("--task", "regress", "--max-skipped", 0.1, rows=rows)
    assert skipping.status == 0 and "Skipped a row" in skipping.err


def test_words_and_tags_of_unequal_length(train):
    rows = [*tiny.rows_for("tag"), {"words": ["w1", "w2"], "tags": ["O"]}]
    assert_refused(train(rows=rows), "line 50 has more or fewer tags", "2 words, 1 tags")


@pytest.mark.parametrize(
    ("family", "kind", "phrase"),
    [
        ("bart", "tag", "a bart model, which cannot do --task tag"),
        ("bart", "masked", "a bart model, which cannot do --task lm"),
        ("bert", "answers", "cannot learn to write answers"),
    ],
)
def test_a_model_that_cannot_do_the_task(train, model_folder, family, kind, phrase):
    task = "tag" if kind == "tag" else "lm"
    assert_refused(
        train("--task", task, rows=tiny.rows_for(kind), model=model_folder(family)), phrase
    )


def test_a_length_that_leaves_no_answer(train, model_folder):
    rows = [{"prompt": "w1 " * 20, "completion": "w2"}] * 9
    job = {"rows": rows, "model": model_folder("gpt2", "causal")}
    assert_refused(train("--task", "lm", "--max-length", 9, **job), "9 rows", "has no answer")
    assert train("--task", "lm", "--max-length", 9, "--long", "end", **job).status == 0


def test_plain_text_needs_its_task(train, tmp_path):
    (tmp_path / "book.txt").write_text("w1 w2 w3\nw4 w5 w6 w7\n")
    assert_refused(train(data=tmp_path / "book.txt"), "give --task lm")
