"""Restoring: who reads what, and the cold, timed read."""

from collections.abc import Iterator
from functools import partial
from operator import or_
from typing import TYPE_CHECKING

from dlio_benchmark.config.schema import Settings
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.streaming import checker
from dlio_benchmark.measure.statscounter import Stopwatch, TimedStep
from dlio_benchmark.mpi.cluster import RankLayout
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.results.schema.checkpointing import CheckpointPhase
from dlio_benchmark.runtime.cold import is_warmed_by_lookup, make_cold
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.timing import observer_of, time_span
from dlio_benchmark.trust.other_host import Shift
from dlio_benchmark.workloads.checkpoint.encoding import Restore, Tier, encoding_of
from dlio_benchmark.workloads.checkpoint.manifests import mark_as_read
from dlio_benchmark.workloads.checkpoint.placement import Placement
from dlio_benchmark.workloads.checkpoint.plan import Plan
from dlio_benchmark.workloads.checkpoint.restore_points import RestorePoint

if TYPE_CHECKING:
    from dlio_benchmark.workloads.checkpoint.read_plan import Extents
    from dlio_benchmark.workloads.checkpoint.replicas import RankReads


def reads_as_replicas(settings: Settings, written: Plan, job: Plan) -> bool:
    """A restart of the same job under ZeRO 3 reads just what `own` does."""
    is_as_own = settings.run.restore == "restart" and not job.has_replicas and written.has_same_files(job)
    return settings.run.restores_replicas and not is_as_own


def require_readable(context: RunContext, written: Plan, job: Plan, is_shared: bool) -> None:
    """Before the run, on every rank."""
    if reads_as_replicas(context.settings, written, job):
        from dlio_benchmark.workloads.checkpoint.read_plan import ReadPlan

        ReadPlan(written, job, restore := context.settings.run.restore)
        if not is_shared:
            raise InputError(f"run.restore={restore} reads other hosts' files. Use a folder that every host sees.")


class CheckpointReader:
    def __init__(self, context: RunContext, placement: Placement, points: list[RestorePoint]) -> None:
        self._context, self._placement, self._plan, self._points = context, placement, placement.plan, points
        self._keeps_data = placement.persistent.storage.traits.keeps_data
        self._verify = context.settings.streaming.verify if self._keeps_data else "none"
        self._is_shifted = True  # in every load so far
        self._writers: list[int] = []  # whose part this rank reads, in the load in hand
        self._reads: dict[Plan, RankReads] = {}  # by the plan that wrote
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
        reads = self._replicas_reads(point)
        shift = placement.other_hosts.unshifted() if reads else self._shift(point)
        context.warn_of(list(shift.notices))
        self._writers, self._is_shifted = shift.writers, self._is_shifted and shift.is_shifted
        is_new = self._is_first_read_there(point, shift)
        steps, afterwards = context.run(lambda: self._restore(tier, point, reads))
        if context.leads_host:
            context.run(lambda: self._refresh(point))
        context.group.barrier()
        keys = (f"{point.name}/{file.name}" for file in reads.evicted) if reads else self._keys_to_evict(point, is_new)
        counts = make_cold(context, tier.storage, keys, are_ours=bool(point.manifest), may_be_lost=True)
        if steps:
            counts["scratch_ranks" if point.from_scratch else "persistent_ranks"] += 1
        # A restart may fetch a chunk twice, as part of a gap or through a reference.
        distinct_bytes = reads.distinct_bytes if reads else sum(map(self._plan.bytes_of, self._writers))

        def read(watch: Stopwatch) -> None:
            watch.totals += counts
            watch.most_distinct_bytes, watch.skipped_bytes = distinct_bytes, reads.skipped_bytes if reads else 0
            for step in steps:
                step(watch)

        observer, threads = self._observers[placement.tiers.index(tier)], tier.streamer.tuning.threads
        total_bytes = reads.job_bytes if reads else self._plan.size_bytes
        watch, tally = time_span(context, label, total_bytes, threads, read, observer=observer)
        context.run(afterwards)
        if context.is_root:
            self.record.add(label, self.record.new_span(point.name, tally, point.manifest), watch, tally, is_new)

    def phase(self, outcome: Outcome) -> CheckpointPhase:
        """On rank 0, after the last read."""
        manifests = [point.manifest for point in self._points]
        return self.record.phase(outcome, manifests, self._keeps_data, self._verify, self._is_shifted)

    def _replicas_reads(self, point: RestorePoint) -> "RankReads | None":
        """A collective. None where each rank reads one writer's files, and no other does."""
        written = point.manifest.plan if point.manifest else self._plan
        if not reads_as_replicas(self._context.settings, written, self._plan):
            return None
        from dlio_benchmark.workloads.checkpoint.replicas import reads_of_rank

        if written not in self._reads:
            self._reads[written] = reads_of_rank(self._context, written, self._plan)
        return self._reads[written]

    def _restore(self, tier: Tier, point: RestorePoint, reads: "RankReads | None") -> Restore:
        manifest, maps = point.manifest, self._context.settings.run.maps_files
        if manifest and not (reads or maps):
            encoding = self._placement.encoding.as_stored(manifest)
            return encoding.restore(tier, point.name, manifest, self._writers, self._verify)
        own: Extents = {file: [] for rank in self._writers for file in self._plan.files_of(rank)}
        steps: list[TimedStep] = []
        for (name, size_bytes), extents in (reads.extents if reads else own).items():
            check = checker(manifest.payload_of(name), self._verify) if manifest else None  # DLIO's have no manifest
            file = tier.storage, f"{point.name}/{name}", size_bytes
            steps.append(partial(tier.streamer.read, *file, check, extents=extents, maps=maps))
        return Restore(steps)

    def _is_resharded(self, point: RestorePoint) -> bool:
        written = point.manifest.plan if point.manifest else self._plan
        return written != self._plan and self._placement.encoding.can_reshard(written, self._plan)

    def _keys(self, point: RestorePoint, writers: list[int]) -> list[str]:
        if not point.manifest:
            return [f"{point.name}/{file.name}" for rank in writers for file in self._plan.files_of(rank)]
        encoding = encoding_of(point.manifest)
        if self._is_resharded(point):  # any rank may read from any file, so a host's ranks divide them all
            on_host = self._context.place.container.ranks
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
