"""Quantised checkpoints as frozen bases. The oracle is transformers' own dequantised model."""

import copy
import json

import peft
import pytest
import torch
from safetensors.torch import load_file

import snugfit
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.weight import weight_of
from snugfit.models.head import CAUSAL_LM
from snugfit.models.huggingface.quantized.stored import QuantizedWeight
from snugfit.models.network import FastPaths
from snugfit.models.registry import open_model
from tests import families, oracle, quantized, tiny
from tests.sampling import exhaustive

CPU = {"device": "cpu", "precision": "fp32"}
IDS = torch.tensor([[0, 9, 13, 21, 2]])
STREAMED = MemorySettings(64, checkpoint_from=0, offloaded=10**6, on_disk=10**6)


@pytest.fixture(autouse=True)
def small_tiles_and_strips(monkeypatch):
    monkeypatch.setattr("snugfit.models.huggingface.quantized.stored._STRIP_NUMEL", 1)
    monkeypatch.setattr("snugfit.models.huggingface.pretrained.MIN_MATRIX_NUMEL", 1024)
    for device in ("Device", "Cpu"):
        monkeypatch.setattr(f"snugfit.engine.devices.{device}.tile_numel", 128 * 128)


def spec_of(folder):
    base = open_model(str(folder))
    return base.spec(CAUSAL_LM, base.tokenizer(CAUSAL_LM, base.default_recipe(CAUSAL_LM), 16), None)


def sizes_of(spec):
    weights = spec.build_without_weights(torch.device("cpu"), torch.float32, FastPaths()).weights
    return {matrix.name: matrix.nbytes for matrix in weights.offloadable()}


def load(spec, place):
    placed = spec.with_places(dict.fromkeys(sizes_of(spec), place), half_copies=False)
    return placed.build(torch.device("cpu"), torch.float32, FastPaths()).module


def values_of(parameter):
    parts = [part.flatten().clone() for part in weight_of(parameter).parts(2**20)]
    return torch.cat(parts).view(parameter.shape)


@pytest.mark.parametrize("place", ["disk", pytest.param("device", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("form", "family", "bits"),
    [
        ("fp8 blocks", "qwen3_moe", 8.5),
        ("mxfp4", "gpt_oss", 4.25),
        ("nf4", "llama", 4.5),
        ("awq", "llama", 4.625),
        *exhaustive(
            ("fp8 blocks", "qwen3", 8.5),
            ("fp8 blocks", "mixtral", 8.5),
            ("fp8 short blocks", "llama", 8.5),
            ("fp8 tensors", "mistral3", 8.5),
            ("fp8 tensors", "qwen3_moe", 8.5),
            ("fp8 rows", "llama", 8.5),
            ("fp4", "llama", 4.5),
            ("nf4 head", "llama", 4.5),
            ("int4", "llama", 4.5),
            ("int4 zeros", "qwen3_moe", 4.625),
            ("awq", "qwen3_moe", 4.625),
            ("gptq", "qwen3_moe", 4.5),
            ("gptq 8", "llama", 8.5),
        ),
    ],
)
def test_weights_stay_compact_and_have_the_librarys_values(tmp_path, form, family, bits, place):
    stock = quantized.save(form, family, tmp_path, head_dim=32)
    model = load(spec := spec_of(tmp_path).with_files(), place)
    for name, parameter in model.named_parameters():
        assert torch.equal(values_of(parameter), stock.get_parameter(name)), name
    sizes = sizes_of(spec)
    compact = {n: p for n, p in model.named_parameters() if type(weight_of(p)) is QuantizedWeight}
    assert sum(p.numel() for p in compact.values()) > 0.4 * stock.num_parameters()
    assert all(8 * sizes[name] <= bits * p.numel() for name, p in compact.items())
    # A plan from the config alone counts the same. It cannot know of a quantised head.
    assert form == "nf4 head" or sizes_of(spec_of(tmp_path)) == sizes


@pytest.mark.exhaustive
@pytest.mark.parametrize("block", [32, 128, 1024])
def test_bitsandbytes_blocks_may_have_any_size(tmp_path, block):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    stock = quantized.save("nf4", "llama", tmp_path, hidden_size=96, intermediate_size=2048)
    tensors, key = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    weight = torch.randn(stock.get_parameter(key).shape).half()
    packed, state = quantize_4bit(
        weight, blocksize=block, compress_statistics=True, quant_type="nf4"
    )
    tensors |= {key: packed} | {f"{key}.{k}": v for k, v in state.as_dict(packed=True).items()}
    quantized.change(tmp_path, tensors)
    found = values_of(load(spec_of(tmp_path).with_files(), "disk").get_parameter(key))
    assert torch.equal(found, dequantize_4bit(packed, state).float())


@pytest.mark.exhaustive
@pytest.mark.checks_folder
@pytest.mark.parametrize(
    ("form", "family", "settings"),
    [
        ("mxfp4", "gpt_oss", STREAMED),
        ("mxfp4", "gpt_oss", MemorySettings(64)),
        ("fp8 blocks", "qwen3_moe", STREAMED),
        ("fp8 blocks", "qwen3", MemorySettings(64)),
        ("fp8 tensors", "mistral3", STREAMED),
        ("fp4", "llama", STREAMED),
        ("nf4 head", "llama", STREAMED),
        ("awq", "llama", STREAMED),
        ("gptq", "qwen3_moe", STREAMED),
    ],
)
def test_lora_trains_as_in_peft_and_merges_into_a_plain_model(
    force_settings, tmp_path, form, family, settings
):
    force_settings(settings)
    stock = quantized.save(form, family, base := tmp_path / "base", num_hidden_layers=2)
    rows = tiny.rows_for("causal", 40)
    options = oracle.RECIPE | tiny.options_for("causal") | {"model": base, "out": tmp_path / "out"}
    options |= {"lora": 4, "optimizer": "sgd", "lr": 0.2, "clip": 0, "weight_decay": 0}
    options |= {"max_steps": 2, "warmup": 0, "schedule": "constant"}
    with pytest.raises(snugfit.InputError, match="Add --lora"):
        snugfit.train(rows, **options | {"lora": None})
    # With a rate of zero, this saves the adapter that training starts from.
    start = snugfit.train(
        rows, **options | {"out": tmp_path / "start", "lr": 1e-30, "no_merge": True}
    ).out
    assert not snugfit.train(rows, time_limit=0, **options).finished
    out = snugfit.train(rows, **options).out

    model = peft.PeftModel.from_pretrained(
        copy.deepcopy(stock), start / "adapter", is_trainable=True
    )
    optimizer = torch.optim.SGD(model.train().parameters(), 0.2)
    for step in range(2):
        batch = [rows[n] for n in oracle.Order(40, 12, seed=0).indices(step)]
        model(**oracle.stock_batch("causal", batch, tiny.tokenizer(), step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    found, first = (load_file(f / "adapter/adapter_model.safetensors") for f in (out, start))
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert tiny.update_error(found, expected, first) < 1e-3

    assert "quantization_config" not in (out / "config.json").read_text()
    plain = families.save(family, tmp_path / "plain", **quantized.SIZES)
    assert tiny.weights(out).keys() == tiny.weights(plain).keys()
    merged = families.load(family, out)
    assert torch.allclose(merged(IDS).logits, model.eval()(input_ids=IDS).logits, atol=1e-3)
    losses = [snugfit.evaluate(place, rows, **CPU).loss for place in (out, out / "adapter")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def compressed(**changes):
    settings = copy.deepcopy(quantized.FORMATS["int4"][0])
    settings["config_groups"]["group_0"]["weights"] |= changes.pop("weights", {})
    return settings | changes


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "hqq"}, "quantised with hqq"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit = True"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype = fp4"),
        ({"quant_method": "fp8", "rotation": "hadamard"}, "rotation = hadamard"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "version = gemv"),
        ({"quant_method": "gptq", "bits": 3}, "bits = 3"),
        ({"quant_method": "gptq", "bits": 4, "desc_act": True}, "desc_act = True"),
        ({"quant_method": "gptq", "bits": 4, "sym": False}, "sym = False"),
        (compressed(format="nvfp4-pack-quantized"), "format = nvfp4"),
        (compressed(transform_config={"config_groups": {}}), "transform_config"),
        (compressed(weights={"actorder": "group"}), "actorder = group"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_known_is_refused_from_the_config(tmp_path, settings, cause):
    tiny.config("llama", quantization_config=settings).save_pretrained(tmp_path)
    with pytest.raises(snugfit.InputError, match=cause):
        snugfit.load(tmp_path)


def test_files_that_their_config_does_not_describe_are_refused(tmp_path):
    quantized.save("fp8 blocks", "llama", tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    tensors, key = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    for changed, config, cause in [
        (tensors, None, "its config does not describe"),
        (tensors, settings | {"weight_block_size": [64, 64]}, "does not fit a weight"),
        (tensors | {key: tensors[key].bfloat16()}, settings, "weight_scale_inv is quantised"),
        (
            tensors | {f"{key}_zero_point": torch.ones(1)},
            settings,
            "weight_zero_point is quantised",
        ),
        ({k: t for k, t in tensors.items() if k != f"{key}_scale_inv"}, settings, "It has no"),
    ]:
        quantized.change(tmp_path, changed, quantization_config=config)
        with pytest.raises(snugfit.InputError, match=cause):
            spec_of(tmp_path).with_files()


def test_a_quantised_base_is_not_quantised_again(tmp_path):
    settings = quantized.FORMATS["fp8 blocks"][0]
    tiny.config("llama", quantization_config=settings).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(snugfit.InputError, match="Leave --quantize out"):
        snugfit.plan(tiny.rows_for("causal"), model=tmp_path, task="lm", lora=4, quantize="nf4")


@pytest.mark.exhaustive
def test_coefficients_that_the_stock_code_clamps_are_not_quantised(tmp_path):
    base = families.save("gemma3n_text", tmp_path / "base")
    options = oracle.RECIPE | tiny.options_for("causal") | {"lora": 4, "quantize": "nf4"}
    rows, options["max_steps"] = tiny.rows_for("causal", 8, longest=12), 2
    after = tiny.weights(snugfit.train(rows, model=base, out=tmp_path / "out", **options).out)
    coefficients = {key: t for key, t in tiny.weights(base).items() if "_coefs." in key}
    assert coefficients and all(torch.equal(after[key], t) for key, t in coefficients.items())
