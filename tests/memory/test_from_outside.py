"""Real commands, whose peak is read by another process."""

import json
import re

import pytest

from benchmarks.outside import SNUGFIT, measure
from snugfit.units import MIB
from tests import tiny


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
