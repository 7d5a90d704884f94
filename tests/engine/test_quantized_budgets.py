"""Quantised checkpoints inside a budget: their plans, their real peaks, and on a GPU."""

import pytest
import transformers
from safetensors.torch import load_file

import snugfit
from benchmarks.outside import SNUGFIT
from snugfit.engine.microbatch import MemorySettings
from snugfit.system.units import GIB
from tests import oracle, quantized, tiny
from tests.engine.test_from_outside import least_ram, run_within, write_rows
from tests.models.test_quantized import sizes_of, spec_of

pytestmark = pytest.mark.exhaustive


def test_gpt_oss_20b_has_its_published_size_from_its_config(tmp_path):
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32)
    config.update({"quantization_config": settings, "architectures": ["GptOssForCausalLM"]})
    config.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert sum(sizes_of(spec_of(tmp_path)).values()) / GIB == pytest.approx(12.8, abs=0.05)


@pytest.mark.parametrize(
    ("form", "family"),
    [("mxfp4", "gpt_oss"), ("fp8 blocks", "qwen3"), ("awq", "llama"), ("nf4", "llama")],
)
def test_training_stays_in_the_least_budget(tmp_path, form, family):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "initializer_range": 0.02}
    quantized.save(form, family, base := tmp_path / "base", **sizes)
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows_for("answers", 8))
    options = ["--task", "lm", "--lora", 4, "--batch-size", 4, "--valid-size", 2, "--max-steps", 2]
    options += ["--model", base, "--out", tmp_path / "out", "--device", "cpu"]
    command = [*SNUGFIT, "train", data, *options]
    run_within(least_ram(command), command)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "family"),
    [("mxfp4", "gpt_oss"), ("fp8 blocks", "qwen3"), ("nf4", "llama"), ("gptq", "llama")],
)
def test_a_gpu_ends_as_the_cpu_does(monkeypatch, force_settings, tmp_path, form, family):
    monkeypatch.setattr("snugfit.models.huggingface.pretrained.MIN_MATRIX_NUMEL", 1024)
    force_settings(MemorySettings(64, offloaded=8, on_disk=5))
    quantized.save(form, family, base := tmp_path / "base")
    options = oracle.RECIPE | {"model": base, "task": "lm", "lora": 4, "max_steps": 2}
    options |= {"optimizer": "sgd", "lr": 0.5, "no_merge": True}
    adapters = []
    for device in ("cpu", "cuda"):
        changes = {"device": device, "out": tmp_path / device}
        out = snugfit.train(tiny.rows_for("answers", 24), **options | changes).out
        adapters.append(load_file(out / "adapter_model.safetensors"))
    learnt = ({k: t for k, t in adapter.items() if "lora_B" in k} for adapter in adapters)
    assert tiny.relative_error(*learnt) < 2e-3
