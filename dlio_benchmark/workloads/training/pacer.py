"""Emulated compute: a sleep that is true on average, even for steps of a few hundred microseconds."""

import contextlib
import ctypes

from dlio_benchmark.measure.clock import clock, sleep
from dlio_benchmark.mpi.group import Group

_PR_SET_TIMERSLACK = 29
_UNWATCHED_SECONDS = 0.05
_MOST_OWED_SECONDS = 0.005  # a longer delay is a hold-up of the host, which later steps must not make up


class Pacer:
    """It does not spin, which would take a CPU from the readers. What one sleep overshoots, the next makes up."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._owed_seconds = 0.0
        with contextlib.suppress(AttributeError):  # by default Linux lets a sleep run 50 microseconds over
            ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1), 0, 0, 0)

    def compute(self, seconds: float) -> float:
        """Returns the time that it really took."""
        if not seconds:
            return 0.0
        started = clock()
        end = started + seconds - self._owed_seconds
        if end - started > _UNWATCHED_SECONDS:
            self._group.sleep(end - started - _UNWATCHED_SECONDS)
        if (remaining := end - clock()) > 0:
            sleep(remaining)
        took = clock() - started
        self._owed_seconds = min(self._owed_seconds + took - seconds, _MOST_OWED_SECONDS)
        return took

    def forgive(self) -> None:
        """Before the steps that count, so that they never come to less than their nominal time."""
        self._owed_seconds = 0.0
