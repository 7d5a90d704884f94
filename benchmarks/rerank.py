"""A reranker: its scores before and after fine-tuning, and its memory on a large corpus."""

import argparse
import csv
import json
import os
import tempfile
from pathlib import Path

import numpy as np

import snugfit
from benchmarks.outside import positive
from benchmarks.search import MEASURES, evaluate, generate
from snugfit.data import bm25
from snugfit.data.candidates import USUAL_DEPTH

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"


def texts_of(path: Path) -> dict[str, str]:
    """In the order of their ids, which is snugfit's."""
    rows = sorted(map(json.loads, path.read_text("utf-8").splitlines()), key=lambda row: row["_id"])
    return {row["_id"]: f"{row.get('title', '')} {row['text']}".strip() for row in rows}


def tested(model: str | Path, folder: Path, texts: dict[str, Path], depth: int) -> np.ndarray:
    """Prints the test queries' scores, and returns each one's nDCG."""
    import pytrec_eval
    import torch
    from sentence_transformers import CrossEncoder

    kept = []
    # A metric is given every logit, so pytrec_eval can rank them without a second pass.
    metrics = {"kept": lambda logits, grades: kept.append(logits) or 0.0}
    options = {"metrics": metrics, "candidates": depth}
    scores = snugfit.evaluate(model, folder / "qrels/test.tsv", **options, **texts)

    qrels: dict[str, dict[str, int]] = {}
    with (folder / "qrels/test.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            qrels.setdefault(row["query-id"], {})[row["corpus-id"]] = int(row["score"])
    corpus, queries, asked = texts_of(texts["corpus"]), texts_of(texts["queries"]), sorted(qrels)
    best = bm25.search([queries[id] for id in asked], corpus.values(), depth)
    ids, logits = np.array(list(corpus))[best].tolist(), kept[0].reshape(best.shape).tolist()
    run = {id: dict(zip(*row, strict=True)) for id, *row in zip(asked, ids, logits, strict=True)}
    found = pytrec_eval.RelevanceEvaluator(qrels, set(MEASURES.values())).evaluate(run)
    for name, key in MEASURES.items():
        ours, theirs = getattr(scores, name), np.mean([found[id][key] for id in asked])
        print(f"{model}: {name} {ours:.6f}, and {theirs:.6f} by pytrec_eval")

    stock = CrossEncoder(str(model), activation_fn=torch.nn.Identity())
    expected = stock.predict([(queries[id], corpus[next(iter(run[id]))]) for id in asked])
    error = np.abs(expected - np.array(logits)[:, 0]).max()
    print(f"Each query's first candidate: within {error:.1g} of CrossEncoder's logit in fp32")
    print({name: value for name, value in scores.other.items() if "bm25" in name}, flush=True)
    return np.array([found[id][MEASURES["ndcg_at_10"]] for id in asked])


def quality(args: argparse.Namespace) -> None:
    texts = {name: args.folder / f"{name}.jsonl" for name in ("corpus", "queries")}
    options = {"model": args.model, "task": "rerank", "out": args.out}
    run = snugfit.train(args.folder / "qrels/train.tsv", **options, **texts)
    print(f"Held-out training queries: {run.scores_before} before, {run.scores} after", flush=True)
    models = args.model, args.out
    before, after = (tested(model, args.folder, texts, args.candidates) for model in models)
    gains = after - before
    print(
        f"ndcg_at_10 gains {gains.mean():.4f}, with a standard error of "
        f"{gains.std(ddof=1) / len(gains) ** 0.5:.4f}. Of {len(gains)} queries, "
        f"{(gains > 0).sum()} are better and {(gains < 0).sum()} are worse."
    )


def memory(args: argparse.Namespace) -> None:
    """With a tiny reranker, on the passages that benchmarks.search generates."""
    from sentence_transformers import CrossEncoder

    with tempfile.TemporaryDirectory() as scratch:
        generate(folder := Path(scratch), args.passages, args.queries)
        model = CrossEncoder(str(folder / "encoder"), num_labels=1)
        model.save(str(folder / "reranker"), create_model_card=False)
        for precision in ("fp32", "bf16"):
            os.environ["SNUGFIT_CACHE"] = str(folder / precision)
            options = "--ram", args.ram, "--device", "cpu", "--precision", precision
            scores, cost = evaluate(folder / "reranker", folder, *options)
            print(f"{precision}: {cost}, bm25_recall {scores['bm25_recall']:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("quality")
    command.add_argument("folder", type=Path, help="a BEIR data set")
    command.add_argument("out", type=Path, help="for the run. A finished one is not trained again")
    command.add_argument("--model", default=MODEL)
    command.add_argument("--candidates", type=positive, default=USUAL_DEPTH, help="for the test")
    command.set_defaults(run=quality)
    command = commands.add_parser("memory")
    command.add_argument("--passages", type=positive, default=1_000_000)
    command.add_argument("--queries", type=positive, default=1000)
    command.add_argument("--ram", default="768MiB")
    command.set_defaults(run=memory)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
