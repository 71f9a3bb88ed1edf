"""A soak: a loop that repeats any workload's timed work for run.duration, and the history of its rates."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.spanlog import SOAK_SPANS, Moments
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.phases import Soak, Window, sustained_windows
from dlio_benchmark.trust.symptoms import find_step
from dlio_benchmark.units import GIB, counted, format_seconds, format_size, format_table

_MOST_WINDOWS = 128
_BURST_SHARE = 0.1


@dataclass(frozen=True)
class Iterations:
    """What a workload loops over. It need not know whether a count or the clock ends the loop."""

    group: Group
    count: int
    soak_seconds: float | None  # it takes the place of the count
    limit_seconds: float = 0  # after which none starts, whatever the count

    def __iter__(self) -> Iterator[int]:
        """Numbers from 0. Against the clock each step is a collective, and the one in hand is always finished."""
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

    def describe(self, noun: str) -> str:
        return f"{noun}s for {format_seconds(self.soak_seconds)}" if self.soak_seconds else counted(self.count, noun)

    @property
    def is_open_ended(self) -> bool:
        return bool(self.soak_seconds)

    @property
    def most_listed(self) -> int | None:
        return SOAK_SPANS if self.soak_seconds else None


class RateHistory:
    """One figure while a run lasts, in bounded memory. It gives a soak's figures and the live ones."""

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.rates, self.amount, self.timed_seconds = Moments(), 0.0, 0.0
        self.last_rate = self.last_seconds = 0.0
        self._slowest_rate, self._slowest_seconds = math.inf, 0.0
        self._windows: list[Window] = []
        self._window_spans = 1
        self._started: float | None = None

    def add(self, rate: float, seconds: float, now: float) -> None:
        self._started = now - seconds if self._started is None else self._started
        self.rates.add(rate)
        self.amount, self.timed_seconds = self.amount + rate * seconds, self.timed_seconds + seconds
        self.last_rate, self.last_seconds = rate, seconds
        self._slowest_rate, self._slowest_seconds = min(self._slowest_rate, rate), max(self._slowest_seconds, seconds)
        window = Window(end_seconds=now - self._started, count=1, seconds=seconds, rate=rate)
        if self._windows and self._windows[-1].count < self._window_spans:
            window = _joined([self._windows.pop(), window])
        self._windows.append(window)
        if len(self._windows) > _MOST_WINDOWS:
            self._windows = [_joined(self._windows[at : at + 2]) for at in range(0, len(self._windows), 2)]
            self._window_spans *= 2

    def as_soak(self) -> Soak:
        windows, duration = self._windows, self._windows[-1].end_seconds
        opening = [window for window in windows if window.end_seconds <= _BURST_SHARE * duration] or windows[:1]
        collapse_at_seconds = None
        if (step := find_step([window.rate for window in windows])) and step.after < step.before:
            collapse_at_seconds = windows[step.position - 1].end_seconds
            opening = opening[: step.position]
        return Soak(
            unit=self.unit,
            count=self.rates.count,
            duration_seconds=duration,
            burst=_joined(opening).rate,
            sustained=_joined(sustained_windows(windows, collapse_at_seconds)).rate,
            slowest=self._slowest_rate,
            slowest_seconds=self._slowest_seconds,
            variation_percent=100 * self.rates.deviation / self.rates.mean,
            collapse_at_seconds=collapse_at_seconds,
            windows=list(windows),
        )


def collapses(soaks: Mapping[str, Soak]) -> list[Notice]:
    notices = []
    for name, soak in soaks.items():
        if (at := soak.collapse_at_seconds) is not None:
            amount = sum(window.rate * window.seconds for window in soak.windows if window.end_seconds <= at)
            moved = f" and {format_size(amount * GIB)}" if soak.unit == "GiB/s" else ""
            fall = f"fell from {soak.burst:,.4g} to {soak.sustained:,.4g} {soak.unit}"
            notices.append(Notice("collapse", f"{name} {fall} after {format_seconds(at)}{moved}."))
    return notices


def soak_table(soaks: Mapping[str, Soak]) -> str:
    rows = [["soak", "", "count", "time", "opening burst", "sustained", "slowest", "variation"]]
    for name, soak in soaks.items():
        rates = [
            f"{rate:,.6g}" if rate >= 1e4 else f"{rate:.4g}" for rate in (soak.burst, soak.sustained, soak.slowest)
        ]
        length = [f"{soak.count:,}", format_seconds(soak.duration_seconds)]
        rows.append([name, soak.unit, *length, *rates, f"{soak.variation_percent:.1f}%"])
    return format_table(rows)


def _joined(windows: Sequence[Window]) -> Window:
    seconds = sum(window.seconds for window in windows)
    rate = sum(window.rate * window.seconds for window in windows) / seconds
    return Window(
        end_seconds=windows[-1].end_seconds, count=sum(each.count for each in windows), seconds=seconds, rate=rate
    )
