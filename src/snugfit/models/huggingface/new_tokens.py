"""`--add-tokens`: the new tokens' ids, and the config of a model that has a row for each."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from snugfit.errors import InputError
from snugfit.models.huggingface.hub import quiet


@dataclass(frozen=True)
class NewTokens:
    texts: tuple[str, ...] = ()
    """Those that the model's own tokenizer lacks."""
    spellings: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """By each one's id, the ids that its text had before."""
    rows: int = 0
    """How many the embeddings need for all the tokens that were asked for."""

    def add_to(self, tokenizer: Any) -> None:
        """A chat template's markers become special tokens, which decoding leaves out."""
        for text in self.texts:
            tokenizer.add_tokens([text], special_tokens=text in str(tokenizer.chat_template or ""))


def find_new_tokens(
    tokenizer: Any, texts: Sequence[str], model: str, *, may_be_known: bool
) -> NewTokens:
    """This adds them to `tokenizer`."""
    vocabulary = tokenizer.get_vocab()
    new = tuple(text for text in texts if not (may_be_known and text in vocabulary))
    before = {text: tokenizer.encode(text, add_special_tokens=False) for text in new}
    for text in new:
        # To an uncased tokenizer, "Cat" is the token "cat".
        is_one = len(before[text]) == 1 and before[text] != [tokenizer.unk_token_id]
        if text in vocabulary or is_one:
            number = vocabulary[text] if text in vocabulary else before[text][0]
            raise InputError(
                f"{model} already has the token {text!r}, with the id {number}. Leave it out of "
                "--add-tokens."
            )
    NewTokens(new).add_to(tokenizer)
    ids, taken = (
        {text: tokenizer.convert_tokens_to_ids(text) for text in texts},
        max(vocabulary.values()),
    )
    for text in new:
        if ids[text] <= taken or ids[text] not in tokenizer.encode(text, add_special_tokens=False):
            raise InputError(
                f"The tokenizer of {model} does not give {text!r} an id of its own. It may change "
                "the case or the accents of a text first. Leave it out of --add-tokens."
            )
    spellings = {ids[t]: [n for n in before[t] if n != tokenizer.unk_token_id] for t in new}
    return NewTokens(new, spellings, max(ids.values()) + 1)


def config_with_rows(config: Any, rows: int, meta_model: Callable[[Any], Any]) -> Any:
    """`config`, or if it has too few rows, what the stock `resize_token_embeddings` makes of it."""
    towers = (getattr(config, key, None) for key in config.sub_configs)
    if any(getattr(tower, "vocab_offset", rows) < rows for tower in towers):
        raise _refusal(config, "takes every id after its text tokens for a sound or an image")
    try:
        if len(meta_model(config).get_input_embeddings().weight) >= rows:
            return config
        # Marian's resizing would read values, unless the table has the size already.
        (larger := copy.deepcopy(config)).get_text_config().vocab_size = rows
        model = meta_model(larger)
        with quiet(), torch.device("meta"):
            model.resize_token_embeddings(rows, mean_resizing=False)
        rebuilt = meta_model(model.config).state_dict()
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise _refusal(config, "cannot be resized by transformers") from error
    head = model.get_output_embeddings()
    fits = all(rebuilt[key].shape == tensor.shape for key, tensor in model.state_dict().items())
    if not fits or (head is not None and len(head.weight) != rows):
        raise _refusal(config, "would not load again once transformers has resized it")
    return model.config


def _refusal(config: Any, cause: str) -> InputError:
    return InputError(
        f"A {config.model_type} model {cause}, so it cannot get new tokens. Leave --add-tokens "
        "out, or choose another model."
    )
