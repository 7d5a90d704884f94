"""A wrapper for Hugging Face tokenizers that keeps text tokens and special tokens separate."""

import copy
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from tokenizers import models, processors

from snugfit.data.encoders.tokenizer import (
    SAMPLE,
    PairTemplate,
    Tokenizer,
    common_prefix_length,
    split_long_text,
)
from snugfit.errors import InputError

_T5_SENTINEL = re.compile(r"<extra_id_\d+>")


class HubTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any, max_length: int, model_limit: int | None = None) -> None:
        self.tokenizer, self.model_limit = tokenizer, model_limit
        self.has_chat_template = bool(tokenizer.chat_template)
        ids = tokenizer(SAMPLE, verbose=False)["input_ids"]
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend:
            self.backend.no_truncation()
            self.backend.no_padding()
            self.has_whole_words = isinstance(self.backend.model, models.WordLevel)
        (body,) = self.encode([SAMPLE])
        start = _find(body, ids)
        super().__init__(max_length, ids[:start], ids[start + len(body) :])
        self.empty_id, self.unknown_id = tokenizer.pad_token_id or 0, tokenizer.unk_token_id
        self.end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def without_vocabulary(self) -> Self:
        light = copy.copy(self)
        light.tokenizer = light.backend = None
        return light

    def _definition(self) -> str:
        if self.backend:
            rules = self.backend.to_str()
        else:
            settings = {k: str(v) for k, v in self.tokenizer.init_kwargs.items()}
            rules = repr((settings, sorted(self.tokenizer.get_vocab().items())))
        return f"{rules}{self.tokenizer.special_tokens_map}"

    def encode(self, texts: list[str]) -> list[list[int]]:
        if self.backend:
            return [e.ids for e in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def with_offsets(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Yield (token id, start, end) with character offsets. Needs a fast tokenizer."""
        assert self.backend
        done = 0
        for part in split_long_text(text):
            encoded = self.backend.encode(part, add_special_tokens=False)
            for token, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
                yield token, done + start, done + end
            done += len(part)

    def encode_with_mask(
        self, text: str, spans: list[tuple[int, int]]
    ) -> tuple[list[int], list[bool]]:
        """Return a text's token ids, and whether each token overlaps one of the character spans."""
        if self.backend:
            ids, starts, ends = np.fromiter(self.with_offsets(text), np.dtype((np.int32, 3))).T
            mask = np.zeros(len(ids), dtype=bool)
            for start, end in spans:
                mask |= (ends > start) & (starts < end)
            return ids.tolist(), mask.tolist()
        (all_ids,) = self.encode_full([text])
        mask = np.zeros(len(all_ids), dtype=bool)
        for span in spans:
            prefixes = self.encode_full([text[:edge] for edge in span])
            mask[slice(*(common_prefix_length(all_ids, prefix) for prefix in prefixes))] = True
        return all_ids, mask.tolist()

    def separate_pairs(self) -> str | None:
        """If the tokenizer puts no separator between a pair's texts, add one and return it.

        Without one, "is" and "land" read as "island". The separator is saved with the tokenizer.
        """
        if self.pair_template()[0][2]:
            return None
        token = self.tokenizer.sep_token or self.tokenizer.eos_token
        if not token or not self.backend:
            raise InputError(
                "This model's tokenizer has no separator token for a pair of texts. Join the texts "
                "in one column, with a separator of your own between them."
            )
        decode = self.tokenizer.convert_ids_to_tokens
        before, after = decode(self.before), decode(self.after)
        special = {t: self.tokenizer.convert_tokens_to_ids(t) for t in (*before, token, *after)}
        # Use aliases, since TemplateProcessing's syntax cannot express every token.
        names = {t: f"special{number}" for number, t in enumerate(special)}
        lead, tail = ([names[t] for t in side] for side in (before, after))
        self.backend.post_processor = processors.TemplateProcessing(
            single=[*lead, "$A", *tail],
            pair=[*lead, "$A", names[token], "$B", *tail],
            special_tokens=[
                {"id": names[t], "ids": [n], "tokens": [t]} for t, n in special.items()
            ],
        )
        del self._pair_template
        return token

    @functools.cached_property
    def hidden_tokens(self) -> dict[int, str]:
        """The special tokens that give a text its structure, by id. `decode` leaves them out.

        A model writes any other special token only because its targets had it.
        """
        tokenizer, template = self.tokenizer, str(self.tokenizer.chat_template or "")
        special = {n: str(t) for n, t in tokenizer.added_tokens_decoder.items() if t.special}
        special |= {tokenizer.convert_tokens_to_ids(t): t for t in tokenizer.all_special_tokens}
        named = list(tokenizer.special_tokens_map.values())
        return {
            number: token
            for number, token in special.items()
            if number in self.before + self.after
            or token in named
            or token in template
            or _T5_SENTINEL.search(token)
        }

    def decode(self, ids: Sequence[int]) -> str:
        shown = [number for number in ids if number not in self.hidden_tokens]
        return self.tokenizer.decode(shown, clean_up_tokenization_spaces=False)

    def rewritten(self, target: str) -> str:
        """What `predict` gives if the model writes exactly this target's tokens."""
        return self.decode(self.tokenizer(text_target=target, verbose=False)["input_ids"])

    def pair_template(self) -> PairTemplate:
        return self._pair_template

    @functools.cached_property
    def _pair_template(self) -> PairTemplate:
        encoded = self.tokenizer(SAMPLE, SAMPLE, verbose=False)
        ids, type_ids = encoded["input_ids"], encoded.get("token_type_ids")
        (body,) = self.encode([SAMPLE])
        first = _find(body, ids)
        second = _find(body, ids, first + len(body))
        bounds = [0, first, first + len(body), second, second + len(body), len(ids)]
        parts = list(map(slice, bounds, bounds[1:]))
        type_parts = [type_ids[p] for p in parts] if any(type_ids or ()) else None
        return [ids[p] for p in parts], type_parts


def _find(part: list[int], whole: list[int], start: int = 0) -> int:
    return next(n for n in range(start, len(whole)) if whole[n : n + len(part)] == part)
