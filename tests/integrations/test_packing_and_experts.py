"""Packed batches and mixtures of experts are split too, with the update of the whole batch."""

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

import snugfit
from snugfit.engine.planner import Planner
from tests import tiny
from tests.integrations.test_trainer import SETTINGS, SFTTrainer, features
from tests.integrations.test_users_code import (  # noqa: F401
    BASES,
    IN_THREE,
    ONE_UPDATE,
    assert_same_update,
    checkpointed,
    make,
    small_micro_batches,
    ways,
)

# ruff: noqa: F811


def experts(**changes):
    torch.manual_seed(0)
    shared = tiny.config("qwen3").to_diff_dict()
    settings = {name: shared[name] for name in (*tiny._SHARED, "head_dim", "num_key_value_heads")}
    settings |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = transformers.Qwen3MoeConfig(**settings, router_aux_loss_coef=0.5, **changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def sft(base, model, out, **settings):
    rows = datasets.Dataset.from_list([{"text": row["text"]} for row in tiny.records(24)])
    settings = SETTINGS | ONE_UPDATE | {"bf16": False, "per_device_train_batch_size": 6} | settings
    config = trl.SFTConfig(out, **settings)
    how = {"train_dataset": rows, "eval_dataset": rows.select(range(8))}
    return base(model, config, **how, processing_class=tiny.tokenizer())


@pytest.mark.parametrize(
    ("has_experts", "settings"),
    [
        (False, {"packing": True, "max_length": 64}),
        (True, {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}),
        (True, {"packing": True, "max_length": 64}),
    ],
)
def test_sft_trainer_packs_and_balances_experts(
    monkeypatch, tmp_path, ways, checkpointed, has_experts, settings
):
    monkeypatch.setattr(Planner, "_retaining_what_fits", lambda self, settings: settings)
    model = experts if has_experts else lambda: tiny.model("llama", tiny.auto_class("causal"))
    ours, stock = (sft(b, model(), tmp_path, **settings) for b in (SFTTrainer, trl.SFTTrainer))
    assert_same_update(ours, stock)
    found, expected = (t.state.log_history[0] | t.evaluate() for t in (ours, stock))
    for name in ("num_tokens", "entropy", "eval_loss", *["aux_loss"] * has_experts):
        assert found[name] == pytest.approx(expected[name], rel=1e-4)
    assert ways == {"split"}


def test_the_router_loss_is_that_of_all_the_accumulated_rows(make, ways):
    how = {"family": "llama", "kind": "causal"}
    how["prepare"] = lambda _: experts(output_router_logits=True)
    assert_same_update(make(snugfit.Trainer, settings=IN_THREE, **how), make(BASES[1], **how))
    assert ways == {"split"}


def without_positions(model):
    """Its documents see each other, as those of a recurrent model do."""
    config = transformers.BloomConfig(vocab_size=200, hidden_size=32, initializer_range=0.2)
    torch.manual_seed(0)
    return transformers.BloomForCausalLM(config)


@pytest.mark.parametrize(
    ("prepare", "boundaries", "expected_ways"),
    [
        (lambda model: model, False, {"fast", "split"}),
        (lambda model: model, True, {"fast", "split"}),
        (without_positions, True, {"whole"}),
    ],
)
def test_a_flattened_batch_is_split_where_its_documents_are_apart(
    make, ways, prepare, boundaries, expected_ways
):
    trainers = [make(base, "llama", "causal", prepare=prepare) for base in BASES]
    for trainer in trainers:
        trainer.data_collator = transformers.DataCollatorWithFlattening(
            return_flash_attn_kwargs=boundaries, return_seq_idx=boundaries
        )
    assert_same_update(*trainers)
    found, expected = (trainer.predict(features("causal", 8)) for trainer in trainers)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
    np.testing.assert_allclose(found.predictions, expected.predictions, atol=1e-4)
    assert ways == expected_ways
