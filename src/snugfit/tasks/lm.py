"""Language models: predicting the next token, or tokens that were masked."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch
from snugfit.data.encoders.chats import ChatEncoder
from snugfit.data.encoders.corpus import BlockEncoder, PassageEncoder, StreamEncoder
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.texts import TextEncoder
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.schema import TEXTS_OR_CHATS
from snugfit.errors import InputError
from snugfit.models.head import CAUSAL_LM, MASKED_LM
from snugfit.records.results import Prediction
from snugfit.tasks.crossentropy import CrossEntropy
from snugfit.tasks.loss import Loss
from snugfit.tasks.task import Decode, Scorer, Task, TaskContext

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.models.spec import BaseModel

# A model that reads 100,000 tokens would otherwise turn a whole corpus into a few rows.
_LONGEST_DEFAULT_BLOCK = 1024


def _cannot_learn_answers(kind: str) -> InputError:
    return InputError(
        f"This is a {kind} language model, which cannot learn to write answers. Choose a causal "
        "transformer, such as distilbert/distilgpt2, or name a column of plain text with --text "
        "alone."
    )


class TokenCrossEntropy(CrossEntropy):
    """The outputs are LazyLogits, or plain logits if the model cannot use those."""

    def backward(self, outputs: Any, targets: Any, weights: Tensor) -> Tensor:
        from snugfit.models.lm_head import LazyLogits

        if isinstance(outputs, LazyLogits):
            return outputs.backward(targets[0], weights, self.smoothing)
        return super().backward(outputs, targets, weights)


def predict_tokens(outputs: Any, targets: Tensor) -> Tensor:
    """As `token_predictions`, from either kind of outputs."""
    from snugfit.models.lm_head import LazyLogits, token_predictions

    if isinstance(outputs, LazyLogits):
        return outputs.predict(targets)
    return token_predictions(outputs.log_softmax(1), targets)


@dataclass
class LanguageModel(Task):
    name, schema, cuts_rows = "lm", TEXTS_OR_CHATS, False
    metrics: ClassVar[Sequence[str]] = ("perplexity", "accuracy", "loss")
    error_metrics = ("perplexity",)
    labels = ()

    loss: Loss

    def metric_arguments(
        self, predictions: np.ndarray, batch: Batch
    ) -> tuple[np.ndarray, np.ndarray]:
        targets = np.concatenate(self.with_targets(batch, None).targets)
        return predictions[:, 2].astype(np.int64), targets

    def prediction_targets(self, batch: Batch) -> Any:
        return np.concatenate(batch.targets, dtype=np.int64)

    def predict(self, outputs: Any, targets: Any) -> Tensor:
        return predict_tokens(outputs, targets)

    def scorer(self) -> Scorer:
        return TokenScorer()


@dataclass
class CausalLM(LanguageModel):
    kind, head, generates = "causal", CAUSAL_LM, True
    options: ClassVar[Sequence[str]] = ("label_smoothing", "weight")
    prediction_keys = ("completion",)
    title, pipeline, pipeline_arguments = "causal language model", "text-generation", '"some text"'

    answers_only: bool

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        return cls(TokenCrossEntropy(smoothing=context.recipe.label_smoothing), context.has_answers)

    @classmethod
    def suits(cls, model: BaseModel) -> bool:
        return not model.is_encoder

    @classmethod
    def default_max_length(cls, model_default: int, *, has_answers: bool) -> int:
        return model_default if has_answers else min(model_default, _LONGEST_DEFAULT_BLOCK)

    @classmethod
    def encoder(
        cls, tokenizer: Tokenizer, model: BaseModel, recipe: Recipe, *, has_answers: bool
    ) -> Encoder:
        if model.carries_state and recipe.long:
            raise InputError("--long does not apply to this job, which never cuts a row.")
        if model.carries_state and (recipe.weight or recipe.mix):
            raise InputError(
                "--weight and --mix do not apply to a model that reads its text as one stream."
            )
        if has_answers and isinstance(tokenizer, HubTokenizer):
            return ChatEncoder(tokenizer, recipe.long)
        if has_answers:
            raise _cannot_learn_answers("recurrent")
        return (
            StreamEncoder(tokenizer)
            if model.carries_state
            else BlockEncoder(tokenizer, recipe.long)
        )

    def with_targets(self, batch: Batch, step: int | None) -> Batch:
        trained = batch.positions if self.answers_only else [np.arange(1, n) for n in batch.lengths]
        targets = [ids[positions] for ids, positions in zip(batch.ids, trained, strict=True)]
        # Each token is predicted from the output at the token before it.
        return replace(batch, positions=[positions - 1 for positions in trained], targets=targets)

    def decode(self, predictions: np.ndarray, example: Example, decode: Decode) -> Prediction:
        # How a token is spelt, such as with a leading space, may depend on the tokens before it.
        context = example.ids[-8:]
        completion = decode([*context, *predictions.tolist()])[len(decode(context)) :]
        is_answer = self.answers_only or example.row.messages
        return Prediction(completion=completion.removeprefix(" ") if is_answer else completion)


@dataclass
class MaskedLM(LanguageModel):
    kind, head = "masked", MASKED_LM
    options = ("label_smoothing", "mask_rate", "weight")
    prediction_keys = ("completion", "words", "score")
    title, pipeline = "masked language model", "fill-mask"
    pipeline_arguments = 'f"some {{model.tokenizer.mask_token}}"'

    rate: float
    seed: int
    mask_id: int
    special_ids: np.ndarray
    vocabulary: int

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        assert isinstance(context.tokenizer, HubTokenizer)
        recipe, tokenizer = context.recipe, context.tokenizer.tokenizer
        if (mask_id := tokenizer.mask_token_id) is None:
            raise InputError("This masked language model's tokenizer has no mask token.")
        special, size = np.array(tokenizer.all_special_ids), len(tokenizer)
        loss = TokenCrossEntropy(smoothing=recipe.label_smoothing)
        return cls(loss, recipe.mask_rate, recipe.seed, mask_id, special, size)

    @classmethod
    def suits(cls, model: BaseModel) -> bool:
        return model.is_encoder

    @classmethod
    def encoder(
        cls, tokenizer: Tokenizer, model: BaseModel, recipe: Recipe, *, has_answers: bool
    ) -> Encoder:
        if has_answers:
            raise _cannot_learn_answers("masked")
        return TextEncoder(tokenizer, recipe.long) if recipe.long else PassageEncoder(tokenizer)

    @classmethod
    def prediction_encoder(cls, tokenizer: Tokenizer, model: BaseModel, recipe: Recipe) -> Encoder:
        return TextEncoder(tokenizer, recipe.long)

    def with_targets(self, batch: Batch, step: int | None) -> Batch:
        ids, masked = zip(*(self._masked(row, step) for row in batch.ids), strict=True)
        targets = [row[positions] for row, positions in zip(batch.ids, masked, strict=True)]
        return Batch(ids, positions=masked, targets=targets).with_weights_of(batch)

    def _masked(self, ids: np.ndarray, step: int | None) -> tuple[np.ndarray, np.ndarray]:
        """BERT's rule. It is seeded by the row's content, so no split of the batch changes it."""
        seeds = [] if step is None else [self.seed, 3, step]
        random = np.random.default_rng([zlib.crc32(ids.astype(np.int32).tobytes()), *seeds])
        chosen = (random.random(len(ids)) < self.rate) & ~np.isin(ids, self.special_ids)
        positions = np.flatnonzero(chosen)
        draws = random.random(len(positions))
        replacements: list[Any] = [
            self.mask_id,
            random.integers(self.vocabulary, size=len(positions)),
        ]
        masked = ids.copy()
        masked[positions] = np.select([draws < 0.8, draws < 0.9], replacements, ids[positions])
        return masked, positions

    def without_targets(self, batch: Batch) -> Batch:
        masks = [np.flatnonzero(ids == self.mask_id) for ids in batch.ids]
        return replace(batch, positions=masks, targets=[np.zeros_like(row) for row in masks])

    def decode(self, predictions: np.ndarray, example: Example, decode: Decode) -> Prediction:
        """The likeliest token for each mask in the text."""
        if not len(predictions):
            return Prediction(completion=example.row.text, words=[])
        ids, guesses = np.array(example.ids), predictions[:, 2].astype(np.int64)
        ids[ids == self.mask_id] = guesses
        return Prediction(
            completion=decode(ids.tolist()),
            words=[decode([guess]).strip() for guess in guesses.tolist()],
            score=math.exp(predictions[:, 3].sum()),
        )


class TokenScorer(Scorer):
    def __init__(self) -> None:
        self._tokens, self._sums = 0, np.zeros(2)

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        if len(predictions):
            self._tokens += len(predictions)
            self._sums += predictions[:, :2].sum(0, dtype=np.float64)

    def scores(self) -> dict[str, float | None]:
        if not self._tokens:
            return dict.fromkeys(("loss", "perplexity", "accuracy"))
        loss, accuracy = (self._sums / self._tokens).tolist()
        return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "accuracy": accuracy}
