"""A sentence to tag: all of its tokens, and the one that stands for each word."""

from array import array
from collections.abc import Iterator, Sequence

from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.row import Row


class WordEncoder(Encoder):
    def __init__(self, tokens: HubTokenizer) -> None:
        self._tokens = tokens
        unknown = tokens.tokenizer.unk_token_id
        self._unknown = tokens.filler if unknown is None else unknown

    def identity(self) -> str:
        return self._tokens.identity("words")

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        examples = []
        for row in rows:
            ids, positions = list(self._tokens.before), array("i")
            for first, own in self._by_word(row.words or []):
                positions.append(len(ids) + first)
                ids += own or [self._unknown]
            ids += self._tokens.after
            examples.append(Example(row, ids or [self._tokens.filler], positions=positions))
        return examples

    def _by_word(self, words: list[str]) -> Iterator[tuple[int, list[int]]]:
        """For each word, which of its tokens stands for it, and all of them.

        The sentence is tokenized as running text, which is how a stock pipeline will see it.
        """
        if not self._tokens.backend:
            for number, word in enumerate(words):
                yield 0, self._tokens.encode([" " + word if number else word])[0]
            return
        tokens, start = self._tokens.with_offsets(" ".join(words)), 0
        token = next(tokens, None)
        for number, word in enumerate(words, start=1):
            ids, leading = [], 0
            while token and (token[2] <= start + len(word) or number == len(words)):
                # Some tokenizers make a token of the space before a word.
                leading += token[2] <= start
                ids.append(token[0])
                token = next(tokens, None)
            yield leading if leading < len(ids) else 0, ids
            start += len(word) + 1
