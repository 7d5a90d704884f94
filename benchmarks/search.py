"""`evaluate` against a corpus: its scores beside pytrec_eval's, and its memory on a large one."""

import argparse
import csv
import json
import os
import random
import tempfile
from pathlib import Path

from benchmarks.outside import SNUGFIT, measure, positive

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MEASURES = {"ndcg_at_10": "ndcg_cut_10", "mrr": "recip_rank", "recall_at_10": "recall_10"}
MIB = 2**20


def evaluate(model: str | Path, folder: Path, *options: str) -> tuple[dict, str]:
    """`folder` is laid out as BEIR's are. Returns the scores, and a line about the cost."""
    texts = ["--corpus", folder / "corpus.jsonl", "--queries", folder / "queries.jsonl"]
    command = ["evaluate", model, folder / "qrels/test.tsv", *texts, "--json", *options]
    run = measure([*SNUGFIT, *command]).checked()
    return json.loads(run.stdout), f"peak {run.peak_bytes // MIB} MiB, {run.seconds:.0f} s"


def stock_scores(model: str, folder: Path) -> dict[str, float]:
    import pytrec_eval
    from sentence_transformers import SentenceTransformer

    def texts(name: str) -> dict[str, str]:
        rows = map(json.loads, (folder / name).read_text("utf-8").splitlines())
        return {row["_id"]: f"{row.get('title', '')} {row['text']}".strip() for row in rows}

    qrels: dict[str, dict[str, int]] = {}
    with (folder / "qrels/test.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            qrels.setdefault(row["query-id"], {})[row["corpus-id"]] = int(row["score"])
    stock, queries, corpus = (
        SentenceTransformer(model),
        *map(texts, ("queries.jsonl", "corpus.jsonl")),
    )
    similarities = stock.similarity(
        stock.encode_query([queries[id] for id in qrels]),
        stock.encode_document(list(corpus.values())),
    )
    run = {
        id: dict(zip(corpus, scores.tolist(), strict=True))
        for id, scores in zip(qrels, similarities, strict=True)
    }
    found = pytrec_eval.RelevanceEvaluator(qrels, set(MEASURES.values())).evaluate(run).values()
    return {name: sum(one[key] for one in found) / len(found) for name, key in MEASURES.items()}


def agreement(args: argparse.Namespace) -> None:
    ours, cost = evaluate(args.model, args.folder, "--precision", "fp32")
    print(cost, "| score | snugfit | pytrec_eval | difference |", sep="\n", flush=True)
    for name, theirs in stock_scores(args.model, args.folder).items():
        print(f"| {name} | {ours[name]:.6f} | {theirs:.6f} | {abs(ours[name] - theirs):.0e} |")


def generate(folder: Path, passages: int, queries: int) -> None:
    """A tiny model, and passages of 6 to 14 words. A query is its passage less one word."""
    import transformers
    from sentence_transformers import SentenceTransformer

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = transformers.AutoConfig.from_pretrained(MINILM, num_hidden_layers=1, **sizes)
    transformers.set_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder / "encoder")
    tokenizer.save_pretrained(folder / "encoder")
    SentenceTransformer(str(folder / "encoder")).save(
        str(folder / "model"), create_model_card=False
    )
    draw, words = random.Random(0), sorted(filter(str.isalpha, tokenizer.get_vocab()))
    asked = set(draw.sample(range(passages), queries))
    (folder / "qrels").mkdir()
    with (
        (folder / "corpus.jsonl").open("w") as corpus,
        (folder / "queries.jsonl").open("w") as query_file,
        (folder / "qrels/test.tsv").open("w") as qrels,
    ):
        print("query-id\tcorpus-id\tscore", file=qrels)
        for n in range(passages):
            text = draw.choices(words, k=draw.randint(6, 14))
            print(json.dumps({"_id": f"d{n}", "text": " ".join(text)}), file=corpus)
            if n in asked:
                print(json.dumps({"_id": f"q{n}", "text": " ".join(text[:-1])}), file=query_file)
                print(f"q{n}\td{n}\t1", file=qrels)


def memory(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        generate(folder := Path(scratch), args.passages, args.queries)
        for precision in args.precisions:
            # Each run gets an empty cache, so that reading and tokenizing are measured too.
            os.environ["SNUGFIT_CACHE"] = str(folder / precision)
            options = "--ram", args.ram, "--device", "cpu", "--precision", precision
            scores, cost = evaluate(folder / "model", folder, *options)
            print(f"{precision}: {cost}, ndcg_at_10 {scores['ndcg_at_10']:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("agreement")
    command.add_argument("folder", type=Path, help="a BEIR data set")
    command.add_argument("--model", default=MINILM)
    command.set_defaults(run=agreement)
    command = commands.add_parser("memory")
    command.add_argument("--passages", type=positive, default=1_000_000)
    command.add_argument("--queries", type=positive, default=1000)
    command.add_argument("--ram", default="768MiB")
    command.add_argument("--precisions", nargs="+", default=["fp32", "bf16"])
    command.set_defaults(run=memory)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
