"""`--task seq2seq` against the stock model, sacrebleu and rouge-score."""

import json
import shutil

import peft
import pytest
import sacrebleu
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer
from safetensors.torch import load_file, save_file

import snugfit
from snugfit.tasks import text_scores
from tests import oracle, tiny
from tests.sampling import exhaustive

ROWS = tiny.rows_for("seq2seq", 40)
QUICK = {"max_steps": 40, "lr": 1e-2, "precision": "fp32", "max_target_length": 12}


@pytest.mark.parametrize(
    ("family", "settings", "changes"),
    [
        ("t5", "whole", {}),
        ("t5", "recomputed", {"label_smoothing": 0.1}),
        ("t5", "streamed", {}),
        ("mt5", "small micro-batches", {}),
        ("bart deep", "recomputed", {}),
        ("bart deep", "streamed", {"optimizer": "lamb"}),
        # This one runs its own forward, and adds a constant bias to its logits.
        # Its position embeddings train, and the stock model would not save them.
        pytest.param("marian", "recomputed", {}, marks=pytest.mark.checks_folder),
        # A rate that drops nothing still takes the path of attention with dropout.
        ("t5", "whole", {"dropout": 1e-12}),
        ("bart deep", "whole", {"dropout": 1e-12}),
    ],
    ids=str,
)
def test_the_update_is_the_stock_models(trained, model_folder, tmp_path, family, settings, changes):
    folder = model_folder(family, "seq2seq")
    found = trained(folder, ROWS, settings, **changes)
    expected = oracle.plain_loop(folder, ROWS, tmp_path / "plain", "seq2seq", **changes)
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 1e-3
    plan = json.loads((tmp_path / "out/run.json").read_text())["plan"]
    assert plan["packed"] == (family != "marian")


@pytest.mark.parametrize(
    ("family", "own_head", "settings"),
    [
        ("t5", True, "whole"),
        ("mt5", True, "whole"),
        ("mt5", False, "whole"),
        ("mt5", True, "streamed"),
    ],
)
def test_the_files_decide_whether_the_head_is_tied(
    trained, model_folder, tmp_path, family, own_head, settings
):
    folder = shutil.copytree(model_folder(family, "seq2seq"), tmp_path / "base")
    tensors = load_file(folder / "model.safetensors")
    if own_head:
        tensors["lm_head.weight"] = tensors["shared.weight"].flip(0) / 2
    save_file(tensors, folder / "model.safetensors")
    found = trained(folder, ROWS, settings)
    expected = oracle.plain_loop(folder, ROWS, tmp_path / "plain", "seq2seq")
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 1e-3
    if settings == "whole":
        planned = json.loads((tmp_path / "out/run.json").read_text())["plan"]["memory"]["weights"]
        assert planned == sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close(trained, model_folder, precision):
    folder, sgd = model_folder("t5", "seq2seq"), {"optimizer": "sgd", "lr": 0.1, "max_steps": 3}
    half, full = (
        trained(folder, ROWS, "small micro-batches", own, precision=own, dropout=1e-12, **sgd)
        for own in (precision, "fp32")
    )
    assert 1e-5 < tiny.update_error(half, full, tiny.weights(folder)) < 0.15


def stock_texts(model, folder, sources, **how):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = (tokenizer(source, return_tensors="pt") for source in sources)
    return [
        tokenizer.decode(model.generate(**own, **how)[0], skip_special_tokens=True)
        for own in inputs
    ]


@pytest.mark.parametrize(
    ("family", "own"),
    [("t5", {}), ("bart deep", {"beams": 3}), *exhaustive(("t5", {"lora": 4, "beams": 2}))],
    ids=str,
)
def test_it_writes_and_scores_as_the_stock_libraries_do(model_folder, tmp_path, family, own):
    base, valid = model_folder(family, "seq2seq"), tiny.rows_for("seq2seq", 9, seed=1)
    valid += [valid[0] | {"target": "w100 w7"}]
    run = snugfit.train(ROWS, model=base, out=tmp_path, valid=valid, prefix="w99 ", **QUICK | own)
    sources, targets = (["w99 " * (k == "source") + row[k] for row in valid] for k in valid[0])
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    expected = stock_texts(stock, tmp_path, sources)
    model = snugfit.load(tmp_path, precision="fp32")
    assert [answer.completion for answer in model.predict(valid)] == expected
    assert any(expected)

    rouge = [
        RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure
        for pair in zip(targets, expected, strict=True)
    ]
    prefixed = [row | {"source": source} for row, source in zip(valid, sources, strict=True)]
    wanted = {
        "rouge_l": sum(rouge) / len(rouge),
        "chrf": sacrebleu.corpus_chrf(expected, [targets]).score / 100,
        "loss": stock(**oracle.stock_batch("seq2seq", prefixed, tiny.tokenizer(), 0)).loss.item(),
    }
    for scores in (run.scores, vars(model.evaluate(valid))):
        assert {name: scores[name] for name in wanted} == pytest.approx(wanted, rel=1e-3)
    other = snugfit.load(tmp_path, beams=4, max_new_tokens=3, precision="fp32").predict(valid)
    assert [answer.completion for answer in other] == stock_texts(
        stock, tmp_path, sources, num_beams=4, max_new_tokens=3
    )
    card = (tmp_path / "README.md").read_text().split("```")[1].removeprefix("python")
    exec(card.replace("path/to/this/folder", tmp_path.as_posix()), names := {})
    assert names["text"] == "w99 some text"
    if "lora" in own:
        adapted = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path / "adapter")
        batch = oracle.stock_batch("seq2seq", valid, tiny.tokenizer(), 0)
        assert torch.allclose(adapted(**batch).logits, stock(**batch).logits, atol=1e-3)


def test_each_side_is_cut_to_its_own_limit_and_the_prefix_stays(
    trained, model_folder, tmp_path, caplog
):
    folder, limits = model_folder("t5", "seq2seq"), {"max_length": 9, "max_target_length": 5}
    found = trained(folder, ROWS, "whole", long="end", prefix="w98 w99 ", **limits)
    cut = [
        {
            "source": " ".join(["w98", "w99", *row["source"].split()[-5:]]),
            "target": " ".join(row["target"].split()[:3]),
        }
        for row in ROWS
    ]
    expected = oracle.plain_loop(folder, cut, tmp_path / "plain", "seq2seq")
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 1e-3
    assert "target was cut to --max-target-length 5" in caplog.text


def test_each_reference_is_trained_on_and_the_best_one_scores(model_folder, tmp_path):
    model = snugfit.load(model_folder("bart deep", "seq2seq"), precision="fp32", max_new_tokens=4)
    sources = [row["source"] for row in ROWS[:3]]
    texts = [answer.completion for answer in model.predict(sources)]
    targets = [["w1 w2", texts[0]], [texts[1], "w3", "w4"], ["w5"]]
    rows = [{"source": s, "target": t} for s, t in zip(sources, targets, strict=True)]
    scores = model.evaluate(rows, mistakes=tmp_path / "wrong.jsonl")
    assert (scores.rows, scores.rouge_l) == (3, pytest.approx(2 / 3))
    assert json.loads((tmp_path / "wrong.jsonl").read_text())["true"] == "w5"
    apart = [row | {"target": target} for row in rows for target in row["target"]]
    assert scores.loss == pytest.approx(model.evaluate(apart).loss)


def test_by_default_no_target_is_cut(model_folder, tmp_path, caplog):
    base = model_folder("t5", "seq2seq", max_position_embeddings=None)
    rows = [*ROWS[:3], {"source": "w1", "target": "w2 " * 300}]
    options = {"model": base, "out": tmp_path, "task": "seq2seq", "max_steps": 1, "valid_size": 0}
    snugfit.train(rows, precision="fp32", **options)
    assert json.loads((tmp_path / "generation_config.json").read_text())["max_new_tokens"] == 302
    assert "was cut" not in caplog.text
    # The stored length must give the same tokens, or the run could not be resumed.
    snugfit.train(rows, precision="fp32", **options)
    assert "already finished" in caplog.text


def test_rouge_counts_words_of_any_script():
    scores = text_scores.TextScores()
    scores.add("Привет, большой мир", "привет мир")
    scores.add("今天下雨", "今天晴")
    assert scores.scores()["rouge_l"] == pytest.approx((0.8 + 4 / 7) / 2)


def test_labels_still_train_a_classifier_and_other_models_are_refused(model_folder, tmp_path):
    found = snugfit.check(tiny.records(), model=model_folder("bart deep", "seq2seq"))
    assert found.task == "classify"
    with pytest.raises(snugfit.InputError, match=r"cannot do --task seq2seq.*t5-small"):
        snugfit.train(ROWS, task="seq2seq", model=model_folder(), out=tmp_path)
    with pytest.raises(snugfit.InputError, match="--beams needs --task seq2seq"):
        snugfit.train(tiny.records(), beams=2, model=model_folder(), out=tmp_path)
