"""Barriers for one background thread on each rank. It may not call MPI, so the main thread carries its messages."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from dlio_benchmark.activity import Activity, BackgroundActivity
from dlio_benchmark.mpi.tree import Tree

T = TypeVar("T")

_WAKE_SECONDS = 0.05


class Team(Protocol):
    """One thread on each rank, working in step: a Group's main threads, or a BackgroundBarrier's."""

    @property
    def activity(self) -> Activity: ...

    def run(self, step: Callable[[], T]) -> T: ...

    def from_first(self, ranks: Sequence[int], step: Callable[[], T]) -> T: ...

    def barrier(self) -> None: ...


class BackgroundBarrier:
    def __init__(self, tree: Tree, main: Activity) -> None:
        self.activity = BackgroundActivity(main)
        self.is_busy = False
        self._released_at = 0.0
        self._moved = 0, time.monotonic()
        self._tree = tree
        self._arrived = self._reported = False
        self._released = threading.Semaphore(0)

    @property
    def is_meeting(self) -> bool:
        """At a barrier, or just past one: they come in runs."""
        return self._arrived or time.monotonic() < self._released_at + _WAKE_SECONDS

    def run(self, step: Callable[[], T]) -> T:
        self.activity.advance()
        return step()

    def from_first(self, ranks: Sequence[int], step: Callable[[], T]) -> T:
        """Background threads pass no values, so each runs the step itself."""
        return self.run(step)

    def barrier(self) -> None:
        """On the background thread. Waiting is a sign of life, so that only the rank at fault is called stuck."""
        self.activity.advance()
        self._arrived = True
        while not self._released.acquire(timeout=_WAKE_SECONDS):
            self.activity.advance()

    def silent_seconds(self, afresh: bool) -> float:
        """On the main thread: for how long the busy thread has given no sign of life."""
        if afresh or not self.is_busy or self.activity.signs_of_life != self._moved[0]:
            self._moved = self.activity.signs_of_life, time.monotonic()
        return time.monotonic() - self._moved[1]

    def relay(self) -> None:
        """On the main thread. Arrivals go up the tree, and the release comes down."""
        tree = self._tree
        if self._arrived and not self._reported and all(tree.has(child, "side up") for child in tree.working_children):
            self._reported = True
            for child in tree.working_children:
                tree.take(child, "side up")
            if tree.parent is None:
                self._release()
            else:
                tree.send(tree.parent, "side up")
        if tree.parent is not None and tree.has(tree.parent, "side down"):
            tree.take(tree.parent, "side down")
            self._release()

    def _release(self) -> None:
        for child in self._tree.working_children:
            self._tree.send(child, "side down")
        self._arrived = self._reported = False
        self._released_at = time.monotonic()
        self._released.release()
