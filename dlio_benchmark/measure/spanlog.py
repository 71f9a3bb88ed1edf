"""The spans of one phase, in bounded memory however long the run goes on."""

import math
import random
from typing import Generic, TypeVar

from dlio_benchmark.measure.statscounter import Tally

T = TypeVar("T")

SOAK_SPANS = 100  # that a soak lists one by one


class Reservoir(Generic[T]):
    """Every item, or with a limit the first and a fair sample of the others. They stay in order."""

    def __init__(self, limit: int | None) -> None:
        self.items: list[T] = []
        self.count = 0
        self._limit, self._chance = limit, random.Random(0)

    def add(self, item: T) -> T | None:
        """Returns the item that had to go, which may be this one."""
        self.count += 1
        self.items.append(item)
        if self._limit is None or len(self.items) <= self._limit:
            return None
        return self.items.pop(min(self._chance.randrange(1, self.count), self._limit))


class Moments:
    """The mean and the deviation of numbers that are not kept, by Welford's method."""

    def __init__(self) -> None:
        self.count, self.mean, self._squares = 0, 0.0, 0.0

    def add(self, value: float) -> None:
        self.count += 1
        step = value - self.mean
        self.mean += step / self.count
        self._squares += step * (value - self.mean)

    @property
    def deviation(self) -> float:
        return math.sqrt(self._squares / self.count)


class SpanLog(Generic[T]):
    """Each span's tally, with its record. The tallies of those that are not kept are added up into one."""

    def __init__(self, limit: int | None) -> None:
        self._kept: Reservoir[tuple[Tally, T]] = Reservoir(limit)
        self._rest: Tally | None = None
        self.seconds, self.bytes_per_second, self.calls_per_second = Moments(), Moments(), Moments()

    def add(self, tally: Tally, record: T) -> None:
        self.seconds.add(tally.seconds)
        self.bytes_per_second.add(tally.size_bytes / tally.seconds)
        self.calls_per_second.add(tally.calls / tally.seconds)
        if dropped := self._kept.add((tally, record)):
            self._rest = self._rest.followed_by(dropped[0]) if self._rest else dropped[0]

    @property
    def count(self) -> int:
        return self._kept.count

    @property
    def is_sampled(self) -> bool:
        return self._rest is not None

    @property
    def records(self) -> list[T]:
        return [record for _, record in self._kept.items]

    @property
    def listed(self) -> list[Tally]:
        """One for each record."""
        return [tally for tally, _ in self._kept.items]

    @property
    def tallies(self) -> list[Tally]:
        """Between them they cover every span."""
        return [*self.listed, self._rest] if self._rest else self.listed
