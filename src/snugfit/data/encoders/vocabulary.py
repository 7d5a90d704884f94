"""The subwords or characters of a model that has no Hugging Face tokenizer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    words: list[str]
    opening: str
    """The text that is prepended to each document."""
    sentencepiece: bytes | None = None
    """SentencePiece's model, if the words are subwords."""
