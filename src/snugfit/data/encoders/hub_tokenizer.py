"""A Hugging Face tokenizer, taken apart into bare tokens and the special ones around them."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tokenizers import processors

from snugfit.data.encoders.tokenizer import SAMPLE, PairTemplate, Tokenizer, common_start, parts_of
from snugfit.errors import InputError


class HubTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any, max_length: int, model_limit: int | None = None) -> None:
        self.tokenizer, self.model_limit = tokenizer, model_limit
        self.has_chat_template = bool(tokenizer.chat_template)
        whole = tokenizer(SAMPLE)["input_ids"]
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend:
            self.backend.no_truncation()
            self.backend.no_padding()
        (body,) = self.encode([SAMPLE])
        start = _find(body, whole)
        super().__init__(max_length, whole[:start], whole[start + len(body) :])
        self.filler = tokenizer.pad_token_id or 0
        self.end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def _rules(self) -> str:
        if self.backend:
            rules = self.backend.to_str()
        else:
            own = {k: str(v) for k, v in self.tokenizer.init_kwargs.items()}
            rules = repr((own, sorted(self.tokenizer.get_vocab().items())))
        return f"{rules}{self.tokenizer.special_tokens_map}"

    def encode(self, texts: list[str]) -> list[list[int]]:
        if self.backend:
            return [e.ids for e in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def with_offsets(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Each token, with its start and end in the text. For a tokenizer that has a `backend`."""
        assert self.backend
        done = 0
        for part in parts_of(text):
            encoded = self.backend.encode(part, add_special_tokens=False)
            for token, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
                yield token, done + start, done + end
            done += len(part)

    def covering(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[bool]]:
        """A text's tokens, and whether each has a character in one of the spans."""
        if self.backend:
            ids, starts, ends = np.fromiter(self.with_offsets(text), np.dtype((np.int32, 3))).T
            inside = np.zeros(len(ids), dtype=bool)
            for start, end in spans:
                inside |= (ends > start) & (starts < end)
            return ids.tolist(), inside.tolist()
        (whole,) = self.whole([text])
        inside = np.zeros(len(whole), dtype=bool)
        for span in spans:
            before = self.whole([text[:edge] for edge in span])
            inside[slice(*(common_start(whole, own) for own in before))] = True
        return whole, inside.tolist()

    def separate_pairs(self) -> str | None:
        """Put a token between a pair's texts if there is none, and return it.

        Without one, "is" and "land" read as "island". The tokenizer keeps it when it is saved.
        """
        if self.pair_template()[0][2]:
            return None
        token = self.tokenizer.sep_token or self.tokenizer.eos_token
        if not token or not self.backend:
            raise InputError(
                "This model's tokenizer has no way to keep a pair of texts apart. Join them in one "
                "column, with a mark between them."
            )
        decode = self.tokenizer.convert_ids_to_tokens
        before, after = decode(self.before), decode(self.after)
        special = {
            own: self.tokenizer.convert_tokens_to_ids(own) for own in (*before, token, *after)
        }
        # Under names of our own, since the template's syntax cannot hold every token.
        names = {own: f"special{number}" for number, own in enumerate(special)}
        lead, tail = ([names[own] for own in side] for side in (before, after))
        self.backend.post_processor = processors.TemplateProcessing(
            single=[*lead, "$A", *tail],
            pair=[*lead, "$A", names[token], "$B", *tail],
            special_tokens=[
                {"id": names[t], "ids": [n], "tokens": [t]} for t, n in special.items()
            ],
        )
        del self._pair_template
        return token

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def pair_template(self) -> PairTemplate:
        return self._pair_template

    @functools.cached_property
    def _pair_template(self) -> PairTemplate:
        whole = self.tokenizer(SAMPLE, SAMPLE)
        ids, type_ids = whole["input_ids"], whole.get("token_type_ids")
        (body,) = self.encode([SAMPLE])
        first = _find(body, ids)
        second = _find(body, ids, first + len(body))
        edges = [0, first, first + len(body), second, second + len(body), len(ids)]
        parts = list(map(slice, edges, edges[1:]))
        return [ids[p] for p in parts], [type_ids[p] for p in parts] if any(
            type_ids or ()
        ) else None


def _find(part: list[int], whole: list[int], start: int = 0) -> int:
    return next(n for n in range(start, len(whole)) if whole[n : n + len(part)] == part)
