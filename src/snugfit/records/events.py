"""What a job reports while it runs. Progress and logs are made from these."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from snugfit.config.recipe import Recipe
from snugfit.records.results import Forecast


@dataclass(frozen=True)
class Notice:
    message: str
    rank: int | None = None
    """Set if it is about only one of several processes."""


@dataclass(frozen=True)
class Reading:
    rows: int
    fraction: float | None


@dataclass(frozen=True)
class Started:
    model: str
    rows: dict[str, Any]
    recipe: Recipe
    forecast: Forecast
    step: int
    steps: int
    keeps_best: bool = True
    """False if too few rows validate to choose the best weights by."""


@dataclass(frozen=True)
class Stepped:
    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    micro_batches: int
    seconds: float
    ram_bytes: int
    vram_bytes: int | None


@dataclass(frozen=True)
class Validated:
    step: int
    scores: dict[str, float | None]
    best: bool


@dataclass(frozen=True)
class ScoredBefore:
    """The validation scores of the model that the run starts from."""

    scores: dict[str, float | None]


def log_line(event: Stepped | Validated) -> dict[str, Any]:
    if isinstance(event, Stepped):
        # "pieces" is the released name of this key.
        line = {key.replace("micro_batches", "pieces"): v for key, v in asdict(event).items()}
        return {key: value for key, value in line.items() if value is not None}
    scores = {f"valid_{name}": value for name, value in event.scores.items()}
    return {"step": event.step, **scores, "best": event.best}


Event = Notice | Reading | Started | ScoredBefore | Stepped | Validated
Listener = Callable[[Event], None]


def progress_to(listener: Listener) -> Callable[[int, float | None], None]:
    """For code that reports its rows and its fraction done, and knows no events."""
    return lambda rows, fraction: listener(Reading(rows, fraction))


def listener_for_rank(rank: int, listener: Listener) -> Listener:
    """Rank 0 reports for all the processes. Another adds only the warnings about itself."""

    def warn(event: Event) -> None:
        if isinstance(event, Notice) and event.rank == rank:
            listener(event)

    return warn if rank else listener
