"""Streaming weights from RAM and disk to a GPU: `pytest -m gpu`."""

import json

import pytest
import torch

import snugfit
from snugfit.engine.microbatch import MemorySettings
from snugfit.system.units import GIB, MIB
from tests import oracle, tiny
from tests.sampling import exhaustive

pytestmark = pytest.mark.gpu
ON_GPU = oracle.RECIPE | {"device": "cuda"}
ALL = 10**6
IN_RAM = MemorySettings(64, optimizer_state="ram", offloaded=ALL)
PARTLY_ON_DISK = MemorySettings(128, 0, "disk", offloaded=ALL, on_disk=7)
SGD = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "clip": 0.1, "weight_decay": 0.0}


@pytest.mark.parametrize(
    ("kind", "family", "settings", "changes", "tolerance"),
    [
        ("classify", "roberta", IN_RAM, {}, 2e-3),
        ("masked", "bert", PARTLY_ON_DISK, {"optimizer": "lamb"}, 2e-3),
        ("classify", "deberta-v2", PARTLY_ON_DISK, {}, 2e-3),
        ("causal", "gpt2", IN_RAM, SGD | {"precision": "fp16"}, 0.005),
        ("answers", "llama", PARTLY_ON_DISK, SGD | {"precision": "bf16"}, 0.02),
    ],
    ids=str,
)
def test_the_update_is_the_plain_loops(
    small_tiles, model_folder, force_settings, tmp_path, kind, family, settings, changes, tolerance
):
    force_settings(settings)
    rows, changes = tiny.rows_for(kind, 40), changes | {"max_steps": 4}
    folder = model_folder(family, kind, initializer_range=0.05 if "precision" in changes else 0.2)
    options = ON_GPU | tiny.options_for(kind) | changes
    out = snugfit.train(rows, model=folder, out=tmp_path / "out", **options).out
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", kind, **changes)
    assert tiny.update_error(tiny.weights(out), expected, tiny.weights(folder)) < tolerance


@pytest.mark.parametrize("quantize", [None, *exhaustive(["nf4"])])
def test_lora_over_a_streamed_base_ends_as_on_the_cpu(
    small_tiles, model_folder, force_settings, tmp_path, quantize
):
    rows, folder = tiny.rows_for("answers", 24), model_folder("llama", "causal")
    force_settings(PARTLY_ON_DISK)
    for device in ("cpu", "cuda"):
        options = ON_GPU | SGD | {"device": device, "lora": 4, "max_steps": 3, "task": "lm"}
        snugfit.train(rows, model=folder, out=tmp_path / device, quantize=quantize, **options)
    found, expected = (tiny.weights(tmp_path / device) for device in ("cuda", "cpu"))
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 2e-3


def test_a_model_several_times_the_gpus_size_trains_without_waiting_for_each_layer(
    simulator, waits, model_folder, monkeypatch, tmp_path
):
    monkeypatch.setattr("snugfit.engine.devices.Cuda.tile_numel", 2**19)
    monkeypatch.setattr("snugfit.engine.devices.Cuda.slice_numel", 2**19)
    monkeypatch.setattr("snugfit.engine.budget._SYSTEM_MARGIN", 0)
    simulator.memory.context, simulator.memory.capacity = 0, 128 * MIB
    sizes = {"hidden_size": 256, "intermediate_size": 4096, "num_hidden_layers": 14}
    folder = model_folder("llama", "causal", initializer_range=0.02, **sizes)
    options = ON_GPU | {"batch_size": 2, "max_steps": 2, "warmup": 0, "task": "lm"}
    run = snugfit.train(
        tiny.rows_for("answers", 4, longest=4), model=folder, out=tmp_path, **options
    )
    plan = json.loads((tmp_path / "run.json").read_text())["plan"]
    # With its gradients and optimizer state, the model takes 700 MiB.
    assert run.finished and plan["offloaded"]["ram"] > 2 * simulator.memory.capacity
    # For the loss and the gradient's norm together.
    assert waits[-1] == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_an_8b_llama_is_planned_from_its_config_in_3_gib(simulator, tmp_path, quantize):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    config = tiny.config("llama", architectures=["LlamaForCausalLM"], **sizes)
    config.dtype = torch.bfloat16
    config.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    simulator.memory.capacity = 3 * GIB
    job = {"model": tmp_path, "task": "lm", "lora": 8, "quantize": quantize, "max_length": 12}
    forecast = snugfit.plan(tiny.rows_for("causal"), device="cuda", vram="100MiB", **job)
    assert forecast.min_vram_bytes <= 3 * GIB
