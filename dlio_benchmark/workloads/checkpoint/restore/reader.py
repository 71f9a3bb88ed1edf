"""Loading checkpoints: choosing who reads what, making the read cold, and the timed read."""

from collections.abc import Iterator
from operator import or_

from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.notices import Notice
from dlio_benchmark.results import figures
from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.results.schema.checkpointing import CheckpointPhase
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.eviction import make_cold
from dlio_benchmark.runtime.rank_shift import caches_of_hosts, readers_for, shared_cache_notices
from dlio_benchmark.runtime.timing import observer_of, time_span
from dlio_benchmark.trust.proof import Transfer
from dlio_benchmark.workloads.checkpoint.encoding.base import Restore
from dlio_benchmark.workloads.checkpoint.encoding.choice import encoding_of
from dlio_benchmark.workloads.checkpoint.encoding.full import unchecked_reading_steps
from dlio_benchmark.workloads.checkpoint.figures import add_restart_source
from dlio_benchmark.workloads.checkpoint.placement.base import Placement
from dlio_benchmark.workloads.checkpoint.placement.tier_figures import scratch_reads
from dlio_benchmark.workloads.checkpoint.record import PhaseRecord
from dlio_benchmark.workloads.checkpoint.restore.listing import RestorePoint
from dlio_benchmark.workloads.checkpoint.tier import Tier


class CheckpointReader:
    def __init__(self, context: RunContext, placement: Placement, points: list[RestorePoint]) -> None:
        self.record = PhaseRecord(context, "load", placement.persistent.streamer.tuning)
        self._context, self._placement, self._plan, self._points = context, placement, placement.plan, points
        self._keeps_data = placement.persistent.storage.traits.keeps_data
        self._verify = context.settings.streaming.verify if self._keeps_data else "none"
        self._all_have_manifests = all(point.manifest for point in points)
        self._is_shifted = context.settings.checkpoint.recovery_rank_shift
        self._writers: dict[str, list[int]] = {}  # for each checkpoint, the ranks whose part this one reads

    def prepare(self) -> None:
        """A collective."""
        context = self._context
        self._caches = caches_of_hosts(context, self._placement.persistent.storage) if self._is_shifted else []
        self._writers = {point.name: self._choose_writers(point) for point in self._points}
        self._observers = [observer_of(context, tier.storage, writes=False) for tier in self._placement.tiers]

    def load(self, number: int, label: str) -> None:
        """A collective. Reads are numbered from 0."""
        context, placement, point = self._context, self._placement, self._points[number % len(self._points)]
        tier = placement.scratch if placement.scratch and point.from_scratch else placement.persistent
        context.activity.enter(f"eviction before load {number + 1}")
        steps, afterwards = context.run(lambda: self._restore(tier, point))
        context.run(lambda: self._refresh(tier.storage, point))
        counts = make_cold(context, tier.storage, self._present_keys(tier.storage, point))
        if steps:
            counts["scratch_ranks" if point.from_scratch else "persistent_ranks"] += 1

        def read(watch: Stopwatch) -> None:
            watch.totals += counts
            # A restart may fetch a chunk twice, as part of a gap or through a reference.
            watch.most_distinct_bytes = sum(self._plan.bytes_by_rank[rank] for rank in self._writers[point.name])
            for step in steps:
                step(watch)

        observer, threads = self._observers[placement.tiers.index(tier)], tier.streamer.tuning.threads
        watch, tally = time_span(context, label, self._plan.size_bytes, threads, read, observer=observer)
        context.run(afterwards)
        span = self.record.new_span(point.name, tally)
        if point.manifest and not context.settings.checkpoints_are_plain:
            add_restart_source(span, tally, self._plan.size_bytes, len(point.manifest.chain))
        self.record.add(label, span, watch, tally)

    def phase(self, outcome: Outcome) -> CheckpointPhase:
        """On rank 0, after the last read."""
        phase, verification = self.record.phase(), self._verify if self._all_have_manifests else "none"
        figures.add_read_evidence(phase, self.record.tallies, verification, self._is_shifted)
        is_reducible = any(point.manifest and point.manifest.recipe.is_reducible for point in self._points)
        transfer = Transfer("read", False, self._keeps_data, is_reducible, self._unchecked())
        outcome.notices += self.record.judge(phase, transfer, list(scratch_reads(phase.spans)))
        return phase

    def _unchecked(self) -> Notice | None:
        if self._all_have_manifests and self._verify != "none":
            return None
        why = (
            "streaming.verify is none"
            if self._all_have_manifests
            else "the checkpoints have no manifest, as when DLIO wrote them"
        )
        return Notice("unverified", f"The content that was read was not checked: {why}.")

    def _restore(self, tier: Tier, point: RestorePoint) -> Restore:
        writers = self._writers[point.name]
        if not point.manifest:
            return Restore(
                [step for rank in writers for step in unchecked_reading_steps(tier, point.name, self._plan, rank)]
            )
        encoding = encoding_of(point.manifest) if self._plan.engine == "stream" else self._placement.encoding
        return encoding.restore(tier, point.name, point.manifest, writers, self._verify)

    def _is_resharded(self, point: RestorePoint) -> bool:
        return self._plan.engine == "dcp" and point.manifest is not None and point.manifest.plan != self._plan

    def _keys(self, point: RestorePoint, writers: list[int]) -> list[str]:
        if not point.manifest:
            return [f"{point.name}/{file.name}" for rank in writers for file in self._plan.files_of(rank)]
        encoding = encoding_of(point.manifest)
        if self._is_resharded(point):  # any rank may read from any file
            writers = list(range(point.manifest.plan.ranks))
        return [key for rank in writers for key in encoding.needed_keys(point.manifest, rank)]

    def _refresh(self, storage: Storage, point: RestorePoint) -> None:
        for name in point.manifest.chain if point.manifest else [point.name]:
            storage.refresh(name)

    def _present_keys(self, storage: Storage, point: RestorePoint) -> Iterator[str]:
        """A file that is lost is left for the read to report."""
        return (key for key in self._keys(point, self._writers[point.name]) if storage.size(key))

    def _choose_writers(self, point: RestorePoint) -> list[int]:
        context, manifest = self._context, point.manifest
        if self._is_shifted and self._is_resharded(point):
            context.warn("rank_shift_impossible", "The reads were not shifted: the ranks that wrote were others.")
            self._is_shifted = False
        if not context.settings.checkpoint.recovery_rank_shift or self._is_resharded(point):
            return [context.rank]
        written = (manifest.hosts, manifest.host_of_rank) if manifest else None
        reader_of, notices = readers_for(context.cluster, written)
        notices += shared_cache_notices(context.cluster, self._caches, reader_of, written)
        writers = [writer for writer, reader in enumerate(reader_of) if reader == context.rank]
        if context.group.combine(self._is_node_local(point, writers), or_):
            context.warn("rank_shift_impossible", "The reads were not shifted: hosts cannot see each other's files.")
            self._is_shifted = False
            return [context.rank]
        context.warn_of(notices)
        if any(notice.code == "rank_shift_impossible" for notice in notices):
            self._is_shifted = False
        return writers

    def _is_node_local(self, point: RestorePoint, writers: list[int]) -> bool:
        if point.manifest:
            return point.host_bound or point.manifest.local_ranks is not None
        storage = self._placement.persistent.storage
        return self._context.run(lambda: any(storage.size(key) is None for key in self._keys(point, writers)))
