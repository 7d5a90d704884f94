import csv
import functools
import gc
from typing import NamedTuple

import pytest
import torch

from snugfit.cli.main import run
from snugfit.memory.plan import Planner
from tests import tiny


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def quick_collections():
    """Each job collects garbage, and would walk all of torch's and transformers' objects again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    @functools.cache
    def save(family="roberta", **changes):
        folder = tmp_path_factory.mktemp("model")
        tiny.model(family, **changes).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def write_csv(tmp_path):
    def write(rows, name="rows.csv"):
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0].keys())
            writer.writeheader()
            writer.writerows(rows)
        return tmp_path / name

    return write


@pytest.fixture
def force_rung(monkeypatch):
    """Put the planner on a rung that a tiny model would never need."""

    def force(rung):
        monkeypatch.setattr(Planner, "_rungs", lambda self: iter([rung]))

    return force


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return call
