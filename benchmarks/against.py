"""Time this checkout of snugfit beside another one, on the CPU.

Each checkout trains in its own process, without validation. The two take turns: one is suspended
while the other makes a round's steps. So each starts only once, and both see the same batches.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from benchmarks.outside import SNUGFIT, high_water_mark, logged_steps, positive, spread
from benchmarks.workloads import WORKLOADS, snugfit_arguments

THIS_CHECKOUT = Path(__file__).parents[1]
POLL_SECONDS = 0.01


class Training:
    """A checkout's `snugfit train`, which goes on until it is closed."""

    def __init__(self, checkout: Path, job: list, folder: Path) -> None:
        self._checkout, self._out, self._errors = checkout, folder / "out", folder / "stderr"
        self._log_bytes, self._logged = 0, []
        command = [str(word) for word in (*SNUGFIT, "train", *job, "--out", self._out)]
        # PYTHONPATH comes before any installed snugfit.
        environment = {"PYTHONPATH": str(checkout.resolve() / "src"), "SNUGFIT_CACHE": str(folder)}
        with self._errors.open("w") as errors:
            self.process = psutil.Popen(
                command, stdout=errors, stderr=errors, env=os.environ | environment
            )

    def logged(self) -> list[dict]:
        if self.process.poll() is not None:
            raise RuntimeError(f"{self._checkout} stopped:\n{self._errors.read_text()[-3000:]}")
        log = self._out / "metrics.jsonl"
        if log.exists() and (size := log.stat().st_size) != self._log_bytes:
            self._log_bytes, self._logged = size, logged_steps(self._out)
        return self._logged

    def take_turn(self, steps: int) -> float:
        """Tokens a second, timed from outside, since the process's clock includes its pauses."""
        done, began = len(self.logged()), time.perf_counter()
        self.process.resume()
        while len(self.logged()) < done + steps:
            time.sleep(POLL_SECONDS)
        self.process.suspend()
        seconds = time.perf_counter() - began
        return sum(step["tokens"] for step in self.logged()[done:]) / seconds

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()


def warm_up(trainings: list[Training], steps: int) -> None:
    """They start at the same time, and each is suspended as soon as it has made these steps."""
    running = list(trainings)
    while running:
        time.sleep(POLL_SECONDS)
        for training in [training for training in running if len(training.logged()) >= steps]:
            training.process.suspend()
            running.remove(training)


def table_row(name: str, args: argparse.Namespace) -> list[str]:
    workload = WORKLOADS[name].with_model_in(args.data)
    steps = args.timed_steps or workload.timed_steps
    job = snugfit_arguments(workload, args.data / workload.file)
    job += ["--device", "cpu", "--precision", args.precision, "--valid-size", 0]
    job += ["--ram", args.ram] if args.ram else []
    # The spare steps keep the run from ending, and so from saving, during a turn.
    max_steps = args.warm_up_steps + args.rounds * steps + 100
    job += ["--max-steps", max_steps, "--checkpoint-every", "24h"]
    with ExitStack() as stack:
        speeds: dict[Training, list[float]] = {}
        for checkout in (THIS_CHECKOUT, args.checkout):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            speeds[stack.enter_context(closing(Training(checkout, job, folder)))] = []
        turns, ratios = list(speeds), []
        warm_up(turns, args.warm_up_steps)
        for _ in range(args.rounds):
            for training in turns:
                speeds[training].append(training.take_turn(steps))
            this, other = (values[-1] for values in speeds.values())
            ratios.append(this / other)
            print(f"{name}: {this:.1f} tokens/s against {other:.1f}", file=sys.stderr, flush=True)
            # A machine that is slowing down would otherwise always favour the same side.
            turns.reverse()
        return [
            f"`{name}`",
            *(f"{statistics.median(values):.0f}" for values in speeds.values()),
            spread(ratios, 3),
            *(str(high_water_mark(training.process) // 2**20) for training in speeds),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the other checkout's top folder")
    # The preferences are not a file: `benchmarks.speed` makes them from another data set.
    names = [name for name, workload in WORKLOADS.items() if workload.kind != "preference"]
    parser.add_argument("workloads", nargs="+", choices=names)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--timed-steps", type=positive, help="a round; default: the workload's")
    parser.add_argument("--warm-up-steps", type=positive, default=1)
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--ram", help="for each side; without it, each takes what it finds free")
    args = parser.parse_args()
    # Without this check, the installed snugfit would silently stand in for a mistyped checkout.
    if not (args.checkout / "src/snugfit/__init__.py").exists():
        parser.error(f"{args.checkout} has no src/snugfit.")
    print("| workload | tokens/s | the other's | ratio | peak MiB | the other's |")
    print("|" + " --- |" * 6, flush=True)
    for name in args.workloads:
        print("|", " | ".join(table_row(name, args)), "|", flush=True)


if __name__ == "__main__":
    main()
