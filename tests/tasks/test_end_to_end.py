"""Each job from a user's side: it learns, resumes, and agrees with the stock pipeline."""

import csv
import json

import pytest
import transformers

import snugfit
from tests import tiny

pytestmark = pytest.mark.checks_folder
FAMILY = {"causal": "gpt2", "answers": "llama"}

LEARNS = {"lr": 5e-3, "schedule": "constant", "batch_size": 32, "max_steps": 60, "dropout": 0}
LEARNS |= {"precision": "fp32", "valid_size": 0}


@pytest.fixture(scope="module")
def trained(model_folder, tmp_path_factory):
    """Each starts from a model with no head for labels."""
    folders = {}

    def train(kind):
        if kind not in folders:
            head = "causal" if kind in FAMILY else "masked"
            start = model_folder(FAMILY.get(kind, "bert"), head, initializer_range=0.02)
            rows, options = tiny.rows_for(kind, 200, longest=12), LEARNS | tiny.options_for(kind)
            out = tmp_path_factory.mktemp("trained")
            folders[kind] = snugfit.train(rows, model=start, out=out, **options).out
        return folders[kind]

    return train


def unseen(kind):
    return tiny.rows_for(kind, 18, seed=1, longest=12)


def pipeline(name, folder):
    assert f"pipeline_tag: {name}" in (folder / "README.md").read_text()
    return transformers.pipeline(name, str(folder), device="cpu")


def predict(folder, data, **options):
    return snugfit.load(folder, precision="fp32", **options).predict(data)


def test_pairs(trained):
    rows, folder = unseen("pairs"), trained("pairs")
    assert snugfit.evaluate(folder, rows).accuracy > 0.85
    ours = predict(folder, [(row["text"], row["other"]) for row in rows])
    pairs = [{"text": row["text"], "text_pair": row["other"]} for row in rows]
    stock = pipeline("text-classification", folder)(pairs)
    assert [a.score for a in ours] == pytest.approx([a["score"] for a in stock], abs=1e-4)
    with pytest.raises(snugfit.InputError, match="reads a pair of texts"):
        predict(folder, ["w1 w2"])


def test_multi_label(trained):
    rows, folder = unseen("multi-label"), trained("multi-label")
    assert snugfit.evaluate(folder, rows).micro_f1 > 0.85
    stock = pipeline("text-classification", folder)([row["text"] for row in rows], top_k=None)
    for ours, theirs in zip(predict(folder, rows), stock, strict=True):
        assert ours.scores == pytest.approx({a["label"]: a["score"] for a in theirs}, abs=1e-4)
        # The pipeline's fp32 scores can tie near 1, so the order is checked against our own.
        assert set(ours.labels) == {a["label"] for a in theirs if a["score"] > 0.5}
        assert ours.labels == sorted(ours.labels, key=ours.scores.get, reverse=True)


def test_regression(trained):
    rows, folder = unseen("regress"), trained("regress")
    assert snugfit.evaluate(folder, rows).pearson > 0.85
    stock = pipeline("text-classification", folder)([row["text"] for row in rows])
    ours = [answer.value for answer in predict(folder, rows)]
    assert ours == pytest.approx([answer["score"] for answer in stock], abs=1e-4)


def test_tagging(trained):
    rows, folder = unseen("tag"), trained("tag")
    assert snugfit.evaluate(folder, rows).span_f1 > 0.9
    stock = pipeline("token-classification", folder)
    for row, ours in zip(rows, predict(folder, rows), strict=True):
        assert ours.tags == [a["entity"] for a in stock(" ".join(row["words"]), ignore_labels=[])]
    text = "  w2 w3\n w4   w5 w6"
    (ours,), theirs = predict(folder, [text]), stock(text, aggregation_strategy="simple")
    assert [(s["start"], s["end"], s["text"]) for s in ours.spans] == [
        (5, 11, "w3\n w4"),
        (17, 19, "w6"),
    ]
    assert [(s["start"], s["end"]) for s in theirs] == [(5, 11), (17, 19)]


def test_a_sentence_past_the_limit_has_every_word_tagged(trained):
    words = [f"w{n * 7 % 90}" for n in range(500)]
    row = {"words": words, "tags": [tiny.TAGS[n * 7 % 90 % 3] for n in range(500)]}
    empty, ours = predict(trained("tag"), ["", " ".join(words)], max_length=14)
    assert (empty.words, empty.spans, ours.words) == ([], [], words)
    right = sum(a == b for a, b in zip(ours.tags, row["tags"], strict=True)) / 500
    assert snugfit.evaluate(trained("tag"), [row], max_length=14).accuracy == right > 0.9


def test_masked_language_model(trained):
    folder, texts = trained("masked"), ["w1 w2 <mask> w4", "<mask> w70 w71 w72", "w1"]
    assert snugfit.evaluate(folder, tiny.rows_for("masked", 200, 1, 12)).perplexity < 120
    *ours, whole = predict(folder, texts)
    stock = [answers[0] for answers in pipeline("fill-mask", folder)(texts[:2])]
    assert [(a.words, a.completion) for a in ours] == [
        ([a["token_str"]], a["sequence"]) for a in stock
    ]
    assert [a.score for a in ours] == pytest.approx([a["score"] for a in stock], abs=1e-4)
    assert (whole.completion, whole.words) == ("w1", [])


def test_causal_language_model(trained):
    folder, texts = trained("causal"), ["w1 w2 w3 w4 w5", "w70"]
    assert snugfit.evaluate(folder, unseen("causal")).perplexity < 80
    generate = pipeline("text-generation", folder)
    # This tokenizer ends every text with </s>, which a prompt must not have.
    how = {"do_sample": False, "max_new_tokens": 5, "add_special_tokens": False}
    stock = generate([f"<s> {text}" for text in texts], return_full_text=False, **how)
    ours = predict(folder, texts, max_new_tokens=5)
    assert [a.completion for a in ours] == [a[0]["generated_text"] for a in stock]


def test_answers(trained):
    rows, folder = unseen("answers"), trained("answers")
    ours = [answer.completion for answer in predict(folder, rows)]
    assert sum(a == row["completion"] for a, row in zip(ours, rows, strict=True)) >= 15
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    stock = pipeline("text-generation", folder)(chats, do_sample=False, max_new_tokens=8)
    assert ours == [a[0]["generated_text"][-1]["content"].strip() for a in stock]
    assert ours == [a.completion for a in predict(folder, [{"messages": chat} for chat in chats])]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("multi-label", ["labels", "scores"]),
        ("regress", ["value"]),
        ("tag", ["words", "tags", "spans"]),
        ("causal", ["completion"]),
    ],
)
def test_the_command_writes_each_tasks_own_keys(trained, command, write_csv, tmp_path, kind, keys):
    data = write_csv([{"text": "w3 w4", "id": "=1"}])
    assert list(json.loads(command("predict", trained(kind), data).out)) == keys
    command("predict", trained(kind), data, "--keep", "id", "--out", tmp_path / "out.csv")
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert row["id"] == "'=1" and keys[0] in row


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("pairs", {"unfreeze_every": 1, "class_weights": "balanced", "long": "both"}),
        ("multi-label", {"optimizer": "sgd"}),
        ("regress", {"optimizer": "sgd", "momentum": 0.9, "metric": "mae"}),
        ("tag", {"lora": 2, "max_length": 12}),
        ("masked", {"optimizer": "lamb"}),
        ("causal", {"long": None, "max_length": 16, "freeze": "embeddings"}),
        ("answers", {"lora": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_plan_and_resuming(model_folder, tmp_path, kind, more):
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, tiny.rows_for(kind))))
    options = {"model": model_folder(FAMILY.get(kind, "bert"), kind), "max_steps": 3, "warmup": 0}
    options |= {"batch_size": 8, "device": "cpu", "valid_size": 8} | tiny.options_for(kind) | more
    forecast = snugfit.plan(data, **options)
    calm = snugfit.train(data, out=tmp_path / "calm", **options)
    assert forecast.fits and forecast.steps == calm.steps == 3
    assert not snugfit.train(data, out=tmp_path / "out", time_limit="0s", **options).finished
    assert snugfit.train(out=tmp_path / "out").scores == calm.scores
    assert tiny.same_bits(tiny.weights(tmp_path / "out"), tiny.weights(calm.out))


@pytest.mark.parametrize("kind", ["masked", "causal"])
def test_a_language_models_folder_starts_other_tasks(trained, tmp_path, kind):
    for task in ("classify", "tag"):
        options = {"model": trained(kind), "out": tmp_path / task, "max_steps": 1}
        run = snugfit.train(tiny.rows_for(task), **options)
        before, after = tiny.weights(trained(kind)), tiny.weights(run.out)
        shared = before.keys() & after.keys()
        assert len(shared) > 20
        assert tiny.relative_error(*({k: w[k] for k in shared} for w in (after, before))) < 0.01


def test_frozen_weights_cost_no_gradient_or_moments(model_folder):
    options = {"model": model_folder("bert"), "device": "cpu", "ram": "1MiB"}
    whole, head = (snugfit.plan(tiny.records(), freeze=f, **options).memory for f in (None, "all"))
    pooler_and_head = 32 * 32 + 32 + 3 * 32 + 16
    assert head["gradients"] == 4 * pooler_and_head < whole["gradients"] / 10
