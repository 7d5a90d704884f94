"""Print the table of families in docs/models.md: `python -m tests.family_table`.

Each line is found by loading a tiny model of that family for training.
"""

import tempfile
from collections import defaultdict

import numpy as np
import torch
import transformers

from snugfit.config.recipe import Recipe
from snugfit.models.experts import Experts
from snugfit.models.network import FastPaths
from tests import families, tiny

COLUMNS = ("`model_type`", "no padding", "long rows in chunks", "CUDA graphs", "streamed experts")
OLDER = dict.fromkeys(tiny.ENCODERS, "classify")
OLDER |= dict.fromkeys(("gpt2", "gpt_neox"), "causal")
OLDER |= dict.fromkeys(tiny.ENCODER_DECODERS, "seq2seq")


def supported(family, folder):
    if kind := OLDER.get(family):
        tiny.model(family, tiny.auto_class(kind)).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    else:
        families.save(family, folder)
    spec = tiny.spec(folder, Recipe(), np.arange(200))
    network = spec.build(torch.device("cpu"), torch.float32, FastPaths())
    has_experts = any(isinstance(module, Experts) for module in network.module.modules())
    found = network.packed, network.block_major, network.can_be_replayed
    return *("yes" if each else "no" for each in found), "yes" if has_experts else "it has none"


def table():
    by_support = defaultdict(list)
    for family in [*OLDER, *families.ALL]:
        with tempfile.TemporaryDirectory() as folder:
            by_support[supported(family, folder)].append(family.split()[0])
    rows = [
        (", ".join(f"`{name}`" for name in sorted(names)), *cells)
        for cells, names in by_support.items()
    ]
    rows.sort(key=lambda row: row[1:], reverse=True)
    lines = [COLUMNS, ["---"] * len(COLUMNS), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    print(table(), end="")
