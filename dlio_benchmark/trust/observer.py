"""One rank on each host reads the counters as a span begins, now and then within it, and as it ends."""

import hashlib
from collections.abc import Set

from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.counter_sample import CounterSample, LinkLoad
from dlio_benchmark.measure.histogram import Timeline
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.trust.counters.base import Counters, Reading
from dlio_benchmark.trust.counters.cpu import cpu_times
from dlio_benchmark.trust.counters.route import Route

_LEAST_INTERVAL_SECONDS = 0.04
_COST_SHARE = 0.003  # of the time, that reading the counters within a span may take
_MOST_SAMPLES = 256
_LEAST_DEVICE_SHARE = 0.02  # of the bytes, for a device to be named
_RATE_MARGIN = 1.1


class Observer:
    """It does nothing without a route. It reads only /proc and /sys, so any thread may call it."""

    def __init__(self, route: Route | None, cpus: Set[int], writes: bool) -> None:
        self._route, self._cpus, self._writes = route, cpus, writes
        self._scope = hashlib.blake2b(repr(route.identity).encode(), digest_size=8).digest() if route else b""

    def start(self) -> None:
        """Just before any rank on this host begins."""
        if route := self._route:
            self._cpu_before = cpu_times(self._cpus)
            self._links_before = route.links.counters.read() if route.links else {}
            self._before = _read_all(route.counters)
            self._started = clock()
            self._samples, self._interval = [(self._started, 0)], _LEAST_INTERVAL_SECONDS

    def sample(self) -> None:
        """Call this often. It reads the counters only as often as is cheap."""
        if not self._route or (began := clock()) < self._samples[-1][0] + self._interval:
            return
        self._samples.append((began, sum(self._moved(self._before, _read_all(self._route.counters)).values())))
        self._interval = max(self._interval, (clock() - began) / _COST_SHARE)
        if len(self._samples) > _MOST_SAMPLES:
            self._samples, self._interval = self._samples[::2], 2 * self._interval

    def stop(self, watch: Stopwatch) -> None:
        """Just after every rank on this host has ended. What was seen goes into the watch."""
        if not (route := self._route):
            return
        after, ended = _read_all(route.counters), clock()
        moved = self._moved(self._before, after)
        total_bytes, cpu_after = sum(moved.values()), cpu_times(self._cpus)
        requests = None
        if route.counters and all(counters.counts_requests for counters in route.counters):
            requests = sum(after[name].read_requests - self._before[name].read_requests for name in moved)
        went_back = any(size_bytes < 0 for size_bytes in moved.values()) or len(moved) < len(self._before)
        watch.counter_sample = CounterSample(
            scope=self._scope,
            size_bytes=max(0, total_bytes),
            read_requests=requests,
            devices=tuple(name for name in moved if moved[name] > _LEAST_DEVICE_SHARE * total_bytes),
            is_memory=route.is_memory,
            unavailable_reason=route.unavailable_reason or ("a counter was reset, or went away" if went_back else ""),
            lag_seconds=route.lag_seconds,
            link=self._link_load(route, ended - self._started),
            program_cpu_seconds=cpu_after.program_seconds - self._cpu_before.program_seconds,
            busy_cpu_seconds=cpu_after.busy_seconds - self._cpu_before.busy_seconds,
            all_cpu_seconds=cpu_after.all_seconds - self._cpu_before.all_seconds,
        )
        if route.counters and not went_back:
            samples = [(max(0.0, at - watch.started), size_bytes) for at, size_bytes in self._samples]
            watch.seen_timeline = Timeline.of_totals([*samples, (ended - watch.started, total_bytes)])

    def _moved(self, before: dict[str, Reading], after: dict[str, Reading]) -> dict[str, int]:
        return {
            name: after[name].moved_bytes(self._writes) - before[name].moved_bytes(self._writes)
            for name in before
            if name in after
        }

    def _link_load(self, route: Route, seconds: float) -> LinkLoad | None:
        if not route.links or not (moved := self._moved(self._links_before, route.links.counters.read())):
            return None
        busiest = max(moved, key=moved.__getitem__)
        # A shaper holds back only what is sent, and a virtual card's speed is only nominal. So a rate that was
        # clearly passed is no limit.
        rates = [
            rate for rate in route.links.line_rates.get(busiest, ()) if rate * _RATE_MARGIN > moved[busiest] / seconds
        ]
        return LinkLoad(busiest, moved[busiest], sum(moved.values()), min(rates, default=None))


def _read_all(counters: list[Counters]) -> dict[str, Reading]:
    return {name: reading for each in counters for name, reading in each.read().items()}
