"""The checkpoint benchmark: write every checkpoint, then read them back."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean

from dlio_benchmark.results import figures
from dlio_benchmark.results.summary import Outcome, local_stamp
from dlio_benchmark.runtime.eviction import at_risk, small_data
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.units import GIB, counted, format_size
from dlio_benchmark.workloads.checkpoint.encoding.incremental.memory import bytes_per_chunk, digest_bytes
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.outcome import checkpoint_outcome
from dlio_benchmark.workloads.checkpoint.placement.tier import Tiers
from dlio_benchmark.workloads.checkpoint.plan import checkpoint_name, plan_benchmark
from dlio_benchmark.workloads.checkpoint.restore.in_order import RestorePoint, find_sources
from dlio_benchmark.workloads.checkpoint.restore.newest import find_restarts
from dlio_benchmark.workloads.checkpoint.restore.reader import CheckpointReader
from dlio_benchmark.workloads.checkpoint.rules import HostLoad, check_rules


class Checkpointing:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._plan, notices = plan_benchmark(job.settings, job.group.size)
        job.notices += notices
        self._names = [checkpoint_name(step + 1) for step in range(job.settings.checkpoint.num_checkpoints_write)]
        self._tiers = Tiers(job, self._plan, writes=bool(self._names))
        self._saver = self._tiers.new_saver(self._names) if self._names else None
        self._sources = [] if self._saver else self._find_sources()
        self._reader: CheckpointReader | None = None

    def run(self) -> Outcome:
        job, options, tiers = self._job, self._job.settings.checkpoint, (self._tiers.persistent, self._tiers.scratch)
        buffers = " and ".join(str(tier.streamer.tuning) for tier in tiers if tier)
        started, pause_seconds = time.time(), 0.0  # the pause is between checkpoints, so none before the first
        job.say(
            f"{self._plan.describe(job.settings.incremental.is_on)} and {counted(len(job.cluster.hosts), 'host')}\n"
            f"{counted(len(self._names), 'write')} and {counted(options.num_checkpoints_read, 'read')} "
            f"in {self._tiers}\n"
            f"memory: {buffers} a rank" + "".join(self._digest_memory())
        )
        if saver := self._saver:
            saver.clear_earlier()
            for _ in self._names:
                saver.pause(pause_seconds)
                saver.save()
                pause_seconds = options.time_between_checkpoints
            saver.finish()
        if options.num_checkpoints_read:
            self._sources = self._sources or self._find_sources()
            self._tiers.tune_for_reading(self._sources[0])
            job.flush_caches()
            self._reader = CheckpointReader(job, self._tiers, self._plan, self._sources)
            for number in range(1, options.num_checkpoints_read + 1):
                job.pause(pause_seconds)
                self._reader.load(number)
                pause_seconds = options.time_between_checkpoints
        return self._outcome(started) if job.group.is_root else Outcome()

    def _digest_memory(self) -> Iterator[str]:
        settings, count = self._job.settings.incremental, len(self._names)
        if settings.is_on and count:
            size = format_size(digest_bytes(settings, count, max(self._plan.bytes_by_rank)))
            yield f", and up to {size} of digests ({bytes_per_chunk(settings, count)} bytes a chunk)"

    def _find_sources(self) -> list[RestorePoint]:
        job, saver, tiers = self._job, self._saver, self._tiers
        kept = range(len(self._names))[-saver.versions.keep :] if saver else range(0)
        if job.settings.has_strategy:
            scratch, names = tiers.scratch.storage if tiers.scratch else None, [self._names[number] for number in kept]
            sources = find_restarts(job, self._plan, tiers.persistent.storage, scratch, names)
            if not saver and (newest := sources[0].manifest) and newest.link:
                tiers.require_memory(newest.link.settings, 1)
            return sources
        if saver:
            return [RestorePoint(self._names[number], saver.folder.manifest(number)) for number in kept]
        return find_sources(job, tiers.persistent.storage, self._plan)

    def _outcome(self, started: float) -> Outcome:
        job, plan = self._job, self._plan
        records = [side.record for side in (self._saver, self._reader) if side]
        phases = {record.phase: record.figures() for record in records}
        if reader := self._reader:
            phases["load"] |= figures.read_figures(reader.record.tallies, reader.verification, reader.shifted)
        loads = [
            HostLoad(len(host.ranks), sum(plan.bytes_by_rank[rank] for rank in host.ranks), host.memory_bytes)
            for host in job.cluster.hosts
        ]
        if self._saver:
            manifest: Manifest | None = self._saver.folder.manifest(0)
            stored = [self._saver.versions.kept_bytes(load.checkpoint_bytes) for load in loads]
        else:
            manifest = self._sources[0].manifest
            stored = [
                load.checkpoint_bytes * (1 if manifest and manifest.link else len(self._sources)) for load in loads
            ]
        outcome = checkpoint_outcome(job, plan, phases, manifest)
        outcome.sections["checkpointing"]["rules"] = [
            asdict(rule) for rule in check_rules(job.settings, plan, loads, job.shares_file_system)
        ]
        outcome.sections |= {
            "epochs": 0,
            "num_files_train": 8,  # DLIO's defaults, which its checkpoint runs carry and mlpstorage reads
            "num_files_eval": 0,
            "num_samples_per_file": 1,
            "data_size_per_host_GB": fmean(stored) / GIB,
            "potential_caching": list(map(int, at_risk(job.cluster, stored))),
        }
        if self._tiers.persistent.storage.traits.keeps_data:
            outcome.notices += small_data(job.cluster, stored)
        spans = {key: stats for record in records for key, stats in record.epoch_stats.items()}
        outcome.epoch_stats = {"1": {"start": local_stamp(started), **spans, "end": local_stamp(time.time())}}
        return outcome
