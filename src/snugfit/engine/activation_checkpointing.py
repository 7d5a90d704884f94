"""Activation checkpointing for any model, one layer at a time."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils.checkpoint import checkpoint


def layers_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The members of the outermost module lists, which is where models keep their layers."""
    if isinstance(model, torch.nn.ModuleList):
        # Gemma 3n also has lists of plain projections.
        return [block for block in dict.fromkeys(model) if not isinstance(block, torch.nn.Linear)]
    return list(dict.fromkeys(block for child in model.children() for block in layers_of(child)))


@contextmanager
def checkpointed(blocks: list[torch.nn.Module]) -> Iterator[None]:
    """A forward pass in this context keeps only each block's inputs for the backward pass."""
    earlier_forwards = {block: vars(block).get("forward") for block in blocks}
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block, forward in earlier_forwards.items():
            del block.forward
            if forward:
                block.forward = forward
