"""A model before it is loaded. A new family implements the two classes here, and a Network.

`BaseModel` is what `--model` names. It answers the questions that come up before the data is
tokenized. After that, it makes a `ModelSpec`, which says exactly what to load. Both are frozen.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import torch

from snugfit.config.recipe import Recipe
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.engine.shared_weights import UNSHARED, SharedWeights
from snugfit.errors import InputError
from snugfit.models.head import Head
from snugfit.models.network import FastPaths, Network
from snugfit.models.sentences import SentenceSettings

Corpus = Callable[[], Iterable[str]]
"""Gives the training texts, in case a vocabulary has to be learnt from them."""
SourcesAndTargets = Callable[[], Iterable[tuple[list[int], list[int]]]]
"""Gives the token ids of a sample of the training rows."""


@dataclass(frozen=True)
class TrainingSetup:
    recipe: Recipe
    active_ids: np.ndarray
    """Every token id that occurs in the training rows."""
    stop_ids: Sequence[int] = ()
    """To be saved among the tokens that end generation."""
    examples: SourcesAndTargets | None = None
    """Of a sequence-to-sequence task. The generation settings are adapted to them."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ABC):
    name: str
    head: Head
    training: TrainingSetup | None
    """None for a model that only predicts."""

    @property
    @abstractmethod
    def fixed_files(self) -> list[str]:
        """Files that training never changes, such as the tokenizer's. No checkpoint has them."""

    @abstractmethod
    def save_fixed_files(self, folder: Path) -> None: ...

    def with_files(self) -> Self:
        """Download the weights. Returns another spec if they differ from what was assumed."""
        return self

    def with_places(
        self, places: Mapping[str, str], *, half_copies: bool, shared: SharedWeights = UNSHARED
    ) -> Self:
        """A spec that builds each of the network's `offloadable` matrices in the planned place."""
        return self

    @abstractmethod
    def loading_bytes(self, weight_bytes: int) -> int:
        """The RAM that is held beside the weights while they are read."""

    def disk_warning(self, tokens: int) -> str | None:
        """If the model would cache a great deal for rows of so many tokens."""
        return None

    @abstractmethod
    def build_without_weights(
        self, device: torch.device, dtype: torch.dtype, fast_paths: FastPaths
    ) -> Network:
        """A network that allocates activations as the real one does: see `models/meta.py`.

        With it, a job is planned or refused before any weight is downloaded or read.
        """

    @abstractmethod
    def build(self, device: torch.device, dtype: torch.dtype, fast_paths: FastPaths) -> Network:
        """The real network, without any fast path that disagrees with the model's own forward."""


@dataclass(frozen=True, kw_only=True)
class BaseModel(ABC):
    name: str
    family: str
    saved_head: Head | None
    """None for a new model."""
    resumed_head: Head | None = None
    """That of the LoRA run that is being resumed, which keeps it in its adapter."""
    is_encoder: bool = False
    """Whether, as a language model, it predicts masked tokens and not the next one."""
    is_encoder_decoder: bool = False
    chat_template: str | dict[str, str] | None = None
    """If it is not the tokenizer's own."""

    options: ClassVar[tuple[str, ...]] = ()
    """Which of the options that only some families have it accepts."""
    supports_half_precision: ClassVar[bool] = False
    supports_binary_head: ClassVar[bool] = False
    carries_state: ClassVar[bool] = False
    """Whether, as a language model, it reads each block of text on from the one before."""
    has_crf: ClassVar[bool] = False

    @property
    def base_name(self) -> str:
        """Where its weights are. An adapter has them in another model."""
        return self.name

    @abstractmethod
    def check_head(self, head: Head, task: str) -> None:
        """Raise InputError if the model cannot have this head, which `--task task` needs."""

    @property
    def sentence_settings(self) -> SentenceSettings:
        """Only for a model that can have an embedding head."""
        raise NotImplementedError

    @property
    def score_activation(self) -> str:
        """As a reranker, the class in torch.nn that turns its output into a score."""
        raise NotImplementedError

    @property
    def can_rerank(self) -> bool:
        """Data for search suits two tasks, and only a reranker keeps a head with one output."""
        return bool(self.saved_head and self.saved_head.has_one_output)

    def learnt_labels(self, head: Head) -> tuple[str, ...]:
        """The saved head's labels, if `head` can start from it."""
        saved = self.saved_head
        return saved.labels if saved and head.can_start_from(saved) else ()

    @abstractmethod
    def default_recipe(self, head: Head) -> Recipe: ...

    def why_no_head_fit(self, head: Head) -> str | None:
        """What follows "--fit-head does not apply", or None if it does."""
        return f"to {self.family} models"

    def with_head_fit(self, recipe: Recipe) -> Recipe:
        """With `fit_head`, and with the way that this model's vectors are best read."""
        raise NotImplementedError

    def check_recipe(self, recipe: Recipe) -> None:
        """Raise InputError if the recipe contradicts the saved model."""

    @property
    def max_new_tokens(self) -> int | None:
        """The longest text that an encoder-decoder's own settings let it write."""
        return None

    def check_generation(self) -> None:
        """Raise InputError if it has a setting for generating text that cannot be applied."""

    def with_chat_template(self, source: str) -> Self:
        """The one in this file, or of this other model."""
        raise InputError(f"--chat-template does not apply to {self.family} models.")

    def with_new_tokens(self, head: Head, texts: Sequence[str], *, may_be_known: bool) -> Self:
        """Unless they `may_be_known`, a token that the model has already is refused."""
        raise InputError(f"--add-tokens does not apply to {self.family} models.")

    @abstractmethod
    def tokenizer(
        self, head: Head, recipe: Recipe, max_length: int | None, corpus: Corpus | None = None
    ) -> Tokenizer:
        """Without a `max_length`, it has the model's default one."""

    @abstractmethod
    def spec(self, head: Head, tokenizer: Tokenizer, training: TrainingSetup | None) -> ModelSpec:
        """The spec must not hold on to the tokenizer, which can take hundreds of MiB."""
