"""Train an embedding model on a BEIR data set with mined negatives, and score it on the corpus.

Settings are compared on every third training query, which is then not trained on. `--test` trains
on all of them, and scores the test queries.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.outside import SNUGFIT, measure
from benchmarks.search import MINILM


def held_out(qrels: Path, folder: Path) -> tuple[Path, Path]:
    header, *lines = qrels.read_text("utf-8").splitlines(keepends=True)
    queries = set(list(dict.fromkeys(line.split("\t")[0] for line in lines))[1::3])
    files = folder / "train.tsv", folder / "held_out.tsv"
    for file, is_held in zip(files, (False, True), strict=True):
        kept = (line for line in lines if (line.split("\t")[0] in queries) == is_held)
        file.write_text(header + "".join(kept), "utf-8")
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a BEIR data set")
    parser.add_argument("--test", action="store_true")
    parser.add_argument("--hard-negatives", type=int, nargs="+", default=[0, 1])
    settings = {"model": MINILM, "epochs": "1", "lr": "5e-5", "batch-size": "32", "seed": "0"}
    for name, default in settings.items():
        parser.add_argument(f"--{name}", default=default, dest=name)
    parser.add_argument("--precision", default="bf16")
    args = parser.parse_args()
    recipe = [f"--{name}={getattr(args, name)}" for name in settings]
    shared = [f"--{name}={args.folder / name}.jsonl" for name in ("corpus", "queries")]
    shared += ["--precision", args.precision]

    with tempfile.TemporaryDirectory() as scratch:
        train, scored = (args.folder / f"qrels/{name}.tsv" for name in ("train", "test"))
        if not args.test:
            train, scored = held_out(train, Path(scratch))
        for count in args.hard_negatives:
            out = Path(scratch, f"with {count}")
            options = [*recipe, "--hard-negatives", count, "--valid-size", 0, "--out", out]
            measure([*SNUGFIT, "train", train, *shared, *options]).checked()
            done = measure([*SNUGFIT, "evaluate", out, scored, *shared, "--json"]).checked()
            scores = json.loads(done.stdout)
            shown = (f"{name} {scores[name]:.4f}" for name in ("ndcg_at_10", "mrr", "recall_at_10"))
            print(f"--hard-negatives {count}:", ", ".join(shown), flush=True)


if __name__ == "__main__":
    main()
