"""What is known about each `model_type`: its usual recipe and its packed forward."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from snugfit.config.recipe import Recipe
from snugfit.models.head import Head
from snugfit.models.huggingface import bert, decoders, encoder_decoders, modernbert
from snugfit.models.huggingface.packing import PackedBatch


@dataclass(frozen=True)
class Family:
    recipe: Recipe = field(default_factory=Recipe)
    packed_forward: Callable[[Any, PackedBatch, Head], torch.Tensor] | None = None
    """Returns the logits, or for a language model the input of its LM head."""
    seq2seq_forward: Callable[[Any, PackedBatch, PackedBatch], torch.Tensor] | None = None
    """Takes the sources and the decoder's inputs, and returns the input of the LM head."""
    seq2seq_lr: float = 5e-5


_ROBERTA = Recipe(lr=3e-5, warmup=0.06, weight_decay=0.1, betas=(0.9, 0.98))
_XLM_ROBERTA = Recipe(lr=2e-5, warmup=0.06, weight_decay=0.1, betas=(0.9, 0.98))
_FAMILIES = {
    "bert": Family(Recipe(lr=5e-5), bert.forward),
    "distilbert": Family(Recipe(lr=5e-5), bert.forward),
    "electra": Family(Recipe(lr=5e-5, weight_decay=0.0), bert.forward),
    "roberta": Family(_ROBERTA, bert.forward),
    "camembert": Family(_ROBERTA, bert.forward),
    "xlm-roberta": Family(_XLM_ROBERTA, bert.forward),
    "modernbert": Family(
        Recipe(lr=5e-5, warmup=0.06, weight_decay=1e-5, betas=(0.9, 0.98)), modernbert.forward
    ),
    "gpt2": Family(packed_forward=decoders.forward),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Family(Recipe(), decoders.forward)),
    **dict.fromkeys(("t5", "mt5"), Family(seq2seq_forward=encoder_decoders.t5, seq2seq_lr=3e-4)),
    "bart": Family(seq2seq_forward=encoder_decoders.bart, seq2seq_lr=3e-5),
}


def family_of(model_type: str) -> Family:
    return _FAMILIES.get(model_type, Family())
