"""Proof by construction: what one host wrote is read, or seen, on another. No cache of a client can answer that."""

import hashlib
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from operator import and_, or_, xor
from typing import NamedTuple

from dlio_benchmark.errors import BenchmarkError
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.notices import Notice
from dlio_benchmark.trust.counters.route import device_number, lowest_folder
from dlio_benchmark.trust.symptoms import CACHED_LIMIT
from dlio_benchmark.units import KIB

_TAIL_BYTES = 4 * KIB
_SHARED_CACHE = Notice(
    "rank_shift_impossible", "Some reads were shifted only to another container that shares the writer's cache."
)

Placement = tuple[Sequence[str], Sequence[int]]  # the names of the hosts, and the host of each rank


class Tail(NamedTuple):
    """The last bytes that a rank wrote to a file."""

    key: str
    extent: range | None = None  # by default, the file's own last bytes


class Shift(NamedTuple):
    reader_of: list[int]  # for each writer
    is_shifted: bool = False
    notices: Sequence[Notice] = ()

    def writers_for(self, rank: int) -> list[int]:
        return [writer for writer, reader in enumerate(self.reader_of) if reader == rank]


class OtherHosts:
    """Who reads and confirms whose files on one storage. Making one is a collective."""

    def __init__(self, group: Group, cluster: Cluster, storage: Storage) -> None:
        self._group, self._cluster, self._storage = group, cluster, storage
        self._now: Placement = [host.name for host in cluster.hosts], cluster.host_index
        self._passes: Counter[Hashable] = Counter()
        self._read_here: dict[Hashable, set[int]] = defaultdict(set)  # the writers whose data this cache has held
        host = cluster.host_index[group.rank]

        def caches() -> tuple[Hashable, Hashable]:
            """Containers on one machine share a page cache for every mount that they share, or that is under theirs."""
            if not storage.traits.is_file_system:
                return host, host
            kernel, folder = cluster.hosts[host].boot_id or host, storage.locate()
            return (kernel, device_number(folder)), (kernel, device_number(lowest_folder(folder)))

        by_host = group.combine({host: group.run(caches)} if cluster.leads_host(group.rank) else {}, or_)
        self._caches: list[Hashable] = [by_host[index][0] for index in range(len(by_host))]
        self._exist = storage.traits.keeps_data and len(set(self._caches)) > 1
        self.can_prove = self._exist and len({lowest for _, lowest in by_host.values()}) == len(set(self._caches))

    def share_a_cache(self, first_rank: int, second_rank: int) -> bool:
        return self._cache_of(first_rank) == self._cache_of(second_rank)

    def unshifted(self, notices: Sequence[Notice] = ()) -> Shift:
        return Shift(list(range(self._group.size)), False, notices)

    def shift(
        self,
        is_asked_for: bool | None,
        data: Hashable = None,
        written: Placement | None = None,
        hosts_away: int = 1,
        seed: str | None = None,
    ) -> Shift:
        """Each further pass over the same `data` goes one host further. Without `written`, the writers were as now.

        If the user did not say, reads are shifted where that gives every rank the same work on another cache.
        """
        if is_asked_for is False or (is_asked_for is None and not self._exist):
            return self.unshifted()
        written = written or self._now
        hosts_away = (hosts_away - 1 + self._passes[data]) % max(1, len(written[0]) - 1) + 1
        reader_of, notices = shifted_readers(_hosts_by_rank(*written), _hosts_by_rank(*self._now), hosts_away, seed)
        pairs = zip(self._caches_of_writers(written), map(self._cache_of, reader_of), strict=True)
        if len(self._caches) > 1 and any(writers == readers for writers, readers in pairs):
            notices.append(_SHARED_CACHE)
        if is_asked_for is None and notices:
            return self.unshifted()
        return Shift(reader_of, all(notice.code != "rank_shift_impossible" for notice in notices), notices)

    def note_pass(self, data: Hashable, shift: Shift, written: Placement | None = None) -> bool:
        """A collective. Whether each file goes to a host that is known to have neither written nor read it.

        A writer that is not in this job may have been another container with the reader's own cache.
        """
        if not shift.is_shifted:
            return False
        own, caches = self._cache_of(self._group.rank), self._caches_of_writers(written or self._now)
        here = {writer for writer, reader in enumerate(shift.reader_of) if self._cache_of(reader) == own}
        is_new = not here & self._read_here[data] and all(caches[writer] not in (own, None) for writer in here)
        self._passes[data] += 1
        self._read_here[data] |= here
        return self.can_prove and self._group.combine(is_new, and_)

    def have_all_read(self, data: Hashable) -> bool:
        """Whether its shifted passes have used up the hosts to which it was new."""
        return self.can_prove and self._passes[data] >= len(set(self._caches)) - 1

    def forget(self, data: Hashable) -> None:
        """Once it is removed, so that a soak's memory does not grow."""
        self._passes.pop(data, None)
        self._read_here.pop(data, None)

    def confirm(self, sees_work_of: Callable[[int], bool]) -> bool | None:
        """A collective: whether each rank's work is seen on another host. None if there is no other."""
        if (writers := self._to_confirm) is None:
            return None
        return self._group.combine(self._group.run(lambda: all(map(sees_work_of, writers))), and_)

    def confirm_writes(self, tails_of: Callable[[int], Iterable[Tail]], bytes_per_tail: float) -> bool | None:
        """As `confirm`: another host reads the last bytes of each rank's files, and finds what their writer does.

        The writer looks second, as its look might push the data out. Equal digests cancel in the one sum.
        Small files get no look, since a client's own cache may keep it for the read.
        """
        if CACHED_LIMIT * bytes_per_tail < _TAIL_BYTES or (writers := self._to_confirm) is None:
            return None
        group = self._group
        theirs = group.run(lambda: self._digest([tail for writer in writers for tail in tails_of(writer)]))
        group.barrier()
        return not group.combine(theirs ^ group.run(lambda: self._digest(tails_of(group.rank))), xor)

    @cached_property
    def _to_confirm(self) -> list[int] | None:
        """By the host that would read them last, so that the look warms as little as can be."""
        shift = self.shift(True, hosts_away=len(self._caches) - 1) if self.can_prove else self.unshifted()
        return shift.writers_for(self._group.rank) if shift.is_shifted else None

    def _digest(self, tails: Iterable[Tail]) -> int:
        total = 0
        for key, extent in tails:
            self._group.activity.file = self._storage.locate(key)
            try:
                size_bytes = self._storage.size(key)  # which also renews what this host knows of the file
                extent = extent or range(size_bytes or 0)
                (content,) = self._storage.read_pieces(key, [extent[-_TAIL_BYTES:]])
            except BenchmarkError:  # a mount need not show a new file at once
                content = b"unseen by rank %d" % self._group.rank
            total ^= int.from_bytes(
                hashlib.blake2b(repr((key, extent, content)).encode(), digest_size=16).digest(), "big"
            )
            self._group.activity.advance()
        return total

    def _cache_of(self, rank: int) -> Hashable:
        return self._caches[self._cluster.host_index[rank]]

    def _caches_of_writers(self, written: Placement) -> list[Hashable]:
        """None for a host that is not in this job."""
        names = self._now[0]
        by_label = dict(zip(_hosts_by_rank(names, range(len(names))), self._caches, strict=True))
        return [by_label.get(label) for label in _hosts_by_rank(*written)]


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


def all_held(earlier: bool | None, latest: bool | None) -> bool | None:
    """Of a phase, span by span. A proof is either tried in all of them or in none."""
    return latest if earlier is None else earlier and latest


def _hosts_by_rank(names: Sequence[str], host_of_rank: Sequence[int]) -> list[tuple[str, int]]:
    """Machines that share a name are told apart by number."""
    seen: Counter[str] = Counter()
    labels = []
    for name in names:
        labels.append((name, seen[name]))
        seen[name] += 1
    return [labels[host] for host in host_of_rank]
