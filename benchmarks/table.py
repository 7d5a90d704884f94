"""The speed table: each workload beside its fastest peer, on a GPU if there is one."""

import argparse
import statistics

from benchmarks import generated, limit, peers, speed
from benchmarks.outside import spread
from benchmarks.rounds import Method, Results, on_gpu, run_rounds
from benchmarks.workloads import GPU_TARGETS, WORKLOADS
from snugfit.engine.devices import find_device


def verdict(name: str, results: Results, peer: str | None) -> str:
    """Whether the GPU target is met. That of `chats` also allows no more VRAM than Unsloth's."""
    if name not in GPU_TARGETS:
        return ""
    target = f"{GPU_TARGETS[name]}×"
    is_chat, unsloth = WORKLOADS[name].kind == "chat", results.fastest(["unsloth"])
    if not peer or (is_chat and not (unsloth and results.fastest(["liger"]))):
        return f"{target}: not judged, since a peer was not run"
    if statistics.median(results.ratios("snugfit", peer)) < GPU_TARGETS[name]:
        return f"{target}: missed"
    if is_chat:
        ours, theirs = (results.values(variant, "vram_mib") for variant in ("snugfit", unsloth))
        if None in ours:
            return f"{target}: not judged, since VRAM was not read"
        if max(ours) > max(theirs):
            return f"{target}: missed, with more VRAM than Unsloth's {max(theirs):.0f} MiB"
    return f"{target}: met"


def table_row(
    name: str, results: Results, peer: str | None, operations_a_token: float | None, *, gpu: bool
) -> dict[str, str]:
    def median_speed(results: Results, variant: str, field: str) -> str:
        return f"{statistics.median(results.values(variant, field)):.0f}"

    def both_sides(title: str, cell, field: str) -> dict[str, str]:
        theirs = cell(results, peer, field) if peer else ""
        return {title: cell(results, "snugfit", field), f"peer's {title}": theirs}

    row = {"workload": f"`{name}`", "peer": peer or "none was run"}
    row |= both_sides("tokens/s", median_speed, "tokens_a_second")
    row["ratio"] = spread(results.ratios("snugfit", peer), 2) if peer else ""
    if gpu:
        row["target"] = verdict(name, results, peer)
        row |= both_sides("VRAM MiB", speed.peak, "vram_mib")
        row |= both_sides("warm-up, s", speed.seconds, "warm_up_seconds")
    row["share of limit"] = speed.share_of_limit(results, "snugfit", operations_a_token)
    row |= both_sides("RAM MiB", speed.peak, "peak_mib")
    return row | both_sides("start-up, s", speed.seconds, "start_seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Method.add_options(parser)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=generated.STAND_INS,
        default=list(GPU_TARGETS),
        help="default: all but chats-8b",
    )
    parser.add_argument(
        "--samplers",
        nargs="+",
        choices=peers.TUNED,
        default=peers.TUNED,
        help="the Trainer's; the fastest counts",
    )
    args = parser.parse_args()
    method, device, notes = Method.of(args), find_device(None), []
    print(f"On {device.torch} in {device.best_precision()}.\n")
    for name in args.only:
        rivals = peers.CHAT_PEERS if WORKLOADS[name].kind == "chat" else args.samplers
        with generated.data_folder(name, args.data) as data:
            results = run_rounds(name, data, ["snugfit", *rivals], method)
            workload = method.workload(name, data)
            operations = limit.operations_a_token(workload, data)
        row = table_row(name, results, results.fastest(rivals), operations, gpu=on_gpu())
        speed.print_table([row], header=not notes)
        steps = (
            f"{workload.timed_steps} steps were timed, after {workload.warm_up_steps} to warm up."
        )
        notes.append(" ".join([f"- `{name}`:", steps, *speed.not_run_lines(results)]))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
