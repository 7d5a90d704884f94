"""Train a classifier with and without --calibrate, and compare the two on a test set."""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from torchmetrics.functional.classification import multiclass_calibration_error

import snugfit

# The training file, the test file and the label's column.
SETS = {
    "banking77": ("banking77/train.csv", "banking77/test.csv", "category"),
    "eight_each": ("banking77/eight_each.csv", "banking77/test.csv", "category"),
    "tweet_emotion": ("tweet_emotion/train.csv", "tweet_emotion/test.csv", "label"),
}
FP32 = {"device": "cpu", "precision": "fp32"}


def stock_probabilities(folder: Path, texts: list[str], labels: list[str]) -> np.ndarray:
    pipeline = transformers.pipeline("text-classification", str(folder), device="cpu", top_k=None)
    # Sorted by length, so that little is padding.
    order = np.argsort([len(text) for text in texts])
    answers = pipeline([texts[n] for n in order], batch_size=32, truncation=True)
    by_label = ({entry["label"]: entry["score"] for entry in answer} for answer in answers)
    return np.array([[scores[label] for label in labels] for scores in by_label])[order.argsort()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("--set", choices=SETS, default="eight_each")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--lr", type=float)
    parser.add_argument("--keep", type=Path, help="a folder for the two runs")
    arguments = parser.parse_args()
    train, test, column = SETS[arguments.set]
    train, test = arguments.data / train, arguments.data / test
    with test.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    texts, guesses = [row["text"] for row in rows], []
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("plain", "calibrated"):
            run = snugfit.train(
                train,
                model=arguments.model,
                out=(arguments.keep or Path(scratch)) / name,
                valid_size=0.1,
                lr=arguments.lr,
                calibrate=name == "calibrated",
                **FP32,
            )
            model = snugfit.load(run.out, **FP32)
            scores, answers = model.evaluate(test), model.predict(texts)
            guesses.append([answer.label for answer in answers])
            ours = np.array([list(answer.scores.values()) for answer in answers])
            targets = torch.tensor([model.labels.index(row[column]) for row in rows])
            theirs = multiclass_calibration_error(torch.tensor(ours), targets, len(model.labels))
            print(
                f"{name}: temperature {run.temperature or 1:.3f}, accuracy {scores.accuracy:.4f}, "
                f"loss {scores.loss:.4f}, ece {scores.ece:.6f} (torchmetrics: {theirs:.6f})",
                flush=True,
            )
        difference = np.abs(stock_probabilities(run.out, texts, model.labels) - ours).max()
    changed = sum(a != b for a, b in zip(*guesses, strict=True))
    print(f"{changed} of {len(rows)} labels changed. pipeline differs by at most {difference:.1e}.")


if __name__ == "__main__":
    main()
