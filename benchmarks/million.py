"""Flat memory: the same commands on 16,000 rows and on 1.6 million, and the speed of preparing."""

import argparse
import csv
import json
import os
import random
import tempfile
import time
from pathlib import Path

from benchmarks.outside import SNUGFIT, measure
from benchmarks.stock import read_frame
from benchmarks.workloads import DISTILROBERTA

COLUMNS = ["--text", 5, "--label", 0]
MIB = 2**20


def generate(tweets: list[str], rows: int, path: Path) -> None:
    """Distinct tweets, each the start of one and the end of another, sorted by label."""
    draw, words, seen = random.Random(0), [tweet.split() for tweet in tweets], set()
    with path.open("w", encoding="latin-1", errors="ignore", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        while len(seen) < rows:
            first, second = draw.choice(words), draw.choice(words)
            text = " ".join(first[: len(first) // 2 + 1] + second[len(second) // 2 :])
            text = text.encode("latin-1", "ignore").decode("latin-1")
            if text.strip() and text not in seen:
                label, date = 4 * (2 * len(seen) >= rows), "Mon Apr 06 22:19:45 PDT 2009"
                writer.writerow([label, len(seen), date, "NO_QUERY", f"user{len(seen)}", text])
                seen.add(text)


def preparation_speed(path: Path, rounds: int) -> None:
    from snugfit.config.options import ReadOptions
    from snugfit.data.encoders.hub_tokenizer import HubTokenizer
    from snugfit.data.encoders.texts import TextEncoder
    from snugfit.data.reader import Reader
    from snugfit.data.store import open_store
    from snugfit.models.huggingface.hub import load_tokenizer

    with path.open(encoding="latin-1", newline="") as file:
        texts = [row[5] for row in csv.reader(file)]
    for _ in range(rounds):
        tokenizer, began = load_tokenizer(DISTILROBERTA), time.perf_counter()
        for start in range(0, len(texts), 1000):
            tokenizer(texts[start : start + 1000], truncation=True, max_length=144)
        seconds = [time.perf_counter() - began]
        encoder = TextEncoder(HubTokenizer(load_tokenizer(DISTILROBERTA), 144))
        with tempfile.TemporaryDirectory() as os.environ["SNUGFIT_CACHE"]:
            for _ in ("first", "second"):
                began, reader = (
                    time.perf_counter(),
                    Reader(path, ReadOptions.of({"text": 5, "label": 0})),
                )
                with open_store(reader, encoder, lambda *done: None):
                    seconds.append(time.perf_counter() - began)
        bare, first, second = seconds
        print(f"tokenizer {bare:.1f} s, preparing {first:.1f} s ({bare / first:.0%} of its speed),")
        print(f"  preparing again {second:.1f} s", flush=True)


def small_model(folder: Path) -> None:
    """The real tokenizer over a tiny network, since 1.6 million real predictions take hours."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.AutoConfig.from_pretrained(DISTILROBERTA, num_hidden_layers=1, **sizes)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(DISTILROBERTA).save_pretrained(folder)


def peaks(path: Path, folder: Path) -> None:
    out = folder / path.stem
    commands = {
        "train": [
            *(path, *COLUMNS, "--model", DISTILROBERTA, "--out", out),
            *("--max-length", 144, "--max-steps", 5, "--valid-size", 64),
        ],
        "check": [path, *COLUMNS, "--json"],
        "predict": [folder / "small", path, "--text", 5, "--out", folder / "answers.jsonl"],
    }
    for name, arguments in commands.items():
        run = measure([*SNUGFIT, name, *arguments]).checked()
        print(f"{path.name}: {name} peaks at {run.peak_bytes // MIB} MiB, in {run.seconds:.0f} s")
    memory = json.loads((out / "run.json").read_text())["plan"]["memory"]
    state = (memory["gradients"] + memory["optimizer"]) // MIB
    print(
        f"{path.name}: gradients and optimizer state, with the embedding rows', {state} MiB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3, help="of timing the preparation")
    args = parser.parse_args()
    tweets = list(read_frame(args.data / "tweet_sentiment/train.csv")["text"])
    with tempfile.TemporaryDirectory() as scratch:
        folder, os.environ["SNUGFIT_CACHE"] = Path(scratch), scratch
        small_model(folder / "small")
        for rows in (16_000, 1_600_000):
            generate(tweets, rows, path := folder / f"{rows}.csv")
            peaks(path, folder)
        preparation_speed(path, args.rounds)


if __name__ == "__main__":
    main()
