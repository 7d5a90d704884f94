"""Under LoRA, the rows of tokens that the model never learnt train. peft is the oracle."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import snugfit
from snugfit.engine.microbatch import MemorySettings
from snugfit.models.huggingface.added_tokens import AddedTokens
from snugfit.models.huggingface.weight_files import MemoryTensor
from snugfit.models.network import FastPaths
from tests import oracle, tiny

NEW = ["<indoor>", "<outdoor>"]
IDS = torch.tensor([[0, 9, 201, 21, 200, 2]])
CPU = {"device": "cpu", "precision": "fp32"}
SGD = {"optimizer": "sgd", "lr": 0.1, "clip": 0, "weight_decay": 0, "schedule": "constant"}


def with_new_tokens(folder, family, kind, **changes):
    tokenizer, model = tiny.tokenizer(), tiny.model(family, tiny.auto_class(kind), **changes)
    tokenizer.add_tokens(NEW, special_tokens=True)
    model.resize_token_embeddings(len(tokenizer))
    if family == "mt5":
        # As in the published models, whose config nevertheless says that it is tied.
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight))
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return tokenizer


def using_them(rows, column):
    return [row | {column: f"{row[column]} {NEW[n % 2]} w7"} for n, row in enumerate(rows)]


def adapter_of(folder):
    return load_file(folder / "adapter/adapter_model.safetensors")


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied and streamed"])
def test_their_rows_get_pefts_update(tmp_path, small_tiles, force_settings, tied):
    force_settings(MemorySettings(64, offloaded=0 if tied else 10**6))
    base, rows = tmp_path / "base", using_them(tiny.rows_for("causal", 24, longest=9), "text")
    tokenizer = with_new_tokens(base, "llama", "causal", tie_word_embeddings=tied)
    job = oracle.RECIPE | tiny.options_for("causal") | SGD | {"model": base, "lora": 2}
    # The first step's rate is 0.
    start = snugfit.train(rows, out=tmp_path / "start", **job | {"max_steps": 1}).out
    job |= {"out": (out := tmp_path / "out"), "max_steps": 3, "warmup": 0}
    assert not snugfit.train(rows, time_limit=0, **job).finished
    assert snugfit.train(rows, **job).finished
    assert sum("trainable_tokens" in key for key in adapter_of(out)) == (1 if tied else 2)

    model = peft.AutoPeftModelForCausalLM.from_pretrained(start / "adapter", is_trainable=True)
    stock = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert torch.allclose(model(input_ids=IDS).logits, stock(IDS).logits, atol=1e-5)
    optimizer = torch.optim.SGD(model.parameters(), SGD["lr"])
    for step in range(3):
        batch = [rows[n] for n in oracle.Order(24, 12, seed=0).indices(step)]
        model(**oracle.stock_batch("causal", batch, tokenizer, step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert tiny.update_error(adapter_of(out), expected, adapter_of(start)) < 1e-3
    merged = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert torch.allclose(merged(IDS).logits, model(input_ids=IDS).logits, atol=1e-3)
    losses = [snugfit.evaluate(place, rows, **CPU).loss for place in (out, out / "adapter")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "kind", "column"),
    [("mt5", "seq2seq", "target"), ("bert", "masked", "text"), ("roberta", "classify", "text")],
)
def test_other_tasks_train_them_too(tmp_path, force_settings, family, kind, column):
    force_settings(MemorySettings(64))
    with_new_tokens(base := tmp_path / "base", family, kind)
    rows = using_them(tiny.rows_for(kind, 12, longest=6), column)
    job = oracle.RECIPE | tiny.options_for(kind) | {"lora": 2, "max_steps": 1, "warmup": 0}
    out = snugfit.train(rows, model=base, out=tmp_path / "out", **job).out
    before, merged = (tiny.auto_class(kind).from_pretrained(folder) for folder in (base, out))
    table = before.get_input_embeddings().weight.detach()
    moved = (merged.get_input_embeddings().weight.detach() - table).abs()
    assert moved.any(1).nonzero().flatten().tolist() == [200, 201]
    # Adam's first step is as long as the rate, which follows the size of the table's numbers.
    assert float(moved.max()) == pytest.approx(job["lr"] * float(table.std()) / 0.02, rel=0.05)
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if kind == "seq2seq" else {})
    apart = peft.PeftModel.from_pretrained(before, out / "adapter")
    assert torch.allclose(merged(**inputs).logits, apart(**inputs).logits, atol=1e-4)
    if kind == "seq2seq":
        tiny.spec(out / "adapter").with_files().build(table.device, table.dtype, FastPaths())


def test_only_rows_that_were_never_trained_are_found():
    torch.manual_seed(0)
    table = 0.1 * torch.randn(608, 256) + 0.03 * torch.randn(256)
    table[601], table[602] = table[:600].mean(0), 0
    table[603], table[604] = table[607], 0.02 * torch.randn(256)
    added = AddedTokens((1, *range(600, 607)), (1, *range(600, 606)), 600, frozenset({605}))
    assert added.untrained([MemoryTensor(table)], 0.02) == (601, 602, 603, 604, 605)


def test_a_users_plain_tokens_count_as_new_and_a_templates_do_not():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>", "  ", "kettle", "unused"])
    tokenizer.chat_template = "{{ '<think>' }}"
    assert AddedTokens.of(tokenizer, [0, 2, 200, 201, 202]).untrained([], 0.02) == (202,)
