"""A setting of a model or an adapter is honoured, by the stock code if need be, or refused."""

import functools
import json

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import snugfit
from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch
from snugfit.models.huggingface.packed import settings, stock_attention
from snugfit.models.huggingface.packed.stock_decoder import StockDecoder
from snugfit.models.network import FastPaths
from snugfit.models.overrides import overriding
from tests import tiny

FRESH = {"initializer_range": 0.02}
IDS = np.array([0, 9, 40, 13, 77, 21, 150, 2])
MORE_FAMILIES = {
    "gemma2": tiny.FAMILIES["qwen3"],
    "cohere": tiny.FAMILIES["llama"],
    "bamba": tiny.FAMILIES["llama"]
    | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "attn_layer_indices": [1]},
    "mbart": tiny.ENCODER_DECODERS["bart deep"] | {"decoder_start_token_id": 2},
}


def plain_attention(module, query, key, value, mask, **ignored):
    output = F.scaled_dot_product_attention(
        query, key, value, mask, 0, mask is None, enable_gqa=True
    )
    return output.transpose(1, 2), None


@pytest.fixture
def built(tmp_path, monkeypatch):
    """Our network, and the stock model that it was loaded from."""
    monkeypatch.setattr(tiny, "FAMILIES", tiny.FAMILIES | MORE_FAMILIES)

    def build(family, kind="classify", *, trains=True, **changes):
        torch.manual_seed(0)
        model = tiny.auto_class(kind).from_config(tiny.config(family, **changes)).eval()
        model.save_pretrained(tmp_path)
        tiny.tokenizer().save_pretrained(tmp_path)
        spec = tiny.spec(tmp_path, Recipe() if trains else None, np.arange(200))
        return spec.build(torch.device("cpu"), torch.float32, FastPaths()), model

    return build


@pytest.mark.parametrize(
    ("family", "changes", "is_packed"),
    [
        ("bert", {"position_embedding_type": "absolute", "gradient_checkpointing": False}, True),
        ("gpt2", {"n_ctx": 130, "made_up": 3, "scale_attn_by_inverse_layer_idx": False}, True),
        ("llama", {"is_llama_config": True, "pretraining_tp": 2, "is_causal": True}, True),
        ("bert", {"is_decoder": True}, False),
        ("llama", {"is_causal": False}, False),
    ],
    ids=str,
)
def test_only_a_setting_that_the_stock_code_reads_costs_the_fast_path(
    built, monkeypatch, family, changes, is_packed
):
    monkeypatch.setattr("snugfit.models.huggingface.trials.Trials._agree", lambda *given: True)
    network, _ = built(family, trains=False, **changes)
    assert bool(network.packed) == is_packed


def test_a_setting_of_a_later_release_sends_the_model_down_the_padded_path(built, monkeypatch):
    source_of = settings._source_of
    monkeypatch.setattr(settings, "_source_of", lambda name: source_of(name) + " config.made_up")
    monkeypatch.setattr(settings, "_settings_read_by", settings._settings_read_by.__wrapped__)
    assert built("roberta")[0].packed
    assert not built("roberta", made_up=1)[0].packed


@pytest.mark.parametrize("trains", [False, True])
def test_the_trial_alone_finds_another_attention_scale_in_a_fresh_model(built, monkeypatch, trains):
    scaled, attend = FRESH | {"scale_attn_by_inverse_layer_idx": True}, stock_attention.attend
    assert built("gpt2", trains=trains, **scaled)[0].packed
    monkeypatch.setattr(stock_attention, "attend", lambda *given, scaling, **more: attend(*given))
    assert built("gpt2", trains=trains, **FRESH)[0].packed
    assert not built("gpt2", trains=trains, **scaled)[0].packed


@pytest.mark.parametrize("given", [{"made_up": 0.5}, {"position_bias": torch.zeros(1)}], ids=str)
def test_an_argument_of_attention_that_is_not_known_costs_the_fast_path(built, monkeypatch, given):
    stock = transformers.models.llama.modeling_llama.LlamaAttention
    monkeypatch.setattr(stock, "forward", functools.partialmethod(stock.forward, **given))
    monkeypatch.setattr("snugfit.models.huggingface.trials.Trials._agree", lambda *given: True)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", plain_attention)
    assert not built("llama")[0].packed


def test_the_trial_finds_a_model_whose_blocks_cannot_run_apart(built, monkeypatch):
    stock, forward = transformers.LlamaModel, transformers.LlamaModel.forward

    def with_a_step_between_blocks(self, *given, **more):
        first, second = self.layers
        between = [first, lambda hidden, *others, **named: second(2 * hidden, *others, **named)]
        with overriding([(self, "layers", between)]):
            return forward(self, *given, **more)

    assert built("llama", "causal")[0].block_major
    monkeypatch.setattr(stock, "forward", with_a_step_between_blocks)
    assert not built("llama", "causal")[0].block_major


def test_the_trial_finds_a_wrong_gradient_behind_right_outputs(built, monkeypatch):
    head = StockDecoder._task_head
    monkeypatch.setattr(StockDecoder, "_task_head", lambda self, x: head(self, 2 * x - x.detach()))
    assert built("gpt2", trains=False)[0].packed
    assert not built("gpt2")[0].packed


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_trials_leave_the_weights_and_the_random_numbers_alone(built, family):
    network, model = built(family, **FRESH)
    state = torch.get_rng_state()
    network.verify_fast_paths(128)
    assert torch.equal(torch.get_rng_state(), state)
    assert tiny.same_bits(network.module.state_dict(), model.state_dict())
    assert all(p.requires_grad and p.grad is None for p in network.module.parameters())


@pytest.mark.parametrize(
    ("family", "changes", "capping"),
    [
        ("gemma2", {"final_logit_softcapping": 30.0}, (1, 30)),
        ("gemma2", {"final_logit_softcapping": None}, (1, None)),
        ("cohere", {"logit_scale": 0.999}, (0.999, None)),
    ],
    ids=str,
)
def test_a_cap_or_a_scale_on_small_logits_is_kept(built, family, changes, capping):
    network, _ = built(family, "causal", **FRESH | changes)
    assert network.lm_head.capping == pytest.approx(capping)


def test_logits_that_are_changed_in_another_way_are_left_to_the_stock_code(built, monkeypatch):
    monkeypatch.setattr(torch, "tanh", torch.erf)
    network, _ = built("gemma2", "causal")
    assert not (network.lm_head or network.packed)


def test_a_loss_with_a_term_of_its_own_is_refused_by_name(built):
    built("bamba", "causal")
    built("bamba", "causal", trains=False, z_loss_coefficient=1e-4)
    with pytest.raises(snugfit.InputError, match="switch off 'z_loss_coefficient'"):
        built("bamba", "causal", z_loss_coefficient=1e-4)


def test_a_language_model_that_sees_its_targets_is_refused(built):
    with pytest.raises(snugfit.InputError, match="is_causal"):
        built("llama", "causal", is_causal=False, **FRESH)


def test_mbart_starts_its_decoder_with_the_last_label(built):
    network, model = built("mbart", "seq2seq")
    target, source = np.array([30, 31, 2, 190]), {"source_length": [np.array([len(IDS)])]}
    batch = Batch([np.append(IDS, target)], positions=[np.arange(4)], extras=source)
    with torch.no_grad():
        found = network(batch).predict(torch.tensor(target))[:, 0].mean()
        expected = model(torch.tensor(IDS)[None], labels=torch.tensor(target)[None]).loss
    assert float(found) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "refused"),
    [
        ({"made_up": None, "use_made_up": False}, None),
        ({"made_up_config": {}}, "made_up_config"),
        ({"use_made_up": True}, "use_made_up"),
        ({"kasa_config": {"beta": 0.1}}, "kasa_config"),
        ({"revision": "v2"}, "revision"),
    ],
    ids=str,
)
def test_an_adapter_of_another_variant_is_refused_by_name(model_folder, tmp_path, changes, refused):
    model = tiny.auto_class("classify").from_pretrained(model_folder())
    peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    if not refused:
        assert tiny.spec(tmp_path).adapter
        return
    with pytest.raises(snugfit.InputError, match=f"see '{refused}'"):
        tiny.spec(tmp_path)
