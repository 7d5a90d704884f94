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
    left_out: int = 0
    """How many of the skipped rows were read rightly, and cannot or must not be learnt."""
    notes: dict[str, int] = field(default_factory=dict)
    """How many rows were kept with something changed or dropped. Each completes "a row whose"."""

    @property
    def skipped(self) -> int:
        return sum(self.skips.values())

    def skip(self, reason: str, place: str) -> None:
        self._count(self.skips, reason, place)

    def leave_out(self, reason: str, place: str) -> None:
        self.left_out += 1
        self.skip(reason, place)

    def note(self, what: str, place: str) -> None:
        self._count(self.notes, what, place)

    def _count(self, counts: dict[str, int], reason: str, place: str) -> None:
        counts[reason] = counts.get(reason, 0) + 1
        if counts[reason] <= _PLACES_SHOWN:
            self.places.setdefault(reason, []).append(place)

    def _where(self, reason: str, count: int) -> str:
        return ", ".join(self.places[reason] + ["…"] * (count > _PLACES_SHOWN))

    def warnings(self) -> list[str]:
        # Legacy encodings look alike, and any of them decodes without an error.
        guesses = {s.get("encoding", "utf") for s in self.sources if not s.get("encoding_given")}
        notes = [
            f"{'A row' if rows == 1 else f'{rows:,} rows'} whose {what}: {self._where(what, rows)}"
            for what, rows in self.notes.items()
        ]
        return (
            self.skip_notes()
            + notes
            + [
                f"The encoding was guessed as {guess}. If letters look wrong, name the --encoding."
                for guess in sorted(guesses)
                if not guess.startswith(("utf", "windows-1252"))
            ]
        )

    def skip_notes(self) -> list[str]:
        notes = []
        for reason, count in self.skips.items():
            many = "rows that" if reason.startswith("the ") else "rows, each of which"
            rows = "a row that" if count == 1 else f"{count:,} {many}"
            notes.append(f"Skipped {rows} {reason}: {self._where(reason, count)}")
        return notes

    def check(self, name: str, most_skipped: float | None) -> None:
        """Many skips mean that the file is being misread."""
        rows = self.kept + self.skipped
        if not rows:
            raise InputError(f"{name} is empty: it has no rows.")
        if most_skipped is None:
            most_skipped = min(0.5, max(0.1, 10 / rows))
        if not self.kept and self.skipped == self.left_out:
            raise InputError("\n".join([f"{name} has no row to learn from.", *self.skip_notes()]))
        if not self.kept or self.skipped - self.left_out > most_skipped * rows:
            lines = [
                f"{name}: {self.skipped:,} of {rows:,} rows cannot be used.",
                *self.skip_notes(),
            ]
            lines.append(
                "Check --text, --label and --format. If the skips are right, allow them with "
                "--max-skipped 1."
            )
            raise InputError("\n".join(lines))
