"""Layers that mix tokens without attention: Mamba, linear attention and short convolutions.

They run their stock code on padded rows. They are causal, so padding on the right changes nothing.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from snugfit.models.huggingface.packed.attention import pad, unpad
from snugfit.models.huggingface.packed.batch import Groups, PackedBatch

_USUAL_SCAN_LENGTH = 64


def mixers_in(blocks: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """Each has a convolution. A model with any other kind fails its trial, and is padded whole."""
    parts = (part for block in blocks for part in block.children())
    return [part for part in parts if any(isinstance(m, torch.nn.Conv1d) for m in part.children())]


def _scans_in(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if hasattr(module, "A_log")]


def scan_length(model: torch.nn.Module) -> int | None:
    """A chunked scan pads each row to a multiple of this many tokens."""
    lengths = (getattr(scan, "chunk_size", _USUAL_SCAN_LENGTH) for scan in _scans_in(model))
    return max(lengths, default=None)


def keep_projections_unfused(model: torch.nn.Module) -> None:
    """In training mode Mamba gives its projections' weights to one kernel of `mamba_ssm`, which
    cannot read a streamed or quantised one. The mode changes nothing else in that module."""
    for scan in _scans_in(model):
        scan.register_forward_pre_hook(lambda module, _: setattr(module, "training", False))


def on_padded_rows(
    forward: Callable[..., Any],
    batch: PackedBatch,
    hidden_states: torch.Tensor,
    *arguments: Any,
    **options: Any,
) -> torch.Tensor:
    """[1, tokens, hidden] to the same."""
    rows, tokens = batch.layout, hidden_states.transpose(0, 1)
    assert isinstance(rows, Groups)
    tokens = tokens.index_select(0, batch.shared[0]) if batch.shared else tokens
    parts = (forward(group.squeeze(1), *arguments, **options) for group in pad(tokens, rows))
    output = unpad([part[:, None] for part in parts], rows)
    return (output.index_select(0, batch.shared[1]) if batch.shared else output)[None]
