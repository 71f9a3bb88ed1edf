"""How often a workload repeats its timed work: a set number of times, or for run.duration."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.spanlog import SOAK_SPANS
from dlio_benchmark.mpi.group import Group


@dataclass(frozen=True)
class Iterations:
    group: Group
    count: int
    soak_seconds: float | None  # it takes the place of the count
    limit_seconds: float = 0  # after which no lap starts, whatever the count

    def __iter__(self) -> Iterator[int]:
        """Numbers from 0. Against the clock each step is a collective, and the lap in hand is always finished."""
        if not (seconds := self.soak_seconds or self.limit_seconds):
            yield from range(self.count)
            return
        end = clock() + seconds
        for number in itertools.count() if self.soak_seconds else range(self.count):
            yield number
            if self.group.broadcast(clock() >= end):
                return

    def label(self, number: int) -> str:
        return f"{number + 1}" if self.soak_seconds else f"{number + 1} of {self.count}"

    @property
    def most_listed(self) -> int | None:
        return SOAK_SPANS if self.soak_seconds else None
