"""What became of every line that was read."""

from dataclasses import dataclass, field
from typing import Any

from snugfit.errors import InputError

_PLACES_SHOWN = 5


@dataclass
class Account:
    kept: int = 0
    blank: int = 0
    skips: dict[str, int] = field(default_factory=dict)
    """How many rows were skipped, by reason."""
    places: dict[str, list[str]] = field(default_factory=dict)
    """Where the first of them are."""
    sources: list[dict[str, Any]] = field(default_factory=list)
    """How each file was read."""

    @property
    def skipped(self) -> int:
        return sum(self.skips.values())

    def skip(self, reason: str, place: str) -> None:
        self.skips[reason] = self.skips.get(reason, 0) + 1
        if self.skips[reason] <= _PLACES_SHOWN:
            self.places.setdefault(reason, []).append(place)

    def warnings(self) -> list[str]:
        # Legacy encodings look alike, and any of them decodes without an error.
        guesses = {s.get("encoding", "utf") for s in self.sources if not s.get("encoding_given")}
        return self.skip_notes() + [
            f"The encoding was guessed as {guess}. If letters look wrong, name the --encoding."
            for guess in sorted(guesses)
            if not guess.startswith(("utf", "windows-1252"))
        ]

    def skip_notes(self) -> list[str]:
        notes = []
        for reason, count in self.skips.items():
            rows = "a row that" if count == 1 else f"{count:,} rows, each of which"
            places = self.places[reason] + ["…"] * (count > _PLACES_SHOWN)
            notes.append(f"Skipped {rows} {reason}: {', '.join(places)}")
        return notes

    def check(self, name: str, most_skipped: float | None) -> None:
        """Many skips mean that the file is being misread."""
        rows = self.kept + self.skipped
        if not rows:
            raise InputError(f"{name} is empty: it has no rows.")
        if most_skipped is None:
            most_skipped = min(0.5, max(0.1, 10 / rows))
        if not self.kept or self.skipped > most_skipped * rows:
            lines = [
                f"{name}: {self.skipped:,} of {rows:,} rows cannot be used.",
                *self.skip_notes(),
            ]
            lines.append(
                "Check --text, --label and --format. If the skips are right, allow them with "
                "--max-skipped 1."
            )
            raise InputError("\n".join(lines))
