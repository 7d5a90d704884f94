"""Encoding a sentence for tagging: its tokens, and the position of each word's first token."""

from array import array
from collections.abc import Iterator, Sequence

from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.row import Row


class WordEncoder(Encoder):
    def __init__(self, tokenizer: HubTokenizer) -> None:
        self._tokenizer = tokenizer
        self.tokenizer = tokenizer
        unknown = tokenizer.unknown_id
        self._unknown = tokenizer.empty_id if unknown is None else unknown

    def identity(self) -> str:
        return self._tokenizer.identity("words")

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        examples = []
        for row in rows:
            ids, positions = list(self._tokenizer.before), array("i")
            for first, word_ids in self._by_word(row.words or []):
                positions.append(len(ids) + first)
                ids += word_ids or [self._unknown]
            ids += self._tokenizer.after
            examples.append(Example(row, ids or [self._tokenizer.empty_id], positions=positions))
        return examples

    def _by_word(self, words: list[str]) -> Iterator[tuple[int, list[int]]]:
        """For each word, yield the index of the token to tag, and all of the word's tokens.

        The words are joined by spaces and tokenized together, as a transformers pipeline does.
        """
        if not self._tokenizer.backend:
            for number, word in enumerate(words):
                yield 0, self._tokenizer.encode([" " + word if number else word])[0]
            return
        tokens, start = self._tokenizer.with_offsets(" ".join(words)), 0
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
