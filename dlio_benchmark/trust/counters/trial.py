"""Showing which counters count a storage's bytes, by a short, untimed write on every host."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from operator import or_
from typing import TYPE_CHECKING

from dlio_benchmark.errors import StorageError
from dlio_benchmark.io import buffers
from dlio_benchmark.io.storage.abilities import new_trial_name, trial_payload
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.trust.counters import Counters, CounterTotals
from dlio_benchmark.units import MIB

if TYPE_CHECKING:
    from dlio_benchmark.trust.counters.route import Route

REFRESH_SECONDS = 1.0  # some drivers fetch their counts from the card only this often
TRIAL_BYTES = 4 * MIB
IDLE_SECONDS = 0.05  # for which the counters are watched while the job does nothing
LEAST_DEVICE_SHARE = 0.02  # of the bytes, for a device to be named as carrying them

_LEAST_SEEN = 0.95  # of the trial's bytes
_MOST_COPIES = 4  # three replicas and their headers. More is other work's
_LEAST_ANSWER_SHARE = 0.0002  # TCP acknowledges each 64 KiB with 66 bytes, which is five times that

Readings = dict[str, CounterTotals]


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
        self._idle_bytes = [_total(moved(*pair, writes=True)) for pair in zip(idle, self._before, strict=True)]

    def judge(self, size_bytes: int) -> bool:
        """Take the first candidate that counted a write of that size."""
        periods = (time.monotonic() - self._started) / IDLE_SECONDS
        for counters, before, idle_bytes in zip(self._route.candidates, self._before, self._idle_bytes, strict=True):
            after = counters.read()
            sent = moved(before, after, writes=True)
            if _LEAST_SEEN <= (copies := (_total(sent) - idle_bytes * periods) / size_bytes) <= _MOST_COPIES:
                carriers = {name for name in sent if sent[name] > LEAST_DEVICE_SHARE * size_bytes}
                self._take(counters, copies, carriers, _total(moved(before, after, writes=False)) / size_bytes)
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


def moved(before: Readings, after: Readings, writes: bool) -> dict[str, int]:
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
