"""A model whose numbers pass fp16's range, as T5's do, still gives fp32's results."""

import pytest
import torch
import transformers

import snugfit
from snugfit.errors import InputError
from tests import oracle, tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def overflowing(tmp_path):
    def save(kind="classify", factor=1e5):
        model = tiny.model("gpt2", tiny.auto_class(kind))
        mlp = model.transformer.h[0].mlp
        with torch.no_grad():
            mlp.c_fc.weight *= factor
            mlp.c_proj.weight /= factor
        model.save_pretrained(tmp_path / "model")
        tiny.tokenizer().save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    return save


@pytest.mark.parametrize("device", DEVICES)
def test_predictions_that_overflow_are_redone_in_fp32(overflowing, device, caplog):
    folder, texts = overflowing(), [row["text"] for row in tiny.records(12)]
    answers = snugfit.load(folder, precision="fp16", device=device).predict(texts)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    batch = oracle.padded(tiny.records(12))
    expected = stock(batch["input_ids"], attention_mask=batch["attention_mask"]).logits.softmax(1)
    found = torch.tensor([list(answer.scores.values()) for answer in answers])
    assert torch.allclose(found, expected, atol=1e-4)
    assert caplog.text.count("overflows in fp16") == 1


@pytest.mark.parametrize("device", DEVICES)
def test_generation_that_overflows_is_redone_in_fp32(overflowing, device):
    folder, prompts = overflowing("causal"), [row["text"] for row in tiny.records(4)]
    found, expected = (
        snugfit.load(folder, precision=precision, device=device, max_new_tokens=5).predict(prompts)
        for precision in ("fp16", "fp32")
    )
    assert found == expected and any(answer.completion for answer in found)


@pytest.mark.parametrize("device", DEVICES)
def test_steps_that_overflow_are_redone_in_fp32(overflowing, device, tmp_path, caplog):
    folder, rows = overflowing(), tiny.records(40)
    changes = {"optimizer": "sgd", "lr": 1e-6, "weight_decay": 0.0}
    options = oracle.RECIPE | changes | {"precision": "fp16", "device": device}
    snugfit.train(rows, model=folder, out=tmp_path / "out", **options)
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", **changes)
    assert tiny.update_error(tiny.weights(tmp_path / "out"), expected, tiny.weights(folder)) < 2e-3
    assert caplog.text.count("overflows in fp16") == 1


@pytest.mark.parametrize("kind", ["classify", "tag", "causal"])
def test_a_model_that_gives_nan_in_fp32_has_no_answer(overflowing, kind):
    model = snugfit.load(overflowing(kind, factor=float("nan")), device="cpu")
    with pytest.raises(InputError, match="not finite"):
        model.predict(["w1 w2"])
