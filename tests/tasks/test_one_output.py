"""A reranker's one output stays one output, and trains by binary cross-entropy."""

import json
import shutil

import pytest
import torch
from sentence_transformers import CrossEncoder
from sklearn.metrics import roc_auc_score

import snugfit
from snugfit.data.labels import low_and_high
from snugfit.models.huggingface.exportable import Exportable
from snugfit.models.registry import open_model
from tests import oracle, tiny

CPU = {"device": "cpu", "precision": "fp32"}


def pairs(low="0", high="1"):
    return [
        {"text_a": row["text"], "text_b": row["other"], "label": (low, high)[number % 3 == 0]}
        for number, row in enumerate(tiny.rows_for("pairs", 24, longest=12))
    ]


def texts(rows):
    return [(row["text_a"], row["text_b"]) for row in rows]


@pytest.fixture(scope="module")
def reranker(model_folder, tmp_path_factory):
    folder, start = tmp_path_factory.mktemp("reranker"), str(model_folder("bert", "regress"))
    model = CrossEncoder(start, activation_fn=torch.nn.Identity(), device="cpu")
    model.save(str(folder), create_model_card=False)
    return folder


def test_it_trains_as_a_plain_loop_and_stays_a_cross_encoder(reranker, tmp_path, caplog):
    rows, tokenizer = pairs(), tiny.tokenizer(types=True)
    options = oracle.RECIPE | {"model": reranker, "out": tmp_path}
    assert not snugfit.train(rows, time_limit=0, **options).finished
    assert snugfit.train(rows, **options).finished and "head" not in caplog.text

    def loss(model, batch, step):
        logits = model(**tokenizer(texts(batch), padding=True, return_tensors="pt")).logits
        targets = torch.tensor([float(row["label"]) for row in batch], dtype=logits.dtype)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0], targets)

    expected = oracle.plain_loop(reranker, rows, tmp_path / "plain", "regress", loss=loss)
    assert tiny.update_error(tiny.weights(tmp_path), expected, tiny.weights(reranker)) < 2e-3

    stock = CrossEncoder(str(tmp_path), device="cpu")
    assert isinstance(stock.activation_fn, torch.nn.Identity)
    assert len(stock.rank("w1 w2", ["w3", "w4 w5"])) == 2
    logits = torch.from_numpy(stock.predict(texts(rows)))
    answers = snugfit.load(tmp_path, **CPU).predict(texts(rows))
    assert [a.scores["1"] for a in answers] == pytest.approx(logits.sigmoid().tolist(), abs=1e-5)
    assert [a.label for a in answers] == [str(int(logit > 0)) for logit in logits]
    area = roc_auc_score([row["label"] == "1" for row in rows], logits)
    assert snugfit.evaluate(tmp_path, rows, **CPU).roc_auc == pytest.approx(area)
    about = Exportable(open_model(str(tmp_path)), tokenizer).about()
    assert (about["labels"], about["binary_labels"]) == (["1"], ["0", "1"])


@pytest.mark.parametrize(
    ("labels", "options", "outputs"),
    [
        (("unrelated", "Related"), {"lora": 2}, 1),
        (("dog", "cat"), {"labels": ["dog", "cat"]}, 1),
        (("dog", "cat"), {}, 2),
    ],
    ids=["named, under lora", "declared", "no known order"],
)
def test_it_is_kept_if_the_order_of_the_labels_is_known(
    reranker, tmp_path, caplog, labels, options, outputs
):
    options = oracle.RECIPE | {"max_steps": 1} | options
    snugfit.train(pairs(*labels), model=reranker, out=tmp_path, **options)
    found, config = tiny.weights(tmp_path), json.loads((tmp_path / "config.json").read_text())
    assert len(found["classifier.weight"]) == outputs
    assert ("To keep it, give --labels" in caplog.text) == (outputs == 2)
    if outputs == 1:
        assert tiny.same_bits(found, tiny.weights(reranker))
        assert config["binary_labels"] == list(labels)


@pytest.mark.parametrize(
    "labels", [("0", "1"), ("-1", "1"), ("2", "10"), ("False", "True"), ("not_spam", "spam")]
)
def test_the_low_label_is_known_in_either_order(labels):
    assert low_and_high(labels) == low_and_high(labels[::-1]) == labels


def test_a_cross_encoder_with_a_setting_that_is_not_applied_is_refused(reranker, tmp_path):
    folder = shutil.copytree(reranker, tmp_path / "base")
    (folder / "sentence_bert_config.json").write_text('{"made_up": true}')
    with pytest.raises(snugfit.InputError, match="CrossEncoder with 'made_up'"):
        snugfit.train(pairs(), model=folder, out=tmp_path / "out", **oracle.RECIPE)
