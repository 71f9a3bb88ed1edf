"""Live progress on stderr: a bar on a terminal, and sparse plain lines in a log."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from dlio_benchmark.terminal import tell
from dlio_benchmark.units import format_seconds, format_size

_BAR_WIDTH = 20
_LOG_INTERVAL_SECONDS = 10.0


@dataclass
class _Task:
    label: str
    total: int
    show: Callable[[float], str]
    base: int
    started: float
    shown_at: float
    seconds: float | None = None  # if it ends by the clock

    def status(self, done_in_job: int, seconds: float) -> tuple[float, str]:
        """The share that is done, and words for the rest."""
        if self.seconds:
            return min(1, seconds / self.seconds), f"{format_seconds(max(0, round(self.seconds - seconds)))} left"
        done = min(max(done_in_job - self.base, 0), self.total)
        left = f"{format_seconds(round((self.total - done) * seconds / done))} left" if done else "starting"
        return done / self.total, f"{self.show(done / seconds)}/s  {left}"


class Progress:
    """It shows what the ranks last reported, a moment behind. No figure comes from here."""

    def __init__(self, terminal: bool) -> None:
        self._terminal = terminal
        self._task: _Task | None = None
        self._bar_is_drawn = False

    def start(self, label: str, total: int, done_before: int, show: Callable[[float], str] = format_size) -> None:
        now = time.monotonic()
        self._task = _Task(label, max(total, 1), show, done_before, now, now)

    def start_timed(self, label: str, seconds: float) -> None:
        now = time.monotonic()
        self._task = _Task(label, 1, format_size, 0, now, now, seconds)

    def update(self, done_in_job: int) -> None:
        task, now = self._task, time.monotonic()
        if not task or now - task.shown_at < (0.2 if self._terminal else _LOG_INTERVAL_SECONDS):
            return
        task.shown_at = now
        share, status = task.status(done_in_job, now - task.started)
        status = f"{share:4.0%}  {status}"
        if self._terminal:
            bar = ("#" * int(_BAR_WIDTH * share)).ljust(_BAR_WIDTH, ".")
            self._write(f"{task.label} [{bar}] {status}")
            self._bar_is_drawn = True
        else:
            self._write(f"{task.label}: {status}\n")

    def stop(self) -> None:
        self._task = None
        self._write("")

    def say(self, text: str) -> None:
        self._write(f"{text}\n")

    def _write(self, text: str) -> None:
        tell(f"\r\x1b[K{text}" if self._bar_is_drawn else text, end="")
        self._bar_is_drawn = False
