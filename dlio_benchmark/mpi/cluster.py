"""Which rank runs where: one entry for each real host, whatever the placement."""

import os
import sys
from dataclasses import dataclass, replace
from typing import NamedTuple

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


class RankLayout(NamedTuple):
    """As a manifest records it."""

    hosts: tuple[str, ...] = ()
    host_of_rank: tuple[int, ...] = ()


class Cluster:
    """All hosts. Only rank 0 has it."""

    def __init__(self, hosts_seen: HostsByIdentity) -> None:
        self.hosts = sorted(hosts_seen.values(), key=lambda host: host.ranks[0])
        self.host_index = [0] * sum(len(host.ranks) for host in self.hosts)
        for index, host in enumerate(self.hosts):
            for rank in host.ranks:
                self.host_index[rank] = index

    def host_of(self, rank: int) -> Host:
        return self.hosts[self.host_index[rank]]

    def place_of(self, rank: int) -> "Place":
        host = self.host_of(rank)
        return Place(host, self.host_index[rank], len(self.hosts), host.ranks[0] == rank, None if rank else self)

    @property
    def layout(self) -> RankLayout:
        return RankLayout(tuple(host.name for host in self.hosts), tuple(self.host_index))

    def hosts_by_kernel(self) -> list[list[int]]:
        """The indices of the hosts on each machine. Containers are hosts of their own, but share its CPUs."""
        groups: dict[object, list[int]] = {}
        for index, host in enumerate(self.hosts):
            groups.setdefault(host.boot_id or index, []).append(index)
        return list(groups.values())


@dataclass(frozen=True)
class Place:
    """One rank's place in the job. On every rank but 0, its size does not grow with the job."""

    host: Host
    host_index: int
    host_count: int
    leads_host: bool
    _cluster: Cluster | None

    @property
    def cluster(self) -> Cluster:
        assert self._cluster, "only rank 0 knows every host"
        return self._cluster

    @property
    def cpus(self) -> float:
        """This rank's share of its host."""
        return min(len(machine.usable_cpus()), self.host.cpus / len(self.host.ranks))


def survey(group: Group) -> Place:
    """A collective."""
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
    seen = group.reduce({(own.name, own.boot_id): own}, merge_hosts)
    return group.scatter(Cluster(seen if group.is_root else {}).place_of)
