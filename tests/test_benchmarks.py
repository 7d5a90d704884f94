import importlib
import pkgutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import benchmarks
import snugfit
from benchmarks import against, chat_peers, generated, peers, rounds, stock, table
from benchmarks.outside import logged_steps, tokens_a_second
from benchmarks.vram import VramPeak
from benchmarks.workloads import WORKLOADS

NARROW = {"hidden_size": 24, "num_hidden_layers": 1}


@pytest.mark.parametrize("name", ["tweets", "mlm", "causal", "ner"])
def test_both_sides_read_a_generated_workload_alike(name, tmp_path):
    generated.write(name, tmp_path, **NARROW)
    workload, stand_in = WORKLOADS[name].with_model_in(tmp_path), generated.STAND_INS[name]
    rows = stock.read_rows(workload, tmp_path / workload.file)
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    ids = tokenizer(
        [given for given, _ in rows],
        is_split_into_words=workload.kind == "tag",
        add_special_tokens=False,
    ).input_ids

    assert np.mean([len(row) for row in ids]) == pytest.approx(stand_in.mean_tokens, rel=0.05)
    assert not any(tokenizer.unk_token_id in row for row in ids)
    checked = snugfit.check(tmp_path / workload.file, model=workload.model, **workload.options)
    assert checked.rows == len(rows) == stand_in.rows


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    data = tmp_path_factory.mktemp("chats")
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    with pytest.MonkeyPatch.context() as patch:
        few = generated.STAND_INS["chats"]._replace(rows=8, mean_tokens=30, deviation=15)
        patch.setitem(generated.STAND_INS, "chats", few)
        generated.write("chats", data, **NARROW, **heads, intermediate_size=32, vocab_size=99)
    return data


@pytest.mark.parametrize(("name", "millions"), [("chats", 596), ("chats-8b", 8030)])
def test_a_generated_chat_model_has_the_real_ones_size(name, millions):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(generated.model_config(name))
    assert round(model.num_parameters() / 1e6) == millions


@pytest.mark.parametrize("switches", [[], ["padding_free"]])
def test_the_trainer_reads_the_same_chats_as_snugfit(switches, chats, tmp_path):
    workload = WORKLOADS["chats"].with_model_in(chats)
    options = {"model": workload.model, "task": "lm", "lora": 2, "batch_size": 8, "max_steps": 1}
    options |= {"valid_size": 0, "device": "cpu", "precision": "fp32"}
    snugfit.train(chats / workload.file, out=tmp_path / "ours", **options)
    settings = chat_peers.chat_settings(workload, tmp_path / "theirs", steps=1)
    settings |= {"use_cpu": True, "bf16": False, "fp16": False}

    trained = chat_peers.lora_trainer(workload, chats, settings, switches).train()

    (ours,), (theirs,) = (logged_steps(tmp_path / side) for side in ("ours", "theirs"))
    assert theirs["tokens"] == ours["tokens"]
    assert trained.training_loss == pytest.approx(ours["loss"], rel=1e-5)


def test_speed_leaves_out_the_warm_up_and_steps_that_compile():
    steps = [(50, 1), (60, 1), (61, 1), (90, 2), (93, 2)]
    logged = [{"tokens": 10, "seconds": end, "compiled_graphs": graphs} for end, graphs in steps]
    assert tokens_a_second(logged, warm_up_steps=2) == 20 / 4


def run_at(speed, vram_mib=None):
    return rounds.Run(speed, 1e9, 1000, vram_mib, 1, 2, 3)


def test_on_a_gpu_every_variant_is_tried_and_only_the_fastest_goes_on(monkeypatch, tmp_path):
    fastest, tried = "group_by_length+compile+no_cudnn", []

    def run_side(variant, *_):
        tried.append(variant)
        if variant == "batch_rebalance+compile":
            raise RuntimeError("Exit status 1:\nNo compiler")
        return run_at({"snugfit": 9, fastest: 2}.get(variant, 1))

    monkeypatch.setattr(rounds, "on_gpu", lambda: True)
    monkeypatch.setattr(rounds, "run_side", run_side)
    monkeypatch.setattr(peers, "_is_installed", lambda package, python: package != "flash_attn")

    results = rounds.run_rounds("tweets", tmp_path, ["snugfit", *peers.TUNED], rounds.Method())

    assert len(set(tried[:9])) == 9 and tried[9:] == ["snugfit", fastest] * 2
    assert results.not_run["group_by_length+flash"] == "flash_attn is not installed"
    assert results.not_run["batch_rebalance+compile"] == "it failed: No compiler"
    row = table.table_row("tweets", results, results.fastest(peers.TUNED), None, gpu=True)
    assert (row["peer"], row["ratio"], row["target"]) == (fastest, "4.50 (4.50 to 4.50)", "4×: met")


def test_a_peer_that_needs_a_gpu_is_reported_by_name(monkeypatch, tmp_path):
    monkeypatch.setattr(rounds, "on_gpu", lambda: False)
    results = rounds.run_rounds("chats", tmp_path, ["unsloth", "liger"], rounds.Method())
    assert not results.runs and list(results.not_run) == ["unsloth", "liger"]
    assert all("needs an NVIDIA GPU" in reason for reason in results.not_run.values())


@pytest.mark.parametrize(
    ("ours", "others", "verdict"),
    [
        (run_at(15, 500), ["unsloth", "liger"], "met"),
        (run_at(14, 500), ["unsloth", "liger"], "missed"),
        (run_at(15, 501), ["unsloth", "liger"], "missed, with more VRAM than Unsloth's 500 MiB"),
        (run_at(15, 500), ["liger"], "not judged, since a peer was not run"),
    ],
)
def test_the_target_on_chats_needs_both_peers_and_unsloths_vram(ours, others, verdict):
    results = rounds.Results({"snugfit": [ours]} | {name: [run_at(10, 500)] for name in others})
    assert table.verdict("chats", results, "liger") == f"1.5×: {verdict}"


@pytest.mark.parametrize(("listed_pid", "expected"), [(7, 300), (4007, 350)])
def test_vram_is_the_process_peak_or_else_the_cards_growth(listed_pid, expected):
    card = SimpleNamespace(used=1000, pid=listed_pid, usedGpuMemory=0)
    nvml = SimpleNamespace(
        nvmlDeviceGetMemoryInfo=lambda card: card,
        nvmlDeviceGetComputeRunningProcesses=lambda card: [card],
    )
    peak = VramPeak(nvml, card)
    for card.used, card.usedGpuMemory in [(1350, 300), (1150, 100)]:
        peak.read(SimpleNamespace(pid=7))
    assert peak.bytes == expected


def test_a_comparison_runs_each_checkouts_code(monkeypatch, tmp_path, capsys):
    program = """
import json, pathlib, sys, time
out = pathlib.Path(sys.argv[-1])
out.mkdir()
while True:
    time.sleep(0.005)
    with (out / "metrics.jsonl").open("a") as log:
        log.write(json.dumps({"tokens": TOKENS}) + "\\n")
"""
    for name, tokens in {"this": "0", "other": "1000"}.items():
        (package := tmp_path / name / "src/snugfit").mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "__main__.py").write_text(program.replace("TOKENS", tokens))
    monkeypatch.setattr(against, "THIS_CHECKOUT", tmp_path / "this")
    arguments = [str(tmp_path / "other"), "tweets", "--data", str(tmp_path), "--timed-steps", "2"]
    monkeypatch.setattr(sys, "argv", ["against", *arguments])

    against.main()

    assert "| 0.000 (0.000 to 0.000) |" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
)
def test_every_benchmark_still_finds_what_it_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
