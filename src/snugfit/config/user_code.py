"""The functions that a Python caller gives to a run. They cannot be stored with it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from snugfit.errors import InputError, listing

Metrics = Mapping[str, Callable[[Any, Any], float]]


@dataclass(frozen=True)
class UserCode:
    loss_fn: Callable[[Any, Any], Any] | None = None
    metrics: Metrics = field(default_factory=dict)
    callbacks: Sequence[Callable[[Any], object]] | None = None
    """None if they were not given, which is not the same as an empty list."""

    @classmethod
    def of(cls, loss_fn: Any = None, metrics: Any = None, callbacks: Any = None) -> Self:
        if loss_fn is not None and not callable(loss_fn):
            raise InputError("loss_fn must be a function of (outputs, targets).")
        metrics = {} if metrics is None else metrics
        if not isinstance(metrics, Mapping) or not all(
            isinstance(name, str) and callable(metric) for name, metric in metrics.items()
        ):
            raise InputError("metrics must map names to functions of (predictions, targets).")
        callbacks = [callbacks] if callable(callbacks) else callbacks
        if callbacks is not None and not (
            isinstance(callbacks, list | tuple) and all(map(callable, callbacks))
        ):
            raise InputError(
                "callbacks must be functions of one event. For a TrainerCallback, use "
                "snugfit.Trainer."
            )
        return cls(loss_fn, dict(metrics), callbacks)

    def described(self) -> dict[str, Any]:
        """For run.json."""
        name = getattr(self.loss_fn, "__name__", type(self.loss_fn).__name__)
        loss_fn = name if self.loss_fn else None
        return {
            "loss_fn": loss_fn,
            "metrics": list(self.metrics),
            "callbacks": len(self.callbacks or ()),
        }

    def missing_from(self, stored: Mapping[str, Any]) -> list[str]:
        """What a run that was `described` so needs in order to resume."""
        missing = (
            [f"loss_fn= ({stored['loss_fn']})"]
            if stored.get("loss_fn") and not self.loss_fn
            else []
        )
        if lacking := [name for name in stored.get("metrics", ()) if name not in self.metrics]:
            missing.append(f"metrics= ({listing(lacking)})")
        if stored.get("callbacks") and self.callbacks is None:
            missing.append("callbacks= (or callbacks=[] to go on without them)")
        return missing


NO_CODE = UserCode()
