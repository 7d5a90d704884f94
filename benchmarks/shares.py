"""Where a step's time goes, by torch's profiler."""

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from benchmarks.workloads import BETAS, RECIPE, WORKLOADS
from snugfit.config.options import TrainOptions
from snugfit.engine import host
from snugfit.records.events import Stepped
from snugfit.training.launcher import train
from snugfit.training.signals import StopRequest

KINDS = {
    "matrix products": r"aten::(add)?mm_?$",
    "attention's products": r"bmm|scaled_dot",
    "optimizer": r"_fused_|aten::dot|aten::fill_|aten::zero_",
    "activations, norms, softmax": r"gelu|norm|softmax|exp|tanh",
    "copies and gathers": r"copy_|index|cat|gather|clone",
    "other arithmetic": r"^aten::",
    "Python, masks, freeing": r"",
}


def milliseconds_a_step(name: str, data: Path, steps: int) -> Counter[str]:
    workload, profiler = WORKLOADS[name], torch.profiler.profile()

    def listen(event: object) -> None:
        if isinstance(event, Stepped) and event.step in (1, steps + 1):
            profiler.start() if event.step == 1 else profiler.stop()

    options = {key: getattr(workload, key) for key in ("model", "batch_size", "max_length")}
    # The profiler's own memory would set off trims, whose page faults a real run does not have.
    with tempfile.TemporaryDirectory() as out, mock.patch.object(host, "trim"):
        options |= {"betas": BETAS, "out": out, "max_steps": steps + 1, "valid_size": 0}
        train(
            data / workload.file,
            TrainOptions.of(RECIPE | workload.options | options),
            listen,
            StopRequest(None),
        )
    times: Counter[str] = Counter()
    for event in profiler.key_averages():
        kind = next(kind for kind, names in KINDS.items() if re.search(names, event.key))
        times[kind] += event.self_cpu_time_total / 1000 / steps
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--data", type=Path, required=True)
    args = parser.parse_args()
    host.tune_process()
    header = ["workload", "step, ms", "with only its products", *KINDS]
    print("|", " | ".join(header), "|\n|" + " --- |" * len(header))
    for name in args.workloads:
        times = milliseconds_a_step(name, args.data, steps=WORKLOADS[name].timed_steps // 3)
        products = sum(time for kind, time in times.items() if kind.endswith("products"))
        cells = [f"{times.total():.0f}", f"{products:.0f}"]
        cells += [f"{times[kind] / times.total():.0%}" for kind in KINDS]
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
