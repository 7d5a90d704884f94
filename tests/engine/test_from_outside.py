"""Real commands, whose peak is read by another process."""

import json
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from benchmarks.outside import SNUGFIT, measure
from benchmarks.workloads import flags
from snugfit.engine import onednn
from snugfit.system.units import GIB, MIB
from tests import families, tiny
from tests.sampling import exhaustive

CHARACTERS = Path(__file__).parents[1] / "models/recurrent/foreign/flair/forward.pt"


@pytest.mark.skipif(
    (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"), reason="x86 glibc only"
)
def test_the_commands_threads_all_flush_subnormals():
    script = (
        "from snugfit.engine import host; host.tune_process(); import torch;"
        "torch.set_num_threads(2); small = torch.full([2**20], 1e-30);"
        "print(*(int((small * factor).count_nonzero()) for factor in (1e-7, 1e-10)))"
    )
    printed = subprocess.check_output([sys.executable, "-W", "error", "-c", script], text=True)
    assert printed.split() == [str(2**20), "0"]


def least_ram(command):
    refused = measure([*command, "--ram", "200MiB"])
    assert refused.status == 3, refused.stderr
    return stated_least(refused)


def stated_least(refused):
    return int(re.search(r"works is --ram (\d+)MiB", refused.stderr)[1]) * MIB


def run_within(ram, command):
    done = measure([*command, "--ram", ram]).checked()
    assert done.peak_bytes <= ram and "crossed" not in done.stderr
    return done


def run_within_or_as_advised(ram, command):
    """For a budget stated for other work, whose rounding (16 to 32 MiB) may not cover this."""
    done = measure([*command, "--ram", ram])
    assert done.peak_bytes <= ram and "crossed" not in done.stderr
    return run_within(stated_least(done), command) if done.status == 3 else done.checked()


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def hold_every_command_to_its_least(data, out, options, using):
    train = [*SNUGFIT, "train", data, "--out", out, "--max-steps", 2, *options, *using]
    peak = run_within(least_ram(train), train).peak_bytes
    record = json.loads((out / "run.json").read_text())
    assert record["scores"]["loss"] > 0
    # How much of the room for bf16 kernels and their workspace is used depends on the CPU.
    kernels = record["plan"]["memory"].get("kernels", 0)
    allowance = kernels + onednn.WORKSPACE_BYTES if kernels else 0
    assert 0.9 * peak <= record["plan"]["peak_ram_bytes"] <= 1.1 * peak + allowance
    assert record["peak_ram_bytes"] == pytest.approx(peak, rel=0.03)
    evaluate, predict = ([*SNUGFIT, name, out, data, *using] for name in ("evaluate", "predict"))
    least = least_ram(predict)
    run_within(least, [*predict, "--max-rows", 24, "--out", out / "answers.jsonl"])
    run_within_or_as_advised(least, evaluate)


def in_both_precisions(*cases):
    """A plain run takes the precisions in turn."""
    return [
        pytest.param(*case, precision, marks=[pytest.mark.exhaustive] * ((number + turn) % 2))
        for number, case in enumerate(cases)
        for turn, precision in enumerate(("bf16", "fp32"))
    ]


@pytest.mark.parametrize(
    ("kind", "family", "precision"),
    in_both_precisions(("classify", "roberta"), ("causal", "gpt2"))
    + exhaustive(
        *(("embed", "bert", "bf16"), ("embed", "bert", "fp32")),
        *(("tag", "bert", "bf16"), ("tag", "bert", "fp32")),
        *(("masked", "bert", "bf16"), ("masked", "bert", "fp32")),
        *(("seq2seq", "t5", "bf16"), ("seq2seq", "t5", "fp32")),
        *(("regress", "mpnet", "bf16"), ("regress", "mpnet", "fp32")),
        *(("multi-label", "distilbert", "bf16"), ("multi-label", "distilbert", "fp32")),
        *(("qa", "bert", "bf16"), ("qa", "bert", "fp32")),
        *(("answers", "llama", "bf16"), ("answers", "llama", "fp32")),
        *(("preference", "llama", "bf16"), ("preference", "llama", "fp32")),
    ),
)
def test_each_task_stays_in_its_least_budget(model_folder, tmp_path, kind, family, precision):
    # Unsplit, a batch of these would take half a gigabyte or more.
    wide = {"distilbert": "hidden_dim", "gpt2": "n_inner", "t5": "d_ff"}.get(
        family, "intermediate_size"
    )
    sizes = {"hidden_size": 64, "num_attention_heads": 16, wide: 4096}
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows_for(kind, 72, longest=120))
    options = ["--model", model_folder(family, kind, **sizes), "--batch-size", 64]
    # These few made-up targets repeat, and so would be taken for labels.
    options += flags(tiny.options_for(kind)) + ["--task", "seq2seq"] * (kind == "seq2seq")
    using = ["--device", "cpu", "--precision", precision]
    hold_every_command_to_its_least(data, tmp_path / "out", options, using)


@pytest.mark.parametrize(
    ("lora", "precision"),
    [([], "fp32"), *exhaustive(([], "bf16"), (["--lora", 4], "bf16"), (["--lora", 4], "fp32"))],
    ids=str,
)
def test_a_model_larger_than_its_budget_stays_in_it(tmp_path, lora, precision):
    sizes = {"hidden_size": 512, "intermediate_size": 8192, "num_hidden_layers": 8}
    model = tiny.model(
        "llama", tiny.auto_class("causal"), vocab_size=4000, initializer_range=0.02, **sizes
    )
    model.bfloat16().save_pretrained(tmp_path / "base", max_shard_size="100MB")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows_for("answers", 4, longest=6))
    options = [
        "--model",
        tmp_path / "base",
        "--batch-size",
        2,
        "--valid-size",
        1,
        "--task",
        "lm",
        *lora,
    ]
    using = ["--device", "cpu", "--precision", precision, "--max-length", 16]
    hold_every_command_to_its_least(data, tmp_path / "out", options, using)
    plan = json.loads((tmp_path / "out/run.json").read_text())["plan"]
    # With LoRA in bf16, the least budget that is first stated has room for more of the weights.
    assert plan["offloaded"]["disk"] > (75 if lora and precision == "bf16" else 150) * MIB


@pytest.mark.exhaustive
def test_two_gibibytes_of_experts_train_and_save_in_one(tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 11}
    config = families.config("qwen3_moe", num_experts=64, initializer_range=0.02, **sizes)
    tiny.auto_class("causal").from_config(config, dtype=torch.bfloat16).save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    assert (base / "model.safetensors").stat().st_size > 2 * GIB
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows_for("answers", 8))
    options = ["--task", "lm", "--lora", 4, "--batch-size", 4, "--valid-size", 2, "--max-steps", 2]
    command = [*SNUGFIT, "train", data, "--model", base, "--out", out, "--device", "cpu", *options]
    run_within(GIB, command)
    before, after = (safe_open(folder / "model.safetensors", "pt") for folder in (base, out))
    assert before.keys() == after.keys()
    keys = (f"model.layers.0.mlp.experts.{number}.up_proj.weight" for number in range(64))
    moves = [(after.get_tensor(key) - before.get_tensor(key)).abs().max() for key in keys]
    assert 0 < max(moves) < 0.01


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        ("classify", {"model": "awd-lstm"}),
        *exhaustive(
            ("causal", {"model": "qrnn", "task": "lm"}),
            ("tag", {"model": "bilstm-crf", "embeddings": CHARACTERS}),
        ),
    ],
    ids=["classifier", "language model", "tagger"],
)
def test_a_recurrent_model_stays_in_its_least_budget(tmp_path, kind, own):
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows_for(kind, 64, longest=120))
    options = flags(own | {"hidden_size": 128, "batch_size": 48})
    hold_every_command_to_its_least(data, tmp_path / "out", options, ["--device", "cpu"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("several", [False, True])
def test_twenty_thousand_labels_stay_in_the_least_budget(model_folder, tmp_path, several):
    labels = [f"label {number % 20_000}" for number in range(21_500)]
    texts = (f"w1 w2 w3 w{number % 190} w{number // 190}" for number in range(len(labels)))
    rows = [
        {"text": text, "label": [label] if several else label}
        for text, label in zip(texts, labels, strict=True)
    ]
    data, options = write_rows(tmp_path / "rows.jsonl", rows), ["--model", model_folder("bert")]
    hold_every_command_to_its_least(data, tmp_path / "out", options, ["--device", "cpu"])


@pytest.mark.exhaustive
def test_a_taggers_longest_rows_fit_or_are_refused_before_they_cross(model_folder, tmp_path):
    def predict(words):
        rows = [{"text": " ".join(tiny.WORDS[n % 190] for n in range(words))}]
        data = write_rows(tmp_path / f"{words}.jsonl", rows)
        return [*SNUGFIT, "predict", model_folder("bert", "tag"), data, "--device", "cpu"]

    least = least_ram(predict(5))
    (answer,) = run_within_or_as_advised(least, predict(150_000)).stdout.splitlines()
    assert len(json.loads(answer)["tags"]) == 150_000
    refused = measure([*predict(1_000_000), "--ram", least])
    assert refused.status == 2 and refused.peak_bytes <= least
    assert "line 1: The sentence is past the limit of 200,000 words" in refused.stderr


@pytest.mark.exhaustive
def test_a_document_too_long_for_the_budget_is_refused_with_one_that_works(model_folder, tmp_path):
    data = write_rows(tmp_path / "book.jsonl", [{"text": "w1 w2 w30 " * 400_000}])
    folder = model_folder("gpt2", "causal", num_hidden_layers=1)
    evaluate = [*SNUGFIT, "evaluate", folder, data, "--device", "cpu"]
    refused = measure([*evaluate, "--ram", least := least_ram(evaluate)])
    assert refused.status == 3 and "long row on line 1" in refused.stderr
    assert refused.peak_bytes <= least
    run_within(stated_least(refused), evaluate)


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("task", "kind"), [("embed", "embed"), ("rerank", "regress")])
def test_hard_negatives_are_mined_in_the_least_budget(
    model_folder, tmp_path, task, kind, precision
):
    """The corpus's longest passages are far longer than any in the training rows."""
    texts = tiny.records(40_000, longest=8) + tiny.records(200, longest=120)
    corpus = write_rows(tmp_path / "corpus.jsonl", [{"_id": n} | t for n, t in enumerate(texts)])
    data = write_rows(tmp_path / "pairs.jsonl", tiny.rows_for("embed", 300, longest=8))
    train = [*SNUGFIT, "train", data, "--corpus", corpus, "--hard-negatives", 8, "--task", task]
    train += ["--model", model_folder("bert", kind), "--out", tmp_path / "out", "--max-steps", 2]
    train += ["--device", "cpu", "--precision", precision, "--valid-size", 0]
    run_within(least_ram(train), train)
    mined = json.loads((tmp_path / "out/run.json").read_text())["rows"]["negatives"]
    assert mined["mined"] == 8 * 300 and mined["passages"] > 30_000
