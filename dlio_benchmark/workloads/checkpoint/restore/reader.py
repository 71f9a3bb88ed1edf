"""Loading checkpoints: choosing who reads what, making the read cold, and the timed read."""

from operator import or_

from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.measure.statscounter import Stopwatch, TimedStep
from dlio_benchmark.runtime.eviction import make_cold
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.runtime.rank_shift import readers_for
from dlio_benchmark.workloads.checkpoint.contents import reading_steps
from dlio_benchmark.workloads.checkpoint.figures import load_figures
from dlio_benchmark.workloads.checkpoint.placement.tier import Tiers
from dlio_benchmark.workloads.checkpoint.plan import Plan
from dlio_benchmark.workloads.checkpoint.record import Record
from dlio_benchmark.workloads.checkpoint.restore.in_order import RestorePoint


class CheckpointReader:
    """Every method is a collective."""

    def __init__(self, job: Job, tiers: Tiers, plan: Plan, sources: list[RestorePoint]) -> None:
        self.record = Record(job, "load", tiers.persistent.streamer.tuning)
        self.shifted = job.settings.checkpoint.recovery_rank_shift
        self._job, self._tiers, self._plan, self._sources = job, tiers, plan, sources
        keeps_data = tiers.persistent.storage.traits.keeps_data
        self._mode = job.settings.streaming.verify if keeps_data else "none"
        self._writers = {source.name: self._choose_writers(source) for source in sources}
        foreign = any(source.manifest is None for source in sources)
        self.verification = "none" if foreign else self._mode
        if self.verification == "none" and keeps_data:
            why = "the checkpoints have no manifest, as when DLIO wrote them" if foreign else "streaming.verify is none"
            job.warn("unverified", f"The content that was read was not checked: {why}.")

    def load(self, number: int) -> None:
        job, source = self._job, self._sources[(number - 1) % len(self._sources)]
        tier = (source.from_scratch and self._tiers.scratch) or self._tiers.persistent
        manifest, writers = source.manifest, self._writers[source.name]

        def prepare() -> list[TimedStep]:
            return [
                step
                for rank in writers
                for step in reading_steps(tier, source.name, self._plan, manifest, rank, self._mode)
            ]

        def read(watch: Stopwatch) -> None:
            watch.totals += counts
            for step in steps:
                step(watch)

        job.group.activity.enter(f"eviction before load {number}")
        steps = job.group.run(prepare)
        counts = make_cold(job, tier.storage, job.group.run(lambda: self._keys(tier.storage, source)))
        counts["scratch_ranks" if source.from_scratch else "persistent_ranks"] += bool(steps)
        phase = f"load {number} of {job.settings.checkpoint.num_checkpoints_read}"
        watch, tally = job.timed(phase, self._plan.size_bytes, tier.streamer.tuning.threads, read)
        chain_length = 1 + len(manifest.link.earlier if manifest and manifest.link else ())
        details = load_figures(tally, self._plan.size_bytes, chain_length) if job.settings.has_strategy else {}
        self.record.add(phase, source.name, watch, tally, details)

    def _keys(self, storage: Storage, source: RestorePoint) -> list[str]:
        """Of the files that this rank will read. The restart itself reports a lost link."""
        writers, manifest = self._writers[source.name], source.manifest
        if manifest and manifest.link:
            return [key for rank in writers for key in manifest.needed_keys(rank) if storage.size(key)]
        storage.refresh(source.name)
        return [f"{source.name}/{file.name}" for rank in writers for file in self._plan.files_of(rank)]

    def _choose_writers(self, source: RestorePoint) -> list[int]:
        """The ranks whose part this one reads."""
        job, rank, manifest = self._job, self._job.group.rank, source.manifest
        if not job.settings.checkpoint.recovery_rank_shift:
            return [rank]
        reader_of, notices = readers_for(job.cluster, (manifest.hosts, manifest.host_of_rank) if manifest else None)
        writers = [writer for writer, reader in enumerate(reader_of) if reader == rank]
        if self._is_node_local(source, writers):
            job.warn("rank_shift_impossible", "The reads were not shifted: hosts cannot see each other's files.")
            self.shifted = False
            return [rank]
        job.notices += notices
        self.shifted &= not any(notice.code == "rank_shift_impossible" for notice in notices)
        return writers

    def _is_node_local(self, source: RestorePoint, writers: list[int]) -> bool:
        group, storage = self._job.group, self._tiers.persistent.storage
        if source.manifest:
            return group.combine(source.host_bound or source.manifest.local_ranks is not None, or_)
        keys = [f"{source.name}/{file.name}" for rank in writers for file in self._plan.files_of(rank)]
        return group.combine(group.run(lambda: any(storage.size(key) is None for key in keys)), or_)
