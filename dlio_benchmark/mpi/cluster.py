"""Which rank runs where: one entry for each real host, whatever the placement."""

import os
import sys
from dataclasses import dataclass, replace
from typing import NamedTuple

from dlio_benchmark import machine
from dlio_benchmark.mpi.group import Group


@dataclass(frozen=True)
class Host:
    """A machine, or the part of one that a container has."""

    name: str
    ranks: tuple[int, ...]
    cpu_count: int
    memory_bytes: int
    usable_cpus: frozenset[int]
    cpu_quota: float
    kernel: str
    memory_limit_bytes: int = sys.maxsize  # less than `memory_bytes` in a container
    boot_id: str = ""  # the same for all containers on one machine
    node: str | None = None  # of a pod, as `machine.node_name` gives it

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


def _host_of(pods: list[Host]) -> Host:
    """The pods of one node share its cache and its link. Each has limits of its own."""
    if len(pods) == 1 and not pods[0].node:
        return pods[0]  # the same object, so that a rank's Place does not carry it twice
    whole = sum(pods[1:], pods[0])
    return replace(
        whole,
        name=whole.node or whole.name,
        cpu_quota=sum(pod.cpu_quota for pod in pods),
        memory_limit_bytes=min(whole.memory_bytes, sum(pod.memory_limit_bytes for pod in pods)),
    )


class RankLayout(NamedTuple):
    """As a manifest records it."""

    hosts: tuple[str, ...] = ()
    host_of_rank: tuple[int, ...] = ()


class Cluster:
    """All hosts. Only rank 0 has it."""

    def __init__(self, hosts_seen: HostsByIdentity) -> None:
        containers = sorted(hosts_seen.values(), key=lambda each: each.ranks[0])
        by_node: dict[object, list[Host]] = {}
        for each in containers:
            by_node.setdefault(each.ranks[0] if each.node is None else (each.node, each.boot_id), []).append(each)
        self.hosts, self._container_count = list(map(_host_of, by_node.values())), len(containers)
        self._containers = {rank: each for each in containers for rank in each.ranks}
        self.host_index = [0] * len(self._containers)
        for index, host in enumerate(self.hosts):
            for rank in host.ranks:
                self.host_index[rank] = index

    def host_of(self, rank: int) -> Host:
        return self.hosts[self.host_index[rank]]

    def place_of(self, rank: int) -> "Place":
        host, container, counts = self.host_of(rank), self._containers[rank], (len(self.hosts), self._container_count)
        return Place(
            host, container, self.host_index[rank], *counts, container.ranks[0] == rank, None if rank else self
        )

    def leader_of(self, rank: int) -> int:
        return self._containers[rank].ranks[0]

    @property
    def layout(self) -> RankLayout:
        return RankLayout(tuple(host.name for host in self.hosts), tuple(self.host_index))

    def hosts_by_kernel(self) -> list[list[int]]:
        """The indices of the hosts on each machine. Containers that are no pods are hosts of their own."""
        groups: dict[object, list[int]] = {}
        for index, host in enumerate(self.hosts):
            groups.setdefault(host.boot_id or index, []).append(index)
        return list(groups.values())


@dataclass(frozen=True)
class Place:
    """One rank's place in the job. On every rank but 0, its size does not grow with the job."""

    host: Host
    container: Host  # the ranks with the same mounts, links and limits. Outside pods, that is the host
    host_index: int
    host_count: int
    container_count: int
    leads_host: bool  # it does what concerns the host's mounts and links. So each pod has such a rank
    _cluster: Cluster | None

    @property
    def cluster(self) -> Cluster:
        assert self._cluster, "only rank 0 knows every host"
        return self._cluster

    @property
    def cpus(self) -> float:
        """This rank's share of its host."""
        return min(len(machine.usable_cpus()), *(each.cpus / len(each.ranks) for each in (self.host, self.container)))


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
        machine.node_name(),
    )
    seen = group.reduce({(own.name, own.boot_id): own}, merge_hosts)
    return group.scatter(Cluster(seen if group.is_root else {}).place_of)
