"""Embedding models: texts that belong together get similar vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Self

import numpy as np

from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch, Rows, keys_of
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.matches import MatchEncoder
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.positives import KnownPositives, SharedLabels
from snugfit.data.schema import MATCHING_TEXTS
from snugfit.data.splits import Split
from snugfit.errors import InputError
from snugfit.models.head import EMBEDDING
from snugfit.models.sentences import SentenceSettings
from snugfit.records.results import Prediction
from snugfit.tasks.loss import Loss
from snugfit.tasks.scoring_memory import ScoringMemory
from snugfit.tasks.search_scores import SEARCH_METRICS
from snugfit.tasks.task import Decode, Scorer, Task, TaskContext

if TYPE_CHECKING:
    from snugfit.data.qrels import Qrels
    from snugfit.data.store import OnProgress
    from snugfit.models.spec import BaseModel
    from snugfit.tasks.search import CorpusSearch

_RANKING_METRICS = ("mrr", "recall_at_1", "recall_at_10")
_SIMILARITY_METRICS = ("spearman", "pearson")
_PARTNER_SEED = 6
_FIELDS_A_TEXT = 2
# The Python objects of a text: while its batch is scored, and until the whole file is.
_BATCH_TEXT_BYTES, _KEPT_TEXT_BYTES = 1024, 192
_USAGE = """\
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("path/to/this/folder")
model.encode(["some text"])"""


class Form(Enum):
    PAIRS = auto()
    """With any number of hard negatives."""
    SCORED_PAIRS = auto()
    LABELS = auto()


@dataclass
class Embed(Task):
    """Each text runs by itself, and `extras["texts"]` has its row, its place there and its key."""

    name = kind = "embed"
    schema, head, labels = MATCHING_TEXTS, EMBEDDING, ()
    options, prediction_keys = ("prompt_name", "hard_negatives"), ("embedding",)
    metrics = ("ndcg_at_10", *_RANKING_METRICS, *_SIMILARITY_METRICS, "loss")
    nothing_to_score = "has no two texts with the same label"
    title, pipeline, usage = "sentence embedding model", "sentence-similarity", _USAGE

    loss: Loss
    form: Form
    settings: SentenceSettings
    max_length: int
    partners: Partners | None
    texts_a_row: int
    """In the first training rows."""
    fullest_row: tuple[int, int]
    """The texts and the tokens of the training row that has the most texts."""
    has_qrels: bool

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        from snugfit.tasks.contrastive import Cosent, InBatchNegatives
        from snugfit.tasks.similarity import Similarity

        form, train = Form.LABELS, context.train
        if "text-pair" in context.roles:
            form = Form.SCORED_PAIRS if "label" in context.roles else Form.PAIRS
        needs_partners = form is Form.LABELS and not context.recipe.teacher
        partners = Partners(train, context.recipe.seed) if train and needs_partners else None
        first = train.batch(np.arange(min(len(train), 64))).extras["lengths"] if train else ()
        texts = max(map(len, first), default=2 + ("negative" in context.roles))
        fullest = texts, texts
        if train:
            row = (sizes := train.field_sizes).argmax()
            fullest = int(sizes[row]) // _FIELDS_A_TEXT, int(train.lengths[row])
        settings, length = context.model.sentence_settings, context.tokenizer.max_length
        loss: Loss = Cosent(Similarity(settings))
        if form is not Form.SCORED_PAIRS:
            known = SharedLabels if form is Form.LABELS else KnownPositives
            loss = InBatchNegatives(Similarity(settings), known.of(train) if train else known())
        return cls(loss, form, settings, length, partners, texts, fullest, context.has_qrels)

    @property
    def available_metrics(self) -> Sequence[str]:
        if self.has_qrels:
            return (*SEARCH_METRICS, "loss")
        scored = self.form is Form.SCORED_PAIRS
        return (*(_SIMILARITY_METRICS if scored else _RANKING_METRICS), "loss")

    @classmethod
    def recipe_for_rows(cls, recipe: Recipe, train: Split) -> Recipe:
        if recipe.batch_size == 1 and len(train.batch([0]).extras["lengths"][0]) < 3:
            raise InputError(
                "--task embed compares a batch's rows, so --batch-size 1 learns nothing."
            )
        return recipe

    @classmethod
    def encoder(
        cls, tokenizer: Tokenizer, model: BaseModel, recipe: Recipe, *, has_answers: bool
    ) -> Encoder:
        assert isinstance(tokenizer, HubTokenizer)
        settings = model.sentence_settings
        prompts = settings.chosen_prompts(recipe.prompt_name)
        return MatchEncoder(
            *(tokenizer, recipe.long, prompts),
            lower_case=settings.lower_case,
            query_length=settings.query_length,
            document_length=settings.document_length,
        )

    def with_targets(self, batch: Batch, step: int | None) -> Batch:
        if self.partners and step is not None:
            batch = self.partners.added_to(batch, step)
        sequences = batch.sequences()
        ids, places = sequences.ids, np.concatenate(sequences.extras["place"])
        rows = (places == 0).cumsum() - 1
        starts = np.concatenate(batch.extras["prompt_lengths"]) * (not self.settings.include_prompt)
        positions = [
            np.arange(min(n, len(text) - 1), len(text)) for n, text in zip(starts, ids, strict=True)
        ]
        targets = [batch.targets[row] for row in rows.tolist()] if batch.targets else []
        texts = np.column_stack([rows, places, keys_of(ids)]).astype(np.int64)
        return Batch(ids, (), positions, targets, {"texts": list(texts)})

    def input_lengths(self, lengths: np.ndarray) -> np.ndarray:
        if self.partners:
            return np.repeat(lengths, 2)
        most, tokens = self.fullest_row
        counts = (lengths.astype(np.int64) * most // tokens).clip(self.texts_a_row, most)
        texts = np.repeat(-(-lengths // counts), counts).clip(max=self.max_length)
        # The longest row may be nearly all one text.
        texts[texts.argmax()] = min(lengths.max(), self.max_length)
        return texts

    def dummy_batch(self, rows: Rows) -> Batch:
        texts = [np.array([n // 2, n % 2, n]) for n in range(len(rows))]
        positions, targets = [np.arange(len(row)) for row in rows], [text[:1] for text in texts]
        return Batch(rows, (), positions, targets, {"texts": texts})

    def scorer(self) -> Scorer:
        from snugfit.tasks import retrieval
        from snugfit.tasks.similarity import Similarity

        scorers: dict[Form, Callable[[Similarity], Scorer]] = {
            Form.PAIRS: retrieval.PairScorer,
            Form.SCORED_PAIRS: retrieval.SimilarityScorer,
            Form.LABELS: retrieval.LabelScorer,
        }
        return scorers[self.form](Similarity(self.settings))

    def corpus_search(
        self, qrels: Qrels, query_ids: Sequence[str], encoder: Encoder, on_progress: OnProgress
    ) -> CorpusSearch:
        from snugfit.tasks.search import CorpusSearch
        from snugfit.tasks.similarity import Similarity

        assert isinstance(encoder, MatchEncoder)
        similarity = Similarity(self.settings)
        return CorpusSearch(qrels, query_ids, encoder, similarity, self.memory, on_progress)

    def decode(self, predictions: np.ndarray, example: Example, decode: Decode) -> Prediction:
        return Prediction(embedding=predictions[0, : self.settings.truncate_dim].tolist())

    @property
    def memory(self) -> ScoringMemory:
        vector = 16 * self.settings.width
        return ScoringMemory(
            output_bytes=self.texts_a_row * vector,
            field_bytes=(vector + _BATCH_TEXT_BYTES) // _FIELDS_A_TEXT,
            text_bytes=self._scorer_bytes,
        )

    def _scorer_bytes(self, field_sizes: np.ndarray) -> int:
        from snugfit.tasks.contrastive import CHUNK_SCORES

        texts = int(field_sizes.sum()) // _FIELDS_A_TEXT
        # Each vector is held twice for a moment, as the batches' vectors are joined.
        kept = 32 if self.form is Form.SCORED_PAIRS else 8 * self.settings.width + _KEPT_TEXT_BYTES
        return kept * texts + 24 * min(texts**2, CHUNK_SCORES)


class Partners:
    """Turns texts with labels into pairs: at each step, a text meets another of its label."""

    def __init__(self, train: Split, seed: int) -> None:
        self._train, self._seed = train, seed
        labels = train.store.labels[train.rows]
        self._by_label, self._counts = labels.argsort(kind="stable"), np.bincount(labels)
        self._starts = self._counts.cumsum() - self._counts
        if np.count_nonzero(self._counts) < 2 or self._counts.max() < 2:
            raise InputError(
                "--task embed needs two or more labels, and texts that share one. If the column "
                "holds a second text, name it with --text-pair."
            )

    def added_to(self, batch: Batch, step: int) -> Batch:
        labels = np.concatenate(batch.targets)
        draws = np.random.default_rng([self._seed, _PARTNER_SEED, step]).integers(
            self._counts[labels]
        )

        def drawn() -> Batch:
            return self._train.batch(self._by_label[self._starts[labels] + draws])

        # A text that has drawn itself takes the next one.
        draws = (draws + (keys_of(drawn().ids) == keys_of(batch.ids))) % self._counts[labels]
        others = drawn()
        extras = {
            name: [*map(np.append, rows, others.extras[name])]
            for name, rows in batch.extras.items()
        }
        return Batch([*map(np.append, batch.ids, others.ids)], targets=batch.targets, extras=extras)
