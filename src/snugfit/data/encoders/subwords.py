"""A unigram vocabulary of subwords, learnt from a corpus by SentencePiece."""

import hashlib
import io
import zlib
from collections.abc import Iterable, Sequence

import sentencepiece

from snugfit.data.encoders import marks
from snugfit.data.encoders.tokenizer import PairTemplate, Tokenizer
from snugfit.data.encoders.vocabulary import Vocabulary
from snugfit.errors import InputError

WORD_START = "\u2581"
# Learning takes about 40 bytes for each character, and gains little from more.
_SAMPLE_CHARACTERS = 4_000_000
_STRETCH = 1000


def _sample(texts: Iterable[str]) -> list[str]:
    """Stretches from all over the corpus. Which ones follows from their content."""
    kept: dict[str, int] = {}
    size, below = 0, 2.0**32
    for text in texts:
        for start in range(0, len(text), _STRETCH):
            stretch = text[start : start + _STRETCH]
            if stretch not in kept and (draw := zlib.crc32(stretch.encode())) < below:
                kept[stretch], size = draw, size + len(stretch)
            if size > _SAMPLE_CHARACTERS:
                below *= 0.8
                kept = {own: draw for own, draw in kept.items() if draw < below}
                size = sum(map(len, kept))
    return list(kept)


def learn_subwords(texts: Iterable[str], most: int) -> bytes:
    """SentencePiece's model. A small corpus gives fewer than `most` subwords."""
    sample, model = _sample(texts), io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=map(marks.marked, sample),
            model_writer=model,
            vocab_size=most,
            hard_vocab_limit=False,
            character_coverage=0.9999,
            max_sentence_length=16 * _STRETCH,
            unk_piece=marks.UNKNOWN,
            pad_piece=marks.PADDING,
            pad_id=1,
            bos_id=-1,
            eos_id=-1,
            user_defined_symbols=[WORD_START + mark for mark in marks.MARKS],
            # The result depends on how the work is shared out.
            num_threads=4,
            minloglevel=3,
        )
    except RuntimeError as error:
        letters = len(set("".join(sample).lower()))
        raise InputError(
            f"No vocabulary of {most:,} subwords can be made of these texts, which have "
            f"{letters:,} different characters. Raise --vocabulary-size, or give more text."
        ) from error
    return model.getvalue()


def _opened(model: bytes) -> sentencepiece.SentencePieceProcessor:
    splitter = sentencepiece.SentencePieceProcessor()
    try:
        splitter.load_from_serialized_proto(model)
    except RuntimeError as error:
        raise InputError("The model's spm.model is damaged. Copy it again.") from error
    return splitter


def subwords_of(model: bytes) -> list[str]:
    splitter = _opened(model)
    return splitter.id_to_piece(list(range(len(splitter))))


class Subwords(Tokenizer):
    def __init__(self, vocabulary: Vocabulary, max_length: int, *, backward: bool = False) -> None:
        # The ids follow `words`, since MultiFiT numbers subwords otherwise than SentencePiece does.
        self.vocabulary, self.backward = vocabulary, backward
        model, words = vocabulary.sentencepiece or b"", vocabulary.words
        self._model, self._splitter, self._words = model, _opened(model), words
        numbers = {word: number for number, word in enumerate(words)}
        self._numbers = [numbers.get(subword, 0) for subword in subwords_of(model)]
        super().__init__(max_length, self.encode([vocabulary.opening])[0], [])
        self.end = self.before[:1]
        (self._between,) = self.encode([f"{marks.FIELD} 2"])

    def encode(self, texts: list[str]) -> list[list[int]]:
        split = self._splitter.encode(list(map(marks.marked, texts)))
        return [[self._numbers[number] for number in ids] for ids in split]

    def decode(self, ids: Sequence[int]) -> str:
        return marks.unmarked("".join(self._words[n] for n in ids).replace(WORD_START, " "))

    def pair_template(self) -> PairTemplate:
        return [self.before, [], self._between, [], []], None

    def _rules(self) -> str:
        return f"{hashlib.sha256(self._model).hexdigest()}{self._numbers}"
