"""Showing which counters count a storage's bytes, and reading them around each span. One rank on each host does it."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import time
from collections import Counter
from collections.abc import Set
from operator import or_
from typing import TYPE_CHECKING, NamedTuple

from dlio_benchmark.errors import StorageError
from dlio_benchmark.io import buffers
from dlio_benchmark.io.storage.abilities import new_trial_name, trial_payload
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.histogram import ByteSlices
from dlio_benchmark.measure.statscounter import CounterSample, LinkLoad, Stopwatch
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.trust.counters import Counters, CounterTotals, proc_path, text_of
from dlio_benchmark.units import MIB

if TYPE_CHECKING:
    from dlio_benchmark.trust.counters.route import Route

REFRESH_SECONDS = 1.0  # some drivers fetch their counts from the card only this often
TRIAL_BYTES = 4 * MIB
IDLE_SECONDS = 0.05  # for which the counters are watched while the job does nothing
_LEAST_DEVICE_SHARE = 0.02  # of the bytes, for a device to be named as carrying them

_LEAST_SEEN = 0.95  # of the trial's bytes
_MOST_COPIES = 4  # three replicas and their headers. More is other work's
_LEAST_ANSWER_SHARE = 0.0002  # TCP acknowledges each 64 KiB with 66 bytes, which is five times that

Readings = dict[str, CounterTotals]
_LEAST_INTERVAL_SECONDS = 0.04
_COST_SHARE = 0.003  # of the time, that reading the counters within a span may take
_MOST_SAMPLES = 256
_IDLE_EVERY_SECONDS = 2  # short spans share one look at the other traffic
_RATE_MARGIN = 1.1


def show_counters(group: Group, route: Route | None, storage: Storage) -> None:
    """A collective, in which the first rank of each host gives its route. It sets the counters, if any count."""
    trying = route if route and route.candidates else None
    if not group.combine(bool(trying), or_):
        return
    scope_of = group.reduce({group.rank: trying.scope} if trying else {}, or_)
    counts = Counter(scope_of.values())
    hosts_counted = group.scatter(lambda rank: counts[scope_of[rank]] if rank in scope_of else 0)
    group.activity.enter("the trial of the counters")
    trial = Trial(trying) if trying else None
    group.barrier()  # containers that share their counters must all have read them
    was_written = bool(trial) and group.run(lambda: _write(storage))
    group.barrier()
    if trying and trial and was_written:
        size_bytes = TRIAL_BYTES * hosts_counted
        if not trial.judge(size_bytes) and trying.links and trying.links.lagging:
            group.sleep(REFRESH_SECONDS + IDLE_SECONDS)
            trial.judge(size_bytes)


class Trial:
    """Making one reads the candidates, after a moment in which it sees what other work moves."""

    def __init__(self, route: Route) -> None:
        self._route = route
        idle = [counters.read() for counters in route.candidates]
        time.sleep(IDLE_SECONDS)
        self._before, self._started = [counters.read() for counters in route.candidates], time.monotonic()
        self._idle_bytes = [_total(_moved(*pair, writes=True)) for pair in zip(idle, self._before, strict=True)]

    def judge(self, size_bytes: int) -> bool:
        """Take the first candidate that counted a write of that size."""
        periods = (time.monotonic() - self._started) / IDLE_SECONDS
        for counters, before, idle_bytes in zip(self._route.candidates, self._before, self._idle_bytes, strict=True):
            after = counters.read()
            sent = _moved(before, after, writes=True)
            if _LEAST_SEEN <= (copies := (_total(sent) - idle_bytes * periods) / size_bytes) <= _MOST_COPIES:
                carriers = {name for name in sent if sent[name] > _LEAST_DEVICE_SHARE * size_bytes}
                self._take(counters, copies, carriers, _total(_moved(before, after, writes=False)) / size_bytes)
                return True
        return False

    def _take(self, counters: Counters, copies: float, carriers: set[str], answer_share: float) -> None:
        route, links = self._route, self._route.links
        route.counters, route.copies, route.unavailable_reason = counters, max(1.0, copies), ""
        if not route.has_client_cache:
            route.unavailable_reason = "they saw too little of it, though this client has no cache"
        if links:
            # A port counts in hardware. An interface in a pod may count what leaves and miss what arrives.
            route.counts_reads = bool(carriers & links.ports.keys()) or answer_share >= _LEAST_ANSWER_SHARE
            route.lag_seconds = REFRESH_SECONDS if carriers & links.lagging else 0
            if links.uncounted:
                route.unavailable_reason = f"the adapter {links.uncounted[0]} may move bytes that it does not count"


class CpuTimes(NamedTuple):
    program_seconds: float  # in programs' own code, of this job or any other
    busy_seconds: float  # also in the kernel, and taken by a hypervisor
    all_seconds: float


class _IdleRates(NamedTuple):
    """Bytes a second, while the job does nothing."""

    counted: float = 0
    on_links: float = 0


class Observer:
    """It does nothing without a route. It reads only /proc and /sys, so any thread may call it.

    If it `may_pause`, it also watches the counters for a moment before and after a span, to see other work's traffic.
    """

    def __init__(self, route: Route | None, cpus: Set[int], writes: bool, may_pause: bool = True) -> None:
        self._route, self._cpus, self._writes, self._may_pause = route, cpus, writes, may_pause
        self._scope = hashlib.blake2b(route.scope.encode(), digest_size=8).digest() if route else b""
        self._counters = route.counters if route and (writes or route.counts_reads) else None
        self._idle, self._idle_at = _IdleRates(), -math.inf

    def start(self) -> None:
        """Just before any rank on this host begins."""
        if not self._route:
            return
        if self._may_pause and clock() >= self._idle_at + _IDLE_EVERY_SECONDS:
            self._idle, self._idle_at = self._watch_idly(), clock()
        self._cpu_before = cpu_times(self._cpus)
        self._links_before, self._before = self._read_links(), self._read()
        self._started = clock()
        self._samples, self._interval = [(self._started, 0)], _LEAST_INTERVAL_SECONDS

    def sample(self) -> None:
        """Call this often. It reads the counters only as often as is cheap."""
        if not self._counters or (began := clock()) < self._samples[-1][0] + self._interval:
            return
        self._samples.append((began, self._total(self._before, self._read())))
        self._interval = max(self._interval, (clock() - began) / _COST_SHARE)
        if len(self._samples) > _MOST_SAMPLES:
            self._samples, self._interval = self._samples[::2], 2 * self._interval

    def stop(self, watch: Stopwatch) -> None:
        """Just after every rank on this host has ended. What was seen goes into the watch."""
        if not (route := self._route):
            return
        after, links_after, ended, cpu_after = self._read(), self._read_links(), clock(), cpu_times(self._cpus)
        by_device, seconds = _moved(self._before, after, self._writes), ended - self._started
        total_bytes, requests = sum(by_device.values()), None
        if self._counters and self._counters.counts_requests:
            requests = sum(after[name].read_requests - self._before[name].read_requests for name in by_device)
        reason = route.unavailable_reason
        if went_back := min(by_device.values(), default=0) < 0 or len(by_device) < len(self._before):
            reason = "a counter was reset, or went away"
        elif route.counters and not self._counters:
            reason = "this host's interface does not count what arrives"
        if max(self._idle) * seconds > _LEAST_DEVICE_SHARE * total_bytes:  # only what goes on is taken for other work
            self._idle = _IdleRates(*map(min, self._idle, self._watch_idly()))
        watch.counter_sample = CounterSample(
            scope=frozenset([self._scope]),
            size_bytes=max(0, total_bytes),
            other_bytes=self._idle.counted * seconds,
            read_requests=requests,
            devices=tuple(name for name in by_device if by_device[name] > _LEAST_DEVICE_SHARE * total_bytes),
            is_memory=route.is_memory,
            is_disk=bool(self._counters and self._counters.is_disk),
            counts=bool(self._counters) and not went_back,
            unavailable_reason=reason,
            copies=route.copies if self._writes else 1,
            lag_seconds=route.lag_seconds,
            link=self._link_load(route, _moved(self._links_before, links_after, self._writes), seconds),
            other_link_bytes=self._idle.on_links * seconds,
            program_cpu_seconds=cpu_after.program_seconds - self._cpu_before.program_seconds,
            busy_cpu_seconds=cpu_after.busy_seconds - self._cpu_before.busy_seconds,
            all_cpu_seconds=cpu_after.all_seconds - self._cpu_before.all_seconds,
        )
        if self._counters and not went_back:
            samples = [(max(0.0, at - watch.started), size_bytes) for at, size_bytes in self._samples]
            watch.seen_timeline = ByteSlices.of_totals([*samples, (ended - watch.started, total_bytes)])

    def _watch_idly(self) -> _IdleRates:
        if not (self._counters or (self._route and self._route.links)):  # other traffic may have spoilt the trial
            return _IdleRates()
        counted, on_links, began = self._read(), self._read_links(), time.monotonic()
        time.sleep(IDLE_SECONDS)
        totals = self._total(counted, self._read()), self._total(on_links, self._read_links())
        return _IdleRates(*(max(0, total) / (time.monotonic() - began) for total in totals))

    def _read(self) -> Readings:
        return self._counters.read() if self._counters else {}

    def _read_links(self) -> Readings:
        return self._route.links.counters.read() if self._route and self._route.links else {}

    def _total(self, before: Readings, after: Readings) -> int:
        return sum(_moved(before, after, self._writes).values())

    @staticmethod
    def _link_load(route: Route, by_link: dict[str, int], seconds: float) -> LinkLoad | None:
        if not route.links:
            return None
        busiest = max(by_link, key=by_link.__getitem__, default="")
        carried_bytes = by_link.get(busiest, 0)
        # A shaper holds back only what is sent, and a virtual card's speed is only nominal. So a rate that was
        # clearly passed is no limit.
        rates = [
            rate for rate in route.links.line_rates.get(busiest, ()) if rate * _RATE_MARGIN > carried_bytes / seconds
        ]
        return LinkLoad(busiest, carried_bytes, sum(by_link.values()), min(rates, default=None))


def cpu_times(cpus: Set[int]) -> CpuTimes:
    """The format of /proc/stat is in the kernel's Documentation/filesystems/proc.rst."""
    program = idle = total = 0
    for line in text_of(proc_path("stat")).splitlines():
        name, _, rest = line.partition(" ")
        if not name.startswith("cpu"):
            break
        if name[3:].isdigit() and int(name[3:]) in cpus:
            ticks = list(map(int, rest.split()[:8]))  # the guests' time that follows is counted in the first two
            program, idle, total = program + ticks[0] + ticks[1], idle + ticks[3] + ticks[4], total + sum(ticks)
    ticks_per_second = os.sysconf("SC_CLK_TCK")
    return CpuTimes(program / ticks_per_second, (total - idle) / ticks_per_second, total / ticks_per_second)


def _moved(before: Readings, after: Readings, writes: bool) -> dict[str, int]:
    return {
        name: after[name].moved_bytes(writes) - before[name].moved_bytes(writes) for name in before if name in after
    }


def _total(by_device: dict[str, int]) -> int:
    return sum(by_device.values())


def _write(storage: Storage) -> bool:
    """False where the job may not write, or there is no room. The counters then stay as they are: not shown."""
    key, (data,) = new_trial_name(), buffers.allocate(1, TRIAL_BYTES)
    trial_payload(key).fill(data, 0)
    try:
        if not storage.is_folder():
            return False
        writer = storage.create(key, TRIAL_BYTES, 2 * TRIAL_BYTES)
        try:
            writer.write_at(0, data)
            writer.commit(durable=True)
            writer.close()
        except BaseException:
            writer.abort()
            raise
        finally:
            with contextlib.suppress(StorageError):
                storage.remove(key)
    except StorageError:
        return False
    return True
