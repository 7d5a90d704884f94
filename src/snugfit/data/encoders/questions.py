"""Encoding a question with the whole of its context, and the windows that a model reads it in."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from snugfit.data.batch import texts_as_field
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.row import Row
from snugfit.errors import InputError

_OVERLAP = 128


@dataclass(frozen=True)
class ContextWindows:
    max_length: int

    def over(self, context_length: int, other_tokens: int) -> list[range]:
        """The context's tokens in each window. Neighbours share 128, or half of a smaller one."""
        size = self.max_length - other_tokens
        overlap = min(_OVERLAP, size // 2)
        starts = range(0, max(context_length - overlap, 1), size - overlap)
        return [range(start, min(start + size, context_length)) for start in starts]


class QuestionEncoder(Encoder):
    """`ids` are the question and the context as a pair, uncut. The fields are these:

    - `context`: where the context starts and stops in `ids`.
    - `offsets`: the first and the last character, plus one, of each of its tokens.
    - `answer_start`, `answer_length`: in the context's tokens. Without an answer, both are 0.
    - `texts`: the context and every answer as JSON, for scoring.
    """

    def __init__(self, tokens: HubTokenizer) -> None:
        if not tokens.backend:
            raise InputError(
                "This model's tokenizer cannot say where a token is in the text, which --task qa "
                "needs. Choose a model that has a tokenizer.json."
            )
        self._tokens, self._windows = tokens, ContextWindows(tokens.max_length)
        self.tokenizer = tokens
        (before, _, between, _, after), _ = tokens.pair_template()
        self._longest_question = tokens.text_limit(len(before + between + after) + 1) // 2

    def identity(self) -> str:
        return self._tokens.identity("questions")

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        questions = self._tokens.encode_to_truncate([row.text.lstrip() for row in rows], "start")
        return list(map(self._example, rows, questions))

    def _example(self, row: Row, whole_question: list[int]) -> Example:
        (before, _, between, _, after), type_ids = self._tokens.pair_template()
        question, text = whole_question[: self._longest_question], row.pair or ""
        tokens = np.fromiter(self._tokens.with_offsets(text), np.dtype((np.int32, 3)))
        opening = before + question + between
        ids = opening + tokens[:, 0].tolist() + after
        example = Example(row, ids, full_length=len(ids) + len(whole_question) - len(question))
        if type_ids:
            types = type_ids[0] + type_ids[1][:1] * len(question) + type_ids[2]
            example.type_ids = types + type_ids[3][:1] * len(tokens) + type_ids[4]
        texts = [text, *(answer.text for answer in row.answers or ())]
        answer = self._answer(example, tokens[:, 1], tokens[:, 2])
        example.fields = {
            "context": [len(opening), len(opening) + len(tokens)],
            "offsets": array("i", tokens[:, 1:].tobytes()),
            "answer_start": [answer.start],
            "answer_length": [len(answer)],
            "texts": []
            if row.answers is None
            else texts_as_field([json.dumps(texts, ensure_ascii=False)]),
        }
        return example

    def _answer(self, example: Example, starts: np.ndarray, ends: np.ndarray) -> range:
        if not example.row.answers:
            return range(0)
        text, start = example.row.answers[0]
        assert start is not None
        inside = np.flatnonzero((ends > start) & (starts < start + len(text)))
        if not len(inside):
            example.left_out = "has an answer that the tokenizer drops"
            return range(0)
        first, last = int(inside[0]), int(inside[-1])
        windows = self._windows.over(len(starts), len(example.ids) - len(starts))
        if not any(first in window and last in window for window in windows):
            example.notes = ["answer fits in no window, so it is not learnt (raise --max-length)"]
        return range(first, last + 1)
