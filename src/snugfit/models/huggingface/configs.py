"""The settings that families keep under different names, or in different parts of a config."""

from typing import Any

from snugfit.models.head import Head
from snugfit.models.huggingface.spec import meta_model


def length_limit(config: Any, head: Head, tokenizer: Any, saved_length: int | None) -> int | None:
    """An embedding model's `saved_length` overrides what the weights themselves do not fix."""
    limits = [max(tokenizer.model_max_length, saved_length or 0)]
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if positions and getattr(config.get_text_config(), "rope_parameters", None):
        limits.append(max(positions, saved_length or 0))
    elif positions:
        # RoBERTa's positions start after its padding id, so it reads fewer than it has.
        model = meta_model(head, config)
        embeddings = getattr(model.base_model, "embeddings", None)
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        limits.append(positions if padding is None else positions - padding - 1)
    # A tokenizer without a limit gives 1e30, and XLNet gives -1.
    return min((int(limit) for limit in limits if 0 < limit < 1e9), default=None)


def set_dropout(config: Any, rate: float) -> None:
    for name in {"text_config", "encoder", "decoder"} & config.sub_configs.keys():
        set_dropout(getattr(config, name), rate)
    for name, value in config.to_dict().items():
        is_rate = name.endswith(("dropout", "dropout_prob", "dropout_rate", "pdrop"))
        if is_rate and isinstance(value, int | float) and not isinstance(value, bool):
            setattr(config, name, rate)
