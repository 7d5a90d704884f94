"""A sentence to tag: all of its tokens, and the one that stands for each word."""

from collections.abc import Sequence

import regex

from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokens import HubTokens
from snugfit.data.encoders.tokens import parts_of
from snugfit.data.roles import Row

_LETTER = r"[\w--\p{Han}\p{Hiragana}\p{Katakana}]"
_WORD = regex.compile(
    rf"https?://\S*[\w/]|[@#]?{_LETTER}+(?:(?:[-.@]|(?<=\d)[,:](?=\d)){_LETTER}+)*"
    rf"|(?<=\w)['\u2019](?:s|re|ve|ll|d|m|t)\b|(?=\S)\X",
    regex.V1,
)


def split_words(text: str) -> list[str]:
    """Raw text as tagged corpora spell it: punctuation apart, links and numbers whole."""
    return _WORD.findall(text)


class WordEncoder(Encoder):
    def __init__(self, tokens: HubTokens) -> None:
        self._tokens = tokens
        unknown = tokens.tokenizer.unk_token_id
        self._unknown = tokens.filler if unknown is None else unknown

    def identity(self) -> str:
        return self._tokens.identity("words")

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        examples = []
        for row in rows:
            if row.words is None:
                row.words = split_words(row.text)
            ids, places = list(self._tokens.before), []
            for own in self._by_word(row.words):
                places.append(len(ids) + own[0])
                ids += own[1] or [self._unknown]
            ids += self._tokens.after
            examples.append(Example(row, ids or [self._tokens.filler], places=places))
        return examples

    def _by_word(self, words: list[str]) -> list[tuple[int, list[int]]]:
        """For each word, which of its tokens stands for it, and all of them.

        The sentence is tokenized as running text, which is how a stock pipeline will see it.
        """
        if not words:
            return []
        if not self._tokens.backend:
            spaced = [words[0], *(" " + word for word in words[1:])]
            return [(0, ids) for ids in self._tokens.bare(spaced)]
        by_word: list[list[int]] = [[] for _ in words]
        leading = [0] * len(words)
        number, start, done = 0, 0, 0
        for part in parts_of(" ".join(words)):
            encoded = self._tokens.backend.encode(part, add_special_tokens=False)
            for token, (_, stop) in zip(encoded.ids, encoded.offsets, strict=True):
                while done + stop > start + len(words[number]) and number + 1 < len(words):
                    number, start = number + 1, start + len(words[number]) + 1
                # Some tokenizers make a token of the space before a word.
                leading[number] += done + stop <= start
                by_word[number].append(token)
            done += len(part)
        return [(n if n < len(ids) else 0, ids) for n, ids in zip(leading, by_word, strict=True)]
