"""Export a trained classifier, and compare ONNX in fp32 and int8 with `predict` on a test file."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import transformers

import snugfit
from benchmarks import stock


def answers(folder: Path, texts: list[str]) -> tuple[np.ndarray, float]:
    """The labels, and the rows a second: the median of three passes in sorted batches of 32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    session, speeds = onnxruntime.InferenceSession(folder / "model.onnx"), []
    parts = (texts[start : start + 32] for start in range(0, len(texts), 32))
    batches = [
        dict(tokenizer(part, padding=True, truncation=True, return_tensors="np")) for part in parts
    ]
    for _ in range(3):
        began = time.perf_counter()
        guesses = np.concatenate([session.run(None, batch)[0].argmax(1) for batch in batches])
        speeds.append(len(texts) / (time.perf_counter() - began))
    labels = json.loads((folder / "snugfit-export.json").read_text())["labels"]
    return np.array(labels)[guesses], statistics.median(speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("test", type=Path, help="a CSV file of texts and then their labels")
    args = parser.parse_args()
    rows = sorted(stock.read_frame(args.test).itertuples(index=False), key=lambda row: len(row[0]))
    texts, true = map(list, zip(*rows, strict=True))
    ours = np.array([answer.label for answer in snugfit.load(args.model).predict(texts)])
    print("| model | MiB | rows/s | accuracy | agrees with predict |")
    for name in ("fp32", "int8"):
        with tempfile.TemporaryDirectory() as scratch:
            done = snugfit.export(args.model, Path(scratch, name), int8=name == "int8")
            found, speed = answers(done.out, texts)
        cells = [
            name,
            f"{done.size_bytes / 2**20:.0f}",
            f"{speed:.0f}",
            f"{(found == true).mean():.1%}",
        ]
        print("|", " | ".join([*cells, f"{(found == ours).sum()} of {len(texts)}"]), "|")


if __name__ == "__main__":
    main()
