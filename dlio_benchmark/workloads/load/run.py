"""Runs loads on the real hosts, in one claimed folder, and gathers what each host saw."""

import contextlib
import itertools
import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import add, or_, sub
from typing import NamedTuple, TypeVar

from dlio_benchmark import machine
from dlio_benchmark.errors import InputError, refusing
from dlio_benchmark.io.storage.discard import DiscardStorage
from dlio_benchmark.io.streaming import tune
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import CounterSample, Stopwatch
from dlio_benchmark.ownership.proof import Usage, require_own_manifest
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.timing import observer_of
from dlio_benchmark.trust.counters.connections import ConnectionWatch
from dlio_benchmark.trust.counters.links import link_errors
from dlio_benchmark.trust.counters.route import nfs_times
from dlio_benchmark.units import KIB
from dlio_benchmark.workloads.load import network
from dlio_benchmark.workloads.load.files import MANIFEST, LoadFiles
from dlio_benchmark.workloads.load.streams import LEAST_FILE_BYTES, Streams, Work, course_of
from dlio_benchmark.workloads.load.types import HostLoad, Idle, Load, Loaded, NfsCalls, TimedFile

T = TypeVar("T")

_SCOPE = "diagnose"
_REMEDY = "Move it away, or choose another folder."
# Of the space that is free when a load begins. Earlier loads' files go before half of the first free space is used.
_LOAD_SHARE, _HELD_SHARE = 0.25, 0.5
_LEAST_ROOM_FILES = 64  # for each stream
_MOST_ASKING_HOSTS = 16  # while idle; the requests of more would be a load
_REQUEST_PAUSE_SECONDS = 0.005
_LATENCY_FILES, _LATENCY_BYTES = 3, 4 * KIB
_LEAST_CARRIED_SHARE = 0.5  # of a host's bytes, for its links or its connections to be the way to the storage
_LEAST_SERVER_SHARE = 0.02  # of the busiest server's bytes. Less is metadata, or another program's


class Loads:
    """Making one claims the folder. That and every public method is a collective, whose result is rank 0's."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._group, place = context, context.group, context.place
        # A pod sees only its own connections, so the first on each node does that node's work.
        self._host, self._leads_host = place.host_index, context.rank == place.host.ranks[0]
        self._works = place.container.ranks[0] == place.host.ranks[0]
        self._storage = storage = context.open_storage(context.settings.run.folder)
        if not storage.traits.keeps_data:
            raise InputError("storage.storage_type=discard has nothing to diagnose. Leave it out.")
        self._claim = claim = context.claim_for_writing(storage, _SCOPE, partial(LoadFiles.load, storage))
        self.is_shared = claim.is_shared
        self._files = LoadFiles(context.recipe, place.host_count)
        self.location, self.folder = storage.locate(), self._files.folder
        tuning = tune(context.settings.streaming, storage.traits.for_reading(), place.cpus)
        self._streams = Streams(self._files, self._host, context.rank, tuning.chunk_bytes, context.activity)
        per_rank = tuning.limit_bytes // tuning.chunk_bytes
        self.most_streams = self._group.combine(per_rank * len(place.container.ranks), min)
        self.usual_streams = min(
            self._group.combine(max(4, tuning.threads * len(place.container.ranks)), max), self.most_streams
        )
        self._batches = itertools.count()
        self._counts: dict[int, dict[int, int]] = {}  # of each rank's files, by batch, on rank 0
        self._held_bytes: dict[int, int] = {}  # by batch
        self._address = ""  # by which this host reaches the storage
        self._replace_earlier()
        self._observers = {writes: observer_of(context, storage, writes, may_pause=False) for writes in (True, False)}
        self._route = context.routes[storage.locate()]
        self.room_bytes = _HELD_SHARE * self._free_bytes()  # the most that the job may hold

    def sync_seconds(self) -> float:
        """What a file costs whatever its size, on the host where that is least."""
        hosts = range(min(self._context.place.host_count, _MOST_ASKING_HOSTS))
        load = Load("write", hosts, math.inf, 1, 0, _LATENCY_BYTES)
        work = self._work(load, next(self._batches), _LATENCY_FILES * _LATENCY_BYTES, None)
        return self._group.reduce(max((file.seconds for _, file in work.files[1:]), default=math.inf), min)

    def run(self, load: Load, label: str) -> Loaded:
        context, group, writes, batch = self._context, self._group, load.operation == "write", next(self._batches)
        context.activity.enter(label)
        room_bytes = self._make_room(load) if writes and not load.discards else math.inf
        watches = self._leads_host and self._host in load.hosts
        connections = ConnectionWatch(writes) if watches else None
        errors, nfs = (link_errors(), self._nfs_times()) if watches else ({}, {})
        observer = self._observers[writes]
        observer.start()
        watch = Stopwatch(0)
        context.recorder.progress.start_timed(label, load.seconds)
        work = self._work(load, batch, room_bytes, connections)
        watch.stop()
        seconds = group.combine(min(work.first_stop_seconds, load.seconds), min)
        observer.stop(watch)
        context.recorder.progress.stop()
        moved = (
            _Moved(work.files, watch.seconds, watch.tally(0, 0).hosts[0].cpu_seconds)
            if self._works and self._host in load.hosts
            else None
        )
        if moved := self._sum_on_host(moved):
            seen = self._host_load(moved, watch.counter_sample or CounterSample(), load, seconds)
            if connections and not load.discards:
                self._add_connections(seen, connections, moved.size_bytes)
                seen.link_errors = link_errors().get(seen.link, 0) - errors.get(seen.link, 0)
                seen.nfs = {
                    name: NfsCalls(*map(sub, now, nfs.get(name, (0, 0, 0)))) for name, now in self._nfs_times().items()
                }
        hosts = group.reduce({self._host: seen} if moved else {}, or_)
        if not load.discards:
            self._settle(load, batch, work)
        return Loaded(load, batch, seconds, hosts)

    def idle(self, seconds: float, label: str) -> dict[int, Idle]:
        context, every = self._context, -(-self._context.place.host_count // _MOST_ASKING_HOSTS)
        context.activity.enter(label)
        self._group.barrier()
        if not self._leads_host:
            return self._group.reduce({}, or_)
        watches = {writes: Stopwatch(0) for writes in self._observers}
        for observer in self._observers.values():
            observer.start()
        requests = [] if self._host % every else context.run(partial(self._time_requests, seconds))
        self._group.sleep(seconds - (clock() - watches[True].started))
        for writes, observer in self._observers.items():
            observer.stop(watches[writes])
        samples = [watch.counter_sample or CounterSample() for watch in watches.values()]
        other_bytes = max(max(each.size_bytes, each.link.busiest_bytes if each.link else 0) for each in samples)
        idle = Idle(other_bytes / (clock() - watches[True].started), _busy_share(samples[0]), requests)
        return self._group.reduce({self._host: idle}, or_)

    def host_to_host(self, receivers: Mapping[int, int], seconds: float, label: str) -> dict[int, float]:
        """`receivers` gives each sender's. The rates are by sender, without those that could not be measured."""
        context, group, receiver = self._context, self._group, None
        context.activity.enter(label)
        senders = {receiver: sender for sender, receiver in receivers.items()}
        if self._leads_host and self._host in senders and self._address:
            with contextlib.suppress(OSError):
                receiver = network.Receiver(self._address)
        targets = group.reduce({senders[self._host]: receiver.target} if receiver else {}, or_)
        target = group.scatter(lambda rank: targets.get(context.cluster.host_index[rank]))
        group.start_together()
        rate = context.run(lambda: receiver.rate(seconds, context.activity)) if receiver else None
        if target and self._leads_host:
            context.run(lambda: network.send(target, seconds, context.activity))
        return group.reduce({senders[self._host]: rate} if rate else {}, or_)

    def close(self) -> None:
        self._context.activity.enter("removing the files")
        self._context.run(lambda: self._streams.remove(self._storage, range(next(self._batches))))
        self._claim.remove([self._files], durable=False)

    def remove_folder(self) -> None:
        """After `close`, if other runs have since made it again. One that was there before this job stays."""
        if self._claim.made_folder:
            self._context.run(self._storage.remove_folder)

    def _replace_earlier(self) -> None:
        context, claim, storage = self._context, self._claim, self._storage

        def earlier() -> list[LoadFiles]:
            require_own_manifest(storage, MANIFEST, _REMEDY)
            return LoadFiles.load(storage)

        stored = claim.read_once(earlier)
        with refusing():
            replaced = claim.check(stored, _REMEDY)
        needed = Usage(_LEAST_ROOM_FILES, int(_LEAST_ROOM_FILES * LEAST_FILE_BYTES / _LOAD_SHARE))
        claim.reserve("the experiments", needed, replaced, "choose another folder")
        context.claimant.require_room()
        claim.remove(stored, durable=False)
        claim.announce(self._files, True, self._files.inner_folders() if claim.is_shared else [])
        if self._leads_host and not claim.is_shared:
            context.run(lambda: storage.make_folder(f"{self._files.folder}/{self._host}"))
        claim.refresh([f"{self._files.folder}/{self._host}"])

    def _free_bytes(self) -> float:
        """For each host that shares it, in the folder that has least."""
        free_bytes = math.inf
        if self._claim.is_folder_owner:
            space = self._context.run(self._storage.free_space)
            if space.size_bytes is not None and not space.is_nominal:
                free_bytes = space.size_bytes
        return self._group.combine(free_bytes, min)

    def _make_room(self, load: Load) -> float:
        """Returns each stream's. The first large write stays, as reads go back to it."""
        is_half_used = sum(self._held_bytes.values()) > (1 - _LOAD_SHARE / _HELD_SHARE) * self.room_bytes
        if is_half_used and (batches := list(self._held_bytes)[1:]):
            self._context.run(lambda: self._streams.remove(self._storage, batches))
            self._held_bytes = dict([next(iter(self._held_bytes.items()))])
        return _LOAD_SHARE * self._free_bytes() / (load.streams * (len(load.hosts) if self.is_shared else 1))

    def _work(self, load: Load, batch: int, room_bytes: float, connections: ConnectionWatch | None) -> Work:
        context, ranks = self._context, self._context.place.container.ranks
        position = ranks.index(context.rank)
        count = len(range(position, load.streams, len(ranks))) if self._works and self._host in load.hosts else 0
        if load.operation == "write":
            storage = DiscardStorage() if load.discards else self._storage
            step = context.run(lambda: self._streams.writer(storage, load, batch, count, room_bytes))
        else:
            keys = itertools.islice(self._keys_to_read(load, batch), position, None, min(len(ranks), load.streams))
            step = context.run(lambda: self._streams.reader(self._storage, load, keys, count))
        self._group.on_watch = connections.sample if connections else None
        self._group.start_together()
        work = Work(connections if load.lists_files else None)
        if count:
            context.run(lambda: step(work))
        self._group.barrier()
        self._group.on_watch = None
        return work

    def _keys_to_read(self, load: Load, seed: int) -> Iterator[str]:
        """Every rank of a host has the same list. Its order is new each time."""
        context = self._context

        def counts_for(rank: int) -> list[tuple[int, list[tuple[int, int]]]]:
            assert load.batch is not None
            counts, cluster = self._counts[load.batch], context.cluster
            writers = load.writers.get(cluster.host_index[rank], ())
            return [(host, [(each, counts.get(each, 0)) for each in cluster.hosts[host].ranks]) for host in writers]

        wanted = self._group.scatter(counts_for)
        self._claim.refresh(f"{self._files.folder}/{host}" for host, _ in wanted)

        def keys_of(host: int, counts: Sequence[tuple[int, int]]) -> list[str]:
            keys = [
                self._files.key(host, load.batch or 0, rank, each) for rank, count in counts for each in range(count)
            ]
            return random.Random(seed).sample(keys, len(keys))

        return itertools.chain.from_iterable(itertools.starmap(keys_of, wanted))

    def _settle(self, load: Load, batch: int, work: Work) -> None:
        """Nothing stays in a host's cache, so that any host can read any file cold."""
        self._context.run(lambda: self._streams.evict(self._storage, work.keys))
        if load.operation == "write":
            self._counts[batch] = self._group.reduce({self._context.rank: len(work.keys)} if work.keys else {}, or_)
            size_bytes = self._group.combine(sum(file.size_bytes for _, file in work.files), add)
            self._held_bytes[batch] = size_bytes // (1 if self.is_shared else len(load.hosts))
        self._group.barrier()

    def _sum_on_host(self, own: "_Moved | None") -> "_Moved | None":
        """Only the first rank of a host that took part gets a result."""
        if not (every := list(filter(None, self._group.to_first(self._context.place.container.ranks, own)))):
            return None
        files = [file for each in every for file in each.files]
        return _Moved(files, every[0].seconds, sum(each.cpu_seconds for each in every))

    def _host_load(self, moved: "_Moved", sample: CounterSample, load: Load, seconds: float) -> HostLoad:
        cpus = min(self._context.place.container.cpus, load.streams)
        seen = HostLoad(
            course_of(moved.files, seconds), max(min(1, moved.cpu_seconds / moved.seconds / cpus), _busy_share(sample))
        )
        seen.is_memory, seen.is_remote = sample.is_memory, sample.link is not None
        seen.files = [file for _, file in moved.files] if load.lists_files else []
        if sample.counts and not (sample.unavailable_reason or sample.lag_seconds or load.discards):
            seen.seen_share = sample.size_bytes / max(1, moved.size_bytes)
        if (link := sample.link) and link.all_bytes >= _LEAST_CARRIED_SHARE * moved.size_bytes > 0:
            seen.link, seen.line_rate = link.busiest, link.line_bytes_per_second
            copies = max(1, round(sample.copies))
            seen.link_limit = seen.line_rate and seen.line_rate * link.all_bytes / link.busiest_bytes / copies
        return seen

    def _add_connections(self, seen: HostLoad, connections: ConnectionWatch, size_bytes: int) -> None:
        servers = connections.totals() if self._route and self._route.links else {}
        if sum(each.size_bytes for each in servers.values()) >= _LEAST_CARRIED_SHARE * size_bytes > 0:
            busiest = max(servers, key=lambda server: servers[server].size_bytes)
            least_bytes = _LEAST_SERVER_SHARE * servers[busiest].size_bytes
            seen.servers = {server: each for server, each in servers.items() if each.size_bytes >= least_bytes}
            self._address = connections.local_addresses[busiest]

    def _nfs_times(self) -> dict[str, tuple[int, float, float]]:
        if not self._storage.traits.is_file_system:
            return {}
        return self._context.run(lambda: nfs_times(machine.mount_of(self._storage.locate())))

    def _time_requests(self, seconds: float) -> list[float]:
        times, end = [], clock() + seconds
        while (began := clock()) < end:
            self._storage.status(MANIFEST)
            times.append(clock() - began)
            self._context.activity.advance()
            time.sleep(_REQUEST_PAUSE_SECONDS)
        return times


class _Moved(NamedTuple):
    """By one rank, or by all of a host's."""

    files: list[tuple[float, TimedFile]]
    seconds: float
    cpu_seconds: float

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for _, file in self.files)


def _busy_share(sample: CounterSample) -> float:
    return sample.busy_cpu_seconds / sample.all_cpu_seconds if sample.all_cpu_seconds else 0
