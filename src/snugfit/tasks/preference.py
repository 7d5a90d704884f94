"""Direct preference optimisation (Rafailov et al. 2023), with the sigmoid loss."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch, Rows
from snugfit.data.encoders.encoder import Encoder
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.preferences import PreferenceEncoder
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.schema import PREFERENCES, TEXTS_OR_CHATS, Schema
from snugfit.data.splits import Split
from snugfit.errors import InputError
from snugfit.tasks.lm import CausalLM, predict_tokens
from snugfit.tasks.loss import Loss
from snugfit.tasks.review import Outcomes, as_texts
from snugfit.tasks.task import Scorer, Task, TaskContext

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.models.spec import BaseModel

_LR, _LORA_LR = 1e-6, 1e-5


class _Pairs(NamedTuple):
    tokens: Any
    answers: Any
    """For each token: twice its pair's number, plus one if it is of the rejected answer."""
    reference: Any
    """[pairs, 2]: the untrained model's log-probabilities."""


def _log_probabilities(token_losses: Tensor, pairs: _Pairs) -> Tensor:
    sums = token_losses.new_zeros(pairs.reference.numel())
    return -sums.index_add(0, pairs.answers, token_losses).view(-1, 2)


@dataclass(frozen=True)
class SigmoidLoss(Loss):
    beta: float

    def row_counts(self, batch: Batch) -> np.ndarray:
        return np.ones(len(batch.ids))

    def targets(self, batch: Batch) -> _Pairs:
        rows = enumerate(zip(batch.positions, batch.extras["lengths"], strict=True))
        answers = [2 * row + (positions >= lengths[0]) for row, (positions, lengths) in rows]
        # The reference itself is computed without one.
        reference = batch.extras.get("reference", np.zeros((len(batch.ids), 2)))
        return _Pairs(
            super().targets(batch), np.concatenate(answers), np.array(reference, np.float32)
        )

    def terms(self, outputs: Any, targets: _Pairs) -> Tensor:
        return self._of_pairs(predict_tokens(outputs, targets.tokens)[:, 0], targets)

    def _of_pairs(self, token_losses: Tensor, pairs: _Pairs) -> Tensor:
        from torch.nn.functional import logsigmoid

        gains = _log_probabilities(token_losses, pairs) - pairs.reference
        return -logsigmoid(self.beta * (gains[:, 0] - gains[:, 1]))

    def backward(self, outputs: Any, targets: _Pairs, weights: Tensor) -> Tensor:
        from snugfit.models.lm_head import LazyLogits

        if not isinstance(outputs, LazyLogits):
            return super().backward(outputs, targets, weights)
        # A token's gradient depends on its whole pair's log-probabilities. So the logits are
        # computed once for those, and once more for the gradient.
        token_losses = outputs.predict(targets.tokens)[:, 0].requires_grad_()
        (loss := (self._of_pairs(token_losses, targets) * weights).sum()).backward()
        assert token_losses.grad is not None
        outputs.backward(targets.tokens, token_losses.grad)
        return loss.detach()


@dataclass
class Preference(CausalLM):
    """A row is a pair of sequences, so both are always in the same micro-batch.

    Its two predictions are the log-probabilities of the chosen and of the rejected answer.
    """

    name = kind = "preference"
    schema, needs_reference, title = PREFERENCES, True, "preference-tuned language model"
    options, metrics = ("beta", "reference", "weight"), ("accuracy", "margin", "loss")
    mistake_measure = "margin"
    # A pair has one prediction, and not one for each token.
    metric_arguments = Task.metric_arguments

    beta: float

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        return cls(SigmoidLoss(context.recipe.beta), context.has_answers, context.recipe.beta)

    @classmethod
    def default_recipe(cls, family_default: Recipe, *, lora: bool) -> Recipe:
        """As TRL's. Dropout would add noise to the difference from the reference."""
        return replace(family_default, lr=_LORA_LR if lora else _LR, dropout=0.0)

    @classmethod
    def prediction_schema(cls) -> Schema:
        return TEXTS_OR_CHATS

    @classmethod
    def default_max_length(cls, model_default: int, *, has_answers: bool) -> int:
        return model_default

    @classmethod
    def encoder(
        cls, tokenizer: Tokenizer, model: BaseModel, recipe: Recipe, *, has_answers: bool
    ) -> Encoder:
        if model.is_encoder or not isinstance(tokenizer, HubTokenizer):
            raise InputError(
                f"{model.family} models cannot do --task preference. Choose a causal transformer, "
                "such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        return PreferenceEncoder(tokenizer, recipe.long, as_chats=has_answers)

    def with_targets(self, batch: Batch, step: int | None) -> Batch:
        targets = [ids[trained] for ids, trained in zip(batch.ids, batch.positions, strict=True)]
        # Each token is predicted from the output at the token before it.
        return replace(batch, positions=[row - 1 for row in batch.positions], targets=targets)

    def output_counts(self, batch: Batch) -> np.ndarray:
        return np.ones(len(batch.ids), dtype=np.int64)

    def dummy_batch(self, rows: Rows) -> Batch:
        """One long sequence costs more than two that share its tokens."""
        ids = [np.append(row, row[:1]) for row in rows]
        extras = {"lengths": [np.array([len(row), 1]) for row in rows]}
        extras["reference"] = [np.zeros(2)] * len(rows)
        return Batch(ids, (), [np.arange(len(row)) for row in ids], ids, extras)

    def prediction_targets(self, batch: Batch) -> Any:
        return self.loss.targets(batch)

    def predict(self, outputs: Any, targets: Any) -> Tensor:
        return _log_probabilities(predict_tokens(outputs, targets.tokens)[:, 0], targets)

    def outcomes(self, predictions: np.ndarray, batch: Batch) -> Outcomes:
        margins = _margins(predictions, batch, self.beta)
        preferred = as_texts("chosen" if margin > 0 else "rejected" for margin in margins)
        return Outcomes(
            np.arange(len(margins)), as_texts(["chosen"] * len(margins)), preferred, abs(margins)
        )

    def baseline(self, split: Split) -> dict[str, float | None]:
        """It tosses a coin."""
        return {"accuracy": 0.5}

    def scorer(self) -> PreferenceScorer:
        return PreferenceScorer(self.beta)


def _margins(predictions: np.ndarray, batch: Batch, beta: float) -> np.ndarray:
    gains = predictions.astype(np.float64) - np.stack(batch.extras["reference"])
    return beta * (gains[:, 0] - gains[:, 1])


class PreferenceScorer(Scorer):
    def __init__(self, beta: float) -> None:
        self._beta, self._rows, self._sums = beta, 0, np.zeros(3)

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        margins = _margins(predictions, batch, self._beta)
        self._rows += len(margins)
        self._sums += [np.logaddexp(0, -margins).sum(), (margins > 0).sum(), margins.sum()]

    def scores(self) -> dict[str, float | None]:
        means = (self._sums / self._rows).tolist()
        return dict(zip(("loss", "accuracy", "margin"), means, strict=True))
