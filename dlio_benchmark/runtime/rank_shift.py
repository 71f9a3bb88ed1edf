"""Chooses, for each rank's files, a reader on a host that did not write them."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence

from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.notices import Notice


def shifted_readers(
    writer_hosts: Sequence[Hashable], reader_hosts: Sequence[Hashable]
) -> tuple[list[int], list[Notice]]:
    """Both arguments give the host of each rank. The result gives the reader of each writer's files.

    Ranks are lined up host by host, and rotated by the size of the largest host. That pairs them one to one
    unless a host has more than half of the ranks; then the ranks elsewhere read for several writers.
    """
    count = len(writer_hosts)
    if len(set(reader_hosts)) == 1 and reader_hosts[0] in writer_hosts:
        finding = "The reads were not shifted: every rank runs on a host that wrote the data."
        return list(range(count)), [Notice("rank_shift_impossible", finding)]
    order = {host: index for index, host in enumerate(dict.fromkeys([*writer_hosts, *reader_hosts]))}
    writers = sorted(range(count), key=lambda rank: order[writer_hosts[rank]])
    readers = sorted(range(count), key=lambda rank: order[reader_hosts[rank]])
    distance = max(Counter(writer_hosts).values())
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
    cluster: Cluster, written: tuple[Sequence[str], Sequence[int]] | None
) -> tuple[list[int], list[Notice]]:
    """`written` gives the writers' host names, and each rank's host. Without it they are taken to be as now."""
    now = [host.name for host in cluster.hosts], cluster.host_index
    return shifted_readers(_hosts_by_rank(*written or now), _hosts_by_rank(*now))


def _hosts_by_rank(names: Sequence[str], host_of_rank: Sequence[int]) -> list[tuple[str, int]]:
    """Machines that share a name are told apart by number."""
    seen: Counter[str] = Counter()
    labels = []
    for name in names:
        labels.append((name, seen[name]))
        seen[name] += 1
    return [labels[host] for host in host_of_rank]
