"""Training and using a SentencePiece unigram tokenizer."""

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
# Training needs about 40 bytes of RAM per character, and gains little from a larger sample.
_SAMPLE_CHARACTERS = 4_000_000
_CHUNK_CHARACTERS = 1000


def _sample(texts: Iterable[str]) -> list[str]:
    """Sample chunks from the whole corpus. They are chosen by hash, so the sample is repeatable."""
    kept: dict[str, int] = {}
    size, threshold = 0, 2.0**32
    for text in texts:
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = text[start : start + _CHUNK_CHARACTERS]
            if chunk not in kept and (crc := zlib.crc32(chunk.encode())) < threshold:
                kept[chunk], size = crc, size + len(chunk)
            if size > _SAMPLE_CHARACTERS:
                threshold *= 0.8
                kept = {part: crc for part, crc in kept.items() if crc < threshold}
                size = sum(map(len, kept))
    return list(kept)


def learn_subwords(texts: Iterable[str], most: int) -> bytes:
    """Return a serialized SentencePiece model. A small corpus gives fewer than `most` subwords."""
    sample, model = _sample(texts), io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=map(marks.marked, sample),
            model_writer=model,
            vocab_size=most,
            hard_vocab_limit=False,
            character_coverage=0.9999,
            max_sentence_length=16 * _CHUNK_CHARACTERS,
            unk_piece=marks.UNKNOWN,
            pad_piece=marks.PADDING,
            pad_id=1,
            bos_id=-1,
            eos_id=-1,
            user_defined_symbols=[WORD_START + mark for mark in marks.MARKS],
            # Fixed, because the vocabulary depends on the number of threads.
            num_threads=4,
            minloglevel=3,
        )
    except RuntimeError as error:
        distinct = len(set("".join(sample).lower()))
        raise InputError(
            f"Cannot build a vocabulary of {most:,} subwords from these texts, which have "
            f"{distinct:,} different characters. Raise --vocabulary-size, or give more text."
        ) from error
    return model.getvalue()


def _load(model: bytes) -> sentencepiece.SentencePieceProcessor:
    processor = sentencepiece.SentencePieceProcessor()
    try:
        processor.load_from_serialized_proto(model)
    except RuntimeError as error:
        raise InputError("The model's spm.model is damaged. Copy it again.") from error
    return processor


def subwords_of(model: bytes) -> list[str]:
    processor = _load(model)
    return processor.id_to_piece(list(range(len(processor))))


class Subwords(Tokenizer):
    unknown_id = 0

    def __init__(self, vocabulary: Vocabulary, max_length: int, *, backward: bool = False) -> None:
        # Ids follow `words`, because MultiFiT orders subwords differently from SentencePiece.
        self.vocabulary, self.backward = vocabulary, backward
        model, words = vocabulary.sentencepiece or b"", vocabulary.words
        self._model, self._processor, self._words = model, _load(model), words
        ids = {word: number for number, word in enumerate(words)}
        self._ids = [ids.get(subword, 0) for subword in subwords_of(model)]
        super().__init__(max_length, self.encode([vocabulary.opening])[0], [])
        self.end = self.before[:1]
        (self._between,) = self.encode([f"{marks.FIELD} 2"])

    def encode(self, texts: list[str]) -> list[list[int]]:
        split = self._processor.encode(list(map(marks.marked, texts)))
        return [[self._ids[number] for number in ids] for ids in split]

    def decode(self, ids: Sequence[int]) -> str:
        return marks.unmarked("".join(self._words[n] for n in ids).replace(WORD_START, " "))

    def pair_template(self) -> PairTemplate:
        return [self.before, [], self._between, [], []], None

    def _definition(self) -> str:
        return f"{hashlib.sha256(self._model).hexdigest()}{self._ids}"
