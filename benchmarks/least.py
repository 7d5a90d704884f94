"""Run a workload at the least budget that `plan` states, or at another, and read its peak."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.outside import SNUGFIT, measure
from benchmarks.workloads import MINILM, WORKLOADS, snugfit_arguments

MIB = 2**20
DEMO = [Path(__file__).parents[1] / "examples/tickets.csv", "--model", MINILM]
DEMO += ["--batch-size", 8, "--epochs", 8, "--lr", 1e-4]


def table_row(job: list, ram: str) -> list:
    refusal = measure([*SNUGFIT, "plan", *job, "--ram", "100MiB", "--json"])
    least = json.loads(refusal.stdout)["min_ram_bytes"]
    budget = {"least": ["--ram", least], "none": []}.get(ram, ["--ram", ram])
    with tempfile.TemporaryDirectory() as out:
        peak = measure([*SNUGFIT, "train", *job, *budget, "--out", out]).checked().peak_bytes
        record = json.loads(Path(out, "run.json").read_text())
    plan = record["plan"]
    return [
        *(plan["precision"], record["step"], least // MIB, ram, plan["peak_ram_bytes"] // MIB),
        f"{peak // MIB}{' OVER' * (peak > plan['ram_bytes'])}",
        record["recoveries"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["demo", *WORKLOADS])
    parser.add_argument("--data", type=Path, help="the folder of data sets")
    parser.add_argument("--precision", nargs="+", default=["fp32", "bf16"])
    parser.add_argument("--ram", nargs="+", default=["least", "none"], help="or sizes")
    parser.add_argument("--steps", type=int, default=150, help="the demo runs to its end")
    args = parser.parse_args()
    job = DEMO
    if workload := WORKLOADS.get(args.workload):
        job = snugfit_arguments(workload, args.data / workload.file)
        job += ["--max-steps", args.steps, "--valid-size", 4 * workload.batch_size]
    print("| workload | precision | steps | least | --ram | forecast | peak | recoveries |")
    print("|" + " --- |" * 8)
    for precision in args.precision:
        for ram in args.ram:
            cells = table_row([*job, "--device", "cpu", "--precision", precision], ram)
            print("|", " | ".join(map(str, [args.workload, *cells])), "|", flush=True)


if __name__ == "__main__":
    main()
