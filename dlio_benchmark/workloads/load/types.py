"""What can be asked of the hosts, and what each of them then saw. Hosts go by their index, and rates are in bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Literal, NamedTuple

import numpy as np

from dlio_benchmark.measure.histogram import Floats
from dlio_benchmark.trust.counters.connections import Traffic

Operation = Literal["write", "read"]

POINTS = 121  # of a load's course
_WARM_UP_SHARE = 0.1
_LEAST_SEEN_SHARE = 0.5


@dataclass(frozen=True)
class Load:
    """Each stream writes and syncs, or reads and checks, one file after another until the time is up."""

    operation: Operation
    hosts: Sequence[int]
    seconds: float
    streams: int  # on each host
    file_seconds: float  # that a file should take to write. Sizes follow the rate
    file_bytes: int | None = None  # a fixed size in its place
    batch: int | None = None  # the earlier write whose files are read
    writers: Mapping[int, Sequence[int]] = field(default_factory=dict)  # for each reader, whose files in turn
    lists_files: bool = False  # then, with one stream, each file's time and servers are given
    discards: bool = False  # then no storage takes part


class TimedFile(NamedTuple):
    path: str
    size_bytes: int
    seconds: float
    servers: frozenset[str] = frozenset()  # that took or gave a real part of it

    @property
    def rate(self) -> float:
        return self.size_bytes / self.seconds


class NfsCalls(NamedTuple):
    calls: int
    queue_seconds: float  # in all, on the client
    server_seconds: float  # in all, from sending to the reply


@dataclass
class HostLoad:
    done_bytes: Floats  # by each of the POINTS, from the start to the end
    cpu_share: float = 0  # of the CPUs open to the job, or all the work on them if that is more
    is_memory: bool = False
    is_remote: bool = False
    seen_share: float | None = None  # of the bytes, by the host's counters. None if they cannot tell
    link: str = ""  # the busiest, if the data went over links
    link_limit: float | None = None  # the rate of data that would fill it
    line_rate: float | None = None
    link_errors: int = 0
    servers: dict[str, Traffic] = field(default_factory=dict)  # empty if the connections are hidden
    nfs: dict[str, NfsCalls] = field(default_factory=dict)  # by operation
    files: list[TimedFile] = field(default_factory=list)

    @property
    def has_crossed(self) -> bool:
        """False if the counters show that most of the data stayed on the host."""
        return self.seen_share is None or self.is_memory or self.seen_share >= _LEAST_SEEN_SHARE

    @property
    def traffic(self) -> Traffic:
        return reduce(Traffic.plus, self.servers.values(), Traffic())


@dataclass(frozen=True)
class Loaded:
    """The outcome of a load, up to the moment at which the first stream stopped."""

    load: Load
    batch: int
    seconds: float
    hosts: dict[int, HostLoad]
    window: tuple[float, float] = (_WARM_UP_SHARE, 1)  # the part of that time which the rates are of

    @cached_property
    def rates(self) -> dict[int, float]:
        (start, end), shares = self.window, np.linspace(0, 1, POINTS)
        done = {host: np.interp([start, end], shares, seen.done_bytes) for host, seen in self.hosts.items()}
        return {
            host: max(1.0, float(last - first) / ((end - start) * self.seconds)) for host, (first, last) in done.items()
        }

    @property
    def total(self) -> float:
        return sum(self.rates.values())

    @property
    def size_bytes(self) -> int:
        return round(sum(seen.done_bytes[-1] for seen in self.hosts.values()))

    def course(self, slices: int) -> list[float]:
        """The rate of all hosts in each of that many equal slices of the time."""
        done = np.sum([seen.done_bytes for seen in self.hosts.values()], axis=0)
        edges = np.interp(np.linspace(0, 1, slices + 1), np.linspace(0, 1, POINTS), done)
        return list(map(float, np.diff(edges) * slices / self.seconds))


class Idle(NamedTuple):
    """One host, while the job moves no data."""

    other_rate: float = 0  # that other work moved on its way to the storage, in the busier direction
    cpu_share: float = 0
    request_seconds: Sequence[float] = ()  # of each of some small requests to the storage
