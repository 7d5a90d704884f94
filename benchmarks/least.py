"""Run workloads at the least budget that `plan` states, or at another, and read their peaks.

The exit status is 1 if a run is refused or goes over its budget.
"""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.outside import SNUGFIT, measure, positive
from benchmarks.workloads import MINILM, WORKLOADS, snugfit_arguments

MIB = 2**20
DEMO = [Path(__file__).parents[1] / "examples/tickets.csv", "--model", MINILM]
DOES_NOT_FIT = 3
"""snugfit's exit status for a budget that is too small."""


def job_arguments(name: str, args: argparse.Namespace) -> list:
    if name == "demo":
        return [*DEMO, "--epochs", 10, "--max-steps", args.steps]
    workload = WORKLOADS[name].with_model_in(args.data)
    valid_size = args.valid_size or 4 * workload.batch_size
    job = snugfit_arguments(workload, args.data / workload.file)
    return [*job, "--max-steps", args.steps, "--valid-size", valid_size]


def least_bytes(job: list) -> int:
    refusal = measure([*SNUGFIT, "plan", *job, "--ram", "100MiB", "--json"])
    if refusal.status != DOES_NOT_FIT:
        refusal.checked()
    return json.loads(refusal.stdout)["min_ram_bytes"]


def run_in_budget(job: list) -> tuple[list, bool]:
    """The cells for the steps, forecast, peak and recoveries, and whether the budget held."""
    with tempfile.TemporaryDirectory() as out:
        run = measure([*SNUGFIT, "train", *job, "--out", out])
        if run.status == DOES_NOT_FIT:
            return [0, "", "REFUSED", ""], False
        peak = run.checked().peak_bytes
        record = json.loads(Path(out, "run.json").read_text())
    forecast, held = record["plan"]["peak_ram_bytes"], peak <= record["plan"]["ram_bytes"]
    peak_cell = f"{peak // MIB}{'' if held else ' OVER'}"
    return [record["step"], forecast // MIB, peak_cell, record["recoveries"]], held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=["demo", *WORKLOADS])
    parser.add_argument("--data", type=Path, help="the folder of data sets")
    parser.add_argument("--precision", nargs="+", default=["fp32", "bf16"])
    parser.add_argument("--ram", nargs="+", default=["least", "none"], help="or sizes")
    parser.add_argument("--steps", type=positive, default=150, help="the demo has at most 20")
    parser.add_argument("--valid-size", type=positive, help="in rows; default: four batches")
    args = parser.parse_args()
    if not args.data and set(args.workloads) != {"demo"}:
        parser.error("Every workload but the demo needs --data.")
    print("| workload | precision | least | --ram | steps | forecast | peak | recoveries |")
    print("|" + " --- |" * 8)
    all_held = True
    for name, precision in itertools.product(args.workloads, args.precision):
        job = [*job_arguments(name, args), "--device", "cpu", "--precision", precision]
        least = least_bytes(job)
        for ram in args.ram:
            budget = {"least": ["--ram", least], "none": []}.get(ram, ["--ram", ram])
            cells, held = run_in_budget([*job, *budget])
            all_held &= held
            cells = [name, precision, least // MIB, ram, *cells]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    sys.exit(0 if all_held else 1)


if __name__ == "__main__":
    main()
