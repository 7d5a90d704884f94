"""Splitting a batch into pieces. The split depends on the rows' lengths and the rung alone."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rung:
    """How far down the ladder of memory savings a job runs."""

    piece_tokens: int
    """The most tokens in a piece. A longer row runs alone."""
    recompute_from: int | None = None
    """Pieces of this many tokens or more recompute their activations."""
    moments: str = "device"
    """Where the optimizer's moments live: device, ram (beside a GPU) or disk."""

    def recomputes(self, tokens: int) -> bool:
        return self.recompute_from is not None and tokens >= self.recompute_from


@dataclass(frozen=True)
class Piece:
    number: int
    rows: np.ndarray
    """Positions in the batch, longest row first."""
    lengths: np.ndarray
    tokens: int
    """With padding, if the rows are padded."""
    recompute: bool


def split(lengths: np.ndarray, rung: Rung, *, padded: bool, piece_price: int) -> list[Piece]:
    """Padded pieces also end where their padding would cost more than another piece does."""
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    ordered = lengths[order].tolist()
    pieces: list[Piece] = []
    start = 0
    while start < len(order):
        stop, tokens, padding = start + 1, ordered[start], 0
        while stop < len(order):
            width = ordered[start] if padded else ordered[stop]
            padding += width - ordered[stop]
            if tokens + width > rung.piece_tokens or padding > 2 * piece_price:
                break
            stop, tokens = stop + 1, tokens + width
        rows = order[start:stop]
        pieces.append(Piece(len(pieces), rows, lengths[rows], tokens, rung.recomputes(tokens)))
        start = stop
    return pieces
