"""Finding the characters that a tokenizer loses, in a sample of a file's rows."""

import functools
import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.row import Row
from snugfit.errors import listing

_SAMPLED_ROWS, _SAMPLED_CHARACTERS = 400, 400
# What a model may fail to read without a warning: a rare foreign name, an emoji in every tweet,
# and now and then a text of nothing else. Each is a share, of the characters or of the texts.
_STRAY_LETTERS, _STRAY_SYMBOLS, _STRAY_TEXTS = 0.002, 0.05, 0.02
_TARGETS = "targets"
_REMEDY = (
    "Choose a --model whose tokenizer has them, such as FacebookAI/xlm-roberta-base, "
    "google/mt5-small or facebook/bart-base."
)


class _Loss(NamedTuple):
    """Of one text."""

    size: int
    lost: str
    names: list[str]
    """What the tokenizer lacks. One such character can cost a whole word."""


class Coverage:
    def __init__(self, tokenizer: Tokenizer | None, place: Callable[[int, int], str]) -> None:
        """`place` is `Reader.place`."""
        self._tokenizer, self._place = tokenizer, place
        self._sample: dict[int, tuple[int, int, dict[str, str]]] = {}
        self._character_ids: dict[str, list[int]] = {}

    def sampling(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Pass the rows on, and keep a uniform sample of them. It is the same in every run."""
        draw = random.Random(0).random
        for number, row in enumerate(rows):
            slot = number if number < _SAMPLED_ROWS else int(draw() * (number + 1))
            if slot < _SAMPLED_ROWS:
                self._sample[slot] = row.source, row.number, _texts_of(row)
            yield row

    def warnings(self) -> list[str]:
        return [message for message, _ in self._findings]

    def refusal(self) -> str | None:
        """Why the model cannot be trained on these rows, if most of a column is lost."""
        return next((message for message, is_mostly_lost in self._findings if is_mostly_lost), None)

    @functools.cached_property
    def _findings(self) -> list[tuple[str, bool]]:
        if not (tokenizer := self._tokenizer):
            return []
        sides: dict[str, list[_Loss]] = defaultdict(list)
        places: dict[str, str] = {}
        for source, number, texts in sorted(self._sample.values(), key=lambda row: row[:2]):
            for side, text in texts.items():
                if side == _TARGETS and isinstance(tokenizer, HubTokenizer):
                    loss = _unwritten(tokenizer, text)
                else:
                    loss = self._unread(tokenizer, text)
                sides[side].append(loss)
                if loss.names and side not in places:
                    places[side] = self._place(source, number)
        found = (_finding(side, sides[side], place) for side, place in places.items())
        return list(filter(None, found))

    def _unread(self, tokenizer: Tokenizer, text: str) -> _Loss:
        """What becomes the unknown token, or nothing. Case and accents may be folded freely."""
        unknown = tokenizer.unknown_id
        if isinstance(tokenizer, HubTokenizer) and tokenizer.tokenizer.unk_token:
            # Some corpora spell it out, as WikiText does.
            text = text.replace(tokenizer.tokenizer.unk_token, " ")
        visible = "".join(filter(_is_visible, text))
        if new := list({" ", *visible} - self._character_ids.keys()):
            self._character_ids.update(zip(new, tokenizer.encode(new), strict=True))
        alone = self._character_ids
        names = [character for character in visible if alone[character] in ([], alone[" "])]
        lost = names.copy()
        if unknown in tokenizer.encode([text])[0]:
            words = text.split()
            for word, ids in zip(words, tokenizer.encode(words), strict=True):
                if unknown not in ids:
                    continue
                characters = [c for c in word if _is_visible(c) and _counts(tokenizer, c)]
                lacking = [c for c in characters if unknown in alone[c]]
                # WordPiece gives up on a whole word that has one such letter, or is very long.
                whole = ids == [unknown] and (not lacking or any(map(str.isalnum, lacking)))
                lost += characters if whole else lacking
                names += lacking or [word] * bool(whole and characters)
        return _Loss(len(visible), "".join(lost), names)


def _texts_of(row: Row) -> dict[str, str]:
    answers = (row.messages[turn]["content"] for turn in row.trained_turns if row.messages)
    texts = {
        "texts": row.text,
        "second texts": row.pair,
        "negatives": next(iter(row.negatives), None),
        _TARGETS: row.target or next(filter(None, answers), None),
    }
    return {side: _ends_of(text) for side, text in texts.items() if text}


def _ends_of(text: str) -> str:
    """Both, since rows often share their start, such as a system prompt."""
    half = _SAMPLED_CHARACTERS // 2
    return text if len(text) <= _SAMPLED_CHARACTERS else f"{text[:half]} {text[-half:]}"


@functools.lru_cache(4096)
def _is_visible(character: str) -> bool:
    """Not a space, a control character, or an accent that is written apart from its letter."""
    return unicodedata.category(character)[0] not in "ZCM"


def _counts(tokenizer: Tokenizer, character: str) -> bool:
    """A vocabulary of whole words lacks many by design, so there only a foreign script counts."""
    return not (tokenizer.has_whole_words and character.isascii())


def _unwritten(tokenizer: HubTokenizer, text: str) -> _Loss:
    """What `predict` would not write, even if the model chose every token of this target."""
    tokens = [token for token in tokenizer.hidden_tokens.values() if token in text]
    for token in tokens:
        text = text.replace(token, " ")
    expected = tokenizer.tokenizer.eos_token, tokenizer.tokenizer.unk_token
    wanted, written = (
        unicodedata.normalize("NFKC", side).strip() for side in (text, tokenizer.rewritten(text))
    )

    def missing(wanted: str, written: str) -> list[str]:
        lacking = (Counter(wanted) - Counter(written)).elements()
        printed = (c for c in lacking if c in "\n\t" or unicodedata.category(c)[0] not in "ZC")
        return [c for c in printed if _counts(tokenizer, c)]

    names = missing(wanted, written) + [token for token in tokens if token not in expected]
    # A capital that is written as a small letter is named, but the target is still legible.
    lost = missing(wanted.casefold(), written.casefold())
    return _Loss(len(wanted) - wanted.count(" "), "".join(lost), names)


def _finding(side: str, losses: list[_Loss], place: str) -> tuple[str, bool] | None:
    """A message, and whether most of this side's characters or of its texts are lost."""
    size, lost = max(sum(loss.size for loss in losses), 1), "".join(loss.lost for loss in losses)
    share, letters = len(lost) / size, sum(map(str.isalnum, lost)) / size
    texts = sum(2 * len(loss.lost) > loss.size for loss in losses) / len(losses)
    is_stray = letters < _STRAY_LETTERS and share < _STRAY_SYMBOLS and texts < _STRAY_TEXTS
    # In a small file, even the one ï of "naïve" would be a large share.
    if (is_stray or (len(lost) == 1 and share <= 0.5)) and side != _TARGETS:
        return None
    names = Counter(name for loss in losses for name in loss.names)
    affected = sum(bool(loss.names) for loss in losses) / len(losses)
    message = (
        f"The model cannot {'write' if side == _TARGETS else 'read'} "
        f"{listing(name for name, _ in names.most_common())}, which its tokenizer loses. "
        f"That affects {_percent(affected)} of the {side}, as on {place}, and {_percent(share)} "
        "of their characters are lost."
    )
    is_mostly_lost = max(share, texts) > 0.5
    return f"{message} {_REMEDY}" if is_mostly_lost else message, is_mostly_lost


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"
