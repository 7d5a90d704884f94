"""A hand-written BERT loop with and without Guard: its peak, and its first gradient."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import snugfit
from benchmarks.outside import measure

HEADS = {
    "classifier": transformers.AutoModelForSequenceClassification,
    "tagger": transformers.AutoModelForTokenClassification,
    "masked": transformers.AutoModelForMaskedLM,
}
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RAM = "1280MiB"


def loop(head: str, data: Path, gradient_file: str, guarded: bool) -> None:
    torch.manual_seed(0)
    model = HEADS[head].from_pretrained(
        MODEL, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    lines = (data / "movie_reviews/train.jsonl").read_text().splitlines()[:16]
    texts = [json.loads(line)["text"][: 200 + 80 * n] for n, line in enumerate(lines)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    ids, padding = batch["input_ids"], batch["attention_mask"] == 0
    batch["labels"] = {
        "classifier": torch.arange(len(texts)) % 2,
        "tagger": (ids % 2).masked_fill(padding, -100),
        "masked": ids.masked_fill(padding | (torch.rand(ids.shape) > 0.15), -100),
    }[head]

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5)
    guard = snugfit.Guard(model, optimizer, ram=RAM) if guarded else None
    for step in range(3):
        if guard:
            guard.backward(batch)
        else:
            model(**batch).loss.backward()
        if step == 0:
            save_file({name: p.grad for name, p in model.named_parameters()}, gradient_file)
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        head, gradient_file, side = args.child
        loop(head, args.data, gradient_file, side == "guard")
        return
    print(f"| head | plain MiB | MiB with Guard(ram={RAM}) | gradient's error |\n|" + " --- |" * 4)
    for head in HEADS:
        peaks, gradients = [], []
        with tempfile.TemporaryDirectory() as folder:
            for side in ("plain", "guard"):
                child = [sys.executable, "-m", "benchmarks.own_loop", "--data", args.data]
                run = measure([*child, "--child", head, Path(folder, side), side]).checked()
                peaks.append(run.peak_bytes // 2**20)
                saved = load_file(Path(folder, side))
                gradients.append(
                    torch.cat([saved[name].double().flatten() for name in sorted(saved)])
                )
        error = (gradients[1] - gradients[0]).norm() / gradients[0].norm()
        print(f"| {head} | {peaks[0]} | {peaks[1]} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
