"""The recurrent families: speed beside fastai and Flair, peaks in stated budgets, and scores."""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path

from benchmarks import stock
from benchmarks.outside import SNUGFIT, logged_steps, measure, spread
from benchmarks.workloads import WORKLOADS, flags
from snugfit.data.encoders.subwords import Subwords
from snugfit.data.splits import Order
from snugfit.models.recurrent.vocabulary import read_vocabulary

PEERS = Path(__file__).with_name("recurrent_peers.py")
REVIEWS, WNUT = WORKLOADS["reviews"], WORKLOADS["ner"]
_ULMFIT_STEPS, _FLAIR_STEPS = 7, 24


def train(file: Path, out: Path, *more: object, **options: object) -> int:
    """Returns the peak in MiB."""
    command = [*SNUGFIT, "train", file, "--out", out, "--overwrite", *flags(options), *more]
    return measure(command).checked().peak_bytes >> 20


def peer(python: Path, job: str, out: Path, *more: object) -> int:
    (out / "metrics.jsonl").unlink(missing_ok=True)
    return measure([python, PEERS, job, "--out", out, *more]).checked().peak_bytes >> 20


def speed_of(out: Path, first: int, last: int) -> float:
    steps = [{"seconds": 0}, *logged_steps(out)]
    tokens = sum(step["tokens"] for step in steps[first : last + 1])
    return tokens / (steps[last]["seconds"] - steps[first - 1]["seconds"])


def report(rounds: list[dict[str, tuple[float, int]]], mark: str) -> None:
    print(f"| side | tokens/s | × {mark} | peak MiB |\n| --- | --- | --- | --- |")
    for side in rounds[0]:
        speeds, peaks = zip(*(results[side] for results in rounds), strict=True)
        ratios = [results[side][0] / results[mark][0] for results in rounds]
        print(
            f"| {side} | {spread(list(speeds), 0)} | {spread(ratios, 2)} | {max(peaks)} |",
            flush=True,
        )


def ulmfit_speed(args: argparse.Namespace, out: Path) -> None:
    file, rounds = args.data / REVIEWS.file, []
    options = {"model": "awd-lstm", "batch_size": 16, "clip": 1, "valid_size": 0}
    for _ in range(args.rounds):
        rounds.append(sides := {})
        for ram in ("1536MiB", "3.6GiB"):
            peak = train(file, out / "ours", **options, ram=ram, max_steps=_ULMFIT_STEPS)
            sides[f"snugfit in {ram}"] = speed_of(out / "ours", 2, _ULMFIT_STEPS), peak
        tokens, rows = (
            Subwords(read_vocabulary(out / "ours", "awd-lstm"), 1400),
            stock.read_rows(REVIEWS, file),
        )
        labels, order = stock.labels_of(REVIEWS, rows), Order(len(rows), 16, 0)
        batches = [
            [
                (tokens.before + tokens.encode([text])[0][-1399:], labels.index(label))
                for text, label in map(rows.__getitem__, order.indices(step))
            ]
            for step in range(_ULMFIT_STEPS)
        ]
        (out / "batches.json").write_text(json.dumps(batches))
        peak = peer(args.fastai, "fastai", out / "peer", "--file", out / "batches.json")
        sides["fastai"] = speed_of(out / "peer", 2, _ULMFIT_STEPS), peak
        print(sides, flush=True)
    report(rounds, "fastai")


def _characters(args: argparse.Namespace, out: Path, size: int) -> list[object]:
    peer(args.flair, "characters", out, "--size", size)
    return [
        word
        for way in ("forward", "backward")
        for word in ("--embeddings", out / f"{way}{size}.pt")
    ]


def stacked_speed(args: argparse.Namespace, out: Path) -> None:
    file, embeddings, rounds = args.data / WNUT.file, _characters(args, out, 1024), []
    epoch = -(-len(stock.read_rows(WNUT, file)) // 32)
    for number in range(args.rounds):
        # No round may find another's vectors.
        os.environ["SNUGFIT_CACHE"] = str(out / f"cache{number}")
        options = {"model": "bilstm-crf", "hidden_size": 128, "valid_size": 0}
        our_peak = train(file, out / "ours", *embeddings, **options, max_steps=epoch + _FLAIR_STEPS)
        peak = peer(
            args.flair, "flair", out / "peer", "--file", file, *embeddings, "--steps", _FLAIR_STEPS
        )
        rounds.append(
            {
                "snugfit, first epoch": (speed_of(out / "ours", 1, epoch), our_peak),
                "snugfit, after the first epoch": (
                    speed_of(out / "ours", epoch + 1, epoch + _FLAIR_STEPS),
                    our_peak,
                ),
                "Flair": (speed_of(out / "peer", 3, _FLAIR_STEPS), peak),
            }
        )
        print(rounds[-1], flush=True)
    report(rounds, "Flair")


def show(title: str, peak: int, out: Path) -> None:
    record = json.loads((out / "run.json").read_text())
    print(
        f"{title}: peak {peak} MiB, {record['recoveries']} recoveries, {record['seconds']:.0f} s",
        flush=True,
    )


def ulmfit_peaks(args: argparse.Namespace, out: Path) -> None:
    file, shared = args.data / REVIEWS.file, {"ram": "1536MiB", "valid_size": 16}
    show(
        "language model",
        train(file, lm := out / "lm", **shared, model="awd-lstm", task="lm", max_steps=3),
        lm,
    )
    for size in (16, 256):
        options = shared | {"model": lm, "batch_size": size, "unfreeze_every": 0, "max_steps": 1}
        show(f"batch {size}", train(file, out / "ours", **options), out / "ours")


def _write_tagged(path: Path, rows: list[tuple]) -> Path:
    sentences = ("".join(f"{w}\t{t}\n" for w, t in zip(*row, strict=True)) for row in rows)
    path.write_text("\n".join(sentences), encoding="utf-8")
    return path


def stacked_peaks(args: argparse.Namespace, out: Path) -> None:
    rows, draw = stock.read_rows(WNUT, args.data / WNUT.file), random.Random(0)
    options = {
        "model": "bilstm-crf",
        "batch_size": 192,
        "pool": "min",
        "ram": "1280MiB",
        "epochs": 1,
    }
    file = _write_tagged(out / "long.conll", [*rows, (["see", "ab" * 20_000], ["O", "O"])])
    peak = train(file, out / "ours", *_characters(args, out, 1024), **options, hidden_size=128)
    show("a token of 40,000 characters", peak, out / "ours")
    small = _characters(args, out, 32)
    for count in (12_000, 160_000):
        # One word of each sentence is new, so that sentences differ and the table keeps growing.
        many = [
            ([f"{words[0]}{n}", *words[1:]], tags)
            for n, (words, tags) in enumerate(draw.choices(rows, k=count))
        ]
        file = _write_tagged(out / "many.conll", many)
        show(
            f"{count:,} sentences",
            train(file, out / "ours", *small, **options, hidden_size=16),
            out / "ours",
        )


def tested(folder: Path, file: Path) -> str:
    scores = json.loads(measure([*SNUGFIT, "evaluate", folder, file, "--json"]).checked().stdout)
    seconds = json.loads((folder / "run.json").read_text())["seconds"]
    return f"{scores['accuracy']:.1%} after {seconds:.0f} s"


def sequoia(args: argparse.Namespace, out: Path) -> None:
    training, valid, test = (
        args.data / f"ud_fr_sequoia/fr_sequoia-ud-{n}.conllu" for n in ("train", "dev", "test")
    )
    options = {"model": "char-lstm", "task": "lm", "hidden_size": 256, "batch_size": 16}
    options |= {"max_length": 50, "epochs": 6, "optimizer": "adamw", "lr": 5e-3}
    train(training, out / "forward", **options)
    train(training, out / "backward", "--backward", **options)
    embeddings = ["--embeddings", out / "forward", "--embeddings", out / "backward"]
    options = {"model": "bilstm-crf", "hidden_size": 128, "optimizer": "adamw", "lr": 5e-3}
    options |= {"schedule": "linear", "epochs": 10, "dropout": 0.1, "valid": valid}
    train(training, out / "tagger", *embeddings, **options)
    print("ud_fr_sequoia:", tested(out / "tagger", test), flush=True)


def banking77(args: argparse.Namespace, out: Path) -> None:
    training, test = (args.data / f"banking77/{name}.csv" for name in ("train", "test"))
    new = {"model": "awd-lstm", "hidden_size": 192, "layers": 2}
    train(training, out / "lm", **new, task="lm", batch_size=16, max_length=35, lr=1e-2, epochs=8)
    train(training, out / "untrained", **new, task="lm", lr=1e-9, max_steps=1)
    at_once = {"unfreeze_every": 0, "layer_decay": 1}
    few = {"max_rows": 1000, "epochs": 15, "valid_size": 0}
    for name, recipe in {"default": {}, "at once": at_once, "few labels": at_once | few}.items():
        with_stage = {"model": out / "lm"} | recipe
        # A new model trains all its layers at once by itself.
        without = new | recipe if recipe else {"model": out / "untrained"}
        for side, options in {"with": with_stage, "without": without}.items():
            train(training, out / "ours", **options)
            print(f"banking77, {name}, {side} the stage:", tested(out / "ours", test), flush=True)


def main() -> None:
    jobs = (ulmfit_speed, stacked_speed, ulmfit_peaks, stacked_peaks, sequoia, banking77)
    named = {job.__name__: job for job in jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=named)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--fastai", type=Path, help="the python of an environment with fastai")
    parser.add_argument("--flair", type=Path, help="the python of an environment with Flair")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", type=Path, help="keep the models here")
    args = parser.parse_args()
    for name in args.jobs:
        with tempfile.TemporaryDirectory() as out:
            os.environ["SNUGFIT_CACHE"] = str(Path(out, "cache"))
            named[name](args, args.models or Path(out))


if __name__ == "__main__":
    main()
