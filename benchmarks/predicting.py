"""`predict` on tweets, beside a stock pipeline at its best batch size and the same precision."""

import argparse
import tempfile
import time
from pathlib import Path

import transformers

import snugfit
from benchmarks import stock
from benchmarks.outside import spread
from benchmarks.workloads import WORKLOADS
from snugfit.engine.devices import DTYPES, find_device

_TEXTS, _BATCH_SIZES = 512, (1, 4, 8, 16, 64)


def timed(answer, texts: list[str]) -> tuple[float, list[str]]:
    began = time.perf_counter()
    labels = answer(texts)
    return len(texts) / (time.perf_counter() - began), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    args, workload, device = parser.parse_args(), WORKLOADS["tweets"], find_device(None)
    texts = [text for text, _ in stock.read_rows(workload, args.data / workload.file)[:_TEXTS]]
    with tempfile.TemporaryDirectory() as out:
        options = {"model": workload.model, "max_steps": 2, "valid_size": 0, "max_length": 144}
        snugfit.train(args.data / workload.file, out=out, **options)
        model, dtype = snugfit.load(out), DTYPES[device.best_precision()]
        pipeline = transformers.pipeline(
            "text-classification", out, dtype=dtype, device=device.torch
        )

        def piped(size: int):
            return lambda rows: [answer["label"] for answer in pipeline(rows, batch_size=size)]

        trials = {size: timed(piped(size), texts[:192])[0] for size in _BATCH_SIZES}
        print(
            "The pipeline's texts a second by batch size:",
            {k: round(v, 1) for k, v in trials.items()},
        )
        sides = (
            lambda rows: [a.label for a in model.predict(rows)],
            piped(max(trials, key=trials.get)),
        )
        rounds = [[timed(side, texts) for side in sides] for _ in range(args.rounds)]
    ours, theirs = ([speed for speed, _ in side] for side in zip(*rounds, strict=True))
    ratios = [speed / other for speed, other in zip(ours, theirs, strict=True)]
    agreed = sum(map(str.__eq__, *(labels for _, labels in rounds[0])))
    print(f"predict {spread(ours, 1)}, pipeline {spread(theirs, 1)}, ratio {spread(ratios, 2)}")
    print(f"They agree on {agreed} of {len(texts)} labels.")


if __name__ == "__main__":
    main()
