import json

import pytest

import snugfit
from tests import oracle, tiny


@pytest.fixture
def trained(force_settings, small_tiles, monkeypatch, caplog, tmp_path):
    """Trains in the named memory settings, and returns the saved weights."""
    monkeypatch.setattr("snugfit.models.lm_head._MAX_CHUNK_TOKENS", 17)
    monkeypatch.setattr("snugfit.tasks.contrastive.CHUNK_SCORES", 100)

    def train(folder, rows, settings, out="out", **changes):
        force_settings((oracle.SETTINGS | {"streamed": oracle.STREAMED}).get(settings, settings))
        snugfit.train(rows, model=folder, out=tmp_path / out, **oracle.RECIPE | changes)
        plan = json.loads((tmp_path / out / "run.json").read_text())["plan"]
        assert settings != "streamed" or plan["offloaded"]["disk"]
        assert "fast path" not in caplog.text
        return tiny.weights(tmp_path / out)

    return train
