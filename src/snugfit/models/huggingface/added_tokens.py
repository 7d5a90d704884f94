"""Finding the tokens of the data that were added to the tokenizer, and that the model never learnt.

LoRA leaves the embeddings and the LM head frozen, so it could neither tell these apart nor write
them. Most added tokens of a published model, such as those of its chat template, are trained.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from snugfit.models.huggingface.weight_files import SavedTensor

_SAMPLED_ROWS = 512
# As a share of a usual row's distance from the mean.
_NEAR = 0.1


@dataclass(frozen=True)
class AddedTokens:
    ids: tuple[int, ...] = ()
    """All of the tokenizer's."""
    used: tuple[int, ...] = ()
    """Those in the training rows."""
    vocabulary_size: int = 0
    """Without the tokens that were appended to it."""
    words: frozenset[int] = frozenset()
    """Appended tokens that are plain text and in no template, which is how users add theirs."""

    @classmethod
    def of(cls, tokenizer: Any, active_ids: np.ndarray) -> Self:
        added, size = tokenizer.added_tokens_decoder, tokenizer.vocab_size
        used, template = np.intersect1d(list(added), active_ids).tolist(), tokenizer.chat_template
        texts = {n: added[n].content for n in used if n >= size and not added[n].special}
        words = (n for n, text in texts.items() if text.strip() and text not in str(template))
        return cls(tuple(added), tuple(used), size, frozenset(words))

    def untrained(self, tables: Iterable[SavedTensor], initial_std: float) -> tuple[int, ...]:
        """`tables` are the embeddings and the LM head. One untrained row is enough."""
        found = set(self.words)
        for table in tables if self.used else ():
            found.update(self._untrained_in(table, initial_std))
        return tuple(sorted(found))

    def _untrained_in(self, table: SavedTensor, initial_std: float) -> Iterable[int]:
        count, width = table.shape
        sample = _rows(table, range(0, count, max(1, count // _SAMPLED_ROWS)))
        mean = sample.mean(0)
        near = _NEAR * (sample - mean).norm(dim=1).median()
        # Reserved tokens, and the spare rows after the last token, often keep one common value.
        last = [n for n in sorted(self.ids)[-_SAMPLED_ROWS:] if n < count - 1] + [count - 1]
        others, other_ids = _rows(table, last), torch.tensor(last)
        for token in (token for token in self.used if token < count):
            (row,) = _rows(table, [token])
            # `resize_token_embeddings` gives the mean, or else draws as for a new model.
            blanks = torch.cat([mean[None], torch.zeros(1, width), others[other_ids != token]])
            is_appended = token >= self.vocabulary_size
            is_drawn = is_appended and _looks_drawn(row, mean, initial_std)
            if is_drawn or (blanks - row).norm(dim=1).min() < near:
                yield token


def _looks_drawn(row: torch.Tensor, mean: torch.Tensor, std: float) -> bool:
    """Its size is that of normal noise, and it lacks the direction that trained rows share."""
    four_errors = 4 / math.sqrt(len(row))
    size = float(row.square().mean().sqrt()) / std
    cosine = float(torch.cosine_similarity(row, mean, dim=0))
    return abs(size - 1) < four_errors / math.sqrt(2) and abs(cosine) < four_errors


def _rows(table: SavedTensor, ids: Iterable[int]) -> torch.Tensor:
    width = table.shape[1]
    return torch.stack([table.read(n * width, (n + 1) * width) for n in ids]).float()
