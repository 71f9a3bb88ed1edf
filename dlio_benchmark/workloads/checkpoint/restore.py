"""Restoring: who reads what, and the cold, timed read."""

from collections.abc import Iterator
from operator import or_

from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.mpi.cluster import RankLayout
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.results.schema.checkpointing import CheckpointPhase
from dlio_benchmark.runtime.cold import is_warmed_by_lookup, make_cold
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.timing import observer_of, time_span
from dlio_benchmark.trust.other_host import Shift
from dlio_benchmark.workloads.checkpoint.encoding import Restore, Tier, encoding_of, unchecked_reading_steps
from dlio_benchmark.workloads.checkpoint.manifests import mark_as_read
from dlio_benchmark.workloads.checkpoint.placement import Placement
from dlio_benchmark.workloads.checkpoint.restore_points import RestorePoint


class CheckpointReader:
    def __init__(self, context: RunContext, placement: Placement, points: list[RestorePoint]) -> None:
        self._context, self._placement, self._plan, self._points = context, placement, placement.plan, points
        self._keeps_data = placement.persistent.storage.traits.keeps_data
        self._verify = context.settings.streaming.verify if self._keeps_data else "none"
        self._is_shifted = True  # in every load so far
        self._writers: list[int] = []  # whose part this rank reads, in the load in hand
        if context.is_root:
            from dlio_benchmark.workloads.checkpoint.report import LoadRecord

            self.record = LoadRecord(context, placement.persistent.streamer.tuning)

    def prepare(self) -> None:
        """A collective."""
        context, storage = self._context, self._placement.persistent.storage
        stored = [point.manifest for point in self._points if point.manifest]
        # The chains that no job is known to have read.
        self._unread = context.group.from_root(lambda: mark_as_read(storage, stored))
        self._observers = [observer_of(context, tier.storage, writes=False) for tier in self._placement.tiers]

    def load(self, number: int, label: str) -> None:
        """A collective. Reads are numbered from 0."""
        context, placement, point = self._context, self._placement, self._points[number % len(self._points)]
        tier = placement.scratch if placement.scratch and point.from_scratch else placement.persistent
        context.activity.enter(f"eviction before load {number + 1}")
        shift = self._shift(point)
        context.warn_of(list(shift.notices))
        self._writers, self._is_shifted = shift.writers, self._is_shifted and shift.is_shifted
        is_new = self._is_first_read_there(point, shift)
        steps, afterwards = context.run(lambda: self._restore(tier, point))
        if context.leads_host:
            context.run(lambda: self._refresh(point))
        context.group.barrier()
        keys = self._keys_to_evict(point, is_new)
        counts = make_cold(context, tier.storage, keys, are_ours=bool(point.manifest), may_be_lost=True)
        if steps:
            counts["scratch_ranks" if point.from_scratch else "persistent_ranks"] += 1
        # A restart may fetch a chunk twice, as part of a gap or through a reference.
        distinct_bytes = sum(map(self._plan.bytes_of, self._writers))

        def read(watch: Stopwatch) -> None:
            watch.totals += counts
            watch.most_distinct_bytes = distinct_bytes
            for step in steps:
                step(watch)

        observer, threads = self._observers[placement.tiers.index(tier)], tier.streamer.tuning.threads
        watch, tally = time_span(context, label, self._plan.size_bytes, threads, read, observer=observer)
        context.run(afterwards)
        if context.is_root:
            self.record.add(label, self.record.new_span(point.name, tally, point.manifest), watch, tally, is_new)

    def phase(self, outcome: Outcome) -> CheckpointPhase:
        """On rank 0, after the last read."""
        manifests = [point.manifest for point in self._points]
        return self.record.phase(outcome, manifests, self._keeps_data, self._verify, self._is_shifted)

    def _restore(self, tier: Tier, point: RestorePoint) -> Restore:
        writers = self._writers
        if not point.manifest:
            return Restore(
                [step for rank in writers for step in unchecked_reading_steps(tier, point.name, self._plan, rank)]
            )
        encoding = self._placement.encoding.as_stored(point.manifest)
        return encoding.restore(tier, point.name, point.manifest, writers, self._verify)

    def _is_resharded(self, point: RestorePoint) -> bool:
        written = point.manifest.plan if point.manifest else self._plan
        return written != self._plan and self._placement.encoding.can_reshard(written, self._plan)

    def _keys(self, point: RestorePoint, writers: list[int]) -> list[str]:
        if not point.manifest:
            return [f"{point.name}/{file.name}" for rank in writers for file in self._plan.files_of(rank)]
        encoding = encoding_of(point.manifest)
        if self._is_resharded(point):  # any rank may read from any file, so a host's ranks divide them all
            on_host = self._context.place.host.ranks
            writers = list(range(point.manifest.plan.ranks)[on_host.index(self._context.rank) :: len(on_host)])
        return [key for rank in writers for key in encoding.needed_keys(point.manifest, rank)]

    def _refresh(self, point: RestorePoint) -> None:
        for tier in self._placement.tiers:
            for name in point.manifest.chain if point.manifest else [point.name]:
                tier.storage.refresh(name)

    def _keys_to_evict(self, point: RestorePoint, is_new: bool) -> Iterator[str]:
        files = [file for rank in self._writers for file in self._plan.files_of(rank)]
        cold = {f"{point.name}/{name}" for name, size_bytes in files if is_new and is_warmed_by_lookup(size_bytes)}
        return (key for key in self._keys(point, self._writers) if key not in cold)

    def _shift(self, point: RestorePoint) -> Shift:
        """A collective. Unless it is asked for, there is no shift that would keep a restart from its scratch."""
        context, manifest, hosts = self._context, point.manifest, self._placement.other_hosts
        is_asked_for = context.settings.checkpoint.recovery_rank_shift
        if is_asked_for is False or (is_asked_for is None and (self._placement.scratch or not manifest)):
            return hosts.unshifted()
        if self._is_resharded(point):
            obstacle = "the ranks that wrote were others"
        else:
            written = RankLayout(manifest.hosts, manifest.host_of_rank) if manifest else None
            shift = hosts.shift(is_asked_for, manifest.chain[0] if manifest else point.name, written)
            if not context.group.combine(self._is_node_local(point, shift.writers), or_):
                return shift
            obstacle = "hosts cannot see each other's files"
        notice = Notice("rank_shift_impossible", f"The reads were not shifted: {obstacle}.")
        return hosts.unshifted([notice] if is_asked_for else [])

    def _is_first_read_there(self, point: RestorePoint, shift: Shift) -> bool:
        """A collective."""
        if not (manifest := point.manifest):
            return False
        is_new = self._placement.other_hosts.note_pass(
            manifest.chain[0], shift, RankLayout(manifest.hosts, manifest.host_of_rank)
        )
        return is_new and manifest.chain[0] in self._unread

    def _is_node_local(self, point: RestorePoint, writers: list[int]) -> bool:
        if point.manifest:
            return point.host_bound or point.manifest.local_ranks is not None
        storage = self._placement.persistent.storage
        return self._context.run(lambda: any(storage.size(key) is None for key in self._keys(point, writers)))
