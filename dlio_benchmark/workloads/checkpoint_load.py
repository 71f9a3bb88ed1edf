"""Loading checkpoints: finding them, choosing who reads what, making the read cold, and the timed read."""

import itertools
from collections import Counter
from dataclasses import asdict, dataclass
from operator import or_

from dlio_benchmark.checkpoint import manifest
from dlio_benchmark.checkpoint.manifest import Manifest
from dlio_benchmark.checkpoint.plan import File, Plan
from dlio_benchmark.checkpoint.verify import holds_checkpoint, stored_names
from dlio_benchmark.config.load import flatten
from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.statscounter import Stopwatch
from dlio_benchmark.storage.base import Storage
from dlio_benchmark.streaming import Streamer, checker
from dlio_benchmark.units import counted
from dlio_benchmark.workloads.checkpoint_record import Record
from dlio_benchmark.workloads.claim import refusing
from dlio_benchmark.workloads.cold import make_cold
from dlio_benchmark.workloads.job import Job
from dlio_benchmark.workloads.shift import readers_for


@dataclass(frozen=True)
class Source:
    name: str
    manifest: Manifest | None  # None for a checkpoint that DLIO wrote


def find_sources(job: Job, storage: Storage, plan: Plan) -> list[Source]:
    """The checkpoints that a read-only job will read. Rank 0 lists the folder, and each host confirms."""
    group, reads = job.group, job.settings.checkpoint.num_checkpoints_read
    wanted = min(reads, job.settings.run.keep_checkpoints or reads)

    def find() -> list[Source]:
        with refusing():
            names = [name for name in stored_names(storage) if holds_checkpoint(storage, name)]
        if len(names) < wanted:
            raise InputError(
                f"{counted(reads, 'read')} asked for, but the folder holds {counted(len(names), 'checkpoint')}. "
                "Write more first, lower checkpoint.num_checkpoints_read, or go round them with run.keep_checkpoints.",
                storage.locate(),
            )
        return [_checked_source(storage, name, plan) for name in names[:wanted]]

    def confirm() -> None:
        for source in sources:
            here = manifest.load_whole(storage, source.name)
            if (here and here.recipe) != (source.manifest and source.manifest.recipe):
                raise CorruptError(
                    "this host does not hold the checkpoint that rank 0 sees. Mount the same folder everywhere; "
                    "with node-local folders, place the ranks as they were placed for writing.",
                    storage.locate(source.name),
                )

    def check_foreign() -> None:
        """With no manifest, only names and sizes can show another shape."""
        for source, file in itertools.product(sources, plan.files_of(group.rank)):
            key = f"{source.name}/{file.name}"
            if not source.manifest and (size := storage.size(key)) != file.size_bytes:
                found = "is missing" if size is None else f"has {size} bytes, not {file.size_bytes}"
                raise CorruptError(
                    f"the file {found}. It is damaged, or was written with another model or rank count.",
                    storage.locate(key),
                )

    group.activity.enter("the checks before the run")
    sources = group.from_root(find)
    if job.cluster.leads_host(group.rank) and not group.is_root:
        group.run(confirm)
    group.barrier()
    group.run(check_foreign)
    recipes = {source.manifest.recipe for source in sources if source.manifest}
    for recipe in recipes:
        job.note_payload(recipe)
    if len(recipes) > 1:
        job.warn("mixed_checkpoints", f"The checkpoints come from {len(recipes)} different runs.")
    return sources


def _checked_source(storage: Storage, name: str, plan: Plan) -> Source:
    found, where = manifest.load_whole(storage, name), storage.locate(name)
    if found is None:
        stored = {file for file in storage.list(name) if file.endswith("_states.pt")}
        if not plan.subset and (extra := sorted(stored - plan.file_names())):
            message = (
                f"it holds {extra[0]}, so it was written with another model or rank count. Read it as it was written."
            )
            raise InputError(message, where)
    elif found.name != name:
        raise CorruptError(f"it holds {found.name}. It was copied or renamed; write it again.", where)
    elif not found.plan.has_same_files(plan):
        written, asked = flatten(asdict(found.plan)), flatten(asdict(plan))
        changes = "; ".join(
            f"{key} was {written[key]}, and is now {asked[key]}" for key in asked if written[key] != asked[key]
        )
        raise InputError(
            f"it was written with another model or rank count ({changes}). Read it as it was written.", where
        )
    return Source(name, found)


class Loader:
    """Every method is a collective."""

    def __init__(self, job: Job, storage: Storage, streamer: Streamer, plan: Plan, sources: list[Source]) -> None:
        self.record = Record(job, "load", streamer.tuning)
        self.shifted = job.settings.checkpoint.recovery_rank_shift
        self._job, self._storage, self._streamer, self._plan, self._sources = job, storage, streamer, plan, sources
        self._mode = job.settings.streaming.verify if storage.traits.keeps_data else "none"
        self._files = {source.name: self._choose_files(source) for source in sources}
        self._cache_counts: Counter[str] = Counter()
        foreign = any(source.manifest is None for source in sources)
        self.verification = "none" if foreign else self._mode
        if self.verification == "none" and storage.traits.keeps_data:
            why = "the checkpoints have no manifest, as when DLIO wrote them" if foreign else "streaming.verify is none"
            job.warn("unverified", f"The content that was read was not checked: {why}.")

    def make_cold(self, number: int) -> None:
        name = self._source(number).name
        self._job.group.activity.enter(f"eviction before load {number}")
        files = {f"{name}/{file.name}": file.size_bytes for file in self._files[name]}
        self._cache_counts = make_cold(self._job, self._storage, files.items())

    def load(self, number: int) -> None:
        job, source = self._job, self._source(number)
        stamp, files = source.manifest, self._files[source.name]
        checks = [checker(stamp.payload_of(file.name), self._mode) if stamp else None for file in files]

        def read(watch: Stopwatch) -> None:
            watch.totals += self._cache_counts
            for file, check in zip(files, checks, strict=True):
                self._streamer.read(self._storage, f"{source.name}/{file.name}", file.size_bytes, check, watch)

        phase = f"load {number} of {job.settings.checkpoint.num_checkpoints_read}"
        self.record.add(source.name, *job.timed(phase, self._plan.size_bytes, self._streamer.tuning.threads, read))

    def _source(self, number: int) -> Source:
        return self._sources[(number - 1) % len(self._sources)]

    def _choose_files(self, source: Source) -> list[File]:
        job, rank = self._job, self._job.group.rank
        if not job.settings.checkpoint.recovery_rank_shift:
            return self._plan.files_of(rank)
        stamp = source.manifest
        reader_of, notices = readers_for(job.cluster, (stamp.hosts, stamp.host_of_rank) if stamp else None)
        files = [
            file for writer, reader in enumerate(reader_of) if reader == rank for file in self._plan.files_of(writer)
        ]
        if self._is_node_local(source, files):
            job.warn("rank_shift_impossible", "The reads were not shifted: hosts cannot see each other's files.")
            self.shifted = False
            return self._plan.files_of(rank)
        job.notices += notices
        self.shifted &= not any(notice.code == "rank_shift_impossible" for notice in notices)
        return files

    def _is_node_local(self, source: Source, files: list[File]) -> bool:
        group = self._job.group
        if source.manifest:
            return group.combine(source.manifest.local_ranks is not None, or_)
        unseen = group.run(lambda: any(self._storage.size(f"{source.name}/{file.name}") is None for file in files))
        return group.combine(unseen, or_)
