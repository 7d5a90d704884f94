"""A MultiFiT language model, and then a classifier from it, in one budget.

python examples/multifit.py                       a small model on the sample tickets
python examples/multifit.py reviews.csv           the full size, from nothing
python examples/multifit.py reviews.csv FOLDER    from MultiFiT's own weights
"""

import sys
from pathlib import Path

import snugfit

if given := sys.argv[1:]:
    data, start, language, classifier = given[0], [*given, "qrnn"][1], {}, {}
else:
    data, start = Path(__file__).with_name("tickets.csv"), "qrnn"
    language = {"hidden_size": 64, "layers": 2, "batch_size": 4, "max_length": 20}
    classifier = {"batch_size": 8}

lm = snugfit.train(data, task="lm", model=start, out="runs/multifit-lm", ram="2GiB", **language)
print(f"Perplexity {lm.scores['perplexity']:.1f}")

# From a language model, the default recipe thaws a layer at a time.
run = snugfit.train(data, model=lm.out, out="runs/multifit", ram="2GiB", **classifier)
print(f"Accuracy {run.scores['accuracy']:.2f}, in {run.peak_ram_bytes >> 20} MiB")
print(snugfit.load(run.out).predict(["Where is my parcel?"])[0].label)
