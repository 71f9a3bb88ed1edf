"""A run's checkpoints in one folder: clearing the way for them, announcing, committing and removing them."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import replace

from dlio_benchmark.checkpoint import manifest
from dlio_benchmark.checkpoint.manifest import Link, Manifest
from dlio_benchmark.checkpoint.plan import Plan
from dlio_benchmark.checkpoint.verify import stored_names
from dlio_benchmark.checkpoint.versions import Versions
from dlio_benchmark.errors import CorruptError, InputError, StorageError
from dlio_benchmark.group.sideline import Team
from dlio_benchmark.storage.base import Storage
from dlio_benchmark.workloads.claim import Claim, refusing
from dlio_benchmark.workloads.job import Job


def _layout_of(stamp: Manifest) -> tuple[object, ...]:
    """Equal for checkpoints whose files have the same names."""
    return stamp.plan, stamp.local_ranks, bool(stamp.link)


class Shelf:
    """Checkpoints go by their number in `names`. Every method that touches storage is a collective."""

    def __init__(self, job: Job, storage: Storage, plan: Plan, names: list[str], drains_to: str | None = None) -> None:
        self._team: Team = job.group
        self._job, self._storage, self._names = job, storage, names
        self.versions = Versions(job.settings, len(names))
        self._durable = job.settings.checkpoint.fsync
        self._claim = Claim(job, storage)
        self._oldest = 0
        hosts, local_ranks = tuple(host.name for host in job.cluster.hosts), None
        if self._claim.is_keeper and not self._claim.is_shared:
            local_ranks = self._claim.ranks
        self._template = Manifest(
            "",
            plan,
            job.recipe,
            hosts,
            tuple(job.cluster.host_index),
            local_ranks,
            run_started_utc=job.started_utc,
            drains_to=drains_to,
        )
        with refusing():
            self._earlier = job.group.run(self._find_earlier)

    def worked_by(self, team: Team, storage: Storage) -> "Shelf":
        """For other threads to take over, once the earlier checkpoints are cleared."""
        other = copy.copy(self)
        other._team, other._storage = team, storage
        return other

    def stamp(self, number: int) -> Manifest:
        settings, earlier = self._job.settings.incremental, self._names[self.versions.chain_start(number) : number]
        link = Link(settings, number, tuple(earlier)) if settings.is_on else None
        return replace(self._template, name=self._names[number], link=link)

    def require_space(self, own_bytes: int, remedy: str) -> None:
        replaced_bytes = sum(size for sizes in self._earlier.values() for size in sizes.values())
        self._claim.require_space(own_bytes, replaced_bytes, remedy)

    def clear_earlier(self) -> None:
        """All at once, so that a run that is cut off never leaves a mix of its own and earlier checkpoints."""
        self._remove({name: list(sizes) for name, sizes in self._earlier.items()})

    def announce(self, number: int) -> None:
        def step() -> None:
            self._team.activity.file = self._storage.locate(self._names[number])
            self._storage.make_folder(self._names[number])
            self._store(self._names[number], self.stamp(number))

        self._claim.as_keeper(step, self._team)

    def commit(self, number: int) -> None:
        whole = replace(self.stamp(number), complete=True)
        self._claim.as_keeper(lambda: self._store(whole.name, whole), self._team)

    def retire_before(self, newest: int) -> None:
        """Apply `run.keep_checkpoints`."""
        self.keep_from(newest + 1 - self.versions.keep)

    def keep_from(self, number: int) -> None:
        """Remove what neither this checkpoint nor any later one needs."""
        if (start := self.versions.chain_start(number)) > self._oldest:
            stamps = map(self.stamp, range(self._oldest, start))
            self._remove({stamp.name: list(stamp.file_names([self._job.group.rank])) for stamp in stamps})
            self._oldest = start

    def evict(self, number: int) -> None:
        """By the writer too, so that a reader on another host leaves nothing for a later run here."""
        if number >= self._oldest:
            keys = self.stamp(number).own_keys(self._job.group.rank)
            self._team.run(lambda: [self._storage.evict(key) for key in keys])

    def _find_earlier(self) -> dict[str, dict[str, int]]:
        """For each checkpoint to be replaced, the old files that fall to this rank, with their sizes.

        Those are the model's files, which DLIO may have written, and those that an old manifest shows to be ours.
        """
        found, storage, plan, rank = {}, self._storage, self._template.plan, self._job.group.rank
        layout, shared = self.stamp(0), None
        for name in self._names:
            own = plan.file_names([rank])
            if layout.link and storage.size(f"{name}/{manifest.FILE_NAME}") is not None:
                own |= layout.file_names([rank])
            if self._claim.is_keeper:
                with contextlib.suppress(CorruptError):
                    old = manifest.load(storage, name)
                    if old and _layout_of(old) != _layout_of(layout):
                        shared = shared or plan.file_names(self._claim.ranks) | layout.file_names(self._claim.ranks)
                        own |= old.file_names(old.local_ranks) - shared
            found[name] = self._sizes(name, own)
            self._job.group.activity.advance()
        if self._claim.is_keeper:
            with contextlib.suppress(StorageError):  # a job that only writes need not have the right to list
                found |= {old.name: self._sizes(old.name, old.file_names(old.local_ranks)) for old in self._orphans()}
        return found

    def _orphans(self) -> Iterator[Manifest]:
        """Ours under other names that go with those replaced: increments on them, and their copies in scratch."""
        replaced, target = set(self._names), self._template.drains_to
        for name in stored_names(self._storage):
            with contextlib.suppress(CorruptError, InputError):
                old = None if name in replaced else manifest.load(self._storage, name)
                builds_on = old.link.earlier if old and old.link else ()
                if (
                    old
                    and old.name == name
                    and (replaced.intersection(builds_on) or (target and old.drains_to == target))
                ):
                    yield old
            self._job.group.activity.advance()

    def _store(self, name: str, stamp: Manifest) -> None:
        self._team.activity.file = self._storage.locate(f"{name}/{manifest.FILE_NAME}")
        manifest.store(self._storage, name, stamp, self._durable)

    def _sizes(self, name: str, files: set[str]) -> dict[str, int]:
        return {file: size for file in files if (size := self._storage.size(f"{name}/{file}")) is not None}

    def _remove(self, files_by_name: dict[str, list[str]]) -> None:
        """The manifest is marked first and removed last, so a half-removed checkpoint is never taken for whole."""
        team, storage = self._team, self._storage

        def mark() -> None:
            for name in reversed(files_by_name):  # an increment before what it builds on
                with contextlib.suppress(CorruptError):
                    if (old := manifest.load(storage, name)) and old.complete:
                        self._store(name, replace(old, complete=False))
                team.activity.advance()

        def remove_own_files() -> None:
            for name, files in files_by_name.items():
                for file in files:
                    team.activity.file = storage.locate(f"{name}/{file}")
                    storage.remove(f"{name}/{file}")
                    team.activity.advance()

        def remove_folders() -> None:
            for name in files_by_name:
                storage.remove(f"{name}/{manifest.FILE_NAME}")
                storage.remove_folder(name)
                team.activity.advance()

        team.activity.enter("removing old checkpoints")
        self._claim.as_keeper(mark, team)
        team.run(remove_own_files)
        team.barrier()
        self._claim.as_keeper(remove_folders, team)
