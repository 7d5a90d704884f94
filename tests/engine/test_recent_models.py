"""Recent families fit their plans: forecasts for published sizes, and peaks of small models."""

import json

import pytest
import transformers

import snugfit
from benchmarks.outside import SNUGFIT
from snugfit.system.units import GIB, MIB
from tests import families, tiny
from tests.engine.test_from_outside import least_ram, run_within, write_rows
from tests.engine.test_long_rows import chat_of
from tests.sampling import exhaustive

GEMMA3_4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
GEMMA3_4B |= {"sliding_window": 1024, "vocab_size": 262208, "max_position_embeddings": 2**17}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
SIGLIP |= {"num_attention_heads": 16, "image_size": 896, "patch_size": 14}
PUBLISHED = {
    "gpt_oss": ("GptOssForCausalLM", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True},
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": GEMMA3_4B, "vision_config": SIGLIP},
    ),
}
"""How gpt-oss-20B, Qwen3-30B-A3B and Gemma 3 4B differ from the defaults of their classes."""


def save_long_tokenizer(folder):
    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length = 2**17
    tokenizer.save_pretrained(folder)


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "tokens", "gib"),
    [("gpt_oss", 2**13, 4), ("qwen3_moe", 2**13, 4), ("gemma3", 2**15, 3)],
)
def test_lora_on_a_published_model_is_planned_in_a_small_gpu(
    simulator, tmp_path, family, tokens, gib
):
    simulator.memory.context, simulator.memory.capacity = 600 * MIB, 16 * GIB
    name, sizes = PUBLISHED[family]
    settings = sizes | {"architectures": [name], "dtype": "bfloat16"}
    transformers.AutoConfig.for_model(family, **settings).save_pretrained(tmp_path)
    save_long_tokenizer(tmp_path)
    job = {"model": tmp_path, "task": "lm", "lora": 16, "valid_size": 0}
    forecast = snugfit.plan([chat_of(tokens)] * 8, device="cuda", vram="100MiB", **job)
    assert forecast.min_vram_bytes <= gib * GIB


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("family", "tokens", "sizes"),
    [
        ("gemma3_text", 32_000, {}),
        ("gpt_oss", 8_000, {"hidden_size": 256, "intermediate_size": 512}),
        ("qwen3_5", 2_000, {"linear_key_head_dim": 64, "linear_value_head_dim": 64}),
        ("falcon_h1", 2_000, {"mamba_chunk_size": 256, "mamba_d_state": 64}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_long_and_short_rows_stay_in_the_least_budget(tmp_path, family, tokens, sizes, precision):
    folder = families.save(family, tmp_path / "base", max_position_embeddings=2**17, **sizes)
    if family == "qwen3_5":
        # Its tokenizer has a token for each character, and no limit.
        tokens //= 4
    else:
        save_long_tokenizer(folder)
    data = write_rows(tmp_path / "rows.jsonl", [chat_of(tokens), *[chat_of(6)] * 60])
    job = [data, "--model", folder, "--task", "lm", "--max-steps", 1, "--valid-size", 0]
    job += ["--batch-size", 61, "--device", "cpu", "--precision", precision]
    command = [*SNUGFIT, "train", *job, "--out", tmp_path / "out"]
    run_within(least_ram(command), command)
    assert not json.loads((tmp_path / "out" / "run.json").read_text())["recoveries"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "has_graphs"),
    [
        ("gemma3", True),
        *exhaustive(
            *[(name, True) for name in ("gemma2", "gemma4", "gemma3n_text", "phi3", "qwen3_vl")],
            *[(name, False) for name in ("gpt_oss", "deepseek_v3", "qwen3_5", "falcon_h1")],
        ),
    ],
)
def test_a_gpu_makes_the_update_of_a_cpu(tmp_path, caplog, family, has_graphs):
    base, rows = families.save(family, tmp_path / "base"), tiny.rows_for("causal", 6, longest=20)
    job = {"model": base, "task": "lm", "long": "start", "max_steps": 4, "valid_size": 0}
    job |= {"optimizer": "sgd", "precision": "fp32"}
    for device in ("cpu", "cuda"):
        snugfit.train(rows, out=tmp_path / device, device=device, **job)
    plan = json.loads((tmp_path / "cuda" / "run.json").read_text())["plan"]
    assert bool(plan["graph_tokens"]) == has_graphs and "eager" not in caplog.text
    weights = (tiny.weights(tmp_path / name) for name in ("cuda", "cpu", "base"))
    assert tiny.update_error(*weights) < 1e-3
