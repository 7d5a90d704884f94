"""Writing a target text from a source, with an encoder-decoder: summaries, translations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch, Rows, texts_of_field
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.seq2seq import Seq2SeqEncoder
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.schema import SOURCES_AND_TARGETS
from snugfit.data.splits import Split
from snugfit.models.head import SEQ2SEQ_LM
from snugfit.records.results import Prediction
from snugfit.tasks import text_scores
from snugfit.tasks.lm import LanguageModel, TokenCrossEntropy, TokenScorer
from snugfit.tasks.review import Outcomes, as_texts
from snugfit.tasks.scoring_memory import ScoringMemory
from snugfit.tasks.task import Decode, TaskContext

if TYPE_CHECKING:
    from snugfit.models.spec import BaseModel, SourcesAndTargets

_SAMPLED_EXAMPLES = 500
_QUOTED_CHARACTERS = 10_000
# A stored number holds four bytes of a reference. It is copied as bytes, and twice as a string.
_REFERENCE_BYTES = 48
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
    options = ("label_smoothing", "prefix", "max_target_length", "beams", "weight")
    metrics = ("rouge_l", "chrf", "perplexity", "accuracy", "loss")
    prediction_keys, mistake_measure = ("completion",), "loss"
    title, pipeline, usage = "sequence-to-sequence model", "text-generation", _USAGE

    decode_ids: Decode

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        loss = TokenCrossEntropy(smoothing=context.recipe.label_smoothing)
        return cls(loss, context.tokenizer.decode)

    @classmethod
    def encoder(
        cls, tokenizer: Tokenizer, model: BaseModel, recipe: Recipe, *, has_answers: bool
    ) -> Encoder:
        assert isinstance(tokenizer, HubTokenizer) and recipe.max_target_length
        return Seq2SeqEncoder(tokenizer, recipe.long, recipe.prefix or "", recipe.max_target_length)

    def examples_to_write(self, train: Split) -> SourcesAndTargets:
        def examples() -> Iterator[tuple[list[int], list[int]]]:
            for row in range(0, len(train), -(-len(train) // _SAMPLED_EXAMPLES)):
                batch = train.batch([row])
                ids, (source_length,) = batch.ids[0].tolist(), batch.extras["source_length"][0]
                yield ids[:source_length], ids[source_length:]

        return examples

    def with_targets(self, batch: Batch, step: int | None) -> Batch:
        sources = batch.extras["source_length"]
        targets = [ids[source[0] :] for ids, source in zip(batch.ids, sources, strict=True)]
        positions = [np.arange(len(target)) for target in targets]
        inputs = Batch(batch.ids, (), positions, targets, {"source_length": sources})
        return inputs.with_weights_of(batch)

    def dummy_batches(self) -> list[Callable[[Rows], Batch]]:
        """Whether a token costs more in the source or in the target depends on the model."""
        return [functools.partial(self._dummy_batch, long_source=long) for long in (True, False)]

    def _dummy_batch(self, rows: Rows, *, long_source: bool) -> Batch:
        sources = [np.array([len(row) if long_source else 1]) for row in rows]
        ids = [np.append(row, row[-1]) for row in rows]
        return self.with_targets(Batch(ids, extras={"source_length": sources}), None)

    def prompts_to_score(self, batch: Batch) -> Rows:
        rows = zip(batch.ids, batch.extras["source_length"], strict=True)
        return [ids[: source[0]] for ids, source in rows]

    def metric_arguments(
        self, predictions: np.ndarray, batch: Batch
    ) -> tuple[np.ndarray, np.ndarray]:
        """The texts that the model wrote, and of each one's references the best by ROUGE-L."""
        written, best = [], []
        for text, references in _texts_to_score(batch, self.decode_ids):
            written.append(text)
            if len(references) > 1:
                references = [max(references, key=functools.partial(text_scores.rouge_l, text))]
            best += references
        return as_texts(written), as_texts(best)

    def outcomes(self, predictions: np.ndarray, batch: Batch) -> Outcomes:
        written, references = self.metric_arguments(predictions, batch)
        counts = batch.lengths - np.concatenate(batch.extras["source_length"])
        losses = np.add.reduceat(predictions[:, 0], counts.cumsum() - counts) / counts
        rows = np.flatnonzero([len(field) for field in batch.extras["reference"]])
        return Outcomes(rows, as_texts(map(_quoted, references)), written, losses[rows])

    def scorer(self) -> Seq2SeqScorer:
        return Seq2SeqScorer(self.decode_ids)

    def decode(self, predictions: np.ndarray, example: Example, decode: Decode) -> Prediction:
        return Prediction(completion=decode(predictions.tolist()))

    @property
    def memory(self) -> ScoringMemory:
        return ScoringMemory(text_bytes=lambda sizes: _REFERENCE_BYTES * int(sizes.max()))


def _texts_to_score(batch: Batch, decode: Decode) -> Iterator[tuple[str, list[str]]]:
    """What the model wrote, and the references. A row with several is scored only once."""
    for ids, field in zip(batch.extras["generated"], batch.extras["reference"], strict=True):
        if len(field):
            yield decode(ids.tolist()), texts_of_field(field)


def _quoted(reference: str) -> str:
    """Mistakes are kept in memory and in checkpoints, so a huge reference is cut there."""
    return reference[:_QUOTED_CHARACTERS] + "…" * (len(reference) > _QUOTED_CHARACTERS)


class Seq2SeqScorer(TokenScorer):
    def __init__(self, decode: Decode) -> None:
        super().__init__()
        self._decode, self._texts = decode, text_scores.TextScores()

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        super().add(predictions, batch)
        for written, references in _texts_to_score(batch, self._decode):
            self._texts.add(written, *references)

    def scores(self) -> dict[str, float | None]:
        return self._texts.scores() | super().scores()
