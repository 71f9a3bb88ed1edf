"""Proof by construction: what one host wrote is read, or seen, on another. No cache of a client can answer that."""

import hashlib
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from contextlib import closing
from functools import cached_property
from operator import and_, or_, xor
from typing import NamedTuple

from dlio_benchmark.errors import BenchmarkError
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.mpi.cluster import Place, RankLayout
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.notices import Notice
from dlio_benchmark.trust.symptoms import CACHED_LIMIT
from dlio_benchmark.units import KIB

_TAIL_BYTES = 4 * KIB
_SHARED_CACHE = Notice(
    "rank_shift_impossible", "Some reads were shifted only to another container that shares the writer's cache."
)


class Tail(NamedTuple):
    """The last bytes that a rank wrote to a file."""

    key: str
    extent: range | None = None  # by default, the file's own last bytes


class Shift(NamedTuple):
    """One rank's part in a pass of reads."""

    writers: list[int]  # whose files it reads
    is_shifted: bool = False
    notices: Sequence[Notice] = ()
    read_here: Set[int] = frozenset()  # the writers whose files go through its host's cache
    reader_of: Sequence[int] = ()  # for each writer, on rank 0 alone


class OtherHosts:
    """Who reads and confirms whose files on one storage. Making one is a collective, and rank 0 alone chooses."""

    def __init__(self, group: Group, place: Place, storage: Storage) -> None:
        self._group, self._storage = group, storage
        self._now: RankLayout = place.cluster.layout if group.is_root else RankLayout()
        self._passes: Counter[Hashable] = Counter()
        self._read_here: dict[Hashable, set[int]] = defaultdict(set)  # the writers whose data this cache has held
        host = place.host_index

        def caches() -> tuple[Hashable, Hashable]:
            """Containers on one machine share a page cache for every mount that they share, or that is under theirs."""
            if not storage.traits.is_file_system:
                return host, host
            from dlio_benchmark.trust.counters.route import device_number, lowest_folder

            kernel, folder = place.host.boot_id or host, storage.locate()
            return (kernel, device_number(folder)), (kernel, device_number(lowest_folder(folder)))

        by_host = group.reduce({host: group.run(caches)} if place.leads_host else {}, or_)
        self._caches = [by_host[index][0] for index in sorted(by_host)]  # on rank 0
        self._cache_count, lowest_count = group.broadcast(
            (len(set(self._caches)), len({lowest for _, lowest in by_host.values()}))
        )
        self._exist: bool = storage.traits.keeps_data and self._cache_count > 1
        self.can_prove: bool = self._exist and lowest_count == self._cache_count
        self._host_count = place.host_count

    def share_a_cache(self, first_rank: int, second_rank: int) -> bool:
        """On rank 0."""
        return self._cache_of(first_rank) == self._cache_of(second_rank)

    def unshifted(self, notices: Sequence[Notice] = ()) -> Shift:
        return Shift([self._group.rank], False, notices)

    def shift(
        self,
        is_asked_for: bool | None,
        data: Hashable = None,
        written: RankLayout | None = None,
        hosts_away: int = 1,
        seed: str | None = None,
    ) -> Shift:
        """A collective. Each further pass over the same `data` goes one host further.

        Without `written`, the writers were as now. Only rank 0's counts.
        If the user did not say, reads are shifted where that gives every rank the same work on another cache.
        """
        if is_asked_for is False or (is_asked_for is None and not self._exist):
            return self.unshifted()

        def choose() -> list[Shift]:
            return self._shifts(is_asked_for, written or self._now, hosts_away + self._passes[data], seed)

        shifts = self._group.compute(choose) if self._group.is_root else []
        return self._group.scatter(shifts.__getitem__)

    def note_pass(self, data: Hashable, shift: Shift, written: RankLayout | None = None) -> bool:
        """A collective. Whether each file goes to a host that is known to have neither written nor read it.

        A writer that is not in this job may have been another container with the reader's own cache.
        """
        if not shift.is_shifted:
            return False
        is_new = not shift.read_here & self._read_here[data]
        if self._group.is_root:
            pairs = zip(self._caches_of_writers(written or self._now), shift.reader_of, strict=True)
            is_new &= all(cache not in (self._cache_of(reader), None) for cache, reader in pairs)
        self._passes[data] += 1
        self._read_here[data].update(shift.read_here)
        return self.can_prove and self._group.combine(is_new, and_)

    def have_all_read(self, data: Hashable) -> bool:
        """Whether its shifted passes have used up the hosts to which it was new."""
        return self.can_prove and bool(self._passes[data] >= self._cache_count - 1)

    def forget(self, data: Hashable) -> None:
        """Once it is removed, so that a soak's memory does not grow."""
        self._passes.pop(data, None)
        self._read_here.pop(data, None)

    @cached_property
    def to_confirm(self) -> list[int] | None:
        """The ranks whose work this one confirms. Its first use is a collective.

        They are those that its host would read last, so that the look warms as little as can be.
        """
        shift = self.shift(True, hosts_away=self._host_count - 1) if self.can_prove else self.unshifted()
        return shift.writers if shift.is_shifted else None

    def confirm(self, sees_work_of: Callable[[int], bool]) -> bool | None:
        """A collective: whether each rank's work is seen on another host. None if there is no other."""
        if (writers := self.to_confirm) is None:
            return None
        return self._group.combine(self._group.run(lambda: all(map(sees_work_of, writers))), and_)

    def confirm_writes(self, tails_of: Callable[[int], Iterable[Tail]], bytes_per_tail: float) -> bool | None:
        """As `confirm`: another host reads the last bytes of each rank's files, and finds what their writer does.

        The writer looks second, as its look might push the data out. Equal digests cancel in the one sum.
        Small files get no look, since a client's own cache may keep it for the read.
        """
        if CACHED_LIMIT * bytes_per_tail < _TAIL_BYTES or (writers := self.to_confirm) is None:
            return None
        group = self._group
        theirs = group.run(lambda: self._digest([tail for writer in writers for tail in tails_of(writer)]))
        group.barrier()
        return not group.combine(theirs ^ group.run(lambda: self._digest(tails_of(group.rank), are_own=True)), xor)

    def _shifts(self, is_asked_for: bool | None, written: RankLayout, hosts_away: int, seed: str | None) -> list[Shift]:
        ranks = range(self._group.size)
        hosts_away = (hosts_away - 1) % max(1, len(written.hosts) - 1) + 1
        reader_of, notices = shifted_readers(_hosts_by_rank(*written), _hosts_by_rank(*self._now), hosts_away, seed)
        pairs = zip(self._caches_of_writers(written), map(self._cache_of, reader_of), strict=True)
        if len(self._caches) > 1 and any(writers == readers for writers, readers in pairs):
            notices.append(_SHARED_CACHE)
        if is_asked_for is None and notices:
            return [Shift([rank]) for rank in ranks]
        is_shifted = all(notice.code != "rank_shift_impossible" for notice in notices)
        by_reader, by_cache = defaultdict(list), defaultdict(set)
        for writer, reader in enumerate(reader_of):
            by_reader[reader].append(writer)
            by_cache[self._cache_of(reader)].add(writer)
        return [
            Shift(by_reader[rank], is_shifted, notices, by_cache[self._cache_of(rank)], () if rank else reader_of)
            for rank in ranks
        ]

    def _digest(self, tails: Iterable[Tail], are_own: bool = False) -> int:
        total = 0
        for key, extent in tails:
            self._group.activity.file = self._storage.locate(key)
            try:
                size_bytes = self._size(key, is_sole_writer=are_own and not extent)
                extent = extent or range(size_bytes or 0)
                (content,) = self._storage.read_pieces(key, [extent[-_TAIL_BYTES:]])
            except BenchmarkError:  # a mount need not show a new file at once
                content = b"unseen by rank %d" % self._group.rank
            total ^= int.from_bytes(
                hashlib.blake2b(repr((key, extent, content)).encode(), digest_size=16).digest(), "big"
            )
            self._group.activity.advance()
        return total

    def _size(self, key: str, is_sole_writer: bool) -> int | None:
        """With as few calls as will do, since every rank makes them for every file."""
        if is_sole_writer:
            with closing(self._storage.open(key)) as reader:
                return reader.size_bytes
        status = self._storage.status(key)  # which also renews what this host knows of the file
        return status.size_bytes if status and status.is_file else self._storage.size(key)

    def _cache_of(self, rank: int) -> Hashable:
        return self._caches[self._now.host_of_rank[rank]]

    def _caches_of_writers(self, written: RankLayout) -> list[Hashable]:
        """None for a host that is not in this job."""
        names = self._now.hosts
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
