"""Splitting a batch into pieces. The split depends on the rows' lengths and the rung alone."""

from dataclasses import dataclass

import numpy as np

from snugfit.memory.devices import Device


@dataclass(frozen=True)
class Rung:
    """How far down the ladder of memory savings a job runs."""

    piece_tokens: int
    """The most tokens in a piece. A longer row runs alone."""
    recompute_from: int | None = None
    """Pieces of this many tokens or more recompute their activations."""
    moments: str = "device"
    """Where the optimizer's moments live: device, ram (beside a GPU) or disk."""
    kept_tokens: int = 0
    """How many of a batch's tokens a recurrent classifier keeps, and so need not replay."""
    half_copies: bool = True
    """Whether each matrix is kept in half precision too, or cast again for every product."""

    def recomputes(self, tokens: int) -> bool:
        return self.recompute_from is not None and tokens >= self.recompute_from


@dataclass(frozen=True)
class Layout:
    """How a network holds a piece's rows."""

    padded: bool
    recurrent: bool = False
    """It goes through its weights for every token of a row, which makes small pieces slow."""
    reach: int | None = None
    """The most tokens of a row that it holds at once."""

    def held(self, lengths: np.ndarray) -> np.ndarray:
        return lengths if self.reach is None else lengths.clip(max=self.reach)

    def piece_price(self, device: Device) -> int:
        return device.piece_price * (8 if self.recurrent else 1)

    def most_piece_tokens(self, device: Device) -> int:
        return device.most_piece_tokens * (4 if self.recurrent else 1)


@dataclass(frozen=True)
class Piece:
    number: int
    rows: np.ndarray
    """Positions in the batch, longest row first."""
    lengths: np.ndarray
    """As far as they are held at once."""
    tokens: int
    """With padding, if the rows are padded."""
    recompute: bool
    kept_tokens: int


def split(lengths: np.ndarray, rung: Rung, layout: Layout, device: Device) -> list[Piece]:
    """Padded pieces also end where their padding would cost more than another piece does."""
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    held, price = layout.held(lengths), layout.piece_price(device)
    ordered, total = held[order].tolist(), int(lengths.sum())
    pieces: list[Piece] = []
    start = 0
    while start < len(order):
        stop, tokens, padding = start + 1, ordered[start], 0
        while stop < len(order):
            width = ordered[start] if layout.padded else ordered[stop]
            padding += width - ordered[stop]
            if tokens + width > rung.piece_tokens or padding > 2 * price:
                break
            stop, tokens = stop + 1, tokens + width
        rows = order[start:stop]
        kept = rung.kept_tokens and rung.kept_tokens * int(lengths[rows].sum()) // total
        pieces.append(Piece(len(pieces), rows, held[rows], tokens, rung.recomputes(tokens), kept))
        start = stop
    return pieces
