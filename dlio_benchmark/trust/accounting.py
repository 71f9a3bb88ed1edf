"""Holds what the ranks say that they moved against what their hosts' counters saw."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dlio_benchmark.measure.counter_sample import CounterSample
from dlio_benchmark.measure.statscounter import Tally
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.results.schema.phases import Witness

_MOST_DEVICES = 16


@dataclass
class ByteAccounting:
    """Over all the spans of a phase.

    Each host is held to its own bytes in each span, so that other traffic elsewhere cannot make up for a shortfall.
    """

    seen_bytes: int = 0
    expected_bytes: int = 0  # that had to cross
    missing_bytes: int = 0
    unexplained_bytes: float = 0  # the part of those that no blind or lagging counter accounts for
    read_requests: int | None = 0
    unavailable_reason: str = ""
    is_memory: bool = False
    worst_host: str = ""
    devices: tuple[str, ...] = ()

    @property
    def missing_share(self) -> float:
        return self.missing_bytes / max(1, self.expected_bytes)

    @property
    def unexplained_share(self) -> float:
        return self.unexplained_bytes / max(1, self.expected_bytes)

    @property
    def witness(self) -> Witness:
        return Witness(
            bytes=self.seen_bytes, fraction=self.seen_bytes / max(1, self.expected_bytes), devices=list(self.devices)
        )


def account_for(tallies: Sequence[Tally], cluster: Cluster) -> ByteAccounting:
    crossing, devices = ByteAccounting(), set[str]()
    missing_by_host: dict[int, int] = defaultdict(int)
    for tally in tallies:
        for hosts in hosts_by_scope(tally):
            counter_sample = max(
                (tally.counter_samples[host] for host in hosts), key=lambda counter_sample: counter_sample.size_bytes
            )
            expected_bytes = sum(tally.hosts[host].distinct_bytes for host in hosts)
            missing_by_host[hosts[0]] += _add(crossing, counter_sample, expected_bytes, tally.seconds)
            devices.update(counter_sample.devices)
    crossing.devices = tuple(sorted(devices)[:_MOST_DEVICES])
    crossing.worst_host = cluster.hosts[max(missing_by_host, key=missing_by_host.__getitem__, default=0)].name
    return crossing


def hosts_by_scope(tally: Tally) -> list[list[int]]:
    """Containers that read the same counters go together, so that no byte is counted twice."""
    groups: dict[bytes, list[int]] = defaultdict(list)
    for host, counter_sample in tally.counter_samples.items():
        groups[counter_sample.scope].append(host)
    return list(groups.values())


def _add(crossing: ByteAccounting, counter_sample: CounterSample, expected_bytes: int, seconds: float) -> int:
    """Returns the bytes that are missing."""
    missing_bytes = max(0, expected_bytes - counter_sample.size_bytes)
    crossing.seen_bytes += counter_sample.size_bytes
    crossing.expected_bytes += expected_bytes
    crossing.missing_bytes += missing_bytes
    crossing.is_memory |= counter_sample.is_memory and expected_bytes > 0
    if counter_sample.read_requests is None or crossing.read_requests is None:
        crossing.read_requests = None
    else:
        crossing.read_requests += counter_sample.read_requests
    if counter_sample.unavailable_reason:
        crossing.unavailable_reason = counter_sample.unavailable_reason
    else:
        crossing.unexplained_bytes += max(0.0, missing_bytes - expected_bytes * counter_sample.lag_seconds / seconds)
    return missing_bytes
