"""The one clock for durations."""

import time
from collections.abc import Iterable

clock = time.perf_counter  # CLOCK_MONOTONIC, which all ranks of a host share
sleep = time.sleep  # for emulated work, whose length is measured with `clock`


def ends_of(calls: Iterable[object]) -> list[float]:
    """Run lazy calls, such as a `map`, and note the time at which each ended."""
    return [clock() for _ in calls]
