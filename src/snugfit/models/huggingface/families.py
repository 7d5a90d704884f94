"""What is known about each `model_type`: its usual recipe and its packed forward."""

from dataclasses import dataclass, field

from snugfit.config.recipe import Recipe
from snugfit.models.huggingface.packed.bert import Bert
from snugfit.models.huggingface.packed.encoder_decoders import (
    BartDecoder,
    BartEncoder,
    T5Decoder,
    T5Encoder,
)
from snugfit.models.huggingface.packed.modernbert import ModernBert
from snugfit.models.huggingface.packed.stack import Stack
from snugfit.models.huggingface.packed.stock_decoder import StockDecoder


@dataclass(frozen=True)
class Family:
    recipe: Recipe = field(default_factory=Recipe)
    stacks: tuple[type[Stack], ...] = (StockDecoder,)
    """Its packed forward, which may turn out not to suit it. An encoder-decoder's has two."""
    seq2seq_lr: float = 5e-5


_ROBERTA = Recipe(lr=3e-5, warmup=0.06, weight_decay=0.1, betas=(0.9, 0.98))
_XLM_ROBERTA = Recipe(lr=2e-5, warmup=0.06, weight_decay=0.1, betas=(0.9, 0.98))
_FAMILIES = {
    "bert": Family(Recipe(lr=5e-5), (Bert,)),
    "distilbert": Family(Recipe(lr=5e-5), (Bert,)),
    "electra": Family(Recipe(lr=5e-5, weight_decay=0.0), (Bert,)),
    "roberta": Family(_ROBERTA, (Bert,)),
    "camembert": Family(_ROBERTA, (Bert,)),
    "xlm-roberta": Family(_XLM_ROBERTA, (Bert,)),
    "modernbert": Family(
        Recipe(lr=5e-5, warmup=0.06, weight_decay=1e-5, betas=(0.9, 0.98)), (ModernBert,)
    ),
    **dict.fromkeys(("t5", "mt5"), Family(stacks=(T5Encoder, T5Decoder), seq2seq_lr=3e-4)),
    "bart": Family(stacks=(BartEncoder, BartDecoder), seq2seq_lr=3e-5),
}


def family_of(model_type: str) -> Family:
    return _FAMILIES.get(model_type, Family())
