"""A cluster as a few rates, for `dlio diagnose`'s search. Whatever is shared is shared fairly, with some noise."""

import itertools
import random
from dataclasses import dataclass, field

import numpy as np

from dlio_benchmark.experiments.diagnose.case import Case, OutOfTime
from dlio_benchmark.experiments.diagnose.result import diagnosis_of
from dlio_benchmark.experiments.diagnose.search import search
from dlio_benchmark.trust.counters.connections import Traffic
from dlio_benchmark.units import GIB, MIB
from dlio_benchmark.workloads.load.types import POINTS, HostLoad, Idle, Loaded, TimedFile

LINK = 10 * GIB


@dataclass
class SimulatedStorage:
    """Rates are in links. A host is a number, and a server a letter."""

    count: int
    storage: float = 1e9
    slow_hosts: dict = field(default_factory=dict)  # behind a port that their link does not show
    slow_readers: dict = field(default_factory=dict)
    slow_mounts: dict = field(default_factory=dict)  # with a sound network
    stream_rate: float = 1  # the most that one stream gets
    servers: str = "abcd"
    slow_servers: dict = field(default_factory=dict)  # the rate of one file there
    layout: str = "files"  # each on one server, `striped` over all, or each host's on the one that it `mounts`
    shows_connections: bool = True
    shows_line_rate: bool = True
    busy_cpus: tuple = ()
    idle_waits: tuple = (0.001,)  # of a small request, in one look after another
    seen_share: float = 1
    noise: float = 0.02
    seed: int = 0
    most_experiments: int = 10_000

    is_shared, usual_streams, most_streams = True, 4, 64

    def __post_init__(self):
        self.hosts, self.experiments = [f"h{number}" for number in range(self.count)], 0
        self._draw, self._batches = random.Random(self.seed), itertools.count()
        self._waits = itertools.cycle(self.idle_waits)

    def diagnose(self):
        case = Case(self, 2.5, self.usual_streams)
        return diagnosis_of(case, search(case, 30), "/simulated", "dlio diagnose", "2026-01-01T00:00:00+00:00")

    def say(self, text):
        pass

    def idle(self, seconds, label):
        self._count()
        waits = [0.001] + [next(self._waits)] * 8
        return {host: Idle(0, 0.9 * (host in self.busy_cpus), waits) for host in range(self.count)}

    def host_to_host(self, receivers, seconds, label):
        self._count()
        ports = self.slow_hosts
        return {
            sender: self._noisy(min(ports.get(sender, 1), ports.get(receiver, 1), self.slow_readers.get(receiver, 1)))
            for sender, receiver in receivers.items()
        }

    def load(self, load, label):
        self._count()
        wanted = {host: self._most(host, load) for host in load.hosts}
        left, rates, batch = 1e9 if load.discards else self.storage, {}, next(self._batches)
        for place, host in enumerate(sorted(wanted, key=wanted.get)):
            rates[host] = min(wanted[host], left / (len(wanted) - place))
            left -= rates[host]
        hosts = {host: self._seen(host, rate, load, batch) for host, rate in rates.items()}
        return Loaded(load, batch, load.seconds, hosts)

    def _count(self):
        if self.experiments == self.most_experiments:
            raise OutOfTime
        self.experiments += 1

    def _noisy(self, links):
        return 0.95 * LINK * links * self._draw.lognormvariate(0, self.noise)

    def _servers_of(self, host):
        return self.servers[host % len(self.servers)] if self.layout == "mounts" else self.servers

    def _most(self, host, load):
        if load.discards:
            return 20
        slow = [self.slow_hosts, self.slow_mounts, self.slow_readers if load.operation == "read" else {}]
        files = [self.slow_servers.get(server, 1) for server in self._servers_of(host)]
        on_servers = 1 / np.mean(np.reciprocal(np.array(files, float))) if self.layout == "files" else min(files)
        return min(*(each.get(host, 1) for each in slow), load.streams * self.stream_rate, on_servers)

    def _seen(self, host, links, load, batch):
        size_bytes, servers = self._noisy(links) * load.seconds, self._servers_of(host)
        seen = HostLoad(
            np.linspace(0, size_bytes, POINTS), cpu_share=0.2, seen_share=self.seen_share, link="eth0", is_remote=True
        )
        seen.line_rate = seen.link_limit = LINK if self.shows_line_rate else None
        for server in servers if self.shows_connections else ():
            part_bytes = int(size_bytes / len(servers))
            busy_seconds = part_bytes / self._noisy(self.slow_servers.get(server, 1))
            seen.servers[server] = Traffic(part_bytes, part_bytes // 9000, 0, busy_seconds)
        if load.lists_files:
            writer = load.writers[host][0] if load.writers else host
            seen.files = [self._file(host, links, f"/{load.batch or batch}/{writer}/{each}") for each in range(12)]
        return seen

    def _file(self, host, links, path):
        servers = self._servers_of(host)
        if self.layout == "files":
            servers = random.Random(path).choice(servers)
            links = min(self.slow_hosts.get(host, 1), self.slow_servers.get(servers, 1), self.stream_rate)
        return TimedFile(path, MIB, MIB / self._noisy(links), frozenset(servers if self.shows_connections else ()))
