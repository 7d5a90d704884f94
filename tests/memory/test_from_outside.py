"""Real commands, whose peak is read by another process."""

import json
import platform
import re
import subprocess
import sys

import pytest

from benchmarks.outside import SNUGFIT, measure
from snugfit.units import MIB
from tests import tiny


@pytest.mark.skipif(
    (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"), reason="x86 glibc only"
)
def test_the_commands_threads_all_flush_subnormals():
    script = (
        "from snugfit.memory import host; host.tune_process(); import torch;"
        "torch.set_num_threads(2); small = torch.full([2**20], 1e-30);"
        "print(*(int((small * factor).count_nonzero()) for factor in (1e-7, 1e-10)))"
    )
    printed = subprocess.check_output([sys.executable, "-W", "error", "-c", script], text=True)
    assert printed.split() == [str(2**20), "0"]


@pytest.mark.parametrize("family", ["roberta", "mpnet"])
def test_the_least_budget_holds_through_validation_saving_and_prediction(
    model_folder, write_csv, tmp_path, family
):
    # Unsplit, a batch of these would take over a gigabyte.
    model = model_folder(family, hidden_size=128, intermediate_size=4096, num_attention_heads=16)
    data = write_csv(tiny.records(200, longest=200))
    train = [*SNUGFIT, "train", data, "--model", model, "--out", tmp_path / "out"]
    train += ["--batch-size", 96, "--max-steps", 2, "--device", "cpu"]
    refused = measure([*train, "--ram", "200MiB"])
    assert refused.status == 3
    least = int(re.search(r"works is --ram (\d+)MiB", refused.stderr)[1]) * MIB

    peak = measure([*train, "--ram", least]).checked().peak_bytes
    record = json.loads((tmp_path / "out" / "run.json").read_text())
    assert peak <= least
    assert record["plan"]["peak_ram_bytes"] == pytest.approx(peak, rel=0.1)
    assert record["peak_ram_bytes"] == pytest.approx(peak, rel=0.03)
    predict = [
        *SNUGFIT,
        "predict",
        tmp_path / "out",
        data,
        "--device",
        "cpu",
        "--ram",
        least + 32 * MIB,
    ]
    assert measure(predict).checked().peak_bytes <= least + 32 * MIB
