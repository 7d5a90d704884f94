"""A vocabulary of single characters."""

from collections import Counter
from collections.abc import Iterable, Sequence

from snugfit.data.encoders.tokens import Tokens

UNKNOWN = "<unk>"


def common_characters(texts: Iterable[str], most: int) -> list[str]:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    found = (character for character, _ in counts.most_common())
    return list(dict.fromkeys([UNKNOWN, "\n", " ", *found]))[: max(most, 3)]


class Characters(Tokens):
    """An unknown character is 0."""

    def __init__(self, characters: Sequence[str], opening: str, max_length: int) -> None:
        self._characters = characters
        self._numbers = {character: number for number, character in enumerate(characters)}
        super().__init__(max_length, self.bare([opening])[0], [])

    def bare(self, texts: list[str]) -> list[list[int]]:
        return [[self._numbers.get(character, 0) for character in text] for text in texts]

    def spell(self, ids: Sequence[int]) -> str:
        return "".join(self._characters[number] for number in ids if number)

    def _rules(self) -> str:
        return ascii(self._characters)
