"""Speed and peak memory of a workload, for snugfit and the Trainer in turn."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import limit, stock
from benchmarks.outside import SNUGFIT, drop_cached_pages, logged_steps, measure
from benchmarks.workloads import WORKLOADS, snugfit_arguments
from snugfit.reporting.chart import Line, chart

TUNED = ("group_by_length", "batch_rebalance")
MARKS = {"default": "default Trainer", "leanest": "leanest Trainer", "peft": "peft"}
MARKS |= {"peft_checkpointing": "peft with checkpointing"}


def run_side(side: str, name: str, data: Path, steps: int) -> dict:
    """A side is a peer's name, `snugfit`, `snugfit:RAM` or `snugfit:RAM:uncached`."""
    workload = WORKLOADS[name].with_model_in(data)
    tool, *settings = side.split(":")
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        if tool == "snugfit":
            file = data / workload.file
            if workload.kind == "preference":
                rows = map(json.dumps, stock.preferences(file))
                (file := Path(folder, "rows.jsonl")).write_text("\n".join(rows))
            command = [*SNUGFIT, "train", *snugfit_arguments(workload, file), "--out", out]
            command += ["--max-steps", steps, "--valid-size", min(workload.batch_size, 32)]
            command += ["--ram", settings[0]] if settings else []
        else:
            peer = "peft_peer" if tool.startswith("peft") else "trainer_peer"
            peer = "library_peers" if tool in ("cached", "trl") else peer
            command = [sys.executable, "-m", f"benchmarks.{peer}", name, side]
            command += ["--data", data, "--out", out, "--steps", steps]
        rate = limit.matrix_rate()
        began, first_step, log_created = time.perf_counter(), [], []

        def meanwhile(process) -> None:
            if not log_created and (out / "metrics.jsonl").exists():
                log_created.append(time.perf_counter() - began)
            if not first_step and (out / "metrics.jsonl").stat().st_size:
                first_step.append(time.perf_counter() - began)
            if "uncached" in settings:
                drop_cached_pages(process)

        measured = measure(command, meanwhile=meanwhile).checked()
        logged = logged_steps(out)
    timed = logged[workload.untimed_steps :]
    seconds = timed[-1]["seconds"] - logged[workload.untimed_steps - 1]["seconds"]
    speed = sum(step["tokens"] for step in timed) / seconds
    if workload.kind == "preference" and tool == "snugfit":
        # TRL runs the reference in every step, so our pass before step 1 counts too. It begins
        # when the log is created, and covers every step's rows and the validation's.
        before_step_1 = first_step[0] - logged[0]["seconds"] - log_created[0]
        speed *= seconds / (seconds + before_step_1 * len(timed) / (steps + 1))
    return {
        "side": side,
        "tokens_a_second": speed,
        "matrix_rate": max(rate, limit.matrix_rate()),
        "peak_mib": measured.peak_bytes / 2**20,
        "start_seconds": first_step[0] - logged[0]["seconds"],
        "first_step_seconds": first_step[0],
    }


def run_rounds(
    name: str, data: Path, sides: list[str], rounds: int, timed_steps: int | None, once=()
) -> dict[str, list[dict]]:
    """Each side's runs. The sides take turns, so that a slow spell of the machine hits them all."""
    workload = WORKLOADS[name]
    steps = workload.untimed_steps + (timed_steps or workload.timed_steps)
    results: dict[str, list[dict]] = {side: [] for side in (*sides, *once)}
    turns = list(results)
    for _ in range(rounds):
        for side in turns:
            results[side].append(run_side(side, name, data, steps))
            print(json.dumps(results[side][-1]), file=sys.stderr, flush=True)
        # The slower sampler is not the mark, so one round of it is enough.
        tuned = sorted((results[s][0]["tokens_a_second"], s) for s in TUNED if s in sides)
        turns = [side for side in sides if side not in [slow for _, slow in tuned[:-1]]]
    return results


def spread(values: list[float], digits: int) -> str:
    low, middle, high = (f"{f(values):.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def report(results: dict[str, list[dict]], operations_a_token: float) -> None:
    best_rate = max(run["matrix_rate"] for runs in results.values() for run in runs)
    print(f"The best matrix rate was {best_rate / 1e9:.0f} GFLOP/s.\n")
    speeds = {side: [run["tokens_a_second"] for run in runs] for side, runs in results.items()}
    marks = {name: side for side, name in MARKS.items() if side in speeds}
    marks |= {side: side for side in speeds if side.startswith(("cached", "trl"))}
    if tuned := [side for side in TUNED if side in speeds]:
        marks["tuned Trainer"] = max(tuned, key=lambda side: statistics.median(speeds[side]))
    header = [
        "side",
        "tokens/s",
        *(f"× {mark}" for mark in marks),
        "share of limit",
        "peak MiB",
        "step 1 begins, s",
        "ends, s",
    ]
    print("|", " | ".join(header), "|\n|" + " --- |" * len(header))
    for side, runs in results.items():
        ratios = [
            spread([own / other for own, other in zip(speeds[side], speeds[m], strict=False)], 2)
            for m in marks.values()
        ]
        share = f"{statistics.median(speeds[side]) * operations_a_token / best_rate:.0%}"
        share = share if operations_a_token else ""
        peak = f"{max(run['peak_mib'] for run in runs):.0f}"
        times = [
            f"{statistics.median(run[moment] for run in runs):.1f}"
            for moment in ("start_seconds", "first_step_seconds")
        ]
        print("|", " | ".join([side, spread(speeds[side], 0), *ratios, share, peak, *times]), "|")


def plot(results: dict[str, list[dict]]) -> str:
    points: dict[str, list] = {}
    for side, runs in results.items():
        if "uncached" not in side:
            speed = statistics.median(run["tokens_a_second"] for run in runs)
            points.setdefault(side.split(":")[0], []).append((runs[0]["peak_mib"], speed))
    lines = [Line(name, sorted(own)) for name, own in points.items()]
    return chart(lines, "peak MiB", "tokens a second", from_zero=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument(
        "--sides", nargs="+", default=["snugfit", *TUNED, "default"], help=run_side.__doc__
    )
    parser.add_argument("--once", nargs="+", default=[], help="sides for the first round only")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--timed-steps", type=int, help="default: the workload's")
    parser.add_argument("--plot", type=Path, help="draw speed against memory in this .svg file")
    args = parser.parse_args()
    workload = WORKLOADS[args.workload]
    results = run_rounds(
        args.workload, args.data, args.sides, args.rounds, args.timed_steps, args.once
    )
    # The limit is worked out only for training every weight of one stack of layers.
    unknown = workload.lora or workload.kind in ("seq2seq", "embed", "preference")
    report(results, 0 if unknown else limit.operations_a_token(workload, args.data))
    if args.plot:
        args.plot.write_text(plot(results), encoding="utf-8")


if __name__ == "__main__":
    main()
