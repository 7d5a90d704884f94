"""A CRF's BIOES states for any tagging scheme, and the transitions allowed between them."""

from collections.abc import Sequence

import numpy as np

from snugfit.data.spans import Scheme

# For each state, the tag prefixes that can represent it, in order of preference.
_TAG_PREFIXES = {"O": "O", "S": "SBEI", "B": "BI", "I": "I", "E": "EI"}


class Chain:
    def __init__(self, tags: Sequence[str]) -> None:
        self._scheme = Scheme(tags)
        parts = self._scheme.parts
        prefixes = {prefix for prefix, _ in parts}
        states = [
            (p, label)
            for prefix, label in parts
            for p in ("BIES" if prefix != "O" and prefixes & set("BIE") else prefix)
        ]
        self._ids = {state: number for number, state in enumerate(dict.fromkeys(states))}
        # If the data has both B and E tags, each state must use its exact prefix.
        choices = 1 if prefixes >= {"B", "E"} else None
        tag_of = {part: number for number, part in reversed(list(enumerate(parts)))}
        candidates = (
            [tag_of[p, label] for p in _TAG_PREFIXES[prefix][:choices] if (p, label) in tag_of]
            for prefix, label in self._ids
        )
        self.tags = np.array([found[0] if found else -1 for found in candidates])
        """Each state's tag, or -1 if the data has none for it."""

    def __len__(self) -> int:
        return len(self._ids)

    def states_shared_with(self, other: "Chain", same_tags: dict[int, int]) -> dict[int, int]:
        """Map our state ids to `other`'s, given the same map for tag ids in `same_tags`."""
        ours, theirs = self._scheme.parts, other._scheme.parts
        names = {ours[old][1]: theirs[new][1] for old, new in same_tags.items()}
        return {
            number: other._ids[prefix, names[label]]
            for (prefix, label), number in self._ids.items()
            if (prefix, names.get(label)) in other._ids
        }

    def allowed(self) -> np.ndarray:
        """A [from, to] mask of transitions. An extra last state is the sentence's start and end."""
        states = [*self._ids, ("O", "")]
        _, labels = np.unique([label for _, label in states], return_inverse=True)
        is_open = np.array([prefix in "BI" for prefix, _ in states])[:, None]
        continues = np.array([prefix in "IE" for prefix, _ in states])
        return np.where(is_open, continues & (labels[:, None] == labels), ~continues)

    def states(self, tags: np.ndarray) -> np.ndarray:
        states = [("O", "")] * len(tags)
        for start, stop, label in self._scheme.spans(tags.tolist()):
            prefixes = "S" if stop - start == 1 else "B" + "I" * (stop - start - 2) + "E"
            states[start:stop] = [(prefix, label) for prefix in prefixes]
        return np.array([self._ids[state] for state in states])
