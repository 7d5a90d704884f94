"""Train with snugfit and with the Trainer by one recipe, and score both as stock models."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from seqeval.metrics import f1_score as span_f1
from sklearn.metrics import f1_score

import snugfit
from benchmarks import stock
from benchmarks.outside import SNUGFIT, measure
from benchmarks.workloads import TRIALS, Trial, snugfit_arguments


def stock_score(trial: Trial, folder: Path, data: Path) -> float:
    """F1 or Pearson's r in points, or perplexity."""
    workload, kind = trial.workload, trial.workload.kind
    auto = stock.AUTO_CLASSES.get(kind, transformers.AutoModelForSequenceClassification)
    model, tokenizer = (
        auto.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    labels = [model.config.id2label[number] for number in range(model.config.num_labels)]
    rows = stock.read_rows(workload, data / trial.test_file)[: trial.test_rows]
    features = sorted(
        stock.features(workload, rows, tokenizer, labels), key=lambda f: len(f["input_ids"])
    )
    collate, found, wanted, losses = stock.collator(workload, tokenizer), [], [], []
    # Both sides get the same masks.
    torch.manual_seed(0)
    for start in range(0, len(features), 4):
        batch = collate(features[start : start + 4])
        with torch.no_grad():
            outputs = model(**batch)
        if kind in ("masked", "causal"):
            losses.append((float(outputs.loss.nan_to_num()), int((batch["labels"] >= 0).sum())))
        else:
            found += outputs.logits.numpy().tolist()
            wanted += batch["labels"].tolist()
    if losses:
        means, counts = zip(*losses, strict=True)
        return float(np.exp(np.average(means, weights=counts)))
    if kind == "tag":
        guessed = [
            [labels[np.argmax(logits)] for logits, tag in zip(*row, strict=True) if tag >= 0]
            for row in zip(found, wanted, strict=True)
        ]
        return 100 * span_f1([[labels[tag] for tag in row if tag >= 0] for row in wanted], guessed)
    if kind == "regress":
        return 100 * np.corrcoef(np.ravel(found), wanted)[0, 1]
    if kind == "multi-label":
        return 100 * f1_score(wanted, np.array(found) > 0, average="micro")
    return 100 * f1_score(wanted, np.argmax(found, 1), average="macro")


def agreement(trial: Trial, folder: Path, data: Path) -> str:
    """Between `predict` and the stock pipeline, on the first test rows. Both run in fp32."""
    kind, model = trial.workload.kind, snugfit.load(folder, max_new_tokens=12, precision="fp32")
    count = 20 if kind == "causal" else 300
    given = [row for row, _ in stock.read_rows(trial.workload, data / trial.test_file)[:count]]
    name = {"tag": "token-classification", "masked": "fill-mask", "causal": "text-generation"}
    pipeline = transformers.pipeline(name.get(kind, "text-classification"), str(folder))
    if kind == "tag":
        ours = [answer.tags for answer in model.predict([{"words": words} for words in given])]
        theirs = [_first_tags(pipeline, words) for words in given]
    elif kind == "masked":
        texts = [f"{text[:80]} {pipeline.tokenizer.mask_token} {text[80:160]}" for text in given]
        ours = [answer.words[0] for answer in model.predict(texts)]
        theirs = [answers[0]["token_str"].strip() for answers in pipeline(texts)]
    elif kind == "causal":
        texts = [text[:60] for text in given]
        ours = [answer.completion for answer in model.predict(texts)]
        written = pipeline(
            texts,
            do_sample=False,
            max_new_tokens=12,
            return_full_text=False,
            clean_up_tokenization_spaces=False,
        )
        theirs = [answers[0]["generated_text"] for answers in written]
    elif kind == "regress":
        theirs = [
            pipeline({"text": first, "text_pair": second})["score"] for first, second in given
        ]
        pairs = zip(model.predict(given), theirs, strict=True)
        ours = [other if abs(answer.value - other) < 1e-3 else None for answer, other in pairs]
    else:
        ours = [
            answer.labels if kind == "multi-label" else [answer.label]
            for answer in model.predict(given)
        ]
        ranked = pipeline(given, top_k=None, truncation=True, max_length=trial.workload.max_length)
        chosen = (
            [a for a in row if a["score"] > 0.5] if kind == "multi-label" else row[:1]
            for row in ranked
        )
        theirs = [[answer["label"] for answer in row] for row in chosen]
    return f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(given)}"


def _first_tags(pipeline, words: list[str]) -> list[str]:
    tokens = pipeline(" ".join(words), ignore_labels=[])
    starts = np.cumsum([0, *(len(word) + 1 for word in words)])[:-1]
    return [next((t["entity"] for t in tokens if t["end"] > start), "O") for start in starts]


def train(side: str, name: str, seed: int, data: Path, out: Path) -> None:
    trial = TRIALS[name]
    if side == "trainer":
        command = [sys.executable, "-m", "benchmarks.trainer_peer", name, "default", "--data", data]
    else:
        file = data / trial.workload.file
        if trial.train_rows:
            lines = file.read_bytes().splitlines(keepends=True)[: trial.train_rows]
            (file := out.with_suffix(file.suffix)).write_bytes(b"".join(lines))
        command = [*SNUGFIT, "train", *snugfit_arguments(trial.workload, file)]
        command += ["--max-steps", trial.steps, "--valid-size", 0]
    measure([*command, "--out", out, "--seed", seed]).checked()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="+", choices=TRIALS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--models", type=Path, help="keep the models here, and reuse them")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.trials:
            for side in ("trainer", "snugfit"):
                scores = []
                for seed in args.seeds:
                    out = Path(args.models or scratch, f"{name}-{side}{seed}")
                    if (
                        not (out / "README.md").exists()
                        and not (out / "training_args.bin").exists()
                    ):
                        train(side, name, seed, args.data, out)
                    scores.append(stock_score(TRIALS[name], out, args.data))
                each = ", ".join(f"{score:.2f}" for score in scores)
                print(f"{name}, {side}: {statistics.fmean(scores):.2f} ({each})", flush=True)
            print(
                f"{name}: the pipeline agrees on {agreement(TRIALS[name], out, args.data)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
