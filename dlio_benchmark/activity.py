"""What this rank is doing. Working threads write it; the supervising main thread reads it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dlio_benchmark.errors import Cancelled

START_UP = "start-up"


class Activity:
    """Feeds the progress display, the stall watchdog and error messages. No figure comes from here."""

    def __init__(self) -> None:
        self.phase = START_UP
        self.file: str | None = None
        self.done = 0
        self.beats = 0
        self.retries = 0
        self.cancelled = False
        self.error: Exception | None = None  # of a background thread, for the main thread to raise
        self.on_cancel: set[Callable[[], None]] = set()  # clean-ups that cannot wait for a stuck thread

    def enter(self, phase: str) -> None:
        self.phase, self.file = phase, None

    def advance(self, amount: int = 0) -> None:
        """Note a sign of life, with the bytes or items it stands for. Ends the thread's work if cancelled."""
        self.done += amount
        self.beats += 1
        if self.cancelled:
            raise Cancelled


class SideActivity(Activity):
    """Of threads in the background. Their progress counts as the rank's own only while it waits for them."""

    def __init__(self, main: Activity) -> None:
        super().__init__()
        self.on_cancel = main.on_cancel
        self._main, self.is_awaited = main, False

    @contextmanager
    def awaited(self) -> Iterator[None]:
        self.is_awaited = True
        yield
        self.is_awaited = False

    def advance(self, amount: int = 0) -> None:
        self.cancelled = self._main.cancelled
        super().advance(amount)
        if self.is_awaited:
            self._main.advance(amount)

    def fail(self, error: Exception) -> None:
        self._main.error = error
