"""Multilingual BERT as a language model with LAMB, and then as a classifier, in 2304 MiB.

python examples/bert_lamb.py               two steps of each on the sample tickets
python examples/bert_lamb.py reviews.csv   the whole recipe
"""

import sys
from pathlib import Path

import snugfit

data = sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("tickets.csv")
shared = {"ram": "2304MiB", "batch_size": 14, "max_length": 100}
shared |= {} if sys.argv[1:] else {"max_steps": 2}

bert = "google-bert/bert-base-multilingual-uncased"
lm = snugfit.train(data, task="lm", model=bert, optimizer="lamb", out="runs/bert-lm", **shared)
print(f"Perplexity {lm.scores['perplexity']:.1f}")

run = snugfit.train(data, model=lm.out, out="runs/bert", valid_size=0.1, **shared)
print(f"Accuracy {run.scores['accuracy']:.2f}, in {run.peak_ram_bytes >> 20} MiB")
