"""Planning and holding a GPU's memory: `pytest -m gpu`."""

import gc

import pytest
import torch
import transformers

import snugfit
from snugfit.engine.devices import find_device
from snugfit.engine.microbatch import MemorySettings
from snugfit.errors import InputError
from snugfit.models.huggingface.packed import varlen
from snugfit.models.network import FastPaths
from snugfit.system.units import MIB
from tests import oracle, tiny

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    gc.collect()
    torch.cuda.empty_cache()
    return find_device("cuda").torch


def refusal(rows, **options):
    return snugfit.plan(rows, device="cuda", vram="100MiB", **options)


def test_no_kernels_are_fetched_from_the_hub(model_folder, gpu):
    network = tiny.spec(model_folder("llama")).build(gpu, torch.float32, FastPaths())
    assert not network.module.train().use_kernels


@pytest.mark.parametrize(
    ("capability", "build"), [((6, 1), "whl/cu126"), ((7, 0), "whl/cu126"), ((3, 7), "so old")]
)
def test_a_gpu_that_torch_has_no_kernels_for_is_explained(
    simulator, model_folder, caplog, capability, build
):
    simulator.capability = capability
    with pytest.raises(InputError, match=f"no kernels.*{build}"):
        snugfit.load(model_folder(), device="cuda")
    assert snugfit.plan(tiny.records(), model=model_folder(), ram="100MiB").device == "cpu"
    assert "The CPU is used" in caplog.text and build in caplog.text


@pytest.mark.parametrize(
    ("capability", "built"), [((8, 9), ["sm_86"]), ((12, 1), ["compute_90"]), ((9, 4), ["gfx942"])]
)
def test_a_gpu_that_runs_an_earlier_ones_code_is_used(simulator, capability, built):
    simulator.capability, simulator.arch_list = capability, built
    assert find_device(None).separate_memory


def test_ram_is_not_charged_for_copies_that_are_on_the_gpu(tmp_path):
    config = tiny.config("llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=12)
    config.dtype = torch.bfloat16
    config.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    job = {"model": tmp_path, "freeze": "all", "max_length": 12}
    # The first plan loads libraries, which the later ones find in the process.
    _, half, full = (
        refusal(tiny.records(), precision=precision, **job)
        for precision in ("fp16", "fp16", "fp32")
    )
    assert half.min_ram_bytes == pytest.approx(full.min_ram_bytes, abs=64 * MIB)


def test_weights_waste_none_of_the_allocators_segments(model_folder, gpu):
    # Only two matrices of 6.75 MiB fit in a segment of 20 MiB.
    sizes = {"hidden_size": 256, "intermediate_size": 6912, "num_hidden_layers": 6}
    spec = tiny.spec(model_folder("llama", **sizes))
    before = torch.cuda.memory_reserved()
    network = spec.build(gpu, torch.float32, FastPaths(False, False))
    assert torch.cuda.memory_reserved() - before < network.weights.nbytes() + 8 * MIB


def test_a_processes_first_plan_is_like_its_second(model_folder):
    varlen.find_kernel.cache_clear()
    job = {"model": model_folder("llama", "causal", hidden_size=256), "task": "lm"}
    first, second = (refusal(tiny.rows_for("causal", 400), **job) for _ in range(2))
    assert first.memory["activations"] == second.memory["activations"]


def test_the_awd_lstms_forecast_covers_long_rows_and_no_step_is_redone(gpu, tmp_path):
    rows = [row | {"text": " ".join([row["text"]] * 700)[:2800]} for row in tiny.records(4)]
    job = {"model": "awd-lstm", "hidden_size": 512, "layers": 2, "unfreeze_every": 0}
    job |= {"batch_size": 2, "max_steps": 1, "valid_size": 0, "max_length": 700}
    least = refusal(rows, **job)
    # A chunk of 70 tokens keeps about 20 numbers for each unit and token.
    assert least.memory["activations"] < 16 * MIB
    run = snugfit.train(
        rows, out=tmp_path, device="cuda", vram=least.min_vram_bytes + 32 * MIB, **job
    )
    assert run.finished and not run.recoveries


def test_a_failure_to_pin_the_optimizer_state_leaves_no_error_pending(
    simulator, model_folder, force_settings, tmp_path
):
    simulator.host_register_fails = True
    force_settings(MemorySettings(4096, optimizer_state="ram"))
    options = oracle.RECIPE | {"device": "cuda"}
    run = snugfit.train(tiny.records(), model=model_folder(), out=tmp_path, **options)
    assert run.finished and not run.recoveries


@pytest.mark.parametrize(("kind", "family"), [("classify", "gpt2"), ("masked", "bert")])
def test_the_host_waits_for_the_gpu_once_a_step(
    waits, model_folder, force_settings, tmp_path, kind, family
):
    """For the loss and the gradient's norm together, however many micro-batches there are."""
    force_settings(MemorySettings(64, optimizer_state="ram"))
    options = oracle.RECIPE | tiny.options_for(kind) | {"device": "cuda", "precision": "auto"}
    snugfit.train(tiny.rows_for(kind), model=model_folder(family, kind), out=tmp_path, **options)
    assert waits[-1] == 1


def test_guard_holds_its_vram_and_gives_the_unsplit_gradient(gpu):
    auto = transformers.AutoModelForSequenceClassification
    model = tiny.model("bert", auto, intermediate_size=8192)
    batch = oracle.padded(tiny.records(16, longest=120))
    model(**batch).loss.backward()
    expected = oracle.gradients(model)
    model.zero_grad()
    device = find_device("cuda")
    # So that cuBLAS's workspaces, for both passes, are there before the budget is chosen.
    model.to(gpu)(**{key: value[:1].to(gpu) for key, value in batch.items()}).loss.backward()
    device.release()
    device.available()
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    snugfit.Guard(model, vram=device.used() + 160 * MIB).backward(batch)
    assert torch.cuda.max_memory_reserved() <= before + 160 * MIB
    found = {name: gradient.cpu() for name, gradient in oracle.gradients(model).items()}
    assert tiny.relative_error(found, expected) < 1e-4


def test_a_job_runs_without_cudnn_attention_and_restores_it():
    assert torch.backends.cuda.cudnn_sdp_enabled()
    with pytest.raises(KeyError), find_device("cuda").computing():
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        raise KeyError
    assert torch.backends.cuda.cudnn_sdp_enabled()
