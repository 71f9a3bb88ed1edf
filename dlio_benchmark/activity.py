"""What this rank is doing. Working threads write it; the supervising main thread reads it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from types import CodeType, FrameType

from dlio_benchmark.errors import Cancelled

START_UP = "start-up"
CHECKS = "the checks before the run"


class Activity:
    """Feeds the progress display, the stall watchdog and error messages. No figure comes from here."""

    def __init__(self) -> None:
        self.phase = START_UP
        self.done = 0
        self.signs_of_life = 0
        self.retries = 0
        self.cancelled = False
        self.error: Exception | None = None  # of a background thread, for the main thread to raise
        self.on_cancel: set[Callable[[], None]] = set()  # clean-ups that cannot wait for a stuck thread
        self.fences: list[Callable[[], None]] = []  # each raises if a lease of the job's has ended
        self._latest_file: str | None = None
        self._file_by_thread: dict[int, tuple[str | None, CodeType]] = {}  # with the function that set it
        self._last_sign_by_thread: dict[int, int] = {}

    @property
    def file(self) -> str | None:
        """The file that any thread set last. A thread's own file counts until the function that set it returns."""
        return self._latest_file

    @file.setter
    def file(self, path: str | None) -> None:
        thread = get_ident()
        self._latest_file = path
        self._file_by_thread[thread] = path, sys._getframe(1).f_code
        self._last_sign_by_thread[thread] = self.signs_of_life

    def slowest_file(self) -> str | None:
        """Of the threads that are at work on a file, the file of the one that has been silent for longest.

        A thread that has run out of work is silent too, but it has left the function that set its file.
        """
        stacks = sys._current_frames()
        at_work = {
            thread: path
            for thread, (path, function) in self._file_by_thread.copy().items()
            if path and _is_running(function, stacks.get(thread))
        }
        if not at_work:
            return self._latest_file
        return at_work[min(at_work, key=lambda thread: self._last_sign_by_thread.get(thread, self.signs_of_life))]

    @contextmanager
    def idle(self) -> Iterator[None]:
        """For a thread that waits to be needed in the middle of a file, which is then not to blame for a stall."""
        thread = get_ident()
        own = self._file_by_thread.pop(thread, None)
        yield
        self._last_sign_by_thread[thread] = self.signs_of_life
        if own:
            self._file_by_thread[thread] = own

    def enter(self, phase: str) -> None:
        self.phase, self._latest_file = phase, None

    def before_change(self) -> None:
        """Call it before a name on the storage is made, replaced or removed."""
        for fence in self.fences:
            fence()

    def advance(self, amount: int = 0) -> None:
        """Note a sign of life, with the bytes or items it stands for. Ends the thread's work if cancelled."""
        self.done += amount
        self.signs_of_life += 1
        self._last_sign_by_thread[get_ident()] = self.signs_of_life
        if self.cancelled:
            raise Cancelled


def _is_running(function: CodeType, frame: FrameType | None) -> bool:
    while frame and frame.f_code is not function:
        frame = frame.f_back
    return frame is not None


class BackgroundActivity(Activity):
    """Of threads in the background. Their progress counts as the rank's own only while it waits for them."""

    def __init__(self, main: Activity) -> None:
        super().__init__()
        self.on_cancel, self.fences = main.on_cancel, main.fences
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
