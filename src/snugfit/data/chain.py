"""Any scheme of tags as the BIOES states of a chain, and which state may follow which."""

from collections.abc import Sequence

import numpy as np

from snugfit.data.spans import Scheme

# The prefixes that can spell each state, the best first.
_SPELLINGS = {"O": "O", "S": "SBEI", "B": "BI", "I": "I", "E": "EI"}


class Chain:
    def __init__(self, tags: Sequence[str]) -> None:
        self._scheme = Scheme(tags)
        parts = self._scheme.parts
        prefixes = {prefix for prefix, _ in parts}
        states = [
            (own, label)
            for prefix, label in parts
            for own in ("BIES" if prefix != "O" and prefixes & set("BIE") else prefix)
        ]
        self._numbers = {state: number for number, state in enumerate(dict.fromkeys(states))}
        # Where both ends of a span are marked, no prefix can stand in for another.
        choices = 1 if prefixes >= {"B", "E"} else None
        tag_of = {part: number for number, part in reversed(list(enumerate(parts)))}
        spelt = (
            [tag_of[own, label] for own in _SPELLINGS[prefix][:choices] if (own, label) in tag_of]
            for prefix, label in self._numbers
        )
        self.tags = np.array([found[0] if found else -1 for found in spelt])
        """Each state's tag, or -1 if the data has none for it."""

    def __len__(self) -> int:
        return len(self._numbers)

    def states_shared_with(self, other: "Chain", same_tags: dict[int, int]) -> dict[int, int]:
        """The other chain's number for each state that both have, given that of each such tag."""
        ours, theirs = self._scheme.parts, other._scheme.parts
        names = {ours[own][1]: theirs[its][1] for own, its in same_tags.items()}
        return {
            number: other._numbers[prefix, names[label]]
            for (prefix, label), number in self._numbers.items()
            if (prefix, names.get(label)) in other._numbers
        }

    def allowed(self) -> np.ndarray:
        """[from, to]. One more state, the last, stands for both edges of the sentence."""
        states = [*self._numbers, ("O", "")]
        _, labels = np.unique([label for _, label in states], return_inverse=True)
        opens = np.array([prefix in "BI" for prefix, _ in states])[:, None]
        goes_on = np.array([prefix in "IE" for prefix, _ in states])
        return np.where(opens, goes_on & (labels[:, None] == labels), ~goes_on)

    def states(self, tags: np.ndarray) -> np.ndarray:
        states = [("O", "")] * len(tags)
        for start, stop, label in self._scheme.spans(tags.tolist()):
            prefixes = "S" if stop - start == 1 else "B" + "I" * (stop - start - 2) + "E"
            states[start:stop] = [(prefix, label) for prefix in prefixes]
        return np.array([self._numbers[state] for state in states])
