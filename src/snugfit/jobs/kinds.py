"""The encoder and the task that go with each kind of head."""

from collections.abc import Sequence

import numpy as np

from snugfit.data.batches import Split
from snugfit.data.encoders.chats import ChatEncoder
from snugfit.data.encoders.corpus import BlockEncoder, PassageEncoder
from snugfit.data.encoders.encoder import Encoder
from snugfit.data.encoders.texts import TextEncoder
from snugfit.data.encoders.tokens import Tokens
from snugfit.data.encoders.words import WordEncoder
from snugfit.errors import InputError
from snugfit.models.network import Kind
from snugfit.options import Long
from snugfit.recipe import Recipe
from snugfit.tasks.classify import Classify
from snugfit.tasks.crossentropy import CrossEntropy, class_weights
from snugfit.tasks.lm import Causal, Masked
from snugfit.tasks.multilabel import MultiLabel
from snugfit.tasks.regress import Regress
from snugfit.tasks.tag import Tag, Windows
from snugfit.tasks.task import Task


def encoder_for(kind: Kind, tokens: Tokens, long: Long | None, *, answers: bool) -> Encoder:
    if kind == "tag":
        if long:
            raise InputError("--long does not apply to --task tag, which never cuts a sentence.")
        return WordEncoder(tokens)
    if kind == "causal":
        return ChatEncoder(tokens, long) if answers else BlockEncoder(tokens, long)
    if answers:
        raise InputError(
            "This is a masked language model, which cannot learn to write answers. Choose a causal "
            "one, such as distilbert/distilgpt2, or name a column of plain text with --text alone."
        )
    return PassageEncoder(tokens) if kind == "masked" and not long else TextEncoder(tokens, long)


def task_for(
    kind: Kind,
    tokens: Tokens,
    labels: Sequence[str],
    recipe: Recipe,
    *,
    answers: bool = False,
    train: Split | None = None,
) -> Task:
    """`train` is needed only to balance the labels."""

    def balanced() -> np.ndarray:
        assert train is not None
        counts = train.label_counts(len(labels)).clip(min=1)
        if kind == "multi-label":
            return (len(train) - counts).clip(min=1) / counts
        return counts.sum() / len(labels) / counts

    smoothing, tokenizer = recipe.label_smoothing, tokens.tokenizer
    weights = class_weights(recipe.class_weights if train else None, labels, balanced)
    match kind:
        case "classify":
            return Classify(labels, CrossEntropy(weights, smoothing))
        case "multi-label":
            return MultiLabel(labels, weights, smoothing)
        case "regress":
            return Regress()
        case "tag":
            windows = Windows(tokens.max_length, len(tokens.before), len(tokens.after))
            return Tag(labels, CrossEntropy(weights, smoothing), windows)
        case "causal":
            return Causal(smoothing, answers)
        case "masked":
            if tokenizer.mask_token_id is None:
                raise InputError("This masked language model's tokenizer has no mask token.")
            special = np.array(tokenizer.all_special_ids)
            mask_id, size = tokenizer.mask_token_id, len(tokenizer)
            return Masked(smoothing, recipe.mask_rate, recipe.seed, mask_id, special, size)
