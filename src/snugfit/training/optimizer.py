"""The update, over one lasting gradient buffer, a slice at a time and with nothing allocated."""

import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from snugfit.disk import cache_folder, writing_to
from snugfit.memory.devices import lasting
from snugfit.models.network import Weight
from snugfit.recipe import Recipe, fraction_or_count
from snugfit.training import rules
from snugfit.training.moments import Moments, MomentsBesideCard, MomentsOnDevice, MomentsOnDisk
from snugfit.training.schedule import first_beta

_ALIGNMENT = 16
# Before torch 2.13, MPS's fused Adam ignores `grad_scale` and its fused SGD refuses it.
_NO_GRAD_SCALE = ("mps",)


@dataclass
class _Slice:
    """A range of the gradient buffer, whose weights all take the same settings."""

    span: slice
    decays: bool
    depth: int
    parts: list[tuple[torch.Tensor, slice]] = field(default_factory=list)
    """Flat views of weights, and their places within the range."""
    table: tuple[torch.Tensor, torch.Tensor] | None = None
    """In place of parts: an embedding table, and the rows of it that the range covers."""


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def optimizer_bytes(weights: list[Weight], recipe: Recipe, slice_numbers: int) -> dict[str, Any]:
    size = sum(_aligned(weight.size) for weight in weights)
    moments = 4 * size * rules.count_moments(recipe)
    # Beside a card, one more slice of moments is on its way out.
    scratch = (20 if weights[0].parameter.is_cuda else 12) * min(size, slice_numbers)
    return {"gradients": 4 * size, "moments": moments, "scratch": scratch}


class Optimizer:
    def __init__(
        self, weights: list[Weight], recipe: Recipe, *, steps: int, place: str, slice_numbers: int
    ) -> None:
        self._weights, self._recipe, self._cache = weights, recipe, cache_folder()
        self._size = sum(_aligned(weight.size) for weight in weights)
        alike = weights[0].parameter
        self._gradients = lasting([self._size], alike.device, alike.dtype).zero_()
        scratch = self._gradients.new_zeros(3, min(self._size, slice_numbers))
        self._staged_moments, self._spare = scratch[: rules.count_moments(recipe)], scratch[2]
        self._slices = self._lay_out(len(self._spare))
        most_parts = max(len(part.parts) for part in self._slices)
        self._counts = self._gradients.new_zeros(max(most_parts, 1), dtype=torch.float32)
        self._divisor = self._counts.new_ones(())
        self._kernel_scales = alike.device.type not in _NO_GRAD_SCALE
        self._moments = self._new_moments(place)
        every = fraction_or_count(recipe.unfreeze_every, steps)
        depths = sorted({weight.depth for weight in weights})
        last = len(recipe.stages or depths) - 1
        self._first_step = {depth: min(turn, last) * every for turn, depth in enumerate(depths)}
        self._steps = steps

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
                    slices.append(_Slice(span, False, weight.depth, table=(values, rows)))
                continue
            for part in values.view(-1).split(most):
                stop = start + len(part)
                last = slices[-1] if slices and not slices[-1].table else None
                alike = last and (last.decays, last.depth) == (weight.decays, weight.depth)
                if not last or not alike or stop - last.span.start > most:
                    slices.append(last := _Slice(slice(start, stop), weight.decays, weight.depth))
                last.span = slice(last.span.start, stop)
                last.parts.append((part, slice(start - last.span.start, stop - last.span.start)))
                start = stop
        return slices

    def thaw(self, step: int) -> None:
        """Let those weights have a gradient whose turn has come by `step`."""
        for weight in self._weights:
            weight.parameter.requires_grad_(step >= self._first_step[weight.depth])

    def drop_gradients(self) -> None:
        self._gradients.zero_()

    def gradient_slices(self) -> list[torch.Tensor]:
        return list(self._gradients.split(4 * len(self._spare)))

    def gradient_norm(self) -> float:
        # By slices: one fp32 sum over tens of millions of numbers is off by parts in a thousand.
        parts = (self._gradients[part.span] for part in self._slices)
        return math.sqrt(sum(torch.stack([part @ part for part in parts]).tolist()))

    def update(self, step: int, lr: float, scale: float) -> Iterator[Callable[[], object]]:
        """The update from `scale` times the gradients, as actions to do in order.

        Each either changes nothing if it fails or is safe to repeat, so an update that runs out
        of memory goes on from where it was. `step` counts from 0. With no rate and no scale,
        it is a rehearsal that changes nothing.
        """
        recipe, beta = self._recipe, first_beta(self._recipe, step, self._steps)
        rates = {
            depth: lr * recipe.layer_decay**depth
            for depth, first in self._first_step.items()
            if step >= first
        }
        weights = [weight for weight in self._weights if weight.depth in rates]
        yield lambda: self._divisor.fill_(1 / (scale or 1))
        # A row that training never sees has no gradient and no moments, and only decays. One
        # pass over the table does that for every row, and keeps the weights always fit to save.
        for weight in weights if lr and recipe.weight_decay and recipe.optimizer != "lamb" else ():
            if weight.active_rows is not None:
                factor = 1 - rates[weight.depth] * recipe.weight_decay
                yield functools.partial(weight.parameter.detach().mul_, factor)
        for part in self._slices:
            if part.depth in rates:
                done = step - self._first_step[part.depth]
                yield from self._update_slice(part, done, rates[part.depth], beta, scale)
        for weight in weights if recipe.optimizer == "lamb" else ():
            yield from rules.trusted_step(weight, rates[weight.depth], recipe, self._spare)

    def _update_slice(
        self, part: _Slice, done: int, lr: float, beta: float, scale: float
    ) -> Iterator[Callable[[], object]]:
        """For LAMB, this only turns the gradients into Adam's directions."""
        lamb = self._recipe.optimizer == "lamb"
        staged: dict[str, Any] = {}

        def fetch() -> None:
            staged["gradients"] = self._gradients[part.span]
            staged["moments"] = self._moments.fetch(part.span)
            staged["spare"] = spare = self._spare[: len(staged["gradients"])]
            staged["parts"] = [(spare, slice(None))] if lamb or part.table else part.parts
            if lamb:
                spare.zero_()
            elif part.table:
                table, rows = part.table
                staged["rows"] = torch.index_select(table, 0, rows, out=spare.view(len(rows), -1))

        def apply() -> None:
            values, places = zip(*staged["parts"], strict=True)
            buffers = (staged["gradients"], *staged["moments"])
            gradients, *moments = ([flat[place] for place in places] for flat in buffers)
            rules.apply(
                *(self._recipe, list(values), gradients, moments),
                done=list(self._counts.fill_(done)[: len(values)]),
                lr=1.0 if lamb else lr,
                beta=beta,
                divisor=self._divisor if scale and self._kernel_scales else None,
                decay=self._recipe.weight_decay if part.decays and scale and not lamb else 0.0,
            )

        def keep() -> None:
            # Copy-on-write file systems can fill up even under a file that is already written.
            with writing_to(self._cache):
                self._moments.keep(part.span, staged["moments"])
            if lamb:
                staged["gradients"].copy_(staged["spare"])
                return
            if part.table:
                part.table[0].index_copy_(0, part.table[1], staged["rows"])
            staged["gradients"].zero_()

        yield fetch
        if not scale:
            yield lambda: staged["gradients"].zero_()
        elif not self._kernel_scales:
            yield lambda: staged["gradients"].mul_(scale)
        yield apply
        yield keep

    def _new_moments(self, place: str) -> Moments:
        if place != "disk":
            home = MomentsOnDevice if place == "device" else MomentsBesideCard
            return home(self._size, self._staged_moments)
        with writing_to(self._cache):
            # Nameless, so that a kill leaves nothing behind. Written whole, so that a full disk
            # shows now and not in the middle of an update.
            file = tempfile.TemporaryFile(dir=self._cache)  # noqa: SIM115
            moments = MomentsOnDisk(self._size, file, self._staged_moments)
            zeros = self._staged_moments.zero_()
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
        with closing(MomentsOnDisk(self._size, path.open("wb"), self._staged_moments)) as saved:
            self._copy(self._moments, saved)

    def load_moments(self, path: Path, *, same_rows: bool = True) -> None:
        """The file has a place for each embedding row that its run's tokens used.

        Unless the run has the `same_rows`, those are not known, and the table's moments stay zero.
        """
        moments = max(len(self._staged_moments), 1)
        # The file ends with the last weight, and lacks the padding after it.
        size = _aligned(path.stat().st_size // (self._gradients.itemsize * moments))
        with closing(MomentsOnDisk(size, path.open("rb"), self._staged_moments)) as saved:
            shift = 0
            for part in self._slices:
                if part.table and not (same_rows and size == self._size):
                    shift = size - self._size
                    continue
                stored = slice(part.span.start + shift, part.span.stop + shift)
                self._moments.keep(part.span, saved.fetch(stored))

    def close(self) -> None:
        self._moments.close()
