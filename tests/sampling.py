import pytest


def exhaustive(*cases):
    """Cases for `parametrize` that run only with --exhaustive."""
    return [pytest.param(*case, marks=pytest.mark.exhaustive) for case in cases]
