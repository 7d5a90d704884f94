"""An AWD-LSTM, a QRNN or a character model: new, or from our files, fastai's or Flair's."""

from pathlib import Path
from typing import Any, cast

import torch

from snugfit.data.encoders import marks
from snugfit.data.encoders.characters import common_characters
from snugfit.data.encoders.subwords import learn_subwords, subwords_of
from snugfit.data.encoders.tokens import Tokens
from snugfit.errors import InputError
from snugfit.models.network import Kind, Network, Setup
from snugfit.models.recurrent.classifier import Classifier, ClassifierNetwork
from snugfit.models.recurrent.config import Config, Tensors
from snugfit.models.recurrent.fastai_files import moved_rows, read_fastai
from snugfit.models.recurrent.flair_files import read_flair
from snugfit.models.recurrent.language import LanguageModel, LanguageNetwork
from snugfit.models.recurrent.recipes import dropout_rates, reader_recipe
from snugfit.models.recurrent.source import RecurrentSource
from snugfit.models.recurrent.vocabulary import SPLITTER_FILE, WORDS_FILE, Vocabulary
from snugfit.models.source import Corpus
from snugfit.options import NEW_MODELS
from snugfit.recipe import Recipe

_SUBWORDS, _CHARACTERS = 15_000, 1_000
_SUBWORD_SIZE, _CHARACTER_SIZE = 400, 100


class ReaderSource(RecurrentSource):
    own_options = ("backward", "hidden_size", "layers", "vocabulary_size")
    carries_state = True

    def __init__(self, name: str, config: Config | None, files_from: Path | None = None) -> None:
        path, self._is_ours = Path(name), config is not None
        self.vocabulary: Vocabulary | None = None
        self._saved_words: list[str] = []
        self._most_words: int | None = None
        if config:
            self.vocabulary = Vocabulary.read(files_from or path, config.family)
        elif name in NEW_MODELS:
            config = Config(name, "causal", [])
        elif path.is_file():
            config, _, self.vocabulary = read_flair(path)
        else:
            config, _, self._saved_words = read_fastai(path)
            if (path / SPLITTER_FILE).exists():
                opening, splitter = f"{marks.START} {marks.FIELD} 1", path / SPLITTER_FILE
                self.vocabulary = Vocabulary(self._saved_words, opening, splitter.read_bytes())
        self._saved_words = self.vocabulary.words if self.vocabulary else self._saved_words
        self._from_fastai = not self._is_ours and config.family != "char-lstm"
        super().__init__(name, config, is_new=name in NEW_MODELS, own_run=files_from is not None)

    def take_on(self, task: str) -> None:
        if task == "tag" or (task != "lm" and self.family == "char-lstm"):
            remedy = (
                "Give --task lm, and then name the result in --embeddings for --model bilstm-crf."
                if self.family == "char-lstm"
                else "To tag words, choose bilstm-crf or a transformer."
            )
            raise InputError(f"{self.family} models cannot do --task {task}. {remedy}")
        self.kind = "causal" if task == "lm" else cast(Kind, task)
        if self.kind == "causal":
            self._config.labels = []

    @property
    def usual_recipe(self) -> Recipe:
        return reader_recipe(self.config, pretrained=self._saved is not None)

    def follow(self, recipe: Recipe) -> None:
        config = self._config
        config.sizes = self._sizes(recipe)
        # fastai's files do not say which way they read.
        if self._saved and not self._from_fastai:
            self._refuse_changes(recipe, backward=self.backward)
        self.backward |= recipe.backward
        if self._saved is None and self.family == "char-lstm":
            config.input_size = _CHARACTER_SIZE
        elif self._saved is None:
            # The decoder is the embedding table, so the last layer is as wide as that.
            config.input_size = config.sizes[-1] = min(_SUBWORD_SIZE, config.sizes[0])
        self._most_words = None if self._own_run else recipe.vocabulary_size

    def tokens(self, max_length: int, corpus: Corpus | None = None) -> Tokens:
        if corpus and (self._most_words or not self.vocabulary):
            self.vocabulary = self._learnt(corpus)
        if not self.vocabulary:
            raise InputError(f"{self.name} has no subwords yet. Train it first: snugfit train.")
        self._config.vocabulary_size = len(self.vocabulary.words)
        return self.vocabulary.tokens(max_length)

    def _learnt(self, corpus: Corpus) -> Vocabulary:
        if self.family == "char-lstm":
            return Vocabulary(common_characters(corpus(), self._most_words or _CHARACTERS), "\n")
        splitter = learn_subwords(corpus(), self._most_words or _SUBWORDS)
        return Vocabulary(subwords_of(splitter), marks.START, splitter)

    @property
    def own_files(self) -> list[str]:
        return [WORDS_FILE] + [SPLITTER_FILE] * bool(self.vocabulary and self.vocabulary.splitter)

    def _relabelled(self, tensors: Tensors, new: Tensors, kept_rows: dict[int, int]) -> Tensors:
        last = [key for key in new if key.startswith("head.")][-1]
        new[last][list(kept_rows)] = tensors[last][list(kept_rows.values())]
        return {last: new[last]}

    def save_fixed_files(self, folder: Path) -> None:
        assert self.vocabulary
        self.vocabulary.save(folder)

    def _model(self, recipe: Recipe | None) -> torch.nn.Module:
        config = self.config
        rates = dropout_rates(config, recipe.dropout if recipe else 0.0)
        return (LanguageModel if self.kind == "causal" else Classifier)(config, rates)

    def _network(self, model: Any, setup: Setup, *, hollow: bool) -> Network:
        network = LanguageNetwork if self.kind == "causal" else ClassifierNetwork
        return network(model, self.config, setup)

    def tensors(self) -> Tensors:
        if self._is_ours:
            tensors = super().tensors()
        else:
            _, tensors, _ = (read_fastai if self._from_fastai else read_flair)(Path(self.name))
        assert self.vocabulary
        if self.vocabulary.words != self._saved_words:
            for key in tensors.keys() & {"body.embedding.weight", "head.weight", "head.bias"}:
                tensors[key] = moved_rows(tensors[key], self._saved_words, self.vocabulary.words)
        if self.family != "char-lstm" and "body.embedding.weight" in tensors:
            tensors["head.weight"] = tensors["body.embedding.weight"]
        return tensors

    def _has_new_head(self, tensors: Tensors) -> bool:
        return super()._has_new_head(tensors) or (
            self.kind == "causal" and "head.bias" not in tensors
        )
