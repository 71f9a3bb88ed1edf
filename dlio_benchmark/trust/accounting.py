"""Holds what the ranks say that they moved against what their hosts' counters saw."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dlio_benchmark.measure.statscounter import CounterSample, HostSpan, Tally
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.results.schema.phases import Witness
from dlio_benchmark.units import KIB, MIB

TOLERANCE = 0.05  # of the bytes, that may go unseen

# A count is the job's own up to this many times its bytes, with a block for each call and a journal for each span.
_MOST_OWN_RATIO = 1.5
_CALL_BYTES = 4 * KIB
_SPAN_BYTES = MIB
_LEAST_REQUEST_BYTES = 16  # a request to a server is longer than this, even in a batch
_MOST_DEVICES = 16


@dataclass
class ByteAccounting:
    """Over all the spans of a phase.

    Each host is held to its own bytes in each span, so that other traffic elsewhere cannot make up for a shortfall.
    """

    expected_bytes: int = 0  # that had to cross
    seen_bytes: int = 0
    missing_bytes: int = 0
    unexplained_bytes: float = 0  # the part of those that no unavailable or lagging counter accounts for
    doubtful_bytes: float = 0  # that seemed to cross, but may have been other work's
    read_requests: int | None = 0
    unavailable_reason: str = ""
    is_memory: bool = False
    worst_host: str = ""
    devices: tuple[str, ...] = ()

    @property
    def seen_share(self) -> float:
        return 1 - self._share(self.missing_bytes)

    @property
    def falls_short(self) -> bool:
        return self._share(self.missing_bytes) > TOLERANCE

    @property
    def refutes(self) -> bool:
        return self._share(self.unexplained_bytes) > TOLERANCE

    @property
    def proves(self) -> bool:
        return bool(self.expected_bytes) and self._share(self.missing_bytes + self.doubtful_bytes) <= TOLERANCE

    @property
    def witness(self) -> Witness:
        return Witness(bytes=self.seen_bytes, fraction=self._share(self.seen_bytes), devices=list(self.devices))

    def add(self, sample: CounterSample, work: HostSpan, seconds: float) -> int:
        """Of one span on one host. Returns the bytes that are missing."""
        expected_bytes, seen_bytes = work.distinct_bytes, sample.size_bytes if sample.counts else 0
        missing_bytes = max(0, expected_bytes - seen_bytes)
        self.expected_bytes += expected_bytes
        self.seen_bytes += seen_bytes
        self.missing_bytes += missing_bytes
        own_bytes = work.size_bytes + work.skipped_bytes + _CALL_BYTES * work.calls
        if seen_bytes > _MOST_OWN_RATIO * sample.copies * own_bytes + _SPAN_BYTES:
            self.doubtful_bytes += expected_bytes
        else:
            self.doubtful_bytes += max(0, expected_bytes - max(0, seen_bytes - sample.other_bytes)) - missing_bytes
        self.is_memory |= sample.is_memory and expected_bytes > 0
        if sample.read_requests is None or self.read_requests is None:
            self.read_requests = None
        else:
            self.read_requests += sample.read_requests
        if sample.unavailable_reason:
            self.unavailable_reason = sample.unavailable_reason
        else:
            self.unexplained_bytes += max(0.0, missing_bytes - expected_bytes * sample.lag_seconds / seconds)
        return missing_bytes

    def _share(self, size_bytes: float) -> float:
        return size_bytes / max(1, self.expected_bytes)


def account_for(tallies: Sequence[Tally], cluster: Cluster) -> ByteAccounting:
    accounting, devices = ByteAccounting(), set[str]()
    missing_by_host: dict[int, int] = defaultdict(int)
    for tally in tallies:
        for hosts in hosts_by_scope(tally):
            sample = max((tally.counter_samples[host] for host in hosts), key=lambda each: each.size_bytes)
            work = sum((tally.hosts[host] for host in hosts[1:]), tally.hosts[hosts[0]])
            missing_by_host[hosts[0]] += accounting.add(sample, work, tally.seconds)
            devices.update(sample.devices)
    accounting.devices = tuple(sorted(devices)[:_MOST_DEVICES])
    accounting.worst_host = cluster.hosts[max(missing_by_host, key=missing_by_host.__getitem__, default=0)].name
    return accounting


def saw_requests(tallies: Sequence[Tally]) -> bool:
    """For operations without data: whether every host sent enough, over and above other work, for a request each."""
    return all(
        sample.counts
        and sample.link is not None
        and sample.link.all_bytes - sample.other_link_bytes >= _LEAST_REQUEST_BYTES * tally.hosts[host].calls
        for tally in tallies
        for host, sample in tally.counter_samples.items()
    )


def hosts_by_scope(tally: Tally) -> list[list[int]]:
    """Containers that read the same counters go together, so that no byte is counted twice."""
    groups: dict[frozenset[bytes], list[int]] = defaultdict(list)
    for host, sample in tally.counter_samples.items():
        groups[sample.scope].append(host)
    return list(groups.values())
