"""Recomputing any model's activations, a block at a time."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils.checkpoint import checkpoint


def blocks_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The members of the outermost module lists, which is where models keep their layers."""
    if isinstance(model, torch.nn.ModuleList):
        return list(dict.fromkeys(model))
    return list(dict.fromkeys(block for child in model.children() for block in blocks_of(child)))


@contextmanager
def recomputing(blocks: list[torch.nn.Module]) -> Iterator[None]:
    """A forward pass in this context keeps only each block's inputs for the way back."""
    own_forwards = {block: vars(block).get("forward") for block in blocks}
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block, forward in own_forwards.items():
            del block.forward
            if forward:
                block.forward = forward
