"""The command works from a source tree that is not installed, and so has no metadata."""

import importlib.metadata
import json

import pytest

from snugfit.system.version import VERSION
from tests import tiny


@pytest.fixture(autouse=True)
def not_installed(monkeypatch):
    find = importlib.metadata.Distribution.from_name

    def from_name(name):
        if name == "snugfit":
            raise importlib.metadata.PackageNotFoundError(name)
        return find(name)

    monkeypatch.setattr(importlib.metadata.Distribution, "from_name", from_name)


def test_it_prints_its_version(command):
    assert command("--version") == (0, f"{VERSION}\n", "")


def test_it_trains_and_records_its_version(command, model_folder, write_csv, tmp_path):
    data, out = write_csv(tiny.records()), tmp_path / "out"
    done = command("train", data, "--model", model_folder(), "--out", out, "--max-steps", 1)
    assert done.status == 0, done.err
    assert json.loads((out / "run.json").read_text())["versions"]["snugfit"] == VERSION
