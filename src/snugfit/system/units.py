"""Sizes and durations, as people type and read them."""

import re

from snugfit.errors import InputError

MIB = 2**20
GIB = 2**30

_NUMBER = r"(\d+\.?\d*|\.\d+)\s*"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "min": 60, "s": 1}


def parse_size(size: str | int, *, total: int, option: str) -> int:
    """Bytes in `2GiB` or `1500M` (binary), `2GB` (decimal) or `80%` of `total`."""
    text = str(size).strip().lower()
    if match := re.fullmatch(_NUMBER + r"([kmgt])(ib|i|b)?", text):
        base = 1000 if match[3] == "b" else 1024
        return int(float(match[1]) * base ** ("kmgt".index(match[2]) + 1))
    if (match := re.fullmatch(_NUMBER + "%", text)) and float(match[1]) <= 100:
        return int(total * float(match[1]) / 100)
    # A small bare number is a forgotten unit, not a count of bytes.
    if text.isdecimal() and int(text) >= MIB:
        return int(text)
    raise InputError(f"{option} {size} is not a size. Write it as 2GiB, 1500M, 2GB or 80%.")


def parse_duration(duration: str | float, *, option: str) -> float:
    """Seconds in `90m`, `1h30m`, `45s` or a bare number of seconds."""
    text = str(duration).strip().lower()
    part = _NUMBER + r"(min|[dhms])\s*"
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if re.fullmatch(f"(?:{part})+", text):
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))
    raise InputError(f"{option} {duration} is not a duration. Write it as 90m, 1h30m or 45s.")


def show_size(size: int) -> str:
    """A size in a form that `--ram` reads back."""
    return f"{size / GIB:.1f}GiB" if size >= 16 * GIB else f"{round(size / MIB)}MiB"


def show_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
