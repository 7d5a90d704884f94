"""The encoder and the task that go with each kind of head."""

from collections.abc import Sequence

import numpy as np

from snugfit.data.batches import Split
from snugfit.data.encoders.chats import ChatEncoder
from snugfit.data.encoders.corpus import BlockEncoder, PassageEncoder, StreamEncoder
from snugfit.data.encoders.encoder import Encoder
from snugfit.data.encoders.hub_tokens import HubTokens
from snugfit.data.encoders.spelling import SpellingEncoder
from snugfit.data.encoders.texts import BackwardEncoder, TextEncoder
from snugfit.data.encoders.tokens import Tokens
from snugfit.data.encoders.windows import Windows
from snugfit.data.encoders.words import WordEncoder
from snugfit.errors import InputError
from snugfit.models.network import Kind
from snugfit.models.source import Source
from snugfit.options import Long
from snugfit.recipe import Recipe
from snugfit.tasks.classify import Classify
from snugfit.tasks.crf import ChainTag
from snugfit.tasks.crossentropy import CrossEntropy, class_weights
from snugfit.tasks.lm import Causal, Masked
from snugfit.tasks.multilabel import MultiLabel
from snugfit.tasks.regress import Regress
from snugfit.tasks.tag import Tag
from snugfit.tasks.task import Task


def is_streamed(model: Source) -> bool:
    return model.kind == "causal" and model.carries_state


def encoder_for(model: Source, tokens: Tokens, long: Long | None, *, answers: bool) -> Encoder:
    if long and (model.kind == "tag" or is_streamed(model)):
        raise InputError("--long does not apply to this job, which never cuts a row.")
    if model.kind == "tag":
        return WordEncoder(tokens) if isinstance(tokens, HubTokens) else SpellingEncoder()
    if answers and model.kind == "causal" and isinstance(tokens, HubTokens):
        return ChatEncoder(tokens, long)
    if answers:
        raise InputError(
            f"This is a {'masked' if model.kind == 'masked' else 'recurrent'} language model, "
            "which cannot learn to write answers. Choose a causal transformer, such as "
            "distilbert/distilgpt2, or name a column of plain text with --text alone."
        )
    if is_streamed(model):
        return StreamEncoder(tokens, backward=model.backward)
    if model.kind == "causal":
        return BlockEncoder(tokens, long)
    if model.kind == "masked" and not long:
        return PassageEncoder(tokens)
    return (BackwardEncoder if model.backward else TextEncoder)(tokens, long)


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

    smoothing = recipe.label_smoothing
    weights = class_weights(recipe.class_weights if train else None, labels, balanced)
    match kind:
        case "classify":
            return Classify(labels, CrossEntropy(weights, smoothing))
        case "multi-label":
            return MultiLabel(labels, weights, smoothing)
        case "regress":
            return Regress()
        case "tag" if not isinstance(tokens, HubTokens):
            return ChainTag(labels)
        case "tag":
            windows = Windows(tokens.max_length, len(tokens.before), len(tokens.after))
            return Tag(labels, CrossEntropy(weights, smoothing), windows)
        case "causal":
            return Causal(smoothing, answers)
        case "masked":
            assert isinstance(tokens, HubTokens)
            if (tokenizer := tokens.tokenizer).mask_token_id is None:
                raise InputError("This masked language model's tokenizer has no mask token.")
            special = np.array(tokenizer.all_special_ids)
            mask_id, size = tokenizer.mask_token_id, len(tokenizer)
            return Masked(smoothing, recipe.mask_rate, recipe.seed, mask_id, special, size)
