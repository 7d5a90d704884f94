from dataclasses import asdict

import pytest

import snugfit


def _leaves(value):
    if isinstance(value, dict):
        value = [*value.items()]
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in _leaves(part)]
    return [value]


def assert_export_agrees(trained, exported, rows):
    """In every field of the answers, and in every score."""
    expected, found = (
        _leaves([asdict(result) for result in (*model.predict(rows), model.evaluate(rows))])
        for model in (snugfit.load(trained, precision="fp32"), snugfit.load(exported))
    )
    assert found == pytest.approx(expected, abs=2e-4)
