"""A model before it is loaded: what it is, how it reads text, and how to make its network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from snugfit.data.encoders.tokens import Tokens
from snugfit.models.network import Kind, Network, Setup, Shortcuts
from snugfit.recipe import Recipe

Corpus = Callable[[], Iterable[str]]
"""Gives the training texts, should a vocabulary have to be learnt."""


class Source(ABC):
    name: str
    family: str
    kind: Kind
    own_options: tuple[str, ...] = ()
    """Of the options that only some families take."""
    takes_half_precision = False
    carries_state = False
    """Whether, as a language model, it reads each block on from the last."""
    backward = False
    has_crf = False

    @abstractmethod
    def take_on(self, task: str) -> None:
        """Settle the head for `task`. A classifier becomes multi-label in `set_labels`."""

    def check_trained(self) -> None:
        """Refuse to be used as it is, if it has no head for its kind."""

    @property
    @abstractmethod
    def usual_recipe(self) -> Recipe: ...

    def length_limit(self) -> int | None:
        return None

    @property
    def chats(self) -> bool:
        return False

    @abstractmethod
    def follow(self, recipe: Recipe) -> None:
        """Take the sizes and rates that the recipe names."""

    @abstractmethod
    def tokens(self, max_length: int, corpus: Corpus | None = None) -> Tokens: ...

    @property
    @abstractmethod
    def labels(self) -> list[str]: ...

    @abstractmethod
    def set_labels(self, labels: list[str], *, several: bool = False) -> None: ...

    @property
    @abstractmethod
    def head_labels(self) -> list[str]:
        """Those that its saved head has learnt, if that head can serve the task in hand."""

    def stop_at(self, ids: Sequence[int]) -> None:
        """Save these among the tokens that end generation."""

    def disk_warning(self, tokens: int) -> str | None:
        """About what it would store for rows of so many tokens."""
        return None

    def put_tokens_away(self, recipe: Recipe) -> None:
        """The rows are stored, so a tokenizer need no longer take room."""

    @property
    @abstractmethod
    def own_files(self) -> list[str]:
        """The names of those that it writes beside its config and its weights."""

    @abstractmethod
    def save_fixed_files(self, folder: Path) -> None:
        """Those that training never changes, and so no checkpoint holds."""

    @abstractmethod
    def loading_bytes(self, weight_bytes: int) -> int:
        """What is held beside the weights while they are read."""

    @abstractmethod
    def stand_in(
        self, device: torch.device, dtype: torch.dtype, setup: Setup, shortcuts: Shortcuts
    ) -> Network:
        """A network that allocates as the real one does, but whose weights take no room.

        So a job is planned, or refused, before a weight is read.
        """

    @abstractmethod
    def load(
        self, device: torch.device, dtype: torch.dtype, setup: Setup, shortcuts: Shortcuts
    ) -> Network:
        """The real network, without the shortcuts that fail to match its plain forward."""
