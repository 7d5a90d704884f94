"""Recent decoder families train as stock transformers does, and save what it can load."""

import json
from dataclasses import replace

import peft
import pytest
import torch
import transformers

import snugfit
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.weight import weight_of
from tests import families, oracle, tiny
from tests.sampling import exhaustive

ROWS, VALID = tiny.rows_for("causal", 8, longest=30), tiny.rows_for("causal", 4, seed=1, longest=30)
# Without momentum or clipping, a step of SGD is the gradient.
RECIPE = oracle.RECIPE | {"task": "lm", "long": "start", "batch_size": 8, "optimizer": "sgd"}
RECIPE |= {"lr": 0.02, "max_steps": 2, "warmup": 0, "schedule": "constant"}
RECIPE |= {"clip": 0, "weight_decay": 0, "valid_size": None, "betas": None, "eps": None}
LEAST = MemorySettings(32, checkpoint_from=0, optimizer_state="disk", offloaded=10**6)
IN_CHUNKS = replace(LEAST, micro_batch_tokens=16, checkpoint_from=None, block_major=True)
WHOLE_ROWS_ONLY = {
    *("qwen3_next", "qwen3_5", "qwen3_5_moe", "granitemoehybrid", "lfm2", "falcon_h1"),
    *("nemotron_h", "gemma3n_text", "gemma4", "llama4"),
}
SAMPLE = [
    ("gpt_oss", None, "least"),
    ("gemma2", None, "least"),
    ("deepseek_v3", 4, "whole"),
    ("qwen3_5", 4, "least"),
    ("gemma4", None, "least"),
]
CASES = [
    (family, lora, budget)
    for family in families.ALL
    for lora in (None, 4)
    for budget in ("whole", "least")
]


def stock_loss(model, folder, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # Each text ends with the end token, whether or not the tokenizer adds it.
    end, texts = tokenizer.eos_token_id, (tokenizer(row["text"])["input_ids"] for row in rows)
    ended = [ids + [end] * (ids[-1] != end) for ids in texts]
    batch = tokenizer.pad({"input_ids": ended}, padding_side="right")
    ids, mask = (torch.tensor(batch[key]) for key in ("input_ids", "attention_mask"))
    return model(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss


def plain_loop(model, folder):
    """The first loss. The model is trained in place."""
    optimizer, losses = torch.optim.SGD(model.parameters(), RECIPE["lr"]), []
    for _ in range(RECIPE["max_steps"]):
        optimizer.zero_grad()
        losses.append(stock_loss(model, folder, ROWS))
        losses[-1].backward()
        optimizer.step()
    return losses[0].item()


def trained(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


@pytest.fixture
def run_beside_stock(force_settings, small_tiles, tmp_path):
    """Asserts the same first loss and the same update, and returns the run's `run.json`."""

    def run(family, lora, settings, **changes):
        base, out = families.save(family, tmp_path / "base", **changes), tmp_path / "out"
        force_settings(settings)
        options = RECIPE | {"model": base, "lora": lora, "valid": VALID}

        def load(folder):
            if not lora:
                return families.load(family, folder)
            stock = families.load(family, base)
            return peft.PeftModel.from_pretrained(stock, folder / "adapter", is_trainable=True)

        start = base
        if lora:
            # The first step of a warm-up has a rate of 0, so this saves the new adapter.
            start, changed = tmp_path / "start", {"max_steps": 1, "warmup": 1, "no_merge": True}
            snugfit.train(ROWS, out=start, **options | changed | {"valid": None, "valid_size": 0})
        before = trained(expected := load(start))
        first_loss = plain_loop(expected, base)
        snugfit.train(ROWS, out=out, **options)
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        assert steps[0]["loss"] == pytest.approx(first_loss, rel=1e-5)
        assert tiny.update_error(trained(load(out)), trained(expected), before) < 2e-4
        return json.loads((out / "run.json").read_text())

    return run


@pytest.mark.checks_folder
@pytest.mark.parametrize(
    ("family", "lora", "budget"), [*SAMPLE, *exhaustive(*(c for c in CASES if c not in SAMPLE))]
)
def test_a_family_trains_saves_and_predicts_as_the_stock_model(
    run_beside_stock, tmp_path, family, lora, budget
):
    least = LEAST if family in WHOLE_ROWS_ONLY else IN_CHUNKS
    record = run_beside_stock(family, lora, least if budget == "least" else MemorySettings(2048))
    assert record["plan"]["packed"] == (family != "llama4")
    base, out = tmp_path / "base", tmp_path / "out"
    shapes = [{key: t.shape for key, t in tiny.weights(f).items()} for f in (base, out)]
    assert shapes[0] == shapes[1]
    saved, tokenizer = families.load(family, out), transformers.AutoTokenizer.from_pretrained(out)
    with torch.no_grad():
        loss = stock_loss(saved, out, VALID).item()
    assert record["scores"]["loss"] == pytest.approx(loss, rel=1e-5)
    prompts = [VALID[0]["text"], "w3 w4"]
    found = snugfit.load(out, precision="fp32", device="cpu", max_new_tokens=3).predict(prompts)
    for prompt, prediction in zip(prompts, found, strict=True):
        ids = tokenizer(prompt)["input_ids"]
        ids = torch.tensor([ids[: len(ids) - (ids[-1] == tokenizer.eos_token_id)]])
        written = saved.generate(input_ids=ids, max_new_tokens=3, do_sample=False)[
            0, ids.shape[1] :
        ]
        assert (
            prediction.completion.split()
            == tokenizer.decode(written, skip_special_tokens=True).split()
        )


def test_the_tokenizers_padding_token_trains_if_the_config_names_none(
    run_beside_stock, monkeypatch
):
    """As in Llama 3 and Qwen3, where it is also a token of the text."""
    monkeypatch.setattr(f"{__name__}.ROWS", [{"text": f"w1 <pad> {row['text']}"} for row in ROWS])
    run_beside_stock("llama", None, MemorySettings(2048), pad_token_id=None)


ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.7}


@pytest.mark.parametrize(
    ("family", "lora", "settings"),
    [
        ("mixtral", None, IN_CHUNKS),
        ("qwen3_moe", None, LEAST),
        *exhaustive(
            ("qwen3_moe", 4, IN_CHUNKS),
            ("gpt_oss", 4, MemorySettings(64)),
            ("qwen3_next", None, LEAST),
            ("qwen3_5_moe", None, MemorySettings(2048)),
            ("granitemoehybrid", None, MemorySettings(64)),
        ),
    ],
)
def test_the_routers_loss_is_that_of_the_whole_batch(run_beside_stock, family, lora, settings):
    run_beside_stock(family, lora, settings, **ROUTED)


def test_the_routers_loss_is_refused_for_preferences(tmp_path):
    base = families.save("mixtral", tmp_path / "base", **ROUTED)
    with pytest.raises(snugfit.InputError, match="switch off 'output_router_logits'"):
        snugfit.train(tiny.rows_for("preference"), model=base, out=tmp_path / "out")


@pytest.mark.exhaustive
def test_a_mamba_layers_streamed_weight_is_not_given_to_a_fused_kernel(
    run_beside_stock, monkeypatch
):
    def as_mamba_ssm(*arguments, outproj_weight, **options):
        assert weight_of(outproj_weight).is_resident

    source = "transformers.models.granitemoehybrid.modeling_granitemoehybrid"
    monkeypatch.setattr(f"{source}.mamba2_split_conv1d_scan_combined", as_mamba_ssm)
    assert run_beside_stock("granitemoehybrid", None, LEAST)["plan"]["packed"]
