"""A run's checkpoints in one folder: clearing the way for them, announcing, committing and removing them."""

import copy
from collections.abc import Iterable
from dataclasses import replace

from dlio_benchmark.errors import StorageError
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.mpi.background import Team
from dlio_benchmark.runtime.checks import refusing
from dlio_benchmark.runtime.claim import Claim
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.ownership.proof import Examiner, NotOurs, foreign_manifests, remove_manifest
from dlio_benchmark.runtime.ownership.uploads import abort_own_uploads
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.coverage import coverage_of
from dlio_benchmark.workloads.checkpoint.earlier import EarlierCheckpoints, load_if_sound
from dlio_benchmark.workloads.checkpoint.encoding.choice import encoding_of
from dlio_benchmark.workloads.checkpoint.manifests import ChainLink, Manifest
from dlio_benchmark.workloads.checkpoint.names import Names
from dlio_benchmark.workloads.checkpoint.plan import Plan
from dlio_benchmark.workloads.checkpoint.stored import stored_names
from dlio_benchmark.workloads.checkpoint.versions import Versions


class CheckpointFolder:
    """Checkpoints go by their number in `names`. Every method that touches storage is a collective."""

    def __init__(
        self,
        context: RunContext,
        storage: Storage,
        claim: Claim,
        plan: Plan,
        names: Names,
        drains_to: str | None = None,
    ) -> None:
        self._team: Team = context.group
        self._context, self._storage, self._names = context, storage, names
        self.versions = Versions(context.settings, len(names))
        self._durable = context.settings.checkpoint.fsync
        self._claim = claim
        self._oldest = 0
        hosts, local_ranks = tuple(host.name for host in context.cluster.hosts), None
        if self._claim.is_folder_owner and not self._claim.is_shared:
            local_ranks = self._claim.ranks
        self._template = Manifest(
            "",
            plan,
            context.recipe,
            hosts,
            tuple(context.cluster.host_index),
            local_ranks,
            run_started_utc=context.recorder.started_utc,
            drains_to=drains_to,
        )

    def prepare(self, own_bytes: int, remedy: str) -> None:
        """Find the old files in the way. Refuse unless they are ours, and there is room for each rank's bytes."""
        with refusing():
            self._earlier = self._context.run(self._find_earlier)
        replaced_bytes = sum(size for sizes in self._earlier.values() for size in sizes.values())
        self._claim.require_space(own_bytes, replaced_bytes, remedy)

    def worked_by(self, team: Team, storage: Storage) -> "CheckpointFolder":
        """For other threads to take over, once the earlier checkpoints are cleared."""
        other = copy.copy(self)
        other._team, other._storage = team, storage
        return other

    def manifest(self, number: int) -> Manifest:
        settings = self._context.settings.incremental
        earlier = (self._names[each] for each in range(self.versions.chain_start(number), number))
        link = ChainLink(settings, number, tuple(earlier)) if settings.is_on else None
        return replace(self._template, name=self._names[number], link=link)

    def clear_earlier(self) -> None:
        """All at once, so that a run that is cut off never leaves a mix of its own and earlier checkpoints."""
        self._remove({name: list(sizes) for name, sizes in self._earlier.items()})

    def announce(self, number: int) -> None:
        def step() -> None:
            self._team.activity.file = self._storage.locate(self._names[number])
            self._storage.make_folder(self._names[number])
            foreign = foreign_manifests(self._storage, f"{self._names[number]}/{manifests.FILE_NAME}")
            if foreign and not self._context.settings.run.replace_unmarked:
                message = "something else made this file during the run. Give each job a folder of its own."
                raise StorageError(message, self._storage.locate(foreign[0]))
            self._store(self._names[number], self.manifest(number))

        self._claim.as_folder_owner(step, self._team)
        self._team.run(lambda: self._storage.refresh(self._names[number]))

    def commit(self, number: int) -> None:
        whole = replace(self.manifest(number), complete=True)
        self._claim.as_folder_owner(lambda: self._store(whole.name, whole), self._team)

    def apply_keep_limit(self, newest: int) -> None:
        """Remove what lies beyond `run.keep_checkpoints`, counting back from that checkpoint."""
        self.keep_from(newest + 1 - self.versions.keep)

    def keep_from(self, number: int) -> None:
        """Remove what neither this checkpoint nor any later one needs."""
        if (start := self.versions.chain_start(number)) > self._oldest:
            self._team.activity.enter("removing old checkpoints")
            retired = [self.manifest(each) for each in range(self._oldest, start)]
            files = self._team.run(lambda: {manifest.name: self._unchanged_keys(manifest) for manifest in retired})
            self._team.barrier()
            self._remove(files)
            self._oldest = start

    def evict(self, number: int) -> None:
        """By the writer too, so that a reader on another host leaves nothing for a later run here."""
        if number >= self._oldest:
            manifest = self.manifest(number)
            keys = encoding_of(manifest).own_keys(manifest, self._context.rank)
            self._team.run(lambda: [self._storage.evict(key) for key in keys])

    def _find_earlier(self) -> dict[str, dict[str, int]]:
        """For each checkpoint to be replaced, the size of each old file that falls to this rank, by key."""
        context, claim = self._context, self._claim
        search = EarlierCheckpoints(
            self._storage, self.manifest(0), context.settings.run.replace_unmarked, context.activity
        )
        ranks, found = claim.ranks, {}
        for name in self._names_in_the_way():
            own = search.own_files(name, context.rank)
            others = search.other_files(name, ranks) if claim.is_folder_owner else None
            if own or others is not None:
                found[name] = own | (others or {})
        return found | (search.dependents(self._names) if claim.is_folder_owner else {})

    def _names_in_the_way(self) -> Iterable[str]:
        if not self._names.is_endless:
            return map(self._names.__getitem__, range(len(self._names)))
        return filter(self._names.__contains__, stored_names(self._storage))

    def _unchanged_keys(self, manifest: Manifest) -> list[str]:
        """This rank's files of one of this run's checkpoints. A long run gives others time to write here too."""
        coverage = coverage_of(manifest.name, replace(manifest, complete=True), [self._context.rank])
        self._storage.refresh(manifest.name)
        try:
            Examiner(self._storage, coverage, self._team.activity).require_ours(coverage.files(), "")
        except NotOurs as error:
            message = (
                "it is no longer as this run wrote it, so it was not removed. "
                "Check the storage, and that nothing else writes here."
            )
            raise StorageError(message, error.file) from None
        return [file.key for file in coverage.files()]

    def _store(self, name: str, manifest: Manifest) -> None:
        self._team.activity.file = self._storage.locate(f"{name}/{manifests.FILE_NAME}")
        manifests.store(self._storage, name, manifest, self._durable)

    def _remove(self, keys_by_name: dict[str, list[str]]) -> None:
        """The manifest is marked first and removed last, so a half-removed checkpoint is never taken for whole."""
        team, storage = self._team, self._storage

        def mark() -> None:
            for name in reversed(keys_by_name):  # an increment before what it builds on
                old = load_if_sound(storage, name)
                if old and old.complete:
                    self._store(name, replace(old, complete=False))
                elif old:
                    abort_own_uploads(storage, coverage_of(name, old))
                team.activity.advance()

        def remove_own_files() -> None:
            for keys in keys_by_name.values():
                for key in keys:
                    team.activity.file = storage.locate(key)
                    storage.remove(key)
                    team.activity.advance()

        def remove_folders() -> None:
            for name in keys_by_name:
                remove_manifest(storage, f"{name}/{manifests.FILE_NAME}")
                storage.remove_folder(name)
                team.activity.advance()

        team.activity.enter("removing old checkpoints")
        self._claim.as_folder_owner(mark, team)
        team.run(remove_own_files)
        team.barrier()
        self._claim.as_folder_owner(remove_folders, team)
