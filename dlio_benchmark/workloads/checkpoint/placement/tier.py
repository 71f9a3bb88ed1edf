"""The folders that a job's checkpoints go through, and the saver that suits them."""

from dataclasses import replace
from functools import partial

from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.config.strategy import IncrementalSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.storage import open_storage
from dlio_benchmark.io.storage.base import Storage, true_location
from dlio_benchmark.io.streaming import Streamer, Tuning, tune
from dlio_benchmark.machine import same_file_system
from dlio_benchmark.runtime.claim import Claim
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.workloads.checkpoint.contents import Tier
from dlio_benchmark.workloads.checkpoint.earlier import stored_coverages
from dlio_benchmark.workloads.checkpoint.encoding.incremental.memory import require_memory
from dlio_benchmark.workloads.checkpoint.placement.direct import Saver
from dlio_benchmark.workloads.checkpoint.placement.tiered import TieredSaver
from dlio_benchmark.workloads.checkpoint.plan import Plan
from dlio_benchmark.workloads.checkpoint.restore.in_order import RestorePoint
from dlio_benchmark.workloads.checkpoint.versions import Versions

_SCRATCH_SHARE = 0.25  # of streaming.memory_limit; local calls need smaller buffers than remote ones


class Tiers:
    def __init__(self, job: Job, plan: Plan, writes: bool) -> None:
        settings = job.settings
        self._job, self._plan = job, plan
        storages, self._shares = [job.open_storage(settings.checkpoint.checkpoint_folder)], [1.0]
        if settings.tiering.is_on:
            folder, write_behind = settings.tiering.scratch_folder, settings.streaming.write_behind
            local = job.group.run(
                lambda: open_storage(StorageSettings(), folder, job.group.activity, write_behind=write_behind)
            )
            job.group.run(lambda: self._check_apart(local, storages[0]))
            storages, self._shares = [storages[0], local], [1 - _SCRATCH_SHARE, _SCRATCH_SHARE]
        # The claims come first, as they find out what each mount can do.
        self._claims = [Claim(job, each, partial(stored_coverages, each)) for each in storages] if writes else []
        self._tiers = [
            Tier(storage, Streamer(self._tuning(storage, share, writes), job.group.activity))
            for storage, share in zip(storages, self._shares, strict=True)
        ]
        for tier in self._tiers:
            job.group.defer(tier.streamer.close)
        self.persistent = self._tiers[0]
        self.scratch = self._tiers[1] if settings.tiering.is_on else None

    def tune_for_reading(self, source: RestorePoint) -> None:
        """Once nothing more will be written. A job that wrote nothing learns from a file what the mount needs."""
        group, names = self._job.group, (source.manifest or self._plan).file_names([self._job.group.rank])
        if names and not self._claims:
            group.run(lambda: self.persistent.storage.try_reading(f"{source.name}/{min(names)}"))
        for tier, share in zip(self._tiers, self._shares, strict=True):
            tier.streamer.retune(self._tuning(tier.storage, share, writes=False))

    def __str__(self) -> str:
        through = f", through {self.scratch.storage.locate()}" if self.scratch else ""
        return f"{self.persistent.storage.locate()}{through}"

    def new_saver(self, names: list[str]) -> Saver:
        self.require_memory(self._job.settings.incremental, len(names))
        if self.scratch:
            return TieredSaver(self._job, self.persistent, self.scratch, self._claims, self._plan, names)
        return Saver(self._job, self.persistent, self._claims[0], self._plan, names)

    def require_memory(self, settings: IncrementalSettings, versions: int) -> None:
        for host in self._job.cluster.hosts if self._job.group.is_root else ():
            states = [self._plan.bytes_by_rank[rank] for rank in host.ranks]
            require_memory(settings, versions, states, host.memory_limit_bytes)
        self._job.group.barrier()

    def _tuning(self, storage: Storage, share: float, writes: bool) -> Tuning:
        job, settings, traits = self._job, self._job.settings, storage.traits
        largest_bytes, spares = self._plan.largest_file_bytes, settings.incremental.is_on
        if settings.incremental.is_on:
            largest_bytes = Versions(settings, 1).expected_bytes(0, max(self._plan.bytes_by_rank))
        streaming = settings.streaming
        if writes and not traits.random_writes:
            if (streaming.threads or 1) > 1:
                job.warn(
                    "sequential_writes", "This mount takes only sequential writes, so each rank wrote with one thread."
                )
            streaming = replace(streaming, threads=1)
        cpus = job.cluster.own_cpus(job.group.rank)
        traits = traits.for_writing() if writes else traits.for_reading()
        tuning = tune(streaming, traits, cpus, largest_bytes, share, spares)
        if tuning.threads < (streaming.threads or 0):
            job.warn("threads_reduced", f"The memory limit holds buffers for only {tuning.threads} threads.")
        job.require_buffer_memory(tuning)
        return tuning

    def _check_apart(self, scratch: Storage, persistent: Storage) -> None:
        if true_location(scratch) == true_location(persistent):
            message = "tiering.scratch_folder is the checkpoint folder. Choose one on faster storage."
            raise InputError(message, scratch.locate())
        if self._job.group.is_root and same_file_system(scratch.locate(), persistent.locate()):
            self._job.warn("scratch_not_apart", "Scratch is on the checkpoint folder's own file system.")
