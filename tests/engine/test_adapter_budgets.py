"""Large adapters stay inside the least budget: real commands whose peak another process reads."""

import json

import pytest
import torch

from benchmarks.outside import SNUGFIT
from tests import families
from tests.engine.test_from_outside import least_ram, run_within, write_rows
from tests.engine.test_long_rows import chat_of

WIDE = {"hidden_size": 1024, "intermediate_size": 8192}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        # The adapter is about 170 MiB, and four times that with its gradient and optimizer state.
        ("qwen3_moe", {"hidden_size": 512, "num_experts": 80}, ["--lora", 256]),
        ("llama", WIDE, ["--lora", 16, "--dora"]),
        (
            "gemma3_text",
            {"hidden_size": 128, "vocab_size": 2**18},
            ["--lora", 32, "--lora-modules", "lm_head"],
        ),
    ],
    ids=["experts", "dora", "head"],
)
def test_training_merging_and_scoring_stay_in_the_least_ram(tmp_path, family, sizes, options):
    base, out = families.save(family, tmp_path / "base", torch.bfloat16, **sizes), tmp_path / "out"
    data = write_rows(tmp_path / "rows.jsonl", [chat_of(100)] * 4)
    using = ["--device", "cpu", "--precision", "fp32"]
    job = [data, "--model", base, "--task", "lm", "--max-steps", 2, "--valid-size", 0, *options]
    train = [*SNUGFIT, "train", *job, *using, "--out", out]
    run_within(least_ram(train), train)
    assert not json.loads((out / "run.json").read_text())["recoveries"]
    evaluate = [*SNUGFIT, "evaluate", out / "adapter", data, *using]
    run_within(least_ram(evaluate), evaluate)
