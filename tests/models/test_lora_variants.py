"""LoRA on experts, hybrids, embeddings and the LM head, and DoRA and rsLoRA. peft is the oracle."""

import functools
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import snugfit
from snugfit.engine.microbatch import MemorySettings
from tests import families, oracle, tiny
from tests.sampling import exhaustive

IDS = torch.tensor([[0, 9, 13, 21, 40, 77, 2]])
ROWS = tiny.rows_for("causal", 40)
CPU = {"device": "cpu", "precision": "fp32"}
SGD = {"optimizer": "sgd", "lr": 0.5, "clip": 0, "weight_decay": 0, "schedule": "constant"}
SETTINGS = {
    "resident": MemorySettings(2048),
    "streamed": MemorySettings(64, checkpoint_from=0, offloaded=10**6),
    "by blocks": MemorySettings(16, offloaded=10**6, block_major=True),
    "one block at a time": MemorySettings(
        16, offloaded=10**6, block_major=True, prefetches_block=False
    ),
}


@pytest.fixture
def train(tmp_path, small_tiles, monkeypatch):
    monkeypatch.setattr("snugfit.models.huggingface.lora_tensors._PART_NUMEL", 300)

    def run(folder, out="out", **changes):
        options = oracle.RECIPE | tiny.options_for("causal") | SGD | {"lora": 4, "max_steps": 3}
        options |= {"warmup": 0} | changes
        return snugfit.train(ROWS, model=folder, out=tmp_path / out, **options).out

    return run


def adapter_of(folder):
    return load_file(folder / "adapter/adapter_model.safetensors")


def trained_by_peft(model, start, base):
    model = peft.PeftModel.from_pretrained(model, start / "adapter", is_trainable=True).train()
    optimizer = torch.optim.SGD(model.parameters(), SGD["lr"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    for step in range(3):
        rows = [ROWS[n] for n in oracle.Order(40, 12, seed=0).indices(step)]
        batch = oracle.stock_batch("causal", rows, tokenizer, step)
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    # bitsandbytes has other kernels for eval mode, which peft's DoRA misreads.
    return model.train(getattr(model, "is_quantized", False))


def check_against_peft(train, base, load, **options):
    """Three updates, the merged model and the adapter's own folder. Returns the adapter."""
    # The first step of a warm-up has a rate of 0.
    start, out = train(base, "start", max_steps=1, warmup=1, **options), train(base, **options)
    model = trained_by_peft(load(base), start, base)
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    found, before = adapter_of(out), adapter_of(start)
    assert found.keys() == expected.keys()
    for kind in {key.rpartition("lora_")[2] + str("experts" in key) for key in found}:
        keys = [key for key in found if key.rpartition("lora_")[2] + str("experts" in key) == kind]
        parts = ({key: each[key] for key in keys} for each in (found, expected, before))
        assert tiny.update_error(*parts) < 1e-2, kind
    peft.set_peft_model_state_dict(model, found)
    assert torch.allclose(load(out)(IDS).logits, model(input_ids=IDS).logits, atol=1e-4)
    losses = [snugfit.evaluate(place, ROWS[:6], **CPU).loss for place in (out, out / "adapter")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    return found


def from_pretrained(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", "by blocks"),
        *exhaustive(
            ("qwen3_moe", "by blocks"),
            ("gpt_oss", "streamed"),
            *((name, "resident") for name in ("gpt_oss", "mixtral", "falcon_h1", "lfm2")),
            *((name, "streamed") for name in ("deepseek_v3", "nemotron_h", "granitemoehybrid")),
            *((name, "streamed") for name in ("qwen3_next", "gemma4_text", "gemma3n_text")),
        ),
    ],
)
def test_experts_and_hybrids_get_pefts_update(train, force_settings, tmp_path, family, settings):
    force_settings(SETTINGS[settings])
    base = families.save(family, tmp_path / "base")
    found = check_against_peft(train, base, lambda folder: families.load(family, folder))
    has_experts = any("experts" in name for name, _ in families.model(family).named_modules())
    assert any(".experts.base_layer.lora_B" in key for key in found) == has_experts
    assert not any("mamba.out_proj" in key or "_coefs" in key for key in found)


@pytest.mark.exhaustive
def test_llama_4s_experts_get_pefts_update(train, force_settings, tmp_path):
    force_settings(SETTINGS["streamed"])
    torch.manual_seed(0)
    model = transformers.Llama4ForCausalLM(families.config("llama4").text_config)
    model.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    found = check_against_peft(train, tmp_path / "base", from_pretrained)
    assert any(".experts.lora_A" in key for key in found)


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama", "by blocks", {"dora": True, "rslora": True, "lora_alpha": 2}),
        *exhaustive(
            ("llama", "resident", {"rslora": True, "lora_alpha": 2}),
            ("llama", "resident", {"dora": True}),
            ("gpt2", "streamed", {"dora": True}),
            ("gpt2", "by blocks", {"dora": True}),
        ),
    ],
)
def test_dora_and_rslora_get_pefts_update(
    train, model_folder, force_settings, family, settings, options
):
    force_settings(SETTINGS[settings])
    base = model_folder(family, "causal")
    found = check_against_peft(train, base, without_dropout, **options)
    assert any("magnitude" in key for key in found) == ("dora" in options)


def without_dropout(folder):
    model = from_pretrained(folder)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("modules", "settings"),
    [
        ("embed_tokens,lm_head,v_proj", "by blocks"),
        ("embed_tokens,lm_head", "resident"),
        ("lm_head", "streamed"),
    ],
)
def test_embeddings_and_the_head_get_pefts_update(
    train, model_folder, force_settings, modules, settings
):
    force_settings(SETTINGS[settings])
    base = model_folder("llama", "causal", tie_word_embeddings=False)
    found = check_against_peft(train, base, from_pretrained, lora_modules=modules)
    assert any("lora_embedding_A" in key for key in found) == ("embed" in modules)


@pytest.mark.exhaustive
def test_doras_dropout_is_pefts(train, model_folder, monkeypatch):
    def every_other_unit(values, rate=0.5, training=True, inplace=False):
        kept = torch.arange(values.shape[-1]) % 2
        return values * kept / (1 - rate) if training and rate == 0.5 else values

    monkeypatch.setattr("snugfit.models.lora_linear.dropout", every_other_unit)
    monkeypatch.setattr("torch.nn.functional.dropout", every_other_unit)
    base = model_folder("gpt2", "causal")
    check_against_peft(train, base, without_dropout, dora=True, lora_dropout=0.5)


@pytest.mark.exhaustive
def test_dora_over_nf4_gets_pefts_update(train, model_folder, force_settings):
    force_settings(SETTINGS["streamed"])
    base = model_folder("llama", "causal", hidden_size=64, intermediate_size=128)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")

    def load(folder):
        how = {"quantization_config": nf4, "device_map": "cpu"} if folder == base else {}
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **how)

    check_against_peft(train, base, load, dora=True, quantize="nf4")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "kind", "modules"),
    [
        ("llama", "causal", "embed_tokens"),
        ("gemma3_text", "causal", "lm_head,all-linear"),
        ("gpt2", "causal", "wte,c_attn"),
        ("bert", "masked", "word_embeddings"),
        ("t5", "seq2seq", "lm_head"),
        ("bart", "seq2seq", "shared"),
    ],
)
def test_tied_layers_share_an_adapter(model_folder, tmp_path, family, kind, modules):
    base, auto = tmp_path / "base", tiny.auto_class(kind)
    if family in families.ALL:
        families.save(family, base, tie_word_embeddings=True)
    else:
        base = model_folder(family, kind)
    options = oracle.RECIPE | tiny.options_for(kind) | {"lora": 4, "lora_modules": modules}
    out = snugfit.train(tiny.rows_for(kind, 40), model=base, out=tmp_path / "out", **options).out
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if kind == "seq2seq" else {})
    merged, before = auto.from_pretrained(out), auto.from_pretrained(base)
    assert merged.get_input_embeddings().weight is merged.get_output_embeddings().weight
    expected = merged(**inputs).logits
    assert not torch.allclose(before(**inputs).logits, expected, atol=1e-2)
    apart = peft.PeftModel.from_pretrained(before, out / "adapter")
    assert torch.allclose(apart(**inputs).logits, expected, atol=1e-4)
    rows = tiny.rows_for(kind, 4)
    losses = [snugfit.evaluate(place, rows, **CPU).loss for place in (out, out / "adapter")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.exhaustive
def test_a_capped_heads_adapter_gets_pefts_update(train, force_settings, tmp_path):
    base = families.save("gemma2", tmp_path / "base", tie_word_embeddings=False)
    for settings in ("resident", "by blocks"):
        force_settings(SETTINGS[settings])
        load = functools.partial(families.load, "gemma2")
        check_against_peft(train, base, load, lora_modules="lm_head,embed_tokens", overwrite=True)


@pytest.mark.exhaustive
def test_a_tied_adapter_gets_pefts_update(train, model_folder, force_settings):
    force_settings(SETTINGS["by blocks"])
    base = model_folder("llama", "causal", tie_word_embeddings=True)
    start = train(base, "start", max_steps=1, warmup=1, lora_modules="lm_head")
    model = peft.PeftModel.from_pretrained(from_pretrained(base), start / "adapter")
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows = [ROWS[n] for n in oracle.Order(40, 12, seed=0).indices(0)]
    model.requires_grad_()(
        **oracle.stock_batch("causal", rows, tiny.tokenizer(), 0)
    ).loss.backward()
    gradient = table.lora_embedding_A.default.grad.T + head.lora_B.default.weight.grad
    found = adapter_of(train(base, max_steps=1, lora_modules="lm_head"))
    found = found["base_model.model.lm_head.lora_B.weight"]
    assert (found + SGD["lr"] * gradient).norm() < 1e-4 * found.norm()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"lora_dropout": 0.2}),
        ("qwen3_moe", {"precision": "bf16"}),
        ("llama", {"dora": True, "precision": "bf16"}),
        ("llama", {"lora_modules": "embed_tokens,lm_head", "precision": "bf16"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("settings", ["resident", "streamed"])
def test_a_run_resumes_exactly_and_its_adapter_trains_on(
    train, force_settings, tmp_path, family, options, settings
):
    force_settings(SETTINGS[settings])
    base = families.save(family, tmp_path / "base", torch.bfloat16)
    options = options | {"optimizer": "adamw", "lr": 1e-3}
    whole = adapter_of(train(base, "whole", **options))
    train(base, time_limit=0, **options)
    out = train(base, **options)
    assert tiny.same_bits(adapter_of(out), whole)
    peft.PeftModel.from_pretrained(families.load(family, base), out / "adapter")
    again = train(out / "adapter", "again", lora=None, max_steps=1, warmup=1)
    assert tiny.same_bits(adapter_of(again), whole)


def written_by_peft(family, folder, **settings):
    model = families.load(family, families.save(family, folder / "base"))
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return model


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        # peft takes these names for the experts too, and doubles the rank of the joined weight.
        ("glm4_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "rank_pattern": {"lm_head": 3}}),
    ],
    ids=str,
)
def test_an_adapter_that_peft_wrote_generates(tmp_path, small_tiles, family, settings):
    model = written_by_peft(family, tmp_path, **settings)
    batch = oracle.stock_batch("causal", ROWS[:6], tiny.tokenizer(), 0)
    found = snugfit.evaluate(tmp_path / "adapter", ROWS[:6], long="start", **CPU).loss
    assert found == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    ids = torch.tensor([tiny.tokenizer()("w5 w9").input_ids[:-1]])
    expected = model.generate(input_ids=ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]
    (answer,) = snugfit.load(tmp_path / "adapter", max_new_tokens=4, **CPU).predict(["w5 w9"])
    assert answer.completion.split() == tiny.tokenizer().decode(expected, True).split()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "settings", "changes", "cause"),
    [
        ("gemma2", {"target_modules": ["lm_head"]}, {}, "the layer that it is tied to"),
        ("gemma2", {"target_modules": ["embed_tokens", "lm_head"]}, {}, "that it is tied to"),
        ("llama", {"target_modules": ["lm_head"], "use_dora": True}, {}, "has DoRA on lm_head"),
        ("mixtral", {"target_modules": ["gate"]}, {}, r"does not fit.*mlp\.gate\.lora_A"),
        ("mixtral", {"target_modules": ["w2"]}, {"peft_version": "0.19.1"}, "before 0.20"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(tmp_path, family, settings, changes, cause):
    written_by_peft(family, tmp_path, **settings)
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(snugfit.InputError, match=f"{cause}.*merge_and_unload"):
        snugfit.evaluate(tmp_path / "adapter", ROWS[:2], **CPU)


@pytest.mark.exhaustive
def test_names_choose_among_experts_and_dense_layers(train, tmp_path):
    base = families.save("glm4_moe", tmp_path / "base")

    def adapted(modules, **options):
        out = train(base, lora_modules=modules, max_steps=1, overwrite=True, **options)
        model = peft.PeftModel.from_pretrained(families.load("glm4_moe", base), out / "adapter")
        found = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        assert tiny.same_bits(found, adapter_of(out))
        return {key.partition("mlp.")[2].partition(".lora_")[0] for key in found}

    experts = {"experts", "experts.base_layer"}
    dense = {f"{at}{n}_proj" for at in ("", "shared_experts.") for n in ("gate", "up", "down")}
    assert adapted("experts") == experts
    assert adapted("gate_proj,up_proj,down_proj") == dense | experts
    assert adapted("all-linear", dora=True) == dense | {""}
    assert adapted("up_proj") == {"up_proj", "shared_experts.up_proj"}
    with pytest.raises(snugfit.InputError, match=r"routed experts.*--lora-modules all-linear"):
        adapted(None, dora=True)
    with pytest.raises(snugfit.InputError, match=r"--dora cannot adapt the embeddings"):
        adapted("lm_head", dora=True)


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(("family", "dora"), [("gpt_oss", False), ("llama", True)])
def test_a_gpu_ends_as_the_cpu_does(train, force_settings, tmp_path, settings, family, dora):
    force_settings(SETTINGS[settings])
    base = families.save(family, tmp_path / "base", torch.bfloat16)
    on_cpu, on_gpu = (train(base, name, device=name, dora=dora) for name in ("cpu", "cuda"))
    assert tiny.relative_error(adapter_of(on_gpu), adapter_of(on_cpu)) < 1e-3
    assert tiny.relative_error(tiny.weights(on_gpu), tiny.weights(on_cpu)) < 1e-2
    train(base, "half", device="cuda", dora=dora, precision="auto")
    assert tiny.relative_error(adapter_of(tmp_path / "half"), adapter_of(on_cpu)) < 0.1
