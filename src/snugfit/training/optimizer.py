"""AdamW over one lasting gradient buffer, a slice at a time, with nothing allocated as it runs."""

import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.optim.adamw import adamw

from snugfit.disk import cache_folder, writing_to
from snugfit.models.network import Weight
from snugfit.recipe import Recipe
from snugfit.training.moments import Moments, MomentsInMemory, MomentsOnDisk

_ALIGNMENT = 16


@dataclass
class _Slice:
    """A range of the gradient buffer, whose weights all take the same settings."""

    span: slice
    decays: bool
    parts: list[tuple[torch.Tensor, slice]] = field(default_factory=list)
    """Flat views of weights, and their places within the range."""
    table: tuple[torch.Tensor, torch.Tensor] | None = None
    """In place of parts: an embedding table, and the rows of it that the range covers."""


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def optimizer_bytes(weights: list[Weight], slice_numbers: int) -> dict[str, int]:
    size = sum(_aligned(weight.size) for weight in weights)
    return {"gradients": 4 * size, "moments": 8 * size, "scratch": 12 * min(size, slice_numbers)}


class Optimizer:
    def __init__(
        self, weights: list[Weight], recipe: Recipe, *, place: str, slice_numbers: int
    ) -> None:
        self._weights, self._recipe, self._cache = weights, recipe, cache_folder()
        self._size = sum(_aligned(weight.size) for weight in weights)
        self._gradients = weights[0].parameter.new_zeros(self._size)
        self._scratch = self._gradients.new_zeros(3, min(self._size, slice_numbers))
        self._slices = self._lay_out(self._scratch.shape[1])
        most_parts = max(len(part.parts) for part in self._slices)
        self._counts = self._gradients.new_zeros(max(most_parts, 1), dtype=torch.float32)
        self._moments = self._new_moments(place)

    def _lay_out(self, most: int) -> list[_Slice]:
        slices: list[_Slice] = []
        offset = 0
        for weight in sorted(self._weights, key=lambda weight: not weight.decays):
            weight.accumulate_in(self._gradients[offset : offset + weight.size])
            values, start = weight.parameter.detach(), offset
            offset += _aligned(weight.size)
            if weight.active_rows is not None:
                for rows in weight.active_rows.split(most // values.shape[1]):
                    span = slice(start, start := start + len(rows) * values.shape[1])
                    slices.append(_Slice(span, decays=False, table=(values, rows)))
                continue
            for part in values.view(-1).split(most):
                stop = start + len(part)
                last = slices[-1] if slices and not slices[-1].table else None
                if not last or last.decays != weight.decays or stop - last.span.start > most:
                    slices.append(last := _Slice(slice(start, stop), weight.decays))
                last.span = slice(last.span.start, stop)
                last.parts.append((part, slice(start - last.span.start, stop - last.span.start)))
                start = stop
        return slices

    def drop_gradients(self) -> None:
        self._gradients.zero_()

    def gradient_norm(self) -> float:
        # By slices: one fp32 sum over tens of millions of numbers is off by parts in a thousand.
        parts = (self._gradients[part.span] for part in self._slices)
        return math.sqrt(sum(torch.stack([part @ part for part in parts]).tolist()))

    def update(self, step: int, lr: float, scale: float) -> Iterator[Callable[[], object]]:
        """The update from `scale` times the gradients, as actions to do in order.

        Each either changes nothing if it fails or is safe to repeat, so an update that runs out
        of memory goes on from where it was. `step` counts from 0.
        """
        # A row that training never sees has no gradient and no moments, and only decays. One
        # pass over the table does that for every row, and keeps the weights always fit to save.
        if decay := lr * self._recipe.weight_decay:
            for weight in self._weights:
                if weight.active_rows is not None:
                    yield functools.partial(_shrink, weight.parameter, 1 - decay)
        for part in self._slices:
            yield from self._update_slice(part, step, lr, scale)

    def _update_slice(
        self, part: _Slice, step: int, lr: float, scale: float
    ) -> Iterator[Callable[[], object]]:
        staged: dict[str, Any] = {}

        def fetch() -> None:
            staged["gradients"] = self._gradients[part.span]
            staged["moments"] = self._moments.fetch(part.span)
            staged["parts"] = part.parts
            if part.table:
                table, rows = part.table
                values = self._scratch[2, : len(staged["gradients"])]
                staged["rows"] = torch.index_select(table, 0, rows, out=values.view(len(rows), -1))
                staged["parts"] = [(values, slice(None))]

        def apply() -> None:
            values, places = zip(*staged["parts"], strict=True)
            buffers = (staged["gradients"], *staged["moments"])
            gradients, first, second = ([flat[place] for place in places] for flat in buffers)
            counts = list(self._counts.fill_(step)[: len(values)])
            adamw(
                *(list(values), gradients, first, second, [], counts),
                fused=True,
                lr=lr,
                beta1=self._recipe.betas[0],
                beta2=self._recipe.betas[1],
                eps=self._recipe.eps,
                weight_decay=self._recipe.weight_decay if part.decays else 0.0,
                amsgrad=False,
                maximize=False,
            )

        def keep() -> None:
            # Copy-on-write file systems can fill up even under a file that is already written.
            with writing_to(self._cache):
                self._moments.keep(part.span, staged["moments"])
            if part.table:
                part.table[0].index_copy_(0, part.table[1], staged["rows"])
            staged["gradients"].zero_()

        yield fetch
        if scale != 1:
            yield lambda: staged["gradients"].mul_(scale)
        yield apply
        yield keep

    def _new_moments(self, place: str) -> Moments:
        if place != "disk":
            home = self._gradients.device if place == "device" else torch.device("cpu")
            return MomentsInMemory(self._size, home, self._scratch[:2])
        with writing_to(self._cache):
            # Nameless, so that a kill leaves nothing behind. Written whole, so that a full disk
            # shows now and not in the middle of an update.
            file = tempfile.TemporaryFile(dir=self._cache)  # noqa: SIM115
            moments = MomentsOnDisk(self._size, file, self._scratch[:2])
            zeros = self._scratch[:2].zero_()
            for part in self._slices:
                moments.keep(part.span, zeros[:, : part.span.stop - part.span.start])
        return moments

    def _copy(self, source: Moments, target: Moments) -> None:
        for part in self._slices:
            target.keep(part.span, source.fetch(part.span))

    def move_moments(self, place: str) -> None:
        moved = self._new_moments(place)
        self._copy(self._moments, moved)
        self._moments.close()
        self._moments = moved

    def save_moments(self, path: Path) -> None:
        with closing(MomentsOnDisk(self._size, path.open("wb"), self._scratch[:2])) as saved:
            self._copy(self._moments, saved)

    def load_moments(self, path: Path) -> None:
        with closing(MomentsOnDisk(self._size, path.open("rb"), self._scratch[:2])) as saved:
            self._copy(saved, self._moments)

    def close(self) -> None:
        self._moments.close()


def _shrink(parameter: torch.Tensor, factor: float) -> None:
    parameter.detach().mul_(factor)
