"""Keys of rows: which must stay on one side of a validation split, and which are the same."""

import hashlib
from collections.abc import Sequence

from snugfit.data.row import LONG_ROW_CHARACTERS, Row
from snugfit.data.schema import Target

# Many different chats open with the same "Hello", so a prompt this short takes in the next one.
_GREETING_CHARACTERS = 20


def input_key(row: Row, target: Target) -> int:
    """Equal for rows that give the model the same input, whatever their targets are."""
    if row.messages:
        return key_of(_opening(row))
    if target is Target.SPAN:
        return key_of([row.pair or ""])
    by_query = target in (Target.MATCH, Target.RELEVANCE)
    return key_of([row.text] if by_query else [row.text, row.pair or ""])


def content_key(row: Row) -> int:
    """Equal for rows with the same input and targets, whatever file or tokenizer they go with."""
    digest = hashlib.blake2b(digest_size=8)
    for text in (row.text, row.pair, row.target, *row.references, *row.negatives):
        digest.update((text or "").encode(errors="replace"))
        digest.update(b"\0")
    targets = row.label, row.labels, row.value, row.tags, row.answers
    digest.update(ascii((targets, row.messages, row.rejected_messages)).encode())
    return int.from_bytes(digest.digest(), "little", signed=True)


def key_of(texts: Sequence[str]) -> int:
    """A 64-bit hash that ignores differences in white space. It is 0 only if there is no text."""
    plain = [t.strip() if len(t) > LONG_ROW_CHARACTERS else " ".join(t.split()) for t in texts]
    if not any(plain):
        return 0
    digest = hashlib.blake2b("\0".join(plain).encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) or 1


def _opening(row: Row) -> list[str]:
    """The prompt of a chat's first answer, which all shorter cuts of that chat share."""
    texts, asked, trained = [], 0, set(row.trained_turns)
    for number, turn in enumerate(row.messages or ()):
        if number not in trained:
            texts.append(turn["content"])
            asked += len(turn["content"].strip()) * (turn["role"] == "user")
        elif asked > _GREETING_CHARACTERS:
            break
    return texts
