"""A row's length costs next to no memory: real commands whose peak another process reads."""

import json

import pytest
import torch

import snugfit
from benchmarks.outside import SNUGFIT
from snugfit.system.units import GIB, MIB
from snugfit.training.learner import Learner
from tests import tiny
from tests.engine.test_from_outside import least_ram, run_within, write_rows
from tests.sampling import exhaustive

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_70B = LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64}


def save_llama(folder, *, family="llama", weights=True, **sizes):
    sizes |= {"max_position_embeddings": 2**17, "initializer_range": 0.02}
    if weights:
        tiny.model(family, tiny.auto_class("causal"), **sizes).bfloat16().save_pretrained(folder)
    else:
        config = tiny.config("llama", architectures=["LlamaForCausalLM"], **sizes)
        config.dtype = torch.bfloat16
        config.save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length = 2**17
    tokenizer.save_pretrained(folder)
    return folder


def chat_of(tokens):
    words = [tiny.WORDS[n * n % 190] for n in range(tokens - 2)]
    half = len(words) // 2
    return {"prompt": " ".join(words[:half]), "completion": " ".join(words[half:])}


@pytest.mark.parametrize("precision", ["fp32", *exhaustive(["bf16"])])
def test_a_row_ten_times_as_long_trains_whole_in_nearly_the_same_budget(tmp_path, precision):
    folder, out = save_llama(tmp_path / "base", num_attention_heads=2), tmp_path / "out"
    using = ["--device", "cpu", "--precision", precision]

    def train(tokens):
        data = write_rows(tmp_path / f"{tokens}.jsonl", [chat_of(tokens)])
        job = [data, "--model", folder, "--task", "lm", "--max-steps", 1, "--valid-size", 0]
        return [*SNUGFIT, "train", *job, "--out", out, *using]

    least = least_ram(train(30_000))
    assert least <= 1.15 * least_ram(train(3_000))
    run_within(least, train(30_000))
    assert json.loads((out / "metrics.jsonl").read_text().splitlines()[0])["tokens"] >= 29_990


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_long_row_is_scored_and_continued_in_the_least_budget(tmp_path, precision):
    """Whole, its activations would take 500 MiB, and its keys and values 100."""
    sizes = {"hidden_size": 128, "intermediate_size": 2048, "num_hidden_layers": 8}
    folder = save_llama(tmp_path / "base", num_attention_heads=2, **sizes)
    data = write_rows(tmp_path / "rows.jsonl", [{"text": chat_of(24_000)["prompt"]}])
    using = [folder, data, "--device", "cpu", "--precision", precision, "--max-length", 12_100]
    for command in (["evaluate", *using], ["predict", *using, "--max-new-tokens", 4]):
        least = least_ram([*SNUGFIT, *command])
        assert least < 640 * MIB and run_within(least, [*SNUGFIT, *command]).stdout


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("sizes", "tokens", "gib"),
    [(LLAMA_8B, 2**11, 2.5), (LLAMA_8B, 2**15, 3), (LLAMA_8B, 2**17, 4), (LLAMA_70B, 2**15, 8)],
    ids=["8B at 2k", "8B at 32k", "8B at 128k", "70B at 32k"],
)
def test_lora_on_a_large_llama_is_planned_in_a_small_gpu(simulator, tmp_path, sizes, tokens, gib):
    simulator.memory.context, simulator.memory.capacity = 600 * MIB, 16 * GIB
    job = {"model": save_llama(tmp_path, weights=False, **sizes), "task": "lm", "lora": 16}
    forecast = snugfit.plan(
        [chat_of(tokens)] * 8, device="cuda", vram="100MiB", valid_size=0, **job
    )
    assert forecast.min_vram_bytes <= gib * GIB


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [16, *exhaustive([None])])
def test_a_small_llama_stays_in_the_least_vram_that_is_planned(
    simulator, monkeypatch, tmp_path, lora
):
    monkeypatch.setattr("snugfit.engine.devices.Cuda.tile_numel", 2**19)
    monkeypatch.setattr("snugfit.engine.devices.Cuda.slice_numel", 2**19)
    sizes = {"hidden_size": 256, "intermediate_size": 4096, "num_hidden_layers": 4}
    job = {"model": save_llama(tmp_path / "base", vocab_size=4000, **sizes), "lora": lora}
    job |= {"task": "lm", "device": "cuda", "max_steps": 1, "valid_size": 0}
    rows = [chat_of(700), chat_of(40), chat_of(30)]
    least = snugfit.plan(rows, vram="1MiB", **job).min_vram_bytes
    torch.cuda.reset_peak_memory_stats()
    run = snugfit.train(rows, vram=least, out=tmp_path / "out", **job)
    plan = json.loads((run.out / "run.json").read_text())["plan"]
    peak = simulator.memory.context + simulator.memory.max_reserved
    assert plan["block_major"] and not run.recoveries and peak <= plan["peak_vram_bytes"] <= least


@pytest.mark.exhaustive
def test_the_mask_of_a_sliding_window_is_in_the_plan(tmp_path):
    """This budget would do for a whole row, were it not for the mask's 1.5 GiB."""
    save_llama(tmp_path / "base", family="mistral", sliding_window=512, num_attention_heads=2)
    data = write_rows(tmp_path / "rows.jsonl", [chat_of(16_000)])
    job = [data, "--model", tmp_path / "base", "--task", "lm", "--max-steps", 1, "--valid-size", 0]
    run_within(GIB, [*SNUGFIT, "train", *job, "--out", tmp_path / "out", "--device", "cpu"])
    run_within(GIB, [*SNUGFIT, "evaluate", tmp_path / "out", data, "--device", "cpu"])


def test_a_chat_is_scored_whole_by_default(tmp_path):
    folder, rows = save_llama(tmp_path), [chat_of(1500)]
    whole, by_default, cut = (
        snugfit.evaluate(folder, rows, device="cpu", **limit).loss
        for limit in ({"max_length": 2000}, {}, {"max_length": 1024})
    )
    assert by_default == whole != cut


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("embed", "bert"),
        ("seq2seq", "t5"),
        ("preference", "llama"),
        ("qa", "bert"),
        ("tag", "mpnet"),
    ],
)
def test_plan_never_runs_a_long_row(model_folder, monkeypatch, kind, family):
    monkeypatch.setattr("snugfit.training.setup._LONG_ROW", 8)
    monkeypatch.setattr("snugfit.training.forecast._FIRST_TOKENS", 8)
    monkeypatch.setattr("snugfit.training.forecast._SECONDS_FOR_A_STEP", 0)
    backward, longest = Learner.backward, []

    def noted(self, batch, number):
        longest.append(batch.lengths.max())
        return backward(self, batch, number)

    monkeypatch.setattr(Learner, "backward", noted)
    options = tiny.options_for(kind) | {"model": model_folder(family, kind), "valid_size": 2}
    options |= {"task": "seq2seq"} if kind == "seq2seq" else {}
    assert snugfit.plan(tiny.rows_for(kind, 16), device="cpu", **options).seconds > 0
    assert max(longest) <= 8
