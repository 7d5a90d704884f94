"""Line charts as SVG. A plotting library would take 40 MiB of the run's budget to draw them."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass

Points = Sequence[tuple[float, float]]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_WIDTH, _HEIGHT = 480, 290
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 466, 14, 226


@dataclass(frozen=True)
class Line:
    name: str
    points: Points
    dashed: bool = False


def _ticks(low: float, high: float, *, integers: bool) -> list[float]:
    """Round tick values that cover `low` to `high`."""
    rough = (high - low or abs(high) or 1) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = max(next(n * unit for n in (1, 2, 5, 10) if n * unit >= rough), integers)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def chart(
    lines: Sequence[Line], x_label: str, y_label: str, *, log: bool = False, from_zero: bool = False
) -> str:
    """`log` is for the horizontal axis, and `from_zero` for the vertical one."""
    drawn = []
    for line in lines:
        if points := [(math.log10(x) if log else x, y) for x, y in line.points if math.isfinite(y)]:
            drawn.append((line, points))
    if not drawn:
        return ""
    xs, ys = zip(*(point for _, points in drawn for point in points), strict=True)
    x_ticks = _ticks(min(xs), max(xs), integers=True)
    y_ticks = _ticks(0 if from_zero else min(ys), max(ys), integers=False)

    def to_pixels(x: float, y: float) -> tuple[float, float]:
        right, high = ((v - t[0]) / (t[-1] - t[0]) for v, t in ((x, x_ticks), (y, y_ticks)))
        x, y = _LEFT + right * (_RIGHT - _LEFT), _BOTTOM - high * (_BOTTOM - _TOP)
        return round(x, 1), round(y, 1)

    def text(words: str, x: float, y: float, anchor: str, more: str = "") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {more}>{html.escape(words)}</text>'

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for tick in y_ticks:
        _, y = to_pixels(0, tick)
        parts.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#e3e3e3"/>')
        parts.append(text(f"{tick:,.6g}", _LEFT - 6, y + 4, "end"))
    for tick in x_ticks:
        name = f"1e{tick:.0f}" if log else f"{tick:,.0f}"
        anchor = "end" if tick == x_ticks[-1] else "middle"
        parts.append(text(name, to_pixels(tick, 0)[0], _BOTTOM + 16, anchor))
    parts.append(text(x_label, (_LEFT + _RIGHT) / 2, _BOTTOM + 34, "middle"))
    parts.append(text(y_label, -(_TOP + _BOTTOM) / 2, 12, "middle", 'transform="rotate(-90)"'))
    legend = 8.0
    for (line, points), colour in zip(drawn, COLOURS, strict=False):
        pixels = [to_pixels(*point) for point in points]
        coords, dashes = " ".join(f"{x},{y}" for x, y in pixels), "6 4" if line.dashed else "none"
        stroke = f'fill="none" stroke="{colour}" stroke-width="1.6" stroke-dasharray="{dashes}"'
        parts.append(f'<polyline points="{coords}" {stroke}/>')
        dots = pixels if len(pixels) <= 40 and not line.dashed else ()
        parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in dots]
        parts.append(text(f"● {line.name}", legend, _HEIGHT - 8, "start", f'fill="{colour}"'))
        legend += 6.4 * len(line.name) + 22
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" height="{_HEIGHT}"'
    font = 'font-family="sans-serif" font-size="12" fill="#333"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(parts)}</svg>'


class DownsampledCurve:
    """A curve of any length, stored as the means of at most 400 equal buckets."""

    def __init__(self) -> None:
        self._sums: list[tuple[float, float, int]] = []
        self._bucket_size = 1

    def add(self, x: float, y: float) -> None:
        has_space = self._sums and self._sums[-1][2] < self._bucket_size
        xs, ys, count = self._sums.pop() if has_space else (0.0, 0.0, 0)
        self._sums.append((xs + x, ys + y, count + 1))
        if len(self._sums) == 400 and count + 1 == self._bucket_size:
            pairs = zip(self._sums[::2], self._sums[1::2], strict=True)
            self._sums = [(a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs]
            self._bucket_size *= 2

    @property
    def points(self) -> Points:
        return [(xs / count, ys / count) for xs, ys, count in self._sums]
