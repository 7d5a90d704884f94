"""An AWD-LSTM, a QRNN or a character model: new, or from our files, fastai's or Flair's."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch

from snugfit.config.options import NEW_MODELS
from snugfit.config.recipe import Recipe
from snugfit.data.encoders import marks
from snugfit.data.encoders.characters import Characters, common_characters
from snugfit.data.encoders.subwords import Subwords, learn_subwords, subwords_of
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.encoders.vocabulary import Vocabulary
from snugfit.errors import InputError
from snugfit.models.head import Head
from snugfit.models.network import Network
from snugfit.models.recurrent.classifier import Classifier, ClassifierNetwork
from snugfit.models.recurrent.config import Config, Tensors
from snugfit.models.recurrent.fastai_files import read_fastai, remap_rows
from snugfit.models.recurrent.flair_files import read_flair
from snugfit.models.recurrent.language import LanguageModel, LanguageNetwork
from snugfit.models.recurrent.recipes import dropout_rates, text_recipe
from snugfit.models.recurrent.spec import RecurrentModel, RecurrentSpec
from snugfit.models.recurrent.vocabulary import read_vocabulary, save_vocabulary
from snugfit.models.spec import Corpus, TrainingSetup
from snugfit.records.run_files import SENTENCEPIECE, VOCABULARY

_SUBWORDS, _CHARACTERS = 15_000, 1_000
_SUBWORD_EMBEDDING_SIZE, _CHARACTER_EMBEDDING_SIZE = 400, 100


@dataclass(frozen=True, kw_only=True)
class TextModel(RecurrentModel):
    options = ("backward", "hidden_size", "layers", "vocabulary_size")
    carries_state = True

    saved_by: Literal["snugfit", "fastai", "flair"]
    vocabulary: Vocabulary | None
    """None for a new model, and for fastai's models of whole words."""
    saved_words: list[str]
    """The word or subword of each row of the saved embedding table."""

    @classmethod
    def open(cls, name: str, config: Config | None, run_folder: Path | None = None) -> Self:
        path, vocabulary, words = Path(name), None, list[str]()
        saved_by: Literal["snugfit", "fastai", "flair"] = "snugfit"
        if config:
            vocabulary = read_vocabulary(run_folder or path, config.family)
        elif name not in NEW_MODELS and path.is_file():
            saved_by, (config, _, vocabulary) = "flair", read_flair(path)
        elif name not in NEW_MODELS:
            saved_by, (config, _, words) = "fastai", read_fastai(path)
            if (path / SENTENCEPIECE).exists():
                opening = f"{marks.START} {marks.FIELD} 1"
                vocabulary = Vocabulary(words, opening, (path / SENTENCEPIECE).read_bytes())
        return cls(
            name=name,
            family=config.family if config else name,
            saved_head=config.head if config else None,
            saved=config,
            run_folder=run_folder,
            saved_by=saved_by,
            vocabulary=vocabulary,
            saved_words=vocabulary.words if vocabulary else words,
        )

    def check_head(self, head: Head, task: str) -> None:
        if head.type in ("Seq2SeqLM", "QuestionAnswering", "Embedding") or task == "rerank":
            remedy = "Choose a transformer."
        elif self.family == "char-lstm" and not head.is_lm:
            remedy = "Give --task lm, then use the result as --embeddings for --model bilstm-crf."
        elif head.per_token and not head.is_lm:
            remedy = "To tag words, choose bilstm-crf or a transformer."
        else:
            return
        raise InputError(f"{self.family} models cannot do --task {task}. {remedy}")

    def default_recipe(self, head: Head) -> Recipe:
        return text_recipe(self.family, head, self.saved)

    def _fixed_options(self) -> dict[str, Any]:
        # fastai's files do not say in which direction the model reads.
        if not self.saved or self.saved_by == "fastai":
            return super()._fixed_options()
        return super()._fixed_options() | {"backward": self.saved.backward}

    def tokenizer(
        self, head: Head, recipe: Recipe, max_length: int | None, corpus: Corpus | None = None
    ) -> Characters | Subwords:
        vocabulary, size = self.vocabulary, None if self.run_folder else recipe.vocabulary_size
        if corpus and (size or not vocabulary):
            if self.family == "char-lstm":
                vocabulary = Vocabulary(common_characters(corpus(), size or _CHARACTERS), "\n")
            else:
                model = learn_subwords(corpus(), size or _SUBWORDS)
                vocabulary = Vocabulary(subwords_of(model), marks.START, model)
        if not vocabulary:
            raise InputError(f"{self.name} has no subwords yet. Train it first: snugfit train.")
        backward = recipe.backward or bool(self.saved and self.saved.backward)
        tokenizer_class = Subwords if vocabulary.sentencepiece else Characters
        return tokenizer_class(vocabulary, max_length or recipe.max_length, backward=backward)

    def spec(self, head: Head, tokenizer: Tokenizer, training: TrainingSetup | None) -> "TextSpec":
        assert isinstance(tokenizer, Characters | Subwords)
        config = self.saved or self._new_config(training.recipe if training else Recipe())
        size, backward = len(tokenizer.vocabulary.words), tokenizer.backward
        return TextSpec(
            name=self.name,
            head=head,
            training=training,
            base=self,
            config=replace(config.with_head(head), vocabulary_size=size, backward=backward),
            vocabulary=tokenizer.vocabulary,
        )

    def _new_config(self, recipe: Recipe) -> Config:
        sizes = self._new_sizes(recipe)
        if self.family == "char-lstm":
            return Config(self.family, "causal", sizes, _CHARACTER_EMBEDDING_SIZE)
        # The output layer is tied to the embedding table, so the last layer is as wide as that.
        width = min(_SUBWORD_EMBEDDING_SIZE, sizes[0])
        return Config(self.family, "causal", [*sizes[:-1], width], width)

    def read_tensors(self) -> Tensors:
        if self.saved_by == "snugfit":
            return super().read_tensors()
        return (read_fastai if self.saved_by == "fastai" else read_flair)(Path(self.name))[1]


@dataclass(frozen=True, kw_only=True)
class TextSpec(RecurrentSpec):
    base: TextModel
    vocabulary: Vocabulary

    @property
    def fixed_files(self) -> list[str]:
        return [VOCABULARY] + [SENTENCEPIECE] * bool(self.vocabulary.sentencepiece)

    def save_fixed_files(self, folder: Path) -> None:
        save_vocabulary(self.vocabulary, folder)

    def _module(self) -> torch.nn.Module:
        rates = dropout_rates(self.config, self.training.recipe.dropout if self.training else 0.0)
        return (LanguageModel if self.head.is_lm else Classifier)(self.config, rates)

    def _network(self, module: Any, *, has_weights: bool) -> Network:
        network = LanguageNetwork if self.head.is_lm else ClassifierNetwork
        return network(module, self.config, self.training)

    def _relabelled(self, saved: Tensors, new: Tensors, kept_rows: dict[int, int]) -> Tensors:
        last = [key for key in new if key.startswith("head.")][-1]
        new[last][list(kept_rows)] = saved[last][list(kept_rows.values())]
        return {last: new[last]}

    def _saved_tensors(self) -> Tensors:
        tensors, old_words = self.base.read_tensors(), self.base.saved_words
        if self.vocabulary.words != old_words:
            for key in tensors.keys() & {"body.embedding.weight", "head.weight", "head.bias"}:
                tensors[key] = remap_rows(tensors[key], old_words, self.vocabulary.words)
        if self.config.family != "char-lstm" and "body.embedding.weight" in tensors:
            tensors["head.weight"] = tensors["body.embedding.weight"]
        return tensors

    def _needs_new_head(self, saved: Tensors) -> bool:
        return super()._needs_new_head(saved) or (self.head.is_lm and "head.bias" not in saved)
