"""Chooses, for each rank's files, a reader on a host that did not write them."""

import itertools
import os
import random
from collections import Counter
from collections.abc import Hashable, Sequence
from operator import or_

from dlio_benchmark import machine
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.notices import Notice
from dlio_benchmark.runtime.context import RunContext

_SHARED_CACHE = Notice(
    "rank_shift_impossible", "Some reads were shifted only to another container that shares the writer's cache."
)


def shifted_readers(
    writer_hosts: Sequence[Hashable], reader_hosts: Sequence[Hashable], hosts_away: int = 1, seed: str | None = None
) -> tuple[list[int], list[Notice]]:
    """Both arguments give the host of each rank. The result gives the reader of each writer's files.

    Ranks are lined up host by host, and rotated by the size of the largest host. That pairs them one to one
    unless a host has more than half of the ranks; then the ranks elsewhere read for several writers. With a
    `seed`, the hosts and the ranks within each are lined up in a random order.
    """
    count = len(writer_hosts)
    if len(set(reader_hosts)) == 1 and reader_hosts[0] in writer_hosts:
        finding = "The reads were not shifted: every rank runs on a host that wrote the data."
        return list(range(count)), [Notice("rank_shift_impossible", finding)]
    hosts, ranks = list(dict.fromkeys([*writer_hosts, *reader_hosts])), list(range(count))
    if seed:
        random.Random(seed).shuffle(hosts)
        random.Random(seed).shuffle(ranks)
    order = {host: index for index, host in enumerate(hosts)}
    writers = sorted(range(count), key=lambda rank: order[writer_hosts[rank]])
    readers = sorted(ranks, key=lambda rank: order[reader_hosts[rank]])
    distance = max(Counter(writer_hosts).values()) * (hosts_away % len(set(writer_hosts)) or 1)
    reader_of = [0] * count
    stand_ins: dict[Hashable, itertools.cycle[int]] = {}
    for position, writer in enumerate(writers):
        reader, host = readers[(position + distance) % count], writer_hosts[writer]
        if reader_hosts[reader] == host:
            if host not in stand_ins:
                stand_ins[host] = itertools.cycle([rank for rank in readers if reader_hosts[rank] != host])
            reader = next(stand_ins[host])
        reader_of[writer] = reader
    if (busiest := max(Counter(reader_of).values())) > 1:
        finding = f"To keep every file off the host that wrote it, one rank read for {busiest} writers."
        return reader_of, [Notice("rank_shift_uneven", finding)]
    return reader_of, []


def readers_for(
    cluster: Cluster, written: tuple[Sequence[str], Sequence[int]] | None, hosts_away: int = 1, seed: str | None = None
) -> tuple[list[int], list[Notice]]:
    """`written` gives the writers' host names, and each rank's host. Without it they are taken to be as now."""
    now = [host.name for host in cluster.hosts], cluster.host_index
    return shifted_readers(_hosts_by_rank(*written or now), _hosts_by_rank(*now), hosts_away, seed)


def caches_of_hosts(context: RunContext, storage: Storage) -> list[Hashable]:
    """A collective. Containers on one machine share a page cache for every mount that they share."""
    host = context.cluster.host_index[context.rank]

    def cache() -> Hashable:
        if not storage.traits.is_file_system:
            return host
        return context.cluster.hosts[host].boot_id or host, os.stat(machine.nearest_existing(storage.locate())).st_dev

    by_host = context.group.combine({host: context.run(cache)} if context.leads_host else {}, or_)
    return [by_host[index] for index in range(len(by_host))]


def shared_cache_notices(
    cluster: Cluster,
    caches: list[Hashable],
    reader_of: list[int],
    written: tuple[Sequence[str], Sequence[int]] | None,
) -> list[Notice]:
    """A warning if a file's reader is on another host, but has the same cache as its writer had."""
    names = [host.name for host in cluster.hosts]
    index_of = {label: index for index, label in enumerate(_hosts_by_rank(names, range(len(names))))}
    for label, reader in zip(_hosts_by_rank(*written or (names, cluster.host_index)), reader_of, strict=True):
        writers_host, readers_host = index_of.get(label), cluster.host_index[reader]
        if writers_host is not None and writers_host != readers_host and caches[writers_host] == caches[readers_host]:
            return [_SHARED_CACHE]
    return []


def _hosts_by_rank(names: Sequence[str], host_of_rank: Sequence[int]) -> list[tuple[str, int]]:
    """Machines that share a name are told apart by number."""
    seen: Counter[str] = Counter()
    labels = []
    for name in names:
        labels.append((name, seen[name]))
        seen[name] += 1
    return [labels[host] for host in host_of_rank]
