"""A stacked, pooled tagger on a large corpus, in 1280 MiB.

python examples/stacked_tagger.py      small character models and made-up sentences
python examples/stacked_tagger.py train.conll glove.txt forward.pt backward.pt
"""

import random
import sys

import snugfit


def made_up(count):
    draw = random.Random(0)
    for _ in range(count):
        name = "".join(draw.choices("aeiklmnors", k=5)).title()
        words, tag = draw.choice([("we flew to", "B-LOC"), ("I spoke with", "B-PER")])
        yield {"words": [*words.split(), name, "today"], "tags": ["O", "O", "O", tag, "O"]}


if sys.argv[1:]:
    data, *embeddings = sys.argv[1:]
    size = {"batch_size": 192}
else:
    data, size = list(made_up(600)), {"hidden_size": 32, "epochs": 15}
    small = {"model": "char-lstm", "task": "lm", "hidden_size": 32, "batch_size": 8, "epochs": 2}
    embeddings = [
        snugfit.train(
            data, out=f"runs/{way}", backward=way == "backward", max_length=30, **small
        ).out
        for way in ("forward", "backward")
    ]

stack = {"embeddings": embeddings, "pool": "min", "pool_capitalised": True}
run = snugfit.train(data, model="bilstm-crf", out="runs/tagger", ram="1280MiB", **stack, **size)
print(f"Span F1 {run.scores['span_f1']:.2f}, in {run.peak_ram_bytes >> 20} MiB")
print(snugfit.load(run.out).predict(["we flew to Lisbon today"])[0].spans)
