"""Export a trained classifier in fp32 and int8, and score each on a test file beside the model."""

import argparse
import tempfile
import time
from pathlib import Path

import snugfit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("test", type=Path, help="a file of texts and their labels")
    args = parser.parse_args()
    print("| model | MiB | rows a CPU second | accuracy | macro F1 | loss | same label |")
    with tempfile.TemporaryDirectory() as scratch:
        folders = {"trained": args.model}
        for name in ("fp32", "int8"):
            folders[name] = snugfit.export(args.model, Path(scratch, name), int8=name == "int8").out
        expected = None
        for name, folder in folders.items():
            model = snugfit.load(folder, device="cpu", precision=None if expected else "fp32")
            scores, began = model.evaluate(args.test), time.process_time()
            labels = [answer.label for answer in model.predict(args.test)]
            speed, expected = len(labels) / (time.process_time() - began), expected or labels
            size = sum(file.stat().st_size for file in folder.glob("model.*")) / 2**20
            same = sum(ours == theirs for ours, theirs in zip(labels, expected, strict=True))
            print(
                f"| {name} | {size:.0f} | {speed:.0f} | {scores.accuracy:.1%} | "
                f"{scores.macro_f1:.1%} | {scores.loss:.4f} | {same:,} of {len(labels):,} |"
            )


if __name__ == "__main__":
    main()
