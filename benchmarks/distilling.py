"""`--teacher`: what a student gains from unlabelled rows, and the peak under a large teacher."""

import argparse
import csv
import json
import os
import tempfile
from pathlib import Path

import snugfit
from benchmarks.outside import SNUGFIT, measure, positive, spread

TEACHER, STUDENT = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"
MIB = 2**20


def rows_of(file: Path) -> list[dict]:
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def quality(args: argparse.Namespace) -> None:
    """The teacher has seen no label but those of eight_each.csv."""
    few, test = args.data / "banking77/eight_each.csv", args.data / "banking77/test.csv"
    seen = {row["text"] for file in (few, test) for row in rows_of(file)}
    texts = (row["text"] for row in rows_of(args.data / "banking77/train.csv"))
    unlabelled = [{"text": text} for text in texts if text not in seen]

    def accuracy(data: object, name: str, **options: object) -> float:
        run = snugfit.train(data, out=args.out / name, overwrite=True, **options)
        return 100 * snugfit.evaluate(run.out, test).accuracy

    taught = {"teacher": args.out / "teacher"}
    if not taught["teacher"].exists():
        snugfit.train(few, model=args.teacher, out=taught["teacher"])
    print(f"| teacher | {100 * snugfit.evaluate(taught['teacher'], test).accuracy:.1f} |")
    sides = {
        "labelled": (few, {}),
        "labelled-longer": (few, {"lr": 3e-4, "epochs": 30}),
        "unlabelled": (unlabelled, taught),
    }
    for name in args.sides or sides:
        data, options = sides[name]
        scores = [
            accuracy(data, name, model=args.student, seed=seed, **options)
            for seed in range(args.seeds)
        ]
        print(f"| {name} | {spread(scores, 1)} |", flush=True)


def embedding(args: argparse.Namespace) -> None:
    """The student gets the training pairs' first sentences, with no partner and no score."""
    with (args.data / "stsb/stsb-en-train.csv").open(encoding="utf-8", newline="") as lines:
        texts = [{"text": text} for text in dict.fromkeys(row[0] for row in csv.reader(lines))]
    test = args.data / "stsb/stsb-en-test.csv"
    with tempfile.TemporaryDirectory() as out:
        snugfit.train(texts, model=args.student, teacher=TEACHER, lr=3e-4, out=out)
        for name, model in (("teacher", TEACHER), ("before", args.student), ("after", out)):
            print(f"| {name} | {snugfit.evaluate(model, test, task='embed').spearman:.3f} |")


def write_large_teacher(folder: Path) -> None:
    """It has BERT-large's shapes and random weights."""
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    config = transformers.BertConfig(num_hidden_layers=24, num_labels=77, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TEACHER).save_pretrained(folder)


def memory(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_large_teacher(teacher := Path(scratch, "teacher"))
        print(f"teacher: {(teacher / 'model.safetensors').stat().st_size // MIB} MiB")
        rows = rows_of(args.data / "banking77/train.csv")
        texts = (json.dumps({"text": row["text"]}) for row in rows[:: len(rows) // args.rows])
        (data := Path(scratch, "texts.jsonl")).write_text("\n".join(texts))
        os.environ["SNUGFIT_CACHE"] = str(Path(scratch, "cache"))
        for precision in args.precisions:
            options = ["--model", args.student, "--teacher", teacher, "--precision", precision]
            options += ["--ram", args.ram, "--device", "cpu", "--out", Path(scratch, precision)]
            run = measure([*SNUGFIT, "train", data, *options]).checked()
            print(f"{precision}: peak {run.peak_bytes // MIB} MiB in {args.ram}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--student", default=STUDENT)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("quality")
    command.add_argument("--teacher", default=TEACHER, help="the model that is trained to teach")
    command.add_argument("--out", type=Path, required=True, help="a teacher there is reused")
    command.add_argument("--seeds", type=positive, default=3)
    command.add_argument("--sides", nargs="+")
    command.set_defaults(run=quality)
    commands.add_parser("embedding").set_defaults(run=embedding)
    command = commands.add_parser("memory")
    command.add_argument("--rows", type=positive, default=128)
    command.add_argument("--ram", default="768MiB")
    command.add_argument("--precisions", nargs="+", default=["fp32", "bf16"])
    command.set_defaults(run=memory)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
