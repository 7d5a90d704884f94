"""fastai's and Flair's own model classes in a plain loop. Each runs in its own environment."""

import argparse
import json
import re
import time
from pathlib import Path

import numpy as np
import torch


def train(losses, model, optimizer, clip: float, out: Path) -> None:
    """Steps are logged as in snugfit's metrics.jsonl."""
    out.mkdir(exist_ok=True)
    began = time.perf_counter()
    for step, (loss, tokens) in enumerate(losses, start=1):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        line = {"step": step, "tokens": tokens, "seconds": time.perf_counter() - began}
        with (out / "metrics.jsonl").open("a") as log:
            print(json.dumps(line), file=log)


def fastai(args: argparse.Namespace) -> None:
    """On the very batches that snugfit takes, each sorted and padded as fastai's loader does it."""
    from fastai.text.data import pad_input_chunk
    from fastai.text.models.awdlstm import AWD_LSTM
    from fastai.text.models.core import get_text_classifier

    model = get_text_classifier(AWD_LSTM, 15_000, 2, seq_len=70, drop_mult=0.5, max_len=1400)

    def losses():
        for batch in json.loads(args.file.read_text()):
            rows = sorted(batch, key=lambda row: -len(row[0]))
            padded = pad_input_chunk([(torch.tensor(ids),) for ids, _ in rows], seq_len=70)
            logits = model(torch.stack([ids for (ids,) in padded]))[0]
            loss = torch.nn.functional.cross_entropy(logits, torch.tensor([n for _, n in rows]))
            yield loss, sum(len(ids) for ids, _ in rows)

    train(losses(), model.train(), torch.optim.AdamW(model.parameters(), fused=True), 1, args.out)


def characters(args: argparse.Namespace) -> None:
    """Write a forward and a backward character model with random weights."""
    from flair.data import Dictionary
    from flair.models import LanguageModel

    dictionary = Dictionary()
    for character in "\n" + "".join(map(chr, range(32, 305))):
        dictionary.add_item(character)
    for way in ("forward", "backward"):
        model = LanguageModel(dictionary, way == "forward", args.size, 1)
        model.save(args.out / f"{way}{args.size}.pt")


def flair(args: argparse.Namespace) -> None:
    """It keeps no embeddings, so every epoch takes as long as the first."""
    from flair.data import Dictionary, Sentence, get_spans_from_bio
    from flair.embeddings import FlairEmbeddings, StackedEmbeddings
    from flair.models import SequenceTagger

    parts = re.split(r"\n\s*\n", args.file.read_text(encoding="utf-8").strip())
    rows = [[line.split("\t") for line in part.split("\n")] for part in parts]
    sentences, labels = [], Dictionary(add_unk=False)
    for row in rows:
        sentences.append(sentence := Sentence([word for word, _ in row]))
        for words, _, label in get_spans_from_bio([tag for _, tag in row]):
            sentence[words[0] : words[-1] + 1].add_label("ner", label)
            labels.add_item(label)
    labels.span_labels = True
    embeddings = StackedEmbeddings([FlairEmbeddings(str(file)) for file in args.embeddings])
    model = SequenceTagger(embeddings, labels, "ner", hidden_size=128)

    def losses():
        order = np.random.default_rng([0, 1, 0]).permutation(len(sentences))
        for step in range(args.steps):
            batch = [sentences[row] for row in order[32 * step : 32 * step + 32]]
            loss, words = model.forward_loss(batch)
            yield loss / words, words
            for sentence in batch:
                sentence.clear_embeddings()

    train(losses(), model.train(), torch.optim.SGD(model.parameters(), 0.1), 5, args.out)


def main() -> None:
    jobs = {job.__name__: job for job in (fastai, characters, flair)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--file", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--embeddings", type=Path, action="append")
    parser.add_argument("--size", type=int)
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    jobs[args.job](args)


if __name__ == "__main__":
    main()
