"""The folders that a job's checkpoints go through, and the saver that suits them."""

from dlio_benchmark.checkpoint.contents import Tier
from dlio_benchmark.checkpoint.plan import Plan
from dlio_benchmark.checkpoint.versions import Versions
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.config.strategy import IncrementalSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.incremental.memory import require_memory
from dlio_benchmark.machine import same_file_system
from dlio_benchmark.storage import open_storage
from dlio_benchmark.storage.base import Storage, true_location
from dlio_benchmark.workloads.checkpoint_save import Saver
from dlio_benchmark.workloads.checkpoint_tiered import TieredSaver
from dlio_benchmark.workloads.job import Job

_SCRATCH_SHARE = 0.25  # of streaming.memory_limit; local calls need smaller buffers than remote ones


class Tiers:
    def __init__(self, job: Job, plan: Plan) -> None:
        settings = job.settings
        self._job, self._plan = job, plan
        largest_bytes, spares = plan.largest_file_bytes, settings.incremental.is_on
        if settings.incremental.is_on:
            largest_bytes = Versions(settings, 1).expected_bytes(0, max(plan.bytes_by_rank))
        storage = job.open_storage(settings.checkpoint.checkpoint_folder)
        share = 1 - _SCRATCH_SHARE * settings.tiering.is_on
        self.persistent = Tier(storage, job.new_streamer(storage, largest_bytes, share, spares))
        self.scratch: Tier | None = None
        if settings.tiering.is_on:
            local = job.group.run(
                lambda: open_storage(StorageSettings(), settings.tiering.scratch_folder, job.group.activity)
            )
            job.group.run(lambda: self._check_apart(local, storage))
            self.scratch = Tier(local, job.new_streamer(local, largest_bytes, _SCRATCH_SHARE, spares))

    def __str__(self) -> str:
        through = f", through {self.scratch.storage.locate()}" if self.scratch else ""
        return f"{self.persistent.storage.locate()}{through}"

    def new_saver(self, names: list[str]) -> Saver:
        self.require_memory(self._job.settings.incremental, len(names))
        if self.scratch:
            return TieredSaver(self._job, self.persistent, self.scratch, self._plan, names)
        return Saver(self._job, self.persistent, self._plan, names)

    def require_memory(self, settings: IncrementalSettings, versions: int) -> None:
        for host in self._job.cluster.hosts if self._job.group.is_root else ():
            states = [self._plan.bytes_by_rank[rank] for rank in host.ranks]
            require_memory(settings, versions, states, host.memory_bytes)
        self._job.group.barrier()

    def _check_apart(self, scratch: Storage, persistent: Storage) -> None:
        if true_location(scratch) == true_location(persistent):
            message = "tiering.scratch_folder is the checkpoint folder. Choose one on faster storage."
            raise InputError(message, scratch.locate())
        if self._job.group.is_root and same_file_system(scratch.locate(), persistent.locate()):
            self._job.warn("scratch_not_apart", "Scratch is on the checkpoint folder's own file system.")
