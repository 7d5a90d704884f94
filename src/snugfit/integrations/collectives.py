"""Noticing the collectives of torch.distributed that other people's code makes."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch.distributed as dist

# The methods of `ProcessGroup`, whose names differ between versions of torch.
_NAMES = re.compile(r"_?(all_?(gather|reduce|to_?all)|barrier|broadcast|gather|reduce|scatter)")


@functools.cache
def _stock_methods() -> dict[str, Any]:
    return {name: method for name, method in vars(dist.ProcessGroup).items() if _NAMES.match(name)}


@contextmanager
def intercepted(around: Callable[[Any], AbstractContextManager[object]]) -> Iterator[None]:
    """Each collective runs inside `around(its_group)`. Only the innermost `around` applies.

    The group's methods are replaced, since a script may have imported `all_reduce` by name.
    """

    def wrapped(method: Any) -> Any:
        def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
            with around(group):
                return method(group, *args, **kwargs)

        return collective

    earlier = {name: vars(dist.ProcessGroup)[name] for name in _stock_methods()}
    for name, method in _stock_methods().items():
        setattr(dist.ProcessGroup, name, wrapped(method))
    try:
        yield
    finally:
        for name, method in earlier.items():
            setattr(dist.ProcessGroup, name, method)
