"""A vocabulary of single characters."""

from collections import Counter
from collections.abc import Iterable, Sequence

from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.encoders.vocabulary import Vocabulary

UNKNOWN = "<unk>"


def common_characters(texts: Iterable[str], most: int) -> list[str]:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    found = (character for character, _ in counts.most_common())
    return list(dict.fromkeys([UNKNOWN, "\n", " ", *found]))[: max(most, 3)]


class Characters(Tokenizer):
    unknown_id = 0

    def __init__(self, vocabulary: Vocabulary, max_length: int, *, backward: bool = False) -> None:
        self.vocabulary, self.backward = vocabulary, backward
        self._characters = characters = vocabulary.words
        self._ids = {character: number for number, character in enumerate(characters)}
        super().__init__(max_length, self.encode([vocabulary.opening])[0], [])

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [[self._ids.get(character, 0) for character in text] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._characters[number] for number in ids if number)

    def _definition(self) -> str:
        return ascii(self._characters)
