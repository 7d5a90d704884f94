import importlib
import pkgutil

import numpy as np
import pytest
import transformers

import benchmarks
import snugfit
from benchmarks import generated, stock
from benchmarks.workloads import WORKLOADS

NARROW = {"hidden_size": 24, "num_hidden_layers": 1}


@pytest.mark.parametrize("name", ["tweets", "mlm", "causal", "ner"])
def test_both_sides_read_a_generated_workload_alike(name, tmp_path):
    generated.write(name, tmp_path, **NARROW)
    workload, stand_in = WORKLOADS[name].with_model_in(tmp_path), generated.STAND_INS[name]
    rows = stock.read_rows(workload, tmp_path / workload.file)
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    ids = tokenizer(
        [given for given, _ in rows],
        is_split_into_words=workload.kind == "tag",
        add_special_tokens=False,
    ).input_ids

    assert np.mean([len(row) for row in ids]) == pytest.approx(stand_in.mean_tokens, rel=0.05)
    assert not any(tokenizer.unk_token_id in row for row in ids)
    checked = snugfit.check(tmp_path / workload.file, model=workload.model, **workload.options)
    assert checked.rows == len(rows) == stand_in.rows


@pytest.mark.parametrize("name", [own.name for own in pkgutil.iter_modules(benchmarks.__path__)])
def test_every_benchmark_still_finds_what_it_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
