"""Count a step's device operations on the simulated GPU, beside those of the stock model.

snugfit's count is of a whole step, with clipping and the update. Its first step runs eagerly but
for the update, and its cheapest is replayed. The stock model's count is of its forward and backward
passes alone, on the first batch of the file.
"""

import argparse
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers

import snugfit
from benchmarks import stock
from benchmarks.workloads import WORKLOADS
from snugfit.engine.devices import DTYPES, find_device
from snugfit.training.learner import Learner
from tests.simulated_gpu.operations import Operations
from tests.simulated_gpu.simulator import ARCHITECTURES, install


def of_steps(rows, **options) -> list[int]:
    step, counts = Learner.step, []

    def counted(*arguments):
        with Operations() as operations:
            result = step(*arguments)
        counts.append(operations.counts.total())
        return result

    with tempfile.TemporaryDirectory() as out, mock.patch.object(Learner, "step", counted):
        snugfit.train(rows, out=out, device="cuda", valid_size=0, **options)
    return counts


def of_stock_model(model: torch.nn.Module, batch: dict) -> int:
    gpu = find_device("cuda")
    model.train().to(gpu.torch)
    with Operations() as operations:
        with torch.autocast(gpu.torch.type, DTYPES[gpu.best_precision()]):
            loss = model(**{name: tensor.to(gpu.torch) for name, tensor in batch.items()}).loss
        loss.backward()
    return operations.counts.total()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--gpu", choices=ARCHITECTURES, default="turing")
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()
    os.environ["USE_HUB_KERNELS"] = "0"
    install(args.gpu)
    print("| workload | first step | replayed step | stock forward and backward |")
    for name in args.workloads:
        workload, path = WORKLOADS[name], args.data / WORKLOADS[name].file
        options = {key: getattr(workload, key) for key in ("model", "batch_size", "max_length")}
        ours = of_steps(path, max_steps=args.steps, **options, **workload.options)
        rows = stock.read_rows(workload, path)
        labels = stock.labels_of(workload, rows)
        tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
        features = stock.features(workload, rows[: workload.batch_size], tokenizer, labels)
        batch = stock.collator(workload, tokenizer)(features)
        theirs = of_stock_model(stock.new_model(workload, labels), batch)
        print(f"| {name} | {ours[0]} | {min(ours)} | {theirs} |", flush=True)


if __name__ == "__main__":
    main()
