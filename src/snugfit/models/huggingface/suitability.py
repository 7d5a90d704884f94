"""Refusing, from its config alone, a model that cannot do a task."""

from typing import Any

from snugfit.errors import InputError
from snugfit.models import head as heads
from snugfit.models.head import Head
from snugfit.models.huggingface.spec import auto_class
from snugfit.models.spec import BaseModel
from snugfit.system import internals

_EXAMPLES = {
    "MaskedLM": "distilbert/distilgpt2",
    "CausalLM": "distilbert/distilgpt2",
    "Seq2SeqLM": "google-t5/t5-small",
    "Embedding": "sentence-transformers/all-MiniLM-L6-v2",
}


def refuse_unsuited(model: BaseModel, config: Any, head: Head, task: str) -> None:
    # PaliGemma is causal only where a mask is built, so a trial on padded rows would pass it.
    both_ways = getattr(config.get_text_config(), "use_bidirectional_attention", None)
    if head == heads.CAUSAL_LM and both_ways in (True, "all"):
        raise InputError(
            f"{model.name} has use_bidirectional_attention in its config, so it would see the "
            "token that it is to predict. Choose a causal language model."
        )
    unsuited = {
        "MaskedLM": model.is_encoder_decoder,
        "CausalLM": model.is_encoder_decoder,
        "Embedding": model.is_encoder_decoder,
        # A decoder would have to choose an answer's start before it has read on.
        "QuestionAnswering": not model.is_encoder,
    }
    has_class = internals.has_model_for(auto_class(head, config), config)
    if unsuited.get(head.type) or not has_class:
        example = _EXAMPLES.get(head.type, "distilbert/distilroberta-base")
        other = ", or give --task seq2seq" if model.is_encoder_decoder else ""
        raise InputError(
            f"{model.name} is a {model.family} model, which cannot do --task {task}. "
            f"Choose one that can, such as {example}{other}."
        )
