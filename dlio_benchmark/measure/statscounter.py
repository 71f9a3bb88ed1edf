"""Counting: a Meter for each thread, a Stopwatch for each rank, and a Tally that adds up over ranks.

The module has the name under which DLIO's users know it.
"""

import copy
import resource
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dlio_benchmark.machine import peak_rss_bytes
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.histogram import ByteSlices, Floats, Histogram

_STRAGGLERS = 5
_PENDING_CALLS = 2048


class LinkLoad(NamedTuple):
    """In the direction in which the span's data went."""

    busiest: str
    busiest_bytes: int
    all_bytes: int  # on all links
    line_bytes_per_second: float | None  # of the busiest


class CounterSample(NamedTuple):
    """What one host's own counters showed in one span."""

    scope: frozenset[bytes] = frozenset()  # equal on containers that read the very same counters
    size_bytes: int = 0
    other_bytes: float = 0  # the part that other work accounts for, at the rate seen before and after the span
    read_requests: int | None = None  # None if the counters do not show them
    devices: tuple[str, ...] = ()
    is_memory: bool = False  # the storage is the host's own memory
    is_disk: bool = False  # they are block devices', which are never asked for a file's holes
    counts: bool = True  # whether they are known, or were shown, to count this storage's bytes
    unavailable_reason: str = ""  # why a shortfall would prove nothing
    copies: float = 1  # the bytes that cross for each one, as when the client sends the replicas
    lag_seconds: float = 0  # for which a counter may be behind
    link: LinkLoad | None = None
    other_link_bytes: float = 0
    # Of the CPUs that the job may use:
    program_cpu_seconds: float = 0
    busy_cpu_seconds: float = 0
    all_cpu_seconds: float = 0

    def beside(self, other: "CounterSample") -> "CounterSample":
        """Of two pods on one node. They read the same counters, or else each counts its own link."""
        if self.scope & other.scope:
            return max(self, other, key=lambda each: each.size_bytes)
        both = self.followed_by(other)
        return both._replace(
            scope=self.scope | other.scope,
            link=both.link and both.link._replace(line_bytes_per_second=None),  # the node's own is out of their sight
            **{name: getattr(self, name) for name in _ADDED if name.endswith("_seconds")},
        )

    def followed_by(self, later: "CounterSample") -> "CounterSample":
        link = self.link or later.link
        if self.link and later.link:
            link = self.link._replace(
                busiest_bytes=self.link.busiest_bytes + later.link.busiest_bytes,
                all_bytes=self.link.all_bytes + later.link.all_bytes,
            )
        requests = self.read_requests, later.read_requests
        return self._replace(
            read_requests=None if None in requests else sum(count or 0 for count in requests),
            counts=self.counts and later.counts,
            unavailable_reason=self.unavailable_reason or later.unavailable_reason,
            link=link,
            **{name: getattr(self, name) + getattr(later, name) for name in _ADDED},
        )


_ADDED = (
    "size_bytes",
    "other_bytes",
    "lag_seconds",
    "other_link_bytes",
    "program_cpu_seconds",
    "busy_cpu_seconds",
    "all_cpu_seconds",
)


class Meter:
    """One thread's I/O calls. Recording is an append; the arithmetic is done in batches."""

    def __init__(self, origin: float) -> None:
        self.size_bytes = 0
        self.io_seconds = 0.0
        self.fill_seconds = 0.0
        self.latency = Histogram()
        self.timeline = ByteSlices()
        self._origin = origin
        self._pending: list[float] = []
        self._batches: list[tuple[float, Floats]] = []
        self._batch_bytes = self._batched_calls = 0

    def record(self, started: float, ended: float, size_bytes: int) -> None:
        self._pending += (started, ended, size_bytes)
        if len(self._pending) >= 3 * _PENDING_CALLS:
            self.settle()

    def record_each(self, started: float, ends: list[float], size_bytes: int) -> None:
        """Calls of the meter's one size, each of which began when the one before it ended."""
        self._batches.append((started, np.fromiter(ends, float, len(ends))))
        self._batch_bytes = size_bytes
        self._batched_calls += len(ends)
        if self._batched_calls >= 8 * _PENDING_CALLS or len(self._batches) >= _PENDING_CALLS:
            self.settle()

    def settle(self) -> None:
        self._add(*np.array(self._pending, float).reshape(-1, 3).T)
        if self._batches:
            ended = np.concatenate([ends for _, ends in self._batches])
            started = np.roll(ended, 1)
            firsts = np.cumsum([0] + [len(ends) for _, ends in self._batches[:-1]])
            started[firsts] = [first for first, _ in self._batches]
            self._add(started, ended, np.full(len(ended), float(self._batch_bytes)))
        self._pending, self._batches, self._batched_calls = [], [], 0

    def _add(self, started: Floats, ended: Floats, sizes: Floats) -> None:
        self.size_bytes += int(sizes.sum())
        self.io_seconds += float((ended - started).sum())
        self.latency.add(ended - started)
        self.timeline.add(ended - self._origin, sizes)


@dataclass(frozen=True)
class HostSpan:
    """From the first start to the last finish among one host's ranks, on that host's clock."""

    started: float
    ended: float
    size_bytes: int
    distinct_bytes: int  # without those that were read a second time, which a cache may rightly hold
    calls: int
    cpu_seconds: float  # that the work needed: without the main thread's, which only keeps watch and waits
    program_cpu_seconds: float  # of all threads, outside the kernel
    threads: int
    skipped_bytes: int = 0  # between those that were read, which read-ahead may fetch too

    @property
    def seconds(self) -> float:
        return self.ended - self.started

    def __add__(self, other: "HostSpan") -> "HostSpan":
        return HostSpan(
            min(self.started, other.started),
            max(self.ended, other.ended),
            self.size_bytes + other.size_bytes,
            self.distinct_bytes + other.distinct_bytes,
            self.calls + other.calls,
            self.cpu_seconds + other.cpu_seconds,
            self.program_cpu_seconds + other.program_cpu_seconds,
            self.threads + other.threads,
            self.skipped_bytes + other.skipped_bytes,
        )

    def followed_by(self, later: "HostSpan") -> "HostSpan":
        """The same threads' work in two spans, with the time between them left out."""
        return replace(self + later, started=0.0, ended=self.seconds + later.seconds, threads=self.threads)


@dataclass(frozen=True)
class Tally:
    """One timed span, for any set of ranks. Its size depends on the hosts, not on the ranks."""

    hosts: dict[int, HostSpan]
    rank_seconds: Histogram
    stragglers: list[tuple[float, int]]  # (seconds, rank), slowest first
    latency: Histogram = field(default_factory=Histogram)
    timeline: ByteSlices = field(default_factory=ByteSlices)
    totals: Counter[str] = field(default_factory=Counter)  # summed over ranks
    peaks: dict[str, float] = field(default_factory=dict)  # the largest of any rank
    counter_samples: dict[int, CounterSample] = field(default_factory=dict)  # by host
    seen_timeline: ByteSlices = field(default_factory=ByteSlices)  # as the hosts' counters saw it
    total_seconds: float | None = None  # if it is of several spans

    @property
    def seconds(self) -> float:
        """From the opening barrier until the slowest rank is done.

        A host's span, not a rank's own: a rank that is slow to leave the barrier starts its clock late.
        """
        return self.total_seconds or max(span.seconds for span in self.hosts.values())

    @property
    def size_bytes(self) -> int:
        return sum(span.size_bytes for span in self.hosts.values())

    @property
    def calls(self) -> int:
        return self.latency.count

    @property
    def threads(self) -> int:
        return sum(span.threads for span in self.hosts.values())

    def followed_by(self, later: "Tally") -> "Tally":
        """Two spans of the same ranks, with the time between them left out."""
        counter_samples = {
            host: own.followed_by(later.counter_samples[host])
            for host, own in self.counter_samples.items()
            if host in later.counter_samples
        }
        return replace(
            self + later,
            hosts={host: span.followed_by(later.hosts[host]) for host, span in self.hosts.items()},
            counter_samples=counter_samples,
            total_seconds=self.seconds + later.seconds,
        )

    def lasting(self, seconds: float) -> "Tally":
        """With every host's span drawn out alike, by a last step that all of them waited for."""
        extra = max(0.0, seconds - self.seconds)
        return replace(self, hosts={host: replace(span, ended=span.ended + extra) for host, span in self.hosts.items()})

    def __add__(self, other: "Tally") -> "Tally":
        hosts = self.hosts | other.hosts
        hosts.update({host: self.hosts[host] + other.hosts[host] for host in self.hosts.keys() & other.hosts})
        ours, theirs = self.counter_samples, other.counter_samples
        return Tally(
            hosts,
            self.rank_seconds + other.rank_seconds,
            sorted(self.stragglers + other.stragglers, reverse=True)[:_STRAGGLERS],
            self.latency + other.latency,
            self.timeline + other.timeline,
            self.totals + other.totals,
            {name: max(self.peaks.get(name, 0), other.peaks.get(name, 0)) for name in self.peaks | other.peaks},
            ours | theirs | {host: ours[host].beside(theirs[host]) for host in ours.keys() & theirs},
            self.seen_timeline + other.seen_timeline,
        )


class Stopwatch:
    """One rank's part in one timed span. It starts when it is made, unless an earlier moment is given."""

    def __init__(self, threads: int, started: float | None = None) -> None:
        self.ended = clock()
        self.started = self.ended if started is None else started
        self.started_epoch_seconds = time.time() - self.seconds
        self.meters = [Meter(self.started) for _ in range(threads)]
        self.totals: Counter[str] = Counter()
        self.parts: dict[str, float] = {}
        self.most_distinct_bytes: int | None = None  # set it if some bytes are read twice
        self.skipped_bytes = 0
        self.counter_sample: CounterSample | None = None  # these two are for the rank that reads its host's counters
        self.seen_timeline = ByteSlices()
        self._cpu_started = self._cpu_ended = _cpu_times()

    @property
    def seconds(self) -> float:
        return self.ended - self.started

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Time a part of the span apart, such as `sync_seconds`."""
        started = clock()
        yield
        self.parts[name] = self.parts.get(name, 0.0) + clock() - started

    def since(self, moment: float) -> "Stopwatch":
        """The same work, as a span that started at another moment."""
        other = copy.copy(self)
        other.started = moment
        return other

    def stop(self) -> None:
        self.ended, self._cpu_ended = clock(), _cpu_times()

    def settled_bytes(self) -> int:
        for meter in self.meters:
            meter.settle()
        return sum(meter.size_bytes for meter in self.meters)

    def tally(self, rank: int, host: int) -> Tally:
        size_bytes = self.settled_bytes()
        latency = sum((meter.latency for meter in self.meters), Histogram())
        span = HostSpan(
            self.started,
            self.ended,
            size_bytes,
            size_bytes if self.most_distinct_bytes is None else min(size_bytes, self.most_distinct_bytes),
            latency.count,
            max(0.0, self._cpu_ended[0] - self._cpu_started[0]),
            self._cpu_ended[1] - self._cpu_started[1],
            len(self.meters),
            self.skipped_bytes,
        )
        own_seconds = Histogram()
        own_seconds.add(np.array([self.seconds]))
        totals = self.totals + Counter(
            fill_nanoseconds=round(1e9 * sum(meter.fill_seconds for meter in self.meters)),
            io_nanoseconds=round(1e9 * sum(meter.io_seconds for meter in self.meters)),
        )
        return Tally(
            {host: span},
            own_seconds,
            [(self.seconds, rank)],
            latency,
            sum((meter.timeline for meter in self.meters), ByteSlices()),
            totals,
            {**self.parts, "peak_rss_bytes": peak_rss_bytes(), "threads": len(self.meters)},
            {host: self.counter_sample} if self.counter_sample else {},
            self.seen_timeline,
        )


def _cpu_times() -> tuple[float, float]:
    """As in a HostSpan."""
    main_seconds = time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))
    return time.process_time() - main_seconds, resource.getrusage(resource.RUSAGE_SELF).ru_utime


TimedStep = Callable[[Stopwatch], None]  # one rank's work within a timed span
