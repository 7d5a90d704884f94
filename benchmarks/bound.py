"""Does the budget hold? Short runs over models, lengths, batch sizes and budgets, from outside."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.outside import SNUGFIT, logged_steps, measure
from benchmarks.workloads import DISTILROBERTA

MIB = 2**20
TINY = "google/bert_uncased_L-2_H-128_A-2"
MINI = "sentence-transformers/all-MiniLM-L6-v2"
TWEETS, REVIEWS = "tweet_sentiment/train.csv", "movie_reviews/train.jsonl"
# model, data, max length, batch size, steps
JOBS = [
    (TINY, TWEETS, 144, 256, 10),
    (TINY, REVIEWS, 512, 32, 4),
    (MINI, "banking77/train.csv", 64, 16, 16),
    (MINI, REVIEWS, 512, 4, 3),
    (DISTILROBERTA, TWEETS, 144, 16, 4),
    (DISTILROBERTA, REVIEWS, 512, 1, 3),
    ("distilbert/distilbert-base-uncased", REVIEWS, 128, 4, 3),
    ("answerdotai/ModernBERT-base", REVIEWS, 192, 1, 3),
    ("distilbert/distilgpt2", TWEETS, 64, 8, 3),
    ("sentence-transformers/all-mpnet-base-v2", REVIEWS, 96, 2, 3),
]
TIMES_THE_LEAST_BUDGET = (1, 1.25, 2.5)


def sweep(data: Path, jobs: list[tuple]) -> None:
    print("| model | length | batch | budget | peak | ÷ forecast | time ÷ forecast | recoveries |")
    print("|" + " --- |" * 8)
    for model, file, length, batch, steps in jobs:
        job = [data / file, "--model", model, "--max-length", length, "--batch-size", batch]
        job += ["--max-steps", steps, "--valid-size", 4, "--device", "cpu"]
        refusal = measure([*SNUGFIT, "plan", *job, "--ram", "100MiB", "--json"])
        least = json.loads(refusal.stdout)["min_ram_bytes"]
        for factor in TIMES_THE_LEAST_BUDGET:
            budget = int(least * factor)
            plan = measure([*SNUGFIT, "plan", *job, "--ram", budget, "--json"]).checked()
            forecast = json.loads(plan.stdout)
            with tempfile.TemporaryDirectory() as out:
                run = measure([*SNUGFIT, "train", *job, "--ram", budget, "--out", out]).checked()
                record = json.loads(Path(out, "run.json").read_text())
            peak = max(run.peak_bytes, plan.peak_bytes)
            cells = [
                *(model, length, batch, budget // MIB),
                f"{peak // MIB}{' OVER' * (peak > budget)}",
                f"{run.peak_bytes / forecast['peak_ram_bytes']:.2f}",
                f"{record['seconds'] / forecast['seconds']:.2f}",
                record["recoveries"],
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def creep(data: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        job = [data / TWEETS, "--model", TINY, "--max-steps", 2000, "--batch-size", 16]
        run = measure([*SNUGFIT, "train", *job, "--out", out, "--device", "cpu"]).checked()
        held = [step["ram_bytes"] // MIB for step in logged_steps(Path(out))]
    print("Most MiB in each 200 steps:", [max(held[n : n + 200]) for n in range(0, 2000, 200)])
    print("Peak from outside:", run.peak_bytes // MIB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["sweep", "creep"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--jobs", type=int, nargs="+", default=range(len(JOBS)))
    args = parser.parse_args()
    if args.what == "sweep":
        sweep(args.data, [JOBS[number] for number in args.jobs])
    else:
        creep(args.data)


if __name__ == "__main__":
    main()
