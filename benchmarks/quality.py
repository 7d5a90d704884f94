"""Macro-F1 after one epoch of tweet_emotion with one recipe, scored by a stock pipeline."""

import argparse
import sys
import tempfile
from pathlib import Path

import transformers
from sklearn.metrics import f1_score

import snugfit
from benchmarks.outside import SNUGFIT, measure
from benchmarks.trainer_peer import read_frame
from benchmarks.workloads import WORKLOADS, snugfit_arguments


def stock_labels(folder: Path, texts: list[str]) -> list[str]:
    order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
    classify = transformers.pipeline("text-classification", str(folder))
    answers = dict(zip(order, classify([texts[row] for row in order], batch_size=32), strict=True))
    return [answers[row]["label"] for row in range(len(texts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--models", type=Path, help="keep the models here, and reuse them")
    args = parser.parse_args()
    test = read_frame(args.data / "tweet_emotion/test.csv")
    texts = list(test["text"])
    commands = {
        "trainer": [
            *(sys.executable, "-m", "benchmarks.trainer_peer", "emotion", "default"),
            *("--data", args.data, "--whole-epoch"),
        ],
        "snugfit": [
            *(*SNUGFIT, "train", *snugfit_arguments(WORKLOADS["emotion"], args.data)),
            *("--epochs", 1, "--valid-size", 0),
        ],
    }
    with tempfile.TemporaryDirectory() as scratch:
        for seed in args.seeds:
            for side, command in commands.items():
                out = Path(args.models or scratch, f"{side}{seed}")
                if not (out / "README.md").exists() and not (out / "training_args.bin").exists():
                    measure([*command, "--out", out, "--seed", seed]).checked()
                labels = stock_labels(out, texts)
                score = 100 * f1_score(test["label"], labels, average="macro")
                print(f"{side}, seed {seed}: macro-F1 {score:.1f}", flush=True)
            own = [answer.label for answer in snugfit.load(out).predict(texts)]
            same = sum(ours == stock for ours, stock in zip(own, labels, strict=True))
            print(f"predict gives the pipeline's label for {same} of {len(texts)} rows", flush=True)


if __name__ == "__main__":
    main()
