"""Writing a network to a model's folder."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path


class Saver(ABC):
    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def saved_bytes(self, *, merged: bool = False) -> int:
        """About the most that `save` or `save_merged` writes."""

    def load_adapter(self, folder: Path) -> None:
        """With LoRA, `save` writes only the adapter. This reads it back."""
        raise NotImplementedError

    def without_adapter(self) -> AbstractContextManager[None]:
        """With LoRA, a context in which the adapted layers compute what they did before it."""
        raise NotImplementedError

    def save_merged(self, folder: Path) -> None:
        """With LoRA, write a stock model that has the adapter merged into it."""
        raise NotImplementedError
