"""A run's progress in one line: step, loss, throughput, time left and memory."""

from collections import deque

from snugfit.records.events import Started, Stepped
from snugfit.system.units import show_duration, show_size


class ProgressLine:
    def __init__(self, start: Started) -> None:
        self.start = start
        self._recent: deque[Stepped] = deque(maxlen=50)

    def after(self, event: Stepped) -> str:
        self._recent.append(event)
        first, *later = self._recent
        steps, each = self.start.steps, self.start.forecast.by_device
        # Of several processes, an event has only the first one's memory.
        forecast = each[0] if each else self.start.forecast
        parts = [
            f"{event.step:,}/{steps:,}",
            f"loss {sum(step.loss for step in self._recent) / len(self._recent):.3f}",
        ]
        if later and (seconds := event.seconds - first.seconds):
            parts.append(f"{sum(step.tokens for step in later) / seconds:,.0f} tokens/s")
            parts.append(f"{show_duration(seconds / len(later) * (steps - event.step))} left")
        if event.vram_bytes and forecast.vram_bytes:
            parts.append(f"{show_size(event.vram_bytes)}/{show_size(forecast.vram_bytes)} VRAM")
        else:
            parts.append(f"{show_size(event.ram_bytes)}/{show_size(forecast.ram_bytes)}")
        return "  ".join(parts) + (" in process 0" if each else "")
