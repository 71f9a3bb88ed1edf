"""Which rank runs where: one entry for each real host, whatever the placement."""

import os
import sys
from dataclasses import dataclass, replace

from dlio_benchmark import machine
from dlio_benchmark.mpi.group import Group


@dataclass(frozen=True)
class Host:
    name: str
    ranks: tuple[int, ...]
    cpu_count: int
    memory_bytes: int
    usable_cpus: frozenset[int]
    cpu_quota: float
    kernel: str
    memory_limit_bytes: int = sys.maxsize  # less than `memory_bytes` in a container
    boot_id: str = ""  # the same for all containers on one machine

    @property
    def cpus(self) -> float:
        """What the job's ranks may really use between them."""
        return min(len(self.usable_cpus), self.cpu_quota)

    def __add__(self, other: "Host") -> "Host":
        ranks = tuple(sorted(self.ranks + other.ranks))
        return replace(self, ranks=ranks, usable_cpus=self.usable_cpus | other.usable_cpus)


HostsByIdentity = dict[tuple[str, str], Host]  # by name and boot id, as two machines may share a name


def merge_hosts(ours: HostsByIdentity, theirs: HostsByIdentity) -> HostsByIdentity:
    return ours | {key: ours[key] + host if key in ours else host for key, host in theirs.items()}


class Cluster:
    def __init__(self, hosts_seen: HostsByIdentity) -> None:
        self.hosts = sorted(hosts_seen.values(), key=lambda host: host.ranks[0])
        self.host_index = [0] * sum(len(host.ranks) for host in self.hosts)
        for index, host in enumerate(self.hosts):
            for rank in host.ranks:
                self.host_index[rank] = index

    def host_of(self, rank: int) -> Host:
        return self.hosts[self.host_index[rank]]

    def leads_host(self, rank: int) -> bool:
        return self.host_of(rank).ranks[0] == rank

    def hosts_by_kernel(self) -> list[list[int]]:
        """The indices of the hosts on each machine. Containers are hosts of their own, but share its CPUs."""
        groups: dict[object, list[int]] = {}
        for index, host in enumerate(self.hosts):
            groups.setdefault(host.boot_id or index, []).append(index)
        return list(groups.values())

    def own_cpus(self, rank: int) -> float:
        """The calling rank's share of its host."""
        host = self.host_of(rank)
        return min(len(machine.usable_cpus()), host.cpus / len(host.ranks))


def survey(group: Group) -> Cluster:
    own = Host(
        group.host,
        (group.rank,),
        os.cpu_count() or 1,
        machine.memory_bytes(),
        machine.usable_cpus(),
        machine.cpu_quota(),
        os.uname().release,
        machine.memory_limit_bytes(),
        machine.boot_id(),
    )
    return Cluster(group.combine({(own.name, own.boot_id): own}, merge_hosts))
