"""How a generated text's next token is chosen."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch


@dataclass(frozen=True)
class Sampler:
    """Each row has its own generator, so its text does not depend on the rows beside it."""

    temperature: float
    top_p: float
    generators: Sequence[np.random.Generator]

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """[rows, vocabulary] to the same shape, with each row's maximum at the drawn token."""
        chosen = torch.full_like(logits, -torch.inf)
        for row, out, generator in zip(logits, chosen, self.generators, strict=True):
            scaled = (row.float() - row.max()) / self.temperature
            probabilities, ids = scaled.softmax(0).sort(descending=True, stable=True)
            cumulative = probabilities.cpu().double().cumsum(0).numpy()
            # The likeliest tokens, up to the one that takes their total to top_p.
            kept = cumulative[: cumulative.searchsorted(self.top_p * cumulative[-1]) + 1]
            out[ids[int(kept.searchsorted(generator.random() * kept[-1]))]] = 0
        return chosen


@dataclass(frozen=True)
class Decoding:
    max_tokens: int
    stops: Sequence[int] = ()
    """Tokens that end a text, besides the model's own."""
    beams: int = 1
    sampler: Sampler | None = None
    """Without one, the likeliest token or beam is taken."""

    def of_rows(self, rows: Iterable[int]) -> Self:
        if not (sampler := self.sampler):
            return self
        generators = [sampler.generators[row] for row in rows]
        return replace(self, sampler=replace(sampler, generators=generators))
