"""A recurrent model's subwords or characters, and their files."""

import json
from dataclasses import dataclass
from pathlib import Path

from snugfit.data.encoders.characters import Characters
from snugfit.data.encoders.subwords import Subwords
from snugfit.data.encoders.tokens import Tokens
from snugfit.disk import replacing, write_json
from snugfit.models.pickles import reading_weights

WORDS_FILE, SPLITTER_FILE = "vocabulary.json", "spm.model"


@dataclass(frozen=True)
class Vocabulary:
    words: list[str]
    opening: str
    """The text that the model reads before each document."""
    splitter: bytes | None = None
    """SentencePiece's model, if the words are subwords."""

    @classmethod
    def read(cls, folder: Path, family: str) -> "Vocabulary":
        with reading_weights(folder / WORDS_FILE):
            stored = json.loads((folder / WORDS_FILE).read_text(encoding="utf-8"))
            splitter = None if family == "char-lstm" else (folder / SPLITTER_FILE).read_bytes()
            return cls(stored["words"], stored["opening"], splitter)

    def save(self, folder: Path) -> None:
        write_json(folder / WORDS_FILE, {"opening": self.opening, "words": self.words})
        if self.splitter:
            with replacing(folder / SPLITTER_FILE) as draft:
                draft.write_bytes(self.splitter)

    def tokens(self, max_length: int) -> Tokens:
        if self.splitter is None:
            return Characters(self.words, self.opening, max_length)
        return Subwords(self.splitter, self.words, self.opening, max_length)
