"""Timing the sides of a comparison: each in its own process, in turn, for several rounds."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks import limit, outside, peers, stock
from benchmarks.vram import VramPeak
from benchmarks.workloads import WORKLOADS, Workload, snugfit_arguments
from snugfit.engine.devices import find_device

# snugfit captures its CUDA graphs in about its first 10 steps, and peers compile in theirs.
GPU_WARM_UP_STEPS = 30
# `group_by_length` goes from long rows to short ones every 50 steps, so this is three whole cycles.
GPU_TIMED_STEPS = 150


@dataclass(frozen=True)
class Method:
    """What the command line may change. Every side gets the same."""

    rounds: int = 3
    timed_steps: int | None = None
    warm_up_steps: int | None = None
    batch_size: int | None = None
    unsloth: str = sys.executable

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        source = parser.add_mutually_exclusive_group(required=True)
        source.add_argument("--data", type=Path, help="the folder of data sets")
        source.add_argument("--generated", action="store_true", help="random weights, made-up rows")
        for flag, default in {
            "--timed-steps": f"the workload's, or {GPU_TIMED_STEPS} on a GPU",
            "--warm-up-steps": f"the workload's, or {GPU_WARM_UP_STEPS} on a GPU",
            "--batch-size": "the workload's",
        }.items():
            parser.add_argument(flag, type=outside.positive, help=f"default: {default}")
        parser.add_argument("--rounds", type=outside.positive, default=Method.rounds)
        parser.add_argument(
            "--unsloth",
            metavar="PYTHON",
            default=Method.unsloth,
            help="that of an environment with Unsloth, which needs older libraries",
        )

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Method":
        return cls(**{name: getattr(args, name) for name in cls.__dataclass_fields__})

    def workload(self, name: str, data: Path) -> Workload:
        workload = WORKLOADS[name].with_model_in(data)
        if on_gpu():
            workload = replace(
                workload, warm_up_steps=GPU_WARM_UP_STEPS, timed_steps=GPU_TIMED_STEPS
            )
        names = ("timed_steps", "warm_up_steps", "batch_size")
        return replace(workload, **{key: getattr(self, key) for key in names if getattr(self, key)})

    def python_for(self, variant: str) -> str:
        return self.unsloth if peers.name_of(variant) == "unsloth" else sys.executable


@dataclass(frozen=True)
class Run:
    tokens_a_second: float
    matrix_rate: float
    peak_mib: float
    vram_mib: float | None
    start_seconds: float
    """From the command until step 1 begins."""
    first_step_seconds: float
    """From the command until step 1 ends."""
    warm_up_seconds: float
    """From the beginning of step 1 to the end of the warm-up's last step."""


@dataclass
class Results:
    runs: dict[str, list[Run]] = field(default_factory=dict)
    """By variant."""
    not_run: dict[str, str] = field(default_factory=dict)
    """The reason, for each side or variant that has no runs."""

    def values(self, variant: str, name: str) -> list:
        return [getattr(run, name) for run in self.runs[variant]]

    def fastest(self, sides: Iterable[str]) -> str | None:
        """The variant of these sides that won the first round, which is the one that all ran."""
        names = set(sides)
        found = [variant for variant in self.runs if {variant, variant.split("+")[0]} & names]
        return max(found, key=lambda variant: self.runs[variant][0].tokens_a_second, default=None)

    def ratios(self, variant: str, other: str) -> list[float]:
        """Of speeds, for each round that both ran in."""
        pairs = zip(self.runs[variant], self.runs[other], strict=False)
        return [run.tokens_a_second / theirs.tokens_a_second for run, theirs in pairs]

    @property
    def best_matrix_rate(self) -> float:
        return max(run.matrix_rate for runs in self.runs.values() for run in runs)


def on_gpu() -> bool:
    return find_device(None).torch.type == "cuda"


def run_rounds(
    name: str, data: Path, sides: list[str], method: Method, once: Iterable[str] = ()
) -> Results:
    """The sides take turns, so that a slow spell of the machine hits them all.

    The first round tries every variant of each peer, and the later rounds only its fastest.
    """
    results = Results()

    def run_and_record(variant: str) -> None:
        run = run_side(variant, name, data, method)
        results.runs.setdefault(variant, []).append(run)
        print(json.dumps({"side": variant, **vars(run)}), file=sys.stderr, flush=True)

    def can_run(variant: str) -> bool:
        if reason := peers.why_not_run(variant, method.python_for(variant), on_gpu=on_gpu()):
            results.not_run[variant] = reason
        return not reason

    for side in (*sides, *once):
        if peers.name_of(side) == "snugfit":
            run_and_record(side)
        elif can_run(side):
            for variant in filter(can_run, peers.variants(side, on_gpu=on_gpu())):
                try:
                    run_and_record(variant)
                except RuntimeError as error:
                    # Not every model compiles, or has flash attention.
                    print(error, file=sys.stderr)
                    results.not_run[variant] = f"it failed: {str(error).strip().splitlines()[-1]}"
    # Both samplers are ways to tune one Trainer.
    rivals = dict.fromkeys(peers.TUNED if side in peers.TUNED else (side,) for side in sides)
    turns = [variant for group in rivals if (variant := results.fastest(group))]
    for variant in turns * (method.rounds - 1):
        run_and_record(variant)
    return results


def run_side(variant: str, name: str, data: Path, method: Method) -> Run:
    workload, (tool, *settings) = method.workload(name, data), variant.split(":")
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        if tool == "snugfit":
            command = _snugfit_command(workload, data, settings, out)
        else:
            command = peers.command(variant, name, method.python_for(variant))
            command += ["--data", data, "--out", out, "--steps", workload.steps]
            command += ["--batch-size", workload.batch_size]
        rate = limit.matrix_rate()
        vram = VramPeak.of_gpu(find_device(None).torch) if on_gpu() else None
        began, first_step, log_created = time.perf_counter(), [], []

        def meanwhile(process) -> None:
            if vram:
                vram.read(process)
            if not log_created and (out / "metrics.jsonl").exists():
                log_created.append(time.perf_counter() - began)
            if not first_step and (out / "metrics.jsonl").stat().st_size:
                first_step.append(time.perf_counter() - began)
            if "uncached" in settings:
                outside.drop_cached_pages(process)

        measured = outside.measure(command, meanwhile=meanwhile).checked()
        logged = outside.logged_steps(out)
    speed = outside.tokens_a_second(logged, workload.warm_up_steps)
    start_seconds = first_step[0] - logged[0]["seconds"]
    warm_up_seconds = logged[workload.warm_up_steps - 1]["seconds"]
    if workload.kind == "preference" and tool == "snugfit":
        # TRL runs the reference in every step, so our pass before step 1 counts too. It begins
        # when the log is created, and covers every step's rows and the validation's.
        reference = (start_seconds - log_created[0]) * workload.timed_steps / (workload.steps + 1)
        seconds = logged[-1]["seconds"] - warm_up_seconds
        speed *= seconds / (seconds + reference)
    return Run(
        tokens_a_second=speed,
        matrix_rate=max(rate, limit.matrix_rate()),
        peak_mib=measured.peak_bytes / 2**20,
        vram_mib=vram.bytes / 2**20 if vram else None,
        start_seconds=start_seconds,
        first_step_seconds=first_step[0],
        warm_up_seconds=warm_up_seconds,
    )


def _snugfit_command(workload: Workload, data: Path, settings: list[str], out: Path) -> list:
    file = data / workload.file
    if workload.kind == "preference":
        rows = map(json.dumps, stock.preferences(file))
        (file := out.with_name("rows.jsonl")).write_text("\n".join(rows))
    command = [*outside.SNUGFIT, "train", *snugfit_arguments(workload, file), "--out", out]
    command += ["--max-steps", workload.steps, "--valid-size", min(workload.batch_size, 32)]
    # The peers neither validate nor save between steps, so snugfit does both only after the last.
    command += ["--valid-every", workload.steps, "--checkpoint-every", "24h"]
    for setting in settings:
        if setting != "uncached":
            memory, _, size = setting.rpartition("=")
            command += [f"--{memory or 'ram'}", size]
    return command
