"""A row that is large outside its tokens is scored inside the budget, or refused before it is."""

import json
import random
import string
import sys

import pytest
from sentence_transformers import SentenceTransformer

from benchmarks.outside import measure
from tests import tiny

# One process takes every refusal's advice, since starting another would take most of the time.
_EVALUATE = """
import json, sys
from snugfit.engine import host
host.tune_process()
import snugfit

ram, refusals = 200 << 20, []
while len(refusals) < 4:
    try:
        scores = snugfit.load(sys.argv[1], ram=ram, device="cpu").evaluate(sys.argv[2])
        break
    except snugfit.BudgetError as error:
        refusals.append([host.lifetime_peak(), ram])
        ram = error.min_ram_bytes
print(json.dumps([ram, refusals[1:], scores.rows]))
"""


def evaluate_from_the_least_budget(folder, rows, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    done = measure([sys.executable, "-c", _EVALUATE, folder, data]).checked()
    ram, refusals, scored = json.loads(done.stdout)
    assert all(peak <= budget for peak, budget in refusals)
    assert done.peak_bytes <= ram and "crossed" not in done.stderr
    assert scored == len(rows)


def test_rows_with_hundreds_of_negatives(model_folder, tmp_path):
    texts = (f"{first} {second}" for first in tiny.WORDS for second in tiny.WORDS)
    rows = [
        {
            "anchor": f"w0 {word}",
            "positive": f"w1 {word}",
            "negatives": [next(texts) for _ in range(300)],
        }
        for word in tiny.WORDS[:60]
    ]
    # Wide vectors that take almost no time to compute.
    body = model_folder("mpnet", "embed", hidden_size=768, num_hidden_layers=0)
    SentenceTransformer(str(body)).save(str(tmp_path / "base"), create_model_card=False)
    evaluate_from_the_least_budget(tmp_path / "base", rows, tmp_path)


@pytest.mark.exhaustive
def test_a_reference_of_two_megabytes(model_folder, tmp_path):
    letters = random.Random(0).choices(string.ascii_letters + " " * 9, k=2_000_000)
    rows = [{"source": "w1 w2", "target": target} for target in ("w3", "".join(letters))]
    folder = model_folder("t5", "seq2seq", max_position_embeddings=16)
    evaluate_from_the_least_budget(folder, rows, tmp_path)
