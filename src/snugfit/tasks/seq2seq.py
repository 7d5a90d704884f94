"""Writing a target text from a source, with an encoder-decoder: summaries, translations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch, Rows, text_of_field
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.seq2seq import Seq2SeqEncoder
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.schema import SOURCES_AND_TARGETS
from snugfit.errors import InputError
from snugfit.models.head import SEQ2SEQ_LM
from snugfit.records.results import Prediction
from snugfit.tasks import text_scores
from snugfit.tasks.lm import LanguageModel, TokenCrossEntropy, TokenScorer
from snugfit.tasks.review import Outcomes, as_texts
from snugfit.tasks.task import Decode, TaskContext

if TYPE_CHECKING:
    from snugfit.models.spec import BaseModel

_USAGE = """\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
model = AutoModelForSeq2SeqLM.from_pretrained("path/to/this/folder")
text = {prefix}"some text"
inputs = tokenizer(text, truncation=True, max_length={max_length}, return_tensors="pt")
tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)"""


@dataclass
class Seq2Seq(LanguageModel):
    name = kind = "seq2seq"
    schema, head, cuts_rows, generates = SOURCES_AND_TARGETS, SEQ2SEQ_LM, True, True
    options = ("label_smoothing", "prefix", "max_target_length", "beams")
    metrics = ("rouge_l", "chrf", "perplexity", "accuracy", "loss")
    prediction_keys, mistake_measure = ("completion",), "loss"
    title, pipeline, usage = "sequence-to-sequence model", "text-generation", _USAGE

    decode_ids: Decode | None
    """None if the package that scores texts is missing."""

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        loss = TokenCrossEntropy(smoothing=context.recipe.label_smoothing)
        if not text_scores.are_installed():
            return cls(loss, None)
        # Imported now, so that the plan finds their memory in the process.
        text_scores.TextScores()
        return cls(loss, context.tokenizer.decode)

    def warnings(self) -> list[str]:
        return [
            "rouge_l and chrf need another package, so the loss is used in their place. "
            'To get it: pip install "snugfit[seq2seq]"'
        ] * (self.decode_ids is None)

    @classmethod
    def encoder(
        cls, tokenizer: Tokenizer, model: BaseModel, recipe: Recipe, *, has_answers: bool
    ) -> Encoder:
        assert isinstance(tokenizer, HubTokenizer) and recipe.max_target_length
        return Seq2SeqEncoder(tokenizer, recipe.long, recipe.prefix or "", recipe.max_target_length)

    def with_targets(self, batch: Batch, step: int | None) -> Batch:
        sources = batch.extras["source_length"]
        targets = [ids[source[0] :] for ids, source in zip(batch.ids, sources, strict=True)]
        positions = [np.arange(len(target)) for target in targets]
        return Batch(batch.ids, (), positions, targets, {"source_length": sources})

    def dummy_batches(self) -> list[Callable[[Rows], Batch]]:
        """Whether a token costs more in the source or in the target depends on the model."""
        return [functools.partial(self._dummy_batch, long_source=long) for long in (True, False)]

    def _dummy_batch(self, rows: Rows, *, long_source: bool) -> Batch:
        sources = [np.array([len(row) if long_source else 1]) for row in rows]
        ids = [np.append(row, row[-1]) for row in rows]
        return self.with_targets(Batch(ids, extras={"source_length": sources}), None)

    def prompts_to_score(self, batch: Batch) -> Rows:
        rows = zip(batch.ids, batch.extras["source_length"], strict=True)
        return [ids[: source[0]] for ids, source in rows] if self.decode_ids else ()

    def metric_arguments(
        self, predictions: np.ndarray, batch: Batch
    ) -> tuple[np.ndarray, np.ndarray]:
        """The texts that the model wrote, and the references."""
        if not self.decode_ids:
            raise InputError('metrics needs another package: pip install "snugfit[seq2seq]"')
        written = [self.decode_ids(ids.tolist()) for ids in batch.extras["generated"]]
        return as_texts(written), as_texts(map(text_of_field, batch.extras["reference"]))

    def outcomes(self, predictions: np.ndarray, batch: Batch) -> Outcomes | None:
        if not self.decode_ids:
            return None
        written, references = self.metric_arguments(predictions, batch)
        counts = batch.lengths - np.concatenate(batch.extras["source_length"])
        losses = np.add.reduceat(predictions[:, 0], counts.cumsum() - counts) / counts
        return Outcomes(np.arange(len(counts)), references, written, losses)

    def scorer(self) -> Seq2SeqScorer:
        return Seq2SeqScorer(self.decode_ids)

    def decode(self, predictions: np.ndarray, example: Example, decode: Decode) -> Prediction:
        return Prediction(completion=decode(predictions.tolist()))


class Seq2SeqScorer(TokenScorer):
    def __init__(self, decode: Decode | None) -> None:
        super().__init__()
        self._decode, self._texts = decode, text_scores.TextScores() if decode else None

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        super().add(predictions, batch)
        if self._decode and self._texts:
            rows = zip(batch.extras["generated"], batch.extras["reference"], strict=True)
            for ids, reference in rows:
                self._texts.add(self._decode(ids.tolist()), text_of_field(reference))

    def scores(self) -> dict[str, float | None]:
        texts = self._texts.scores() if self._texts else dict.fromkeys(("rouge_l", "chrf"))
        return texts | super().scores()
