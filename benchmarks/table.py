"""The speed table: five workloads beside the tuned Trainer, on a GPU if there is one."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks import generated, limit, speed
from benchmarks.workloads import WORKLOADS
from snugfit.engine.devices import find_device

HEADER = ["workload", "tokens/s", "the Trainer's", "ratio", "share of limit", "peak MiB"]
HEADER += ["the Trainer's", "step 1 begins, s", "the Trainer's"]


def table_row(
    name: str, data: Path, samplers: list[str], rounds: int, timed_steps: int | None
) -> list[str]:
    workload = WORKLOADS[name].with_model_in(data)
    results = speed.run_rounds(name, data, ["snugfit", *samplers], rounds, timed_steps)
    # The slower sampler has run only once.
    tuned = max(
        samplers, key=lambda side: (len(results[side]), results[side][0]["tokens_a_second"])
    )
    sides = results["snugfit"], results[tuned]
    ours, theirs = ([run["tokens_a_second"] for run in runs] for runs in sides)
    best_rate = max(run["matrix_rate"] for runs in results.values() for run in runs)
    share = statistics.median(ours) * limit.operations_a_token(workload, data) / best_rate
    return [
        f"`{name}`",
        f"{statistics.median(ours):.0f}",
        f"{statistics.median(theirs):.0f}, {tuned}",
        speed.spread([own / other for own, other in zip(ours, theirs, strict=True)], 2),
        f"{share:.0%}",
        *(f"{max(run['peak_mib'] for run in runs):.0f}" for runs in sides),
        *(f"{statistics.median(run['start_seconds'] for run in runs):.1f}" for runs in sides),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="the folder of data sets")
    source.add_argument("--generated", action="store_true", help="random weights, made-up rows")
    parser.add_argument("--only", nargs="+", choices=generated.STAND_INS)
    parser.add_argument(
        "--samplers",
        nargs="+",
        choices=speed.TUNED,
        default=speed.TUNED,
        help="the Trainer's; the fastest counts",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--timed-steps", type=int, help="default: the workload's")
    args = parser.parse_args()
    device = find_device(None)
    print(f"On {device.torch} in {device.best_precision()}. Peaks are of RAM.\n")
    print("|", " | ".join(HEADER), "|\n|" + " --- |" * len(HEADER))
    with tempfile.TemporaryDirectory() as scratch:
        data = args.data or Path(scratch)
        for name in args.only or generated.STAND_INS:
            if args.generated:
                generated.write(name, data)
            cells = table_row(name, data, args.samplers, args.rounds, args.timed_steps)
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
