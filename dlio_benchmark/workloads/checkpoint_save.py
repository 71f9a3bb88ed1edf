"""Saving checkpoints: clearing the way, the timed write, and the commit."""

import contextlib
from dataclasses import replace

from dlio_benchmark.checkpoint import manifest
from dlio_benchmark.checkpoint.manifest import Manifest
from dlio_benchmark.checkpoint.plan import Plan
from dlio_benchmark.errors import CorruptError
from dlio_benchmark.statscounter import Stopwatch
from dlio_benchmark.storage.base import Storage
from dlio_benchmark.streaming import Streamer
from dlio_benchmark.workloads.checkpoint_record import Record
from dlio_benchmark.workloads.claim import Claim, refusing
from dlio_benchmark.workloads.job import Job


class Saver:
    """Every method is a collective."""

    def __init__(self, job: Job, storage: Storage, streamer: Streamer, plan: Plan, names: list[str]) -> None:
        self.record = Record(job, "save", streamer.tuning)
        self.plan = plan
        self.kept: list[str] = []
        self._job, self._storage, self._streamer, self._names = job, storage, streamer, names
        self._durable = job.settings.checkpoint.fsync
        self._keep = min(job.settings.run.keep_checkpoints or len(names), len(names))
        self._claim = Claim(job, storage)
        hosts, local_ranks = tuple(host.name for host in job.cluster.hosts), None
        if self._claim.is_keeper and not self._claim.is_shared:
            local_ranks = self._claim.ranks
        self._template = Manifest("", plan, job.recipe, hosts, tuple(job.cluster.host_index), local_ranks)
        with refusing():
            self._earlier = job.group.run(self._find_earlier)
        self._claim.require_space(
            plan.bytes_by_rank[job.group.rank] * self._keep,
            sum(size for sizes in self._earlier.values() for size in sizes.values()),
            "Free some, or lower run.scale, run.keep_checkpoints or the number of checkpoints.",
        )
        if not self._durable and storage.traits.client_cache:
            job.warn("fsync_off", "checkpoint.fsync is off, so a write may have counted before it was durable.")

    def manifest_of(self, name: str) -> Manifest:
        return replace(self._template, name=name)

    def clear_earlier(self) -> None:
        """All at once, so that a run that is cut off never leaves a mix of its own and earlier checkpoints."""
        self._remove({name: list(sizes) for name, sizes in self._earlier.items()})

    def make_room(self) -> None:
        if len(self.kept) == self._keep:
            files = self.plan.files_of(self._job.group.rank)
            self._remove({self.kept.pop(0): [file.name for file in files]})

    def save(self, name: str) -> None:
        job, storage, stamp = self._job, self._storage, self.manifest_of(name)
        phase = f"save {self._names.index(name) + 1} of {len(self._names)}"
        files = [(file, stamp.payload_of(file.name)) for file in self.plan.files_of(job.group.rank)]

        def announce() -> None:
            storage.make_folder(name)
            manifest.store(storage, name, stamp, self._durable)

        def write(watch: Stopwatch) -> None:
            for file, payload in files:
                self._streamer.write(
                    storage, f"{name}/{file.name}", file.size_bytes, payload.fill, self._durable, watch
                )

        job.group.activity.enter(phase)
        self._claim.as_keeper(announce)
        watch, tally = job.timed(phase, self.plan.size_bytes, self._streamer.tuning.threads, write)
        self._claim.as_keeper(lambda: manifest.store(storage, name, replace(stamp, complete=True), self._durable))
        self.kept.append(name)
        self.record.add(name, watch, tally)
        # Evicted by the writer too, so that a reader on another host leaves nothing for a later run here.
        job.group.run(lambda: [storage.evict(f"{name}/{file.name}") for file, _ in files])

    def _find_earlier(self) -> dict[str, dict[str, int]]:
        """For each checkpoint to be replaced, the old files that fall to this rank, with their sizes.

        Those are the names that this run will write, and the names that an old manifest shows to be ours.
        """
        found = {}
        for name in self._names:
            own = {file.name for file in self.plan.files_of(self._job.group.rank)}
            if self._claim.is_keeper:
                with contextlib.suppress(CorruptError):
                    old = manifest.load(self._storage, name)
                    if old and (old.plan, old.local_ranks) != (self.plan, self._template.local_ranks):
                        own |= old.plan.file_names(old.local_ranks) - self.plan.file_names(self._claim.ranks)
            sizes = {file: self._storage.size(f"{name}/{file}") for file in own}
            found[name] = {file: size for file, size in sizes.items() if size is not None}
            self._job.group.activity.advance()
        return found

    def _remove(self, files_by_name: dict[str, list[str]]) -> None:
        """The manifest is marked first and removed last, so a half-removed checkpoint is never taken for whole."""
        group, storage = self._job.group, self._storage

        def mark() -> None:
            for name in files_by_name:
                with contextlib.suppress(CorruptError):
                    if (old := manifest.load(storage, name)) and old.complete:
                        manifest.store(storage, name, replace(old, complete=False), self._durable)
                group.activity.advance()

        def remove_own_files() -> None:
            for name, files in files_by_name.items():
                for file in files:
                    group.activity.file = storage.locate(f"{name}/{file}")
                    storage.remove(f"{name}/{file}")
                    group.activity.advance()

        def remove_folders() -> None:
            for name in files_by_name:
                storage.remove(f"{name}/{manifest.FILE_NAME}")
                storage.remove_folder(name)
                group.activity.advance()

        group.activity.enter("removing old checkpoints")
        self._claim.as_keeper(mark)
        group.run(remove_own_files)
        group.barrier()
        self._claim.as_keeper(remove_folders)
