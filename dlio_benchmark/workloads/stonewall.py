"""Stonewalling, as IOR and mdtest mean it: a probe starts nothing after its deadline.

With wear-out, every rank then goes on until it has done as much as the fastest.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.mpi.group import Group

_QUICK_SECONDS = 0.005
_SLOW_SECONDS = 0.02


class WorkRange(NamedTuple):
    """Which of a rank's numbered transfers or items to make. By default, all."""

    first: int = 0
    end: int | None = None
    stop_at: float = math.inf  # a time on the clock, after which none starts but number 0


# It works in order, so that what is done is always the first so many, and returns that count.
Task = Callable[[WorkRange, Stopwatch], int]


class Stonewall:
    """One rank's tasks in one timed span. Without a deadline, `until_deadline` does all of them."""

    def __init__(self, group: Group, tasks: Sequence[Task], deadline_seconds: float) -> None:
        self.agreed_count = 0  # the most that any rank's task had done at the deadline
        self._group, self._tasks, self._deadline_seconds = group, tasks, deadline_seconds or math.inf
        self._counts: list[int] = []

    def until_deadline(self, watch: Stopwatch) -> None:
        work = WorkRange(stop_at=watch.started + self._deadline_seconds)
        self._counts = [task(work, watch) for task in self._tasks]

    def agree(self) -> None:
        """A collective."""
        self.agreed_count = self._group.combine(max(self._counts, default=0), max)

    def wear_out(self, watch: Stopwatch) -> None:
        for task, count in zip(self._tasks, self._counts, strict=True):
            task(WorkRange(count, self.agreed_count), watch)


class BatchSize:
    """How many calls to make between two looks at the deadline.

    Large on fast storage, to share the overhead; small on slow, so that deadlines and the watchdog stay sharp.
    """

    def __init__(self, most: int) -> None:
        self.count, self._most = 1, most

    def took(self, seconds: float) -> None:
        if seconds < _QUICK_SECONDS:
            self.count = min(2 * self.count, self._most)
        elif seconds > _SLOW_SECONDS:
            self.count = max(1, int(self.count * _QUICK_SECONDS / seconds))
