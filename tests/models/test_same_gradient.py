import numpy as np
import pytest
import torch
import torch.nn.functional as F

from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch
from snugfit.engine.transfer import move
from snugfit.models import dropout
from snugfit.models.huggingface.packed.attention import Attention
from snugfit.models.huggingface.packed.batch import group_starts, in_groups, pack
from snugfit.models.huggingface.packed.varlen import AttentionKind
from snugfit.models.network import FastPaths
from tests import oracle, tiny

SPLITS = {"unsplit": [], "uneven": [1, 8], "row by row": range(1, 12)}


def network_gradients(folder, rows, cuts, *, checkpointing=False, dtype=torch.float32, rate=0.0):
    rows = sorted(rows, key=lambda row: -len(row["text"].split()))
    ids = [np.array(tiny.tokenizer()(row["text"])["input_ids"]) for row in rows]
    spec = tiny.spec(folder, Recipe(dropout=rate), np.concatenate(ids))
    network = spec.build(torch.device("cpu"), dtype, FastPaths())
    network.module.train()
    for weight in network.weights.trained:
        weight.accumulate_in(torch.zeros(weight.size))
    labels = oracle.padded(rows)["labels"]
    torch.manual_seed(0)
    for micro_batch in np.split(np.arange(len(rows)), list(cuts)):
        logits = network(Batch([ids[row] for row in micro_batch]), checkpointing=checkpointing)
        (F.cross_entropy(logits, labels[micro_batch], reduction="sum") / len(rows)).backward()
    found = {weight.name: weight.gradient for weight in network.weights.trained}
    for weight in network.weights.trained:
        if weight.active_rows is not None:
            table = torch.zeros_like(weight.parameter)
            found[weight.name] = table.index_copy(0, weight.active_rows, weight.gradient)
    return network, found


def stock_gradients(family, rows):
    model = tiny.model(family)
    model(**oracle.padded(rows)).loss.backward()
    return oracle.gradients(model)


@pytest.mark.parametrize(
    ("split", "checkpointing"),
    [("unsplit", False), ("uneven", True), ("row by row", False)],
)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gradient_equals_the_stock_models(model_folder, family, split, checkpointing):
    rows = tiny.records(12)
    network, found = network_gradients(
        model_folder(family), rows, SPLITS[split], checkpointing=checkpointing
    )
    assert bool(network.packed) == (family in tiny.PACKED)
    assert tiny.relative_error(found, stock_gradients(family, rows)) < 1e-4


@pytest.mark.parametrize("family", ["roberta", "bert", "gpt2"])
def test_a_text_may_spell_out_the_padding_token(model_folder, family):
    rows = [{"text": "w1 <pad> w2 w3", "label": "cat"}, {"text": "<pad> w9 <pad>", "label": "dog"}]
    _, found = network_gradients(model_folder(family), rows, [])
    assert tiny.relative_error(found, stock_gradients(family, rows)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "gpt2", "mpnet"])
def test_half_precision_stays_close(model_folder, family, dtype):
    rows = tiny.records(12)
    # A rate that drops nothing still takes the path of dropout.
    _, found = network_gradients(model_folder(family), rows, [5], dtype=dtype, rate=1e-9)
    assert 1e-5 < tiny.relative_error(found, stock_gradients(family, rows)) < 0.15


@pytest.mark.parametrize("family", ["roberta", "distilbert", "modernbert", "mpnet"])
def test_recomputing_repeats_the_dropout_masks(model_folder, family):
    rows = tiny.records(12)
    plain, again = (
        network_gradients(model_folder(family), rows, [5], checkpointing=checkpointing, rate=0.3)[1]
        for checkpointing in (False, True)
    )
    assert tiny.relative_error(again, plain) < 1e-6
    assert tiny.relative_error(plain, stock_gradients(family, rows)) > 0.1


def test_a_model_that_packing_would_change_is_padded(model_folder):
    network, _ = network_gradients(model_folder("bert", is_decoder=True), tiny.records(4), [])
    assert not network.packed


def test_a_model_whose_layers_have_moved_is_padded(model_folder, monkeypatch):
    monkeypatch.setattr(
        "snugfit.models.huggingface.packed.bert._BERT_PARTS", lambda layer: layer.moved
    )
    rows = tiny.records(4)
    network, found = network_gradients(model_folder("bert"), rows, [])
    assert not network.packed
    assert tiny.relative_error(found, stock_gradients("bert", rows)) < 1e-4


def test_only_a_table_with_no_other_user_trains_by_active_rows(model_folder):
    def active(family):
        network, _ = network_gradients(model_folder(family), tiny.records(4), [])
        return [weight.name for weight in network.weights.trained if weight.active_rows is not None]

    assert active("roberta") == ["roberta.embeddings.word_embeddings.weight"]
    assert active("bart") == []


@pytest.mark.parametrize("rate", [0.002, 0.1, 0.25, 0.998])
def test_dropout_drops_its_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    values = torch.ones(1001, 1999, requires_grad=True)
    dropped = dropout.Dropout(rate)(values)
    dropped.sum().backward()
    gone = (dropped == 0).double().flatten()
    spread = 4 * (rate * (1 - rate) / len(gone)) ** 0.5
    assert gone.mean().item() == pytest.approx(rate, abs=spread)
    assert (gone[1:] * gone[:-1]).mean().item() == pytest.approx(rate**2, abs=2 * spread)
    assert dropped.max().item() == pytest.approx(1 / (1 - rate))
    assert torch.equal(values.grad, dropped)


def attention_over(lengths, heads):
    batch = Batch([np.arange(n) for n in lengths])
    layout = in_groups(batch.lengths, group_starts(batch.lengths, on_cpu=True), int, [heads])
    packed = pack(batch, np.concatenate(batch.ids), None, layout, torch.float64)
    return Attention(move(packed, torch.device("cpu")))


@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (False, 3), (True, 3)])
def test_attention_that_drops_nothing_is_plain_attention(causal, window):
    lengths = [30, 27, 12, 12, 9, 1]
    torch.manual_seed(0)
    inputs = [torch.randn(91, 3, 4, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    row, place = torch.arange(6).repeat_interleave(torch.tensor(lengths)), torch.arange(91)
    back = place[:, None] - place
    seen = (row[:, None] == row) & (back.abs() <= (window or 91)) & (back >= (0 if causal else -91))
    heads = (part.transpose(0, 1) for part in inputs)
    plain = torch.nn.functional.scaled_dot_product_attention(*heads, seen).transpose(0, 1)
    found = attention_over(lengths, 3)(*inputs, AttentionKind(3, 3, 4, causal, window), 1e-12)
    along = torch.randn_like(found)
    torch.testing.assert_close(found, plain.flatten(1))
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, along),
        torch.autograd.grad(plain.flatten(1), inputs, along),
    )


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_dropout_has_the_gradient_of_its_own_output(causal):
    def attend(*inputs):
        torch.manual_seed(0)
        return attention_over([5, 4, 2], 2)(*inputs, AttentionKind(2, 2, 3, causal), 0.3)

    inputs = [torch.randn(11, 2, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(attend, inputs)
