"""Train on a few rows with no options, beside a linear model of the frozen encoder and SetFit."""

import argparse
import collections
import csv
import json
import os
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import transformers
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler, normalize

import snugfit
from benchmarks.outside import SNUGFIT, measure
from benchmarks.workloads import MINILM, flags

SIDES = ("snugfit", "no_fit_head", "frozen", "setfit")
_COMPARED_ROWS = 100


def _labelled(file: Path) -> list[dict]:
    with file.open(newline="", encoding="utf-8") as lines:
        return [{"text": text, "label": label} for text, label in csv.reader(lines)][1:]


def _with_lists(file: Path) -> list[dict]:
    cells = (line.split("\t") for line in file.read_text("utf-8").rstrip("\n").split("\n"))
    return [{"text": text, "label": labels.split(",")} for text, labels, _ in cells]


def _with_scores(file: Path) -> list[dict]:
    """A tweet's sentiment as -1, 0 or 1."""
    scores = {"negative": -1.0, "neutral": 0.0, "positive": 1.0}
    return [row | {"label": scores[row["label"]]} for row in _labelled(file)]


@dataclass(frozen=True)
class FewShot:
    train: str
    test: str
    read: Callable[[Path], list[dict]]
    metric: str
    rows_of_each: int | None = None
    """How many training rows to draw for each label. None takes the whole file."""
    options: dict = field(default_factory=dict)

    def draw(self, data: Path, seed: int) -> list[dict]:
        rows, taken = self.read(data / self.train), []
        if self.rows_of_each is None:
            return rows
        random.Random(seed).shuffle(rows)
        counts = collections.Counter()
        for row in rows:
            labels = row["label"] if isinstance(row["label"], list) else [row["label"]]
            if min(counts[label] for label in labels) < self.rows_of_each:
                counts.update(labels)
                taken.append(row)
        return taken


SETS = {
    "banking77": FewShot("banking77/eight_each.csv", "banking77/test.csv", _labelled, "accuracy"),
    "emotion": FewShot(
        "tweet_emotion/train.csv", "tweet_emotion/test.csv", _labelled, "accuracy", 16
    ),
    "goemotions": FewShot(
        "goemotions/train.tsv", "goemotions/test.tsv", _with_lists, "micro_f1", 16
    ),
    "sentiment": FewShot(
        *("tweet_sentiment/train.csv", "tweet_sentiment/valid.csv", _with_scores, "pearson", 40),
        options={"task": "regress"},
    ),
}


def _write(rows: list[dict], file: Path) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def _cpu_seconds_of_children() -> float:
    return os.times().children_user + os.times().children_system


def _largest_difference(out: Path, rows: list[dict]) -> float:
    """Between the probabilities or values of `predict` and of the stock pipeline, in fp32."""
    texts = [row["text"] for row in rows[:_COMPARED_ROWS]]
    ours = snugfit.load(out, precision="fp32").predict(texts)
    theirs = transformers.pipeline("text-classification", str(out))(texts, top_k=None)
    return max(
        abs((answer.scores[one["label"]] if answer.scores else answer.value) - one["score"])
        for answer, ranked in zip(ours, theirs, strict=True)
        for one in ranked
    )


def with_snugfit(shot: FewShot, model: str, train: Path, test: Path, *more: str) -> dict:
    out, before = train.with_name("out"), _cpu_seconds_of_children()
    command = [*SNUGFIT, "train", train, "--model", model, "--out", out, "--overwrite"]
    peak = measure([*command, *flags(shot.options), *more]).checked().peak_bytes
    result = {"seconds": _cpu_seconds_of_children() - before, "peak_mib": peak >> 20}
    result["steps"] = json.loads((out / "run.json").read_text())["steps"]
    return {"score": getattr(snugfit.evaluate(out, test), shot.metric)} | result


def with_frozen_encoder(shot: FewShot, model: str, train: list[dict], test: list[dict]) -> dict:
    """The best score on the test rows of eight linear models, which flatters this side."""
    from sentence_transformers import SentenceTransformer

    vectors = SentenceTransformer(model).encode([row["text"] for row in train + test])
    targets = [row["label"] for row in train + test]
    is_multi_label = isinstance(targets[0], list)
    targets = MultiLabelBinarizer().fit_transform(targets) if is_multi_label else np.array(targets)
    standardised = StandardScaler().fit(vectors[: len(train)]).transform(vectors)
    scores, wanted = [], targets[len(train) :]
    for inputs in (normalize(vectors), standardised / vectors.shape[1] ** 0.5):
        for strength in (1, 10, 100, 1000):
            # About the weight that snugfit gives to the labels that a row has.
            weights = {0: 1, 1: 5} if is_multi_label else None
            linear = LogisticRegression(C=strength, class_weight=weights, max_iter=1000)
            linear = OneVsRestClassifier(linear) if is_multi_label else linear
            linear = Ridge(1 / strength) if shot.metric == "pearson" else linear
            linear.fit(inputs[: len(train)], targets[: len(train)])
            found = linear.predict(inputs[len(train) :])
            if shot.metric == "pearson":
                scores.append(np.corrcoef(found, wanted)[0, 1])
            else:
                # With one label a row, this is the accuracy.
                scores.append(f1_score(wanted, found, average="micro"))
    return {"score": float(max(scores))}


def with_setfit(args: argparse.Namespace, train: Path, test: Path) -> dict:
    command = [args.setfit, "-m", "benchmarks.setfit_peer", args.model, train, test]
    command += flags({"num_iterations": args.num_iterations} if args.num_iterations else {})
    printed = measure(command + ["--bf16"] * args.bf16).checked().stdout
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES[:3])
    parser.add_argument("--seed", type=int, default=0, help="of the draw of training rows")
    parser.add_argument("--setfit", default=sys.executable, help="a Python that has SetFit")
    parser.add_argument("--num-iterations", type=int, help="SetFit's; default: every pair of rows")
    parser.add_argument("--bf16", action="store_true", help="SetFit multiplies matrices in bf16")
    args = parser.parse_args()
    for name in args.sets:
        shot = SETS[name]
        rows = shot.draw(args.data, args.seed), shot.read(args.data / shot.test)
        with tempfile.TemporaryDirectory() as scratch:
            files = [_write(some, Path(scratch, f"{n}.jsonl")) for n, some in enumerate(rows)]
            for side in args.sides:
                if side == "frozen":
                    result = with_frozen_encoder(shot, args.model, *rows)
                elif side == "setfit":
                    result = with_setfit(args, *files)
                elif side == "no_fit_head":
                    result = with_snugfit(shot, args.model, *files, "--no-fit-head")
                else:
                    result = with_snugfit(shot, args.model, *files)
                    result["off_pipeline"] = _largest_difference(Path(scratch, "out"), rows[1])
                figures = ", ".join(f"{key} {value:.4g}" for key, value in result.items())
                print(f"{name} ({len(rows[0])} rows, {shot.metric}), {side}: {figures}", flush=True)


if __name__ == "__main__":
    main()
