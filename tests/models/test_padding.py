"""A row gets the outputs that the stock model gives it alone, whatever rows are beside it."""

import copy

import numpy as np
import pytest
import torch
import transformers

import snugfit
from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch
from snugfit.models.huggingface.exportable import Exportable
from snugfit.models.huggingface.stock_forward import Padding
from snugfit.models.network import FastPaths
from snugfit.models.recurrent.embeddings.transformer import TransformerEmbedding
from snugfit.models.registry import open_model
from tests import oracle, tiny

FRESH = {"initializer_range": 0.02}
_WIDE = {"intermediate_size": 64}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 24}
_BLOCKS = {"block_size": 4, "num_random_blocks": 1}
FAMILIES = {
    "convbert": _WIDE | {"embedding_size": 32},
    "fnet": _WIDE,
    # Rows of over 28 tokens get sparse attention.
    "big_bird": _WIDE | _BLOCKS,
    "bigbird_pegasus": tiny.ENCODER_DECODERS["bart deep"] | _BLOCKS,
    "xlnet": {"d_inner": 64, "d_head": 8},
    "rwkv": {},
    "llama longrope": _WIDE
    | {"rope_parameters": _LONGROPE | {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4}},
}
TEXTS = [row["text"] for row in tiny.records(12)]


@pytest.fixture
def saved(tmp_path):
    def save(family, kind="classify", **changes):
        settings = tiny._SHARED | (tiny.FAMILIES | FAMILIES)[family] | changes
        if family == "xlnet":
            del settings["max_position_embeddings"]
        labels = dict(enumerate(tiny.TAGS if kind == "tag" else tiny.LABELS))
        config = transformers.AutoConfig.for_model(family.split()[0], id2label=labels, **settings)
        torch.manual_seed(0)
        model = tiny.auto_class(kind).from_config(config).eval()
        model.save_pretrained(tmp_path / "base")
        tiny.tokenizer().save_pretrained(tmp_path / "base")
        return tmp_path / "base", model

    return save


def ids_of(text):
    return tiny.tokenizer()(text, return_tensors="pt")["input_ids"]


def build(folder):
    return tiny.spec(folder).build(torch.device("cpu"), torch.float32, FastPaths())


@pytest.mark.parametrize(
    ("family", "changes", "padding"),
    [
        ("xlnet", {}, Padding.LEFT),
        ("xlnet", {"summary_type": "mean"}, Padding.EQUAL_LENGTHS),
        ("convbert", {}, Padding.EQUAL_LENGTHS),
        ("fnet", {}, Padding.EQUAL_LENGTHS),
        ("llama longrope", {}, Padding.RIGHT),
        ("mpnet", {}, Padding.RIGHT),
    ],
    ids=str,
)
def test_a_fresh_model_gets_the_padding_that_it_expects(saved, family, changes, padding):
    folder, model = saved(family, **FRESH | changes)
    network, rows = build(folder), sorted(map(ids_of, TEXTS), key=lambda ids: -ids.numel())
    assert network.padding is padding
    with torch.no_grad():
        found = network(Batch([ids[0].numpy() for ids in rows]))
        expected = torch.cat([model(ids).logits for ids in rows])
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_rows_that_bear_on_each_other_run_alone(saved, monkeypatch):
    def centred(self, hidden):
        return hidden[:, 0, :3] - hidden.mean() + hidden[:, 1, :3].sum(0)

    head = transformers.models.mpnet.modeling_mpnet.MPNetClassificationHead
    monkeypatch.setattr(head, "forward", centred)
    assert build(saved("mpnet")[0]).padding is Padding.ALONE


@pytest.mark.parametrize(("family", "kind"), [("xlnet", "classify"), ("convbert", "tag")])
def test_the_update_is_that_of_each_row_alone(saved, force_settings, tmp_path, family, kind):
    def loss(model, rows, step):
        batches = [oracle.stock_batch(kind, [row], tiny.tokenizer(), step, 0) for row in rows]
        counts = [(batch["labels"] != -100).sum() for batch in batches]
        return sum(n * model(**b).loss for n, b in zip(counts, batches, strict=True)) / sum(counts)

    force_settings(oracle.SETTINGS["whole"])
    (folder, _), rows = saved(family, kind), tiny.rows_for(kind, 40, longest=8)
    snugfit.train(rows, model=folder, out=tmp_path / "out", **oracle.RECIPE)
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", kind, loss=loss)
    assert tiny.update_error(tiny.weights(tmp_path / "out"), expected, tiny.weights(folder)) < 1e-3


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_long_row_gets_sparse_attention_even_after_a_short_one(saved, checkpointing):
    folder, model = saved("big_bird", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    rows = [ids_of(" ".join(tiny.WORDS[n : 2 * n])) for n in (5, 60, 26, 27, 43, 9)]
    spec = tiny.spec(folder, Recipe(), np.arange(200))
    network = spec.build(torch.device("cpu"), torch.float32, FastPaths())
    for parameter in network.module.train().parameters():
        parameter.grad = torch.zeros_like(parameter)
    found = network(Batch([ids[0].numpy() for ids in rows]), checkpointing=checkpointing)
    fresh = [copy.deepcopy(model).train() for _ in rows]
    expected = torch.cat([each(ids).logits for each, ids in zip(fresh, rows, strict=True)])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    name = "bert.encoder.layer.0.attention.self.query.bias"
    (ours,) = torch.autograd.grad(found.sum(), network.module.get_parameter(name))
    theirs = torch.autograd.grad(expected.sum(), [each.get_parameter(name) for each in fresh])
    torch.testing.assert_close(ours, sum(theirs), atol=1e-4, rtol=1e-3)


def test_a_sparse_encoder_writes_what_it_does_for_each_source_alone(saved, tmp_path):
    rows, out = tiny.rows_for("seq2seq", 6, longest=60), tmp_path / "out"
    options = {"max_steps": 1, "max_target_length": 4, "valid_size": 0, "lora": 2}
    snugfit.train(rows, model=saved("bigbird_pegasus", "seq2seq")[0], out=out, **options)
    model, texts = tiny.auto_class("seq2seq").from_pretrained(out), [r["source"] for r in rows]
    written = [copy.deepcopy(model).generate(ids_of(text))[0] for text in texts]
    found = [answer.completion for answer in snugfit.load(out, precision="fp32").predict(texts)]
    assert found == tiny.tokenizer().batch_decode(written, skip_special_tokens=True)


def test_sparse_attention_is_not_exported_as_full(saved, tmp_path):
    with pytest.raises(snugfit.InputError, match="block_sparse attention above 28 tokens"):
        snugfit.export(saved("big_bird")[0], tmp_path / "exported")


def test_a_model_that_would_read_a_prompts_padding_writes_what_it_does_alone(saved):
    folder, model = saved("rwkv", "causal")
    texts = ["w5 w6 w7 w8 w9 w10 w11 w12", "w20", "w30 w31 w32"]
    predictor = snugfit.load(folder, max_new_tokens=4, precision="fp32")
    for text, answer in zip(texts, predictor.predict(texts), strict=True):
        prompt = ids_of(text)[:, :-1]
        written = model.generate(prompt, max_new_tokens=4)[0, prompt.shape[1] :]
        expected = tiny.tokenizer().decode(written, skip_special_tokens=True)
        assert answer.completion.strip() == expected


def test_frozen_embeddings_do_not_depend_on_other_sentences(saved):
    embedding = TransformerEmbedding(str(saved("convbert")[0]))
    embedding.load(torch.device("cpu"))
    together, alone = np.empty((11, 32), np.float32), np.empty((2, 32), np.float32)
    embedding.embed([tiny.WORDS[:2], tiny.WORDS[:9]], together)
    embedding.embed([tiny.WORDS[:2]], alone)
    np.testing.assert_allclose(together[:2], alone, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "padding", "side"), [("xlnet", "left", "left"), ("fnet", "equal_lengths", "right")]
)
def test_an_export_says_how_to_pad(saved, family, padding, side):
    tokenizer = tiny.tokenizer()
    exportable = Exportable(open_model(str(saved(family)[0])), tokenizer)
    assert (exportable.about()["padding"], tokenizer.padding_side) == (padding, side)
