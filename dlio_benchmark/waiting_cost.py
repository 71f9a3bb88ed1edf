"""What waiting for storage costs: the data-stall model, and Young's checkpoint interval.

Every formula behind `dlio stall`, `dlio plan` and a training run's predicted utilisation is here.
"""

import math
from dataclasses import dataclass

from dlio_benchmark.errors import InputError

_BISECTIONS = 100


@dataclass(frozen=True)
class StallModel:
    """One step's compute and I/O times. Queues and partial overlap are not modelled."""

    compute_seconds: float
    io_seconds: float

    def __post_init__(self) -> None:
        if min(self.compute_seconds, self.io_seconds) < 0 or not self.compute_seconds + self.io_seconds:
            raise InputError("compute and I/O times cannot be negative, or both zero. Give at least one above zero.")

    def step_seconds(self, overlapped: bool) -> float:
        return max(self.compute_seconds, self.io_seconds) if overlapped else self.compute_seconds + self.io_seconds

    def stall_fraction(self, overlapped: bool) -> float:
        return 1 - self.compute_seconds / self.step_seconds(overlapped)

    @property
    def plateau(self) -> float | None:
        """The most that faster compute can gain. None with no I/O, where there is no limit."""
        return self.step_seconds(True) / self.io_seconds if self.io_seconds else None

    def relative_throughput(self, speedup: float) -> float:
        """The gain, with overlap, when compute alone is that many times faster."""
        return self.step_seconds(True) / max(self.compute_seconds / speedup, self.io_seconds)


@dataclass(frozen=True)
class IntervalModel:
    """First order: it stops holding as a write nears the time between failures. Daly's form adds the restart."""

    write_seconds: float
    mtbf_seconds: float
    restart_seconds: float = 0.0
    durable_seconds: float = 0.0  # no interval can be shorter, or a drain would fall behind

    def __post_init__(self) -> None:
        if min(self.write_seconds, self.mtbf_seconds) <= 0:
            raise InputError("the write time and the time between failures must be above zero. Correct them.")

    @property
    def best_interval_seconds(self) -> float:
        return max(self.durable_seconds, math.sqrt(2 * self.write_seconds * (self.mtbf_seconds + self.restart_seconds)))

    @property
    def holds(self) -> bool:
        return self.write_seconds < 2 * self.mtbf_seconds

    def lost_fraction(self, interval_seconds: float) -> float:
        """Time spent writing, plus the restart and the work done again after failures."""
        return self.write_seconds / interval_seconds + (interval_seconds / 2 + self.restart_seconds) / self.mtbf_seconds

    @property
    def least_lost_fraction(self) -> float:
        """At the best interval. It is 1 if training would never get ahead of its failures."""
        return min(1.0, self.lost_fraction(self.best_interval_seconds))

    def lost_hours_per_day(self, accelerators: int) -> float:
        return 24 * accelerators * self.least_lost_fraction


def longest_write_seconds(mtbf_seconds: float, restart_ratio: float, lose_fraction: float) -> float:
    """With which that fraction is lost at the best interval, if a restart takes `restart_ratio` times as long."""
    short, long = 0.0, mtbf_seconds
    for _ in range(_BISECTIONS):
        model = IntervalModel(middle := (short + long) / 2, mtbf_seconds, restart_ratio * middle)
        short, long = (middle, long) if model.least_lost_fraction <= lose_fraction else (short, middle)
    return long
