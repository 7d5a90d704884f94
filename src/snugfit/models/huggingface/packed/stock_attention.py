"""The attention function that stock blocks call on packed rows, and what their masks mean."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from snugfit.models.huggingface.packed.attention import Attention
from snugfit.models.huggingface.packed.varlen import AttentionKind

WITHOUT_MASKS, WITH_MASKS = "snugfit", "snugfit_with_masks"
"""Names for transformers. It makes masks only for an attention that has a function for them."""
ATTEND: ContextVar[Callable[..., torch.Tensor]] = ContextVar("attend")
MAKE_MASK: ContextVar[Callable[..., torch.Tensor]] = ContextVar("make_mask")
# The mask says what the window is. The others only pass through on their way down the model.
_IDLE_ARGUMENTS = {"sliding_window", "position_ids", "logits_to_keep", "return_dict"}
_ARGUMENTS = {"dropout", "scaling", "softcap", "s_aux"}


class Unsupported(Exception):
    """The model does something that the fast path cannot repeat."""


def _attention(*arguments: Any, **options: Any) -> tuple[torch.Tensor, None]:
    return ATTEND.get()(*arguments, **options), None


transformers.AttentionInterface.register(WITHOUT_MASKS, _attention)
transformers.AttentionInterface.register(WITH_MASKS, _attention)
transformers.AttentionMaskInterface.register(WITH_MASKS, lambda **given: MAKE_MASK.get()(**given))


def window_of(mask_function: Any, local_size: int | None, device: torch.device) -> int | None:
    """How far back a token sees, from the mask's values around each edge that it could have."""
    size = local_size or 2**20
    places = sorted({max(0, n * size + shift) for n in range(4) for shift in range(-2, 3)})
    keys = torch.tensor(places, device=device)
    queries, first = keys[:, None], keys[:1, None]
    behind, window = queries - keys, local_size and local_size - 1
    expected = (behind >= 0) & (behind <= (math.inf if window is None else window))
    if (mask_function(first, first, queries, keys[None]) != expected).any():
        raise Unsupported("Its mask is neither causal nor a sliding window.")
    return window


def kind_of(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    window: int | None,
    options: dict[str, Any],
) -> AttentionKind:
    """The tensors are [1, heads, tokens, size]."""
    given = {name for name, value in options.items() if value is not None and value is not False}
    if unknown := given - _ARGUMENTS - _IDLE_ARGUMENTS - {"is_causal"}:
        raise Unsupported(f"Its attention takes {min(unknown)}.")
    is_plain = query.ndim == 4 and len(query) == 1 and query.shape[2:] == key.shape[2:]
    if not is_plain or key.shape[:3] != value.shape[:3] or value.shape[3] > key.shape[3]:
        raise Unsupported("Its attention has other shapes.")
    heads = query.shape[1], key.shape[1], query.shape[3]
    return AttentionKind(*heads, causal=True, window=window, softcap=options.get("softcap"))


def attend(
    attention: Attention,
    kinds: dict[torch.nn.Module, AttentionKind],
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    s_aux: torch.Tensor | None = None,
    **idle: Any,
) -> torch.Tensor:
    """[1, heads, tokens, size] each, to [1, tokens, heads, size]."""
    kind, value_size = kinds[module], value.shape[3]
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    if scaling is not None and not math.isclose(scaling, kind.size**-0.5):
        query = query * (scaling * kind.size**0.5)
    if value_size < kind.size:
        # Kernels take one size for all three. DeepSeek's values are narrower than its keys.
        value = F.pad(value, (0, kind.size - value_size))
    sinks: dict[str, Any] = {} if s_aux is None else {"sinks": s_aux}
    output = attention(query, key, value, kind, dropout, **sinks).unflatten(1, (kind.heads, -1))
    return (output[..., :value_size].contiguous() if value_size < kind.size else output)[None]
