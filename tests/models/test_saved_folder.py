"""A run's folder holds what was trained, and all that came with the model. transformers judges."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import snugfit
from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch
from snugfit.engine.devices import Cpu
from snugfit.models.huggingface.rounding import would_lose_update
from snugfit.models.huggingface.tokenizer_files import tokenizer_files
from snugfit.models.network import FastPaths
from tests import oracle, tiny

IDS = torch.tensor([[0, 9, 13, 21, 40, 7, 2]])
SMALL_UPDATE = oracle.RECIPE | {"lr": 3e-5, "max_steps": 3, "warmup": 0, "weight_decay": 0}


def saved_base(folder, model):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def llama(**changes):
    return tiny.model("llama", tiny.auto_class("causal"), **changes)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"lora": 4}),
        (torch.float16, {"lora": 4}),
        (torch.bfloat16, {"freeze": "1"}),
    ],
    ids=str,
)
def test_a_small_update_to_a_half_precision_model_is_in_the_folder(
    tmp_path, monkeypatch, dtype, options
):
    base, out = saved_base(tmp_path / "base", llama().to(dtype)), tmp_path / "out"
    rows = tiny.rows_for("causal", 24)
    options = SMALL_UPDATE | tiny.options_for("causal") | options
    snugfit.train(rows, model=base, out=out, **options)
    found = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert found.dtype == torch.float32
    if "lora" in options:
        start = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        before = start(IDS).logits
        trained = peft.PeftModel.from_pretrained(start, out / "adapter")(IDS).logits
        assert (found(IDS).logits - trained).norm() < 0.02 * (trained - before).norm()

    # Products in half precision would round the update away again.
    in_fp32 = snugfit.evaluate(out, rows, device="cpu", precision="fp32").loss
    half = "bf16" if dtype == torch.bfloat16 else "fp16"
    monkeypatch.setattr(Cpu, "best_precision", lambda self: half)
    assert snugfit.evaluate(out, rows, device="cpu").loss == in_fp32


def test_other_models_predict_in_half_precision(tmp_path):
    moved = llama().bfloat16().float()
    for parameter in moved.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    for model in (llama(), llama().bfloat16(), llama().bfloat16().float(), moved):
        model.save_pretrained(tmp_path)
        assert not any(would_lose_update(tmp_path, d) for d in (torch.bfloat16, torch.float16))


def test_a_merge_in_half_precision_leaves_fp32_vectors_as_they_were(tmp_path):
    model = llama().bfloat16()
    norm = model.model.norm.weight.data = torch.rand(32)
    options = oracle.RECIPE | tiny.options_for("causal") | {"lora": 4, "lr": 0.05}
    base = saved_base(tmp_path / "base", model)
    out = snugfit.train(tiny.rows_for("causal"), model=base, out=tmp_path / "out", **options).out
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    assert torch.equal(tiny.weights(out)["model.norm.weight"], norm)


def test_a_merged_regression_model_is_in_fp32_however_large_its_update(tmp_path):
    base = saved_base(tmp_path / "base", llama().bfloat16())
    options = oracle.RECIPE | {"task": "regress", "lora": 4, "lr": 0.05}
    out = snugfit.train(tiny.rows_for("regress"), model=base, out=tmp_path / "out", **options).out
    assert tiny.auto_class("regress").from_pretrained(out).dtype == torch.float32


@pytest.mark.parametrize(
    ("family", "kind", "dtype"),
    [
        ("bert", "regress", torch.bfloat16),
        ("llama", "regress", torch.float16),
        ("deberta-v2", "regress", torch.bfloat16),
        ("roberta", "classify", torch.bfloat16),
    ],
    ids=str,
)
def test_a_heads_outputs_are_not_rounded_to_half_precision(model_folder, family, kind, dtype):
    spec = tiny.spec(model_folder(family, kind)).with_files()
    network = spec.build(torch.device("cpu"), dtype, FastPaths())
    with torch.no_grad(), network.running():
        outputs = network(Batch(network.dummy_rows(range(30, 5, -1))))
    assert network.weights.dtype == dtype
    assert (outputs.to(dtype).float() != outputs).float().mean() > 0.9


def test_a_model_with_towers_inside_its_text_model_is_refused_by_name(tmp_path):
    saved_base(tmp_path / "base", transformers.AutoConfig.for_model("phi4_multimodal"))
    with pytest.raises(snugfit.InputError, match=r"also reads images.*vision_config"):
        snugfit.train(tiny.records(), task="lm", model=tmp_path / "base", out=tmp_path / "out")


def with_more_weights(folder, *keys):
    saved_base(folder, llama())
    tensors = tiny.weights(folder) | {key: torch.ones(4) for key in keys}
    save_file(tensors, folder / "model.safetensors")
    return tiny.spec(folder, Recipe())


def test_a_weight_that_a_layer_would_ignore_is_refused_by_name(tmp_path):
    key = "model.layers.0.self_attn.q_proj.bias"
    with pytest.raises(snugfit.InputError, match=f"does not use: '{key}'"):
        with_more_weights(tmp_path, key).build(torch.device("cpu"), torch.float32, FastPaths())


def test_only_constants_poolers_and_pretraining_heads_are_dropped(tmp_path):
    keys = "model.layers.0.attn.masked_bias", "model.pooler.dense.bias", "cls.seq_relationship.bias"
    carried = {"model.visual.merger.weight", "model.layers.2.mlp.up_proj.weight", "dense.weight"}
    spec = with_more_weights(tmp_path / "base", *keys, *carried)
    network = spec.build(torch.device("cpu"), torch.float32, FastPaths())
    network.saver.save(tmp_path)
    assert tiny.weights(tmp_path).keys() == llama().state_dict().keys() | carried
    assert network.knows_task


def test_the_tokenizers_own_files_are_saved_where_they_agree_with_it(tmp_path):
    base, words = (
        tmp_path / "base",
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *tiny.WORDS[:99]],
    )
    tiny.model("bert").save_pretrained(base)
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(base)
    (base / "tokenizer.model").write_bytes(b"\x0a\x09pieces")
    (base / "vocab.txt").write_text("\n".join(words) + "\n")
    (base / "special_tokens_map.json").write_text('{"pad_token": "[PAD]"}')

    out = snugfit.train(tiny.records(), model=base, out=tmp_path / "out", **SMALL_UPDATE).out
    for name in ("tokenizer.model", "vocab.txt", "special_tokens_map.json"):
        assert (out / name).read_bytes() == (base / name).read_bytes()
    assert json.loads((out / "added_tokens.json").read_text()) == {"<new>": len(words)}
    saved = transformers.AutoTokenizer.from_pretrained(out)
    assert saved("w3<new> w7").input_ids == tokenizer("w3<new> w7").input_ids
    assert saved.chat_template == tokenizer.chat_template

    (base / "vocab.txt").write_text("\n".join(words[::-1]))
    tokenizer.pad_token = "[UNK]"
    files = tokenizer_files(tokenizer, str(base), cuts_start=False)
    assert files.keys().isdisjoint(["vocab.txt", "special_tokens_map.json"])
