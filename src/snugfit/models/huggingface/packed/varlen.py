"""CUDA's attention kernels for packed rows, and the trial that each must pass before it is used.

torch's public `varlen_attn` has no dropout, but these kernels under it have. They take the rows'
boundaries on the device, so a CUDA graph can replay them on other rows.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.engine.monitor import is_out_of_memory
from snugfit.engine.transfer import move
from snugfit.models.huggingface.packed.batch import Varlen
from snugfit.system import internals

# The second row spans two of a kernel's blocks. A bucket's dummy rows may be empty.
_TRIAL_LENGTHS, _TRIAL_KEY_LENGTHS = np.array([5, 70, 1, 0]), np.array([9, 3, 67, 0])
_TRIAL_WINDOW, _TRIAL_DROPOUT = 3, 0.25
# For each row, flash attention's backward pass sums the queries' gradient in this many more places.
_FLASH_SPARE_TOKENS = 128


class AttentionKind(NamedTuple):
    """What one layer asks of attention."""

    heads: int
    key_heads: int
    size: int
    causal: bool = False
    window: int | None = None
    """The furthest that a token sees to either side."""
    cross: bool = False
    """Whether the keys are another sequence's."""
    softcap: float | None = None
    """If given, a score is `softcap * tanh(score / softcap)`. No fused kernel does that."""


def varlen_of(kernel: str, lengths: np.ndarray, longest: int) -> Varlen:
    return Varlen(kernel, np.append(0, lengths.cumsum()).astype(np.int32), longest)


def repeat_keys(heads: torch.Tensor, kind: AttentionKind) -> torch.Tensor:
    """Grouped keys or values, for attention that needs one for each query head."""
    repeats = kind.heads // kind.key_heads
    return heads.repeat_interleave(repeats, 1) if repeats > 1 else heads


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rows: Varlen,
    key_rows: Varlen,
    kind: AttentionKind,
    dropout: float,
) -> torch.Tensor:
    """[tokens, heads, size] each, to the same. Every token must belong to a row."""
    bounds = rows.cu_seqlens, key_rows.cu_seqlens, rows.longest, key_rows.longest
    if rows.kernel == "flash":
        right = 0 if kind.causal and kind.window is not None else kind.window
        return internals.flash_attention(
            *(query, key, value, *bounds, dropout, kind.causal, False),
            window_size_left=kind.window,
            window_size_right=right,
        )[0]
    # This kernel gets no window, since autograd does not pass one on to its backward pass. So it
    # fails the trial of a layer that has one.
    key, value = repeat_keys(key, kind), repeat_keys(value, kind)
    keeps_statistics = any(part.requires_grad for part in (query, key, value))
    return internals.efficient_attention(
        *(query[None], key[None], value[None], None, *bounds),
        *(dropout, int(kind.causal), keeps_statistics),
    )[0].squeeze(0)


def workspace(kernel: str, kinds: Collection[AttentionKind], longest: int) -> tuple[int, int]:
    """The bytes for each row and each token that the kernel's backward pass takes for a moment."""
    token = 4 * max(kind.heads * -(-kind.size // 64) * 64 for kind in kinds)
    return token * (_FLASH_SPARE_TOKENS if kernel == "flash" else -(-longest // 64) * 64), 3 * token


@functools.cache
def find_kernel(
    device: torch.device, dtype: torch.dtype, kinds: frozenset[AttentionKind], *, dropout: bool
) -> str | None:
    """The faster kernel that is right for all of these layers: `flash` or `efficient`.

    Flash attention needs half precision and an Ampere GPU or a later one. In torch 2.11 to 2.13,
    the efficient kernel drops other units in its backward pass than in its forward pass if it is
    given `cu_seqlens`. So it fails the trial of a model that has attention dropout.
    """
    for kernel in ("flash", "efficient"):
        try:
            with internals.trial_context(device):
                if all(_passes_trial(kernel, kind, device, dtype, dropout) for kind in kinds):
                    return kernel
        except (RuntimeError, TypeError, AttributeError) as error:
            if is_out_of_memory(error):
                raise
    return None


def _passes_trial(
    kernel: str, kind: AttentionKind, device: torch.device, dtype: torch.dtype, dropout: bool
) -> bool:
    """Against ordinary attention on the CPU in fp32, forward and backward."""
    kind = kind._replace(window=kind.window and _TRIAL_WINDOW)
    lengths = _TRIAL_LENGTHS, _TRIAL_KEY_LENGTHS if kind.cross else _TRIAL_LENGTHS
    rows, key_rows = move(
        tuple(varlen_of(kernel, side, int(side.max()) + 3) for side in lengths), device
    )
    generator = torch.Generator().manual_seed(0)
    query, along, key, value = (
        torch.randn(int(side.sum()), heads, kind.size, generator=generator).to(dtype).float()
        for side, heads in zip(lengths, (kind.heads, kind.key_heads), strict=True)
        for _ in range(2)
    )

    def run_kernel(rate: float) -> list[torch.Tensor]:
        inputs = [
            part.to(device, dtype, copy=True).requires_grad_() for part in (query, key, value)
        ]
        output = attend(inputs[0], inputs[1], inputs[2], rows, key_rows, kind, rate)
        gradients = torch.autograd.grad(output, inputs, along.to(device, dtype))
        return [part.detach().cpu().float() for part in (output, *gradients)]

    inputs = [part.clone().requires_grad_() for part in (query, key, value)]
    output = _plain_attention(inputs, lengths, kind)
    expected = output, *torch.autograd.grad(output, inputs, along)
    tolerance = max(4 * torch.finfo(dtype).eps, 2e-3)
    pairs = zip(run_kernel(0.0), expected, strict=True)
    if not all((found - right).norm() <= tolerance * right.norm() for found, right in pairs):
        return False
    if not dropout:
        return True
    dropped, _, _, grad_value = run_kernel(_TRIAL_DROPOUT)
    # The output is linear in the values, so these two sums over each column are equal if the
    # backward pass drops the same units as the forward pass did.
    forward = (dropped * along).sum(0).view(kind.key_heads, -1, kind.size).sum(1)
    same_mask = (forward - (grad_value * value).sum(0)).norm() <= 2 * tolerance * forward.norm()
    return bool(same_mask and 0.1 < (dropped - output).norm() / output.norm() < 1.5)


def _plain_attention(
    inputs: list[torch.Tensor], lengths: tuple[np.ndarray, np.ndarray], kind: AttentionKind
) -> torch.Tensor:
    query_row, key_row = (np.repeat(np.arange(len(side)), side) for side in lengths)
    behind = np.arange(len(query_row))[:, None] - np.arange(len(key_row))
    seen = (query_row[:, None] == key_row) & ((behind >= 0) | (not kind.causal))
    seen &= abs(behind) <= (kind.window or np.inf)
    query, key, value = (part.transpose(0, 1) for part in inputs)
    mask = torch.from_numpy(seen)
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).transpose(0, 1)
