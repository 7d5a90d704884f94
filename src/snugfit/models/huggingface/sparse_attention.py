"""BigBird's attention, which is block-sparse for a long row and full for a short one.

The stock model changes to full attention at its first short batch, and never changes back. A long
row's result would then depend on the rows that came before it.
"""

import functools
import logging
import math
from typing import Any

import torch


def longest_dense_row(config: Any) -> float:
    """The most tokens that get full attention. A decoder always needs it, to be causal."""
    is_sparse = getattr(config, "attention_type", None) == "block_sparse"
    if not is_sparse or getattr(config, "is_decoder", False):
        return math.inf
    return (5 + 2 * config.num_random_blocks) * config.block_size


def _is_not_about_padding(record: logging.LogRecord) -> bool:
    """The stock model reports each new length that it pads to whole blocks."""
    return "automatically padded" not in record.getMessage()


def choose_attention_by_length(model: Any) -> None:
    """Each pass then gets the attention that a freshly loaded model would give it."""
    if (limit := longest_dense_row(model.config)) == math.inf:
        return
    encoder, *inside = (m for m in model.modules() if hasattr(type(m), "set_attention_type"))
    logging.getLogger(type(encoder).__module__).addFilter(_is_not_about_padding)
    sparse = {layer: layer.self for layer in inside if hasattr(layer, "self")}
    # The stock method draws new weights and drops them. On this device it draws none.
    with torch.device("meta"):
        encoder.set_attention_type("original_full")

    def choose(forms: dict[str, Any], module: Any, args: Any, kwargs: Any) -> None:
        inputs = args[0] if args else kwargs.get("input_ids", kwargs.get("hidden_states"))
        module.attention_type = "block_sparse" if inputs.shape[1] > limit else "original_full"
        if forms and (form := forms[module.attention_type]) is not module.self:
            form.query, form.key, form.value = module.self.query, module.self.key, module.self.value
            module.self = form.train(module.training)

    encoder.register_forward_pre_hook(functools.partial(choose, {}), with_kwargs=True)
    # Each layer chooses for itself, since activation checkpointing runs it again after other rows.
    for layer, form in sparse.items():
        forms = {"block_sparse": form, "original_full": layer.self}
        layer.register_forward_pre_hook(functools.partial(choose, forms), with_kwargs=True)
