"""Giving stock objects other attributes for the length of a call."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Override = tuple[object, str, Any]
"""An object, the name of an attribute, and its value."""
_ABSENT = object()


@contextmanager
def overriding(overrides: Iterable[Override]) -> Iterator[None]:
    """An entry in an object's own dict hides a method or a submodule, and registers nothing."""
    earlier = []
    for target, name, value in overrides:
        earlier.append((vars(target), name, vars(target).get(name, _ABSENT)))
        vars(target)[name] = value
    try:
        yield
    finally:
        for entries, name, value in reversed(earlier):
            if value is _ABSENT:
                del entries[name]
            else:
                entries[name] = value
