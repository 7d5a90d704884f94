"""Speed and peak memory of a workload, for snugfit and its peers in turn."""

import argparse
import statistics
from pathlib import Path

from benchmarks import generated, limit, peers
from benchmarks.outside import spread
from benchmarks.rounds import Method, Results, on_gpu, run_rounds
from benchmarks.workloads import WORKLOADS
from snugfit.reporting.chart import Line, chart

TITLES = {"default": "default Trainer", "leanest": "leanest Trainer"}
TITLES |= {"peft_checkpointing": "peft with checkpointing", "peft_trainer": "Trainer with peft"}
TITLES |= {"liger": "Trainer with Liger", "unsloth": "Unsloth"}
TITLES |= dict.fromkeys(peers.TUNED, "tuned Trainer")
SIDES = (
    "A side is snugfit, snugfit:RAM, snugfit:RAM:uncached, snugfit:vram=SIZE or a peer: "
    f"{', '.join(peers.PEERS)}. A peer runs in each of its variants, unless one is named by its "
    f"switches: {', '.join('+' + switch for switch in peers.SWITCHES)}."
)


def baselines(results: Results) -> dict[str, str]:
    """The title of each peer that the ratios are to, and its fastest variant."""
    sides: dict[str, list[str]] = {}
    for variant in results.runs:
        if not (side := variant.split("+")[0]).startswith("snugfit"):
            sides.setdefault(TITLES.get(side, side), []).append(side)
    return {title: results.fastest(names) for title, names in sides.items()}


def share_of_limit(results: Results, variant: str, operations_a_token: float | None) -> str:
    if not operations_a_token:
        return ""
    speed = statistics.median(results.values(variant, "tokens_a_second"))
    return f"{speed * operations_a_token / results.best_matrix_rate:.0%}"


def peak(results: Results, variant: str, name: str) -> str:
    peaks = results.values(variant, name)
    return "needs nvidia-ml-py" if None in peaks else f"{max(peaks):.0f}"


def seconds(results: Results, variant: str, name: str) -> str:
    return f"{statistics.median(results.values(variant, name)):.1f}"


def not_run_lines(results: Results) -> list[str]:
    return [f"{variant} was not run: {reason}." for variant, reason in results.not_run.items()]


def print_table(rows: list[dict[str, str]], *, header: bool = True) -> None:
    if header:
        print("|", " | ".join(rows[0]), "|\n|" + " --- |" * len(rows[0]))
    for row in rows:
        print("|", " | ".join(row.values()), "|", flush=True)


def table_row(results: Results, variant: str, operations_a_token: float | None) -> dict[str, str]:
    row = {"side": variant, "tokens/s": spread(results.values(variant, "tokens_a_second"), 0)}
    for title, baseline in baselines(results).items():
        row[f"× {title}"] = spread(results.ratios(variant, baseline), 2)
    row["share of limit"] = share_of_limit(results, variant, operations_a_token)
    row["peak MiB"] = peak(results, variant, "peak_mib")
    if on_gpu():
        row["VRAM MiB"] = peak(results, variant, "vram_mib")
    row["step 1 begins, s"] = seconds(results, variant, "start_seconds")
    row["ends, s"] = seconds(results, variant, "first_step_seconds")
    row["warm-up, s"] = seconds(results, variant, "warm_up_seconds")
    return row


def plot(results: Results) -> str:
    points: dict[str, list] = {}
    for variant, runs in results.runs.items():
        if "uncached" not in variant:
            speed = statistics.median(results.values(variant, "tokens_a_second"))
            points.setdefault(variant.split(":")[0], []).append((runs[0].peak_mib, speed))
    lines = [Line(name, sorted(pairs)) for name, pairs in points.items()]
    return chart(lines, "peak MiB", "tokens a second", from_zero=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=SIDES)
    parser.add_argument("workload", choices=WORKLOADS)
    Method.add_options(parser)
    parser.add_argument("--sides", nargs="+", help="default: snugfit and the workload's peers")
    parser.add_argument("--once", nargs="+", default=[], help="sides for the first round only")
    parser.add_argument("--plot", type=Path, help="draw speed against memory in this .svg file")
    args = parser.parse_args()
    name, method, is_chat = args.workload, Method.of(args), WORKLOADS[args.workload].kind == "chat"
    sides = args.sides or ["snugfit", *(peers.CHAT_PEERS if is_chat else (*peers.TUNED, "default"))]
    known = ["snugfit", *(peer for peer in peers.PEERS if (peer in peers.CHAT_PEERS) == is_chat)]
    if unknown := [side for side in (*sides, *args.once) if peers.name_of(side) not in known]:
        parser.error(f"{name} has no side {unknown[0]}. It has {', '.join(known)}.")
    if args.generated and name not in generated.STAND_INS:
        parser.error(f"Only {', '.join(generated.STAND_INS)} can be generated.")

    with generated.data_folder(name, args.data) as data:
        results = run_rounds(name, data, sides, method, args.once)
        workload = method.workload(name, data)
        operations = limit.operations_a_token(workload, data)
    if results.runs:
        print(
            f"{workload.timed_steps} steps were timed, after {workload.warm_up_steps} to warm up."
        )
        print(f"The best matrix rate was {results.best_matrix_rate / 1e9:.0f} GFLOP/s.\n")
        print_table([table_row(results, variant, operations) for variant in results.runs])
        if args.plot:
            args.plot.write_text(plot(results), encoding="utf-8")
    print("", *not_run_lines(results), sep="\n")


if __name__ == "__main__":
    main()
