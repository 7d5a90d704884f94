"""A Hugging Face tokenizer, taken apart into bare tokens and the special ones around them."""

import functools
from collections.abc import Sequence
from typing import Any

from snugfit.data.encoders.tokens import SAMPLE, PairTemplate, Tokens


class HubTokens(Tokens):
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer = tokenizer
        whole = tokenizer(SAMPLE)["input_ids"]
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend:
            self.backend.no_truncation()
            self.backend.no_padding()
        (body,) = self.bare([SAMPLE])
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

    def bare(self, texts: list[str]) -> list[list[int]]:
        if self.backend:
            return [e.ids for e in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def spell(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def pair_template(self) -> PairTemplate:
        return self._pair_template

    @functools.cached_property
    def _pair_template(self) -> PairTemplate:
        whole = self.tokenizer(SAMPLE, SAMPLE)
        ids, types = whole["input_ids"], whole.get("token_type_ids")
        (body,) = self.bare([SAMPLE])
        first = _find(body, ids)
        second = _find(body, ids, first + len(body))
        edges = [0, first, first + len(body), second, second + len(body), len(ids)]
        parts = list(map(slice, edges, edges[1:]))
        return [ids[p] for p in parts], [types[p] for p in parts] if any(types or ()) else None


def _find(part: list[int], whole: list[int], start: int = 0) -> int:
    return next(n for n in range(start, len(whole)) if whole[n : n + len(part)] == part)
