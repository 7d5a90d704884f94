"""Counts of the rows that were kept, skipped or changed, and the warnings about them."""

from dataclasses import dataclass, field
from typing import Any

from snugfit.errors import InputError

_LOCATIONS_SHOWN = 5


@dataclass
class Account:
    kept: int = 0
    blank: int = 0
    skips: dict[str, int] = field(default_factory=dict)
    """How many rows were skipped, by reason."""
    places: dict[str, list[str]] = field(default_factory=dict)
    """The first few locations, such as "line 7", for each reason."""
    sources: list[dict[str, Any]] = field(default_factory=list)
    """How each file was read."""
    left_out: int = 0
    """How many skipped rows were valid but not trainable, such as those an annotator rejected."""
    notes: dict[str, int] = field(default_factory=dict)
    """How many rows were kept but changed, by note. A note follows "A row whose" in a warning."""
    remarks: list[str] = field(default_factory=list)
    """Warnings about the data as a whole, as full sentences."""

    @property
    def skipped(self) -> int:
        return sum(self.skips.values())

    def skip(self, reason: str, location: str) -> None:
        self._count(self.skips, reason, location)

    def leave_out(self, reason: str, location: str) -> None:
        self.left_out += 1
        self.skip(reason, location)

    def note(self, what: str, location: str) -> None:
        self._count(self.notes, what, location)

    def _count(self, counts: dict[str, int], reason: str, location: str) -> None:
        counts[reason] = counts.get(reason, 0) + 1
        if counts[reason] <= _LOCATIONS_SHOWN:
            self.places.setdefault(reason, []).append(location)

    def _where(self, reason: str, count: int) -> str:
        return ", ".join(self.places[reason] + ["…"] * (count > _LOCATIONS_SHOWN))

    def warnings(self) -> list[str]:
        # A wrong guess between legacy encodings still decodes without an error, so warn.
        guesses = {s.get("encoding", "utf") for s in self.sources if not s.get("encoding_given")}
        notes = [
            f"{'A row' if rows == 1 else f'{rows:,} rows'} whose {what}: {self._where(what, rows)}"
            for what, rows in self.notes.items()
        ]
        notes += [
            f"The encoding was guessed as {guess}. If the text looks garbled, set --encoding."
            for guess in sorted(guesses)
            if not guess.startswith(("utf", "windows-1252"))
        ]
        return self._skip_lines() + notes + self.remarks

    def _skip_lines(self) -> list[str]:
        notes = []
        for reason, count in self.skips.items():
            many = "rows that" if reason.startswith("the ") else "rows, each of which"
            rows = "a row that" if count == 1 else f"{count:,} {many}"
            notes.append(f"Skipped {rows} {reason}: {self._where(reason, count)}")
        return notes

    def check(self, name: str, max_skipped: float | None) -> None:
        """Raise if no row is usable, or if so many were skipped that the file is likely misread."""
        rows = self.kept + self.skipped
        if not rows:
            raise InputError(f"{name} is empty: it has no rows.")
        if max_skipped is None:
            max_skipped = min(0.5, max(0.1, 10 / rows))
        if not self.kept and self.skipped == self.left_out:
            raise InputError("\n".join([f"{name} has no row to learn from.", *self._skip_lines()]))
        if not self.kept or self.skipped - self.left_out > max_skipped * rows:
            problem = f"{name}: {self.skipped:,} of {rows:,} rows cannot be used."
            has_qrels = any(source["format"] == "qrels" for source in self.sources)
            options = "--corpus and --queries" if has_qrels else "--text, --label and --format"
            remedy = f"Check {options}, or allow the skips with --max-skipped 1."
            raise InputError("\n".join([problem, *self._skip_lines(), remedy]))
