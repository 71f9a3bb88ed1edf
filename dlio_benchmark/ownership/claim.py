"""The one cycle of every workload's files: claim the folder, check what is in the way, remove it, announce, commit.

A manifest is stored before its files exist, is marked unfinished before any of them is removed, and goes last. So a
crash at any moment leaves nothing that passes for whole, and nothing that a rerun cannot prove to be the benchmark's.
"""

import contextlib
import copy
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import or_
from typing import TypeVar

from dlio_benchmark import machine
from dlio_benchmark.activity import CHECKS
from dlio_benchmark.errors import CorruptError, FullError, InputError, MissingError, StorageError, refusing
from dlio_benchmark.io.storage.base import MountAbilities, Storage
from dlio_benchmark.mpi.background import Team
from dlio_benchmark.mpi.cluster import Place
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.notices import Notice
from dlio_benchmark.ownership.lease import Fence, Holder, Lease, Terms, stored_leases
from dlio_benchmark.ownership.proof import (
    ListedFile,
    ManifestFiles,
    NotOurs,
    OwnershipChecker,
    Usage,
    abort_own_uploads,
    finished_at,
    foreign_manifests,
    ignore,
    remove_manifest,
)
from dlio_benchmark.ownership.room import Room, is_full, make_room

T = TypeVar("T")


@dataclass
class Claimant:
    """What all the claims of one run share, on one rank."""

    group: Group
    place: Place
    run_id: str
    started_utc: str
    room: Room = field(default_factory=Room)
    dead_jobs: set[str] = field(default_factory=set)
    leases: list[Lease] = field(default_factory=list)

    def holder(self) -> Holder:
        """A collective: this rank, as a lease describes it."""
        own = Holder(machine.user(), self.group.host, os.getpid(), self.started_utc)
        if self.place.host_count > 1:
            return own
        processes = self.group.combine({(machine.pid_space(), own.pid)}, or_)
        if {space for space, _ in processes} != {machine.pid_space()}:
            return own
        return replace(own, pid_space=machine.pid_space(), pids=tuple(sorted(pid for _, pid in processes)))

    @contextlib.contextmanager
    def blaming_lost_leases(self) -> Iterator[None]:
        """Data that is wrong or gone is no fault of the storage's if another job has taken the folder."""
        try:
            yield
        except (CorruptError, MissingError):
            with contextlib.suppress(StorageError):
                for lease in self.leases:
                    self.group.run(lease.confirm)
            raise

    def require_room(self) -> list[Notice]:
        """A collective, once every claim has reserved its room."""
        self.group.activity.enter(CHECKS)
        return self.group.combine(self.room.require(), lambda first, second: first or second)


class Claim:
    """A run's hold on the files of one `scope` in a folder, until the run ends. Every public method is a collective.

    The first of the ranks that see one folder is its owner: it holds the lease, and writes the manifests. In node-local
    folders each host has its own.
    """

    def __init__(self, claimant: Claimant, storage: Storage, scope: str) -> None:
        self.abilities = MountAbilities()
        self._claimant, self._storage, self._scope = claimant, storage, scope
        self._group = claimant.group
        self._team: Team = claimant.group
        self._lease: Lease | None = None
        self._fence: Fence | None = None  # of a rank that is not the owner
        self.made_folder = False

    def take_for_reading(self) -> None:
        """Readers share. On storage that they cannot write to, they go without a lease."""
        self._take("read", lambda: None)

    def take_for_writing(self, earlier: Callable[[], Iterable[ManifestFiles]]) -> None:
        """It also finds out what the mount can do. `earlier` gives what was left here; it is asked on a full disk."""
        group, storage, abilities = self._group, self._storage, MountAbilities()
        self._take("write", lambda: make_room(storage, earlier, group.activity))
        if self._claimant.place.leads_host:
            with refusing(), contextlib.suppress(FullError):
                abilities = group.run(storage.try_abilities)
        self.abilities = group.combine(abilities, MountAbilities.__and__)
        storage.adapt(self.abilities)
        if not self.is_folder_owner:
            self._fence = Fence(group.activity, storage.locate(), writes=True)

    def keep_for_reading(self) -> None:
        """Once a writer will change nothing more, other readers may join it."""
        self._group.barrier()
        if writing := self._lease:
            with contextlib.suppress(FullError):  # then it keeps the one that it has
                self._group.run((reading := self._new_lease("read")).acquire)
                self._lease = reading
                self._group.run(writing.release)
        if self._fence:
            self._group.run(self._fence.stop)
            self._fence = None

    def worked_by(self, team: Team, storage: Storage) -> "Claim":
        """For background threads, which may announce, commit, check and remove."""
        other = copy.copy(self)
        other._team, other._storage = team, storage
        return other

    def read_once(self, step: Callable[[], T], for_others: Callable[[T], T] | None = None) -> T:
        """For manifests and listings: each folder's owner runs the step, and its ranks get what is `for_others`."""
        with refusing():
            return self._group.from_first(self.ranks, step, for_others)

    def reserve(self, stage: str, needed: Usage, replaced: Usage, remedy: str, is_kept: bool = True) -> None:
        """Each rank gives what it will make, and what it will remove first. `Claimant.require_room` judges the sum."""

        def add(first: dict[int, list[Usage]], second: dict[int, list[Usage]]) -> dict[int, list[Usage]]:
            shared = {key: [*map(Usage.__add__, first[key], second[key])] for key in first.keys() & second.keys()}
            return first | second | shared

        by_owner = self._group.reduce({self.ranks[0]: [needed, replaced]}, add)
        if totals := self._group.scatter(by_owner.get):
            needed, replaced = totals
            with refusing():
                room = self._claimant.room
                self._group.run(lambda: room.reserve(self._storage, stage, needed, replaced, is_kept, remedy))

    def check(self, earlier: Sequence[ManifestFiles], remedy: str | None) -> Usage:
        """Raise NotOurs unless each of their files is ours or missing. Returns the size of this rank's share.

        With no `remedy`, a file that is not ours is passed over. Only the rank that finds one raises.
        """
        team, storage = self._team, self._storage

        def refuse(key: str) -> None:
            if remedy is not None:
                raise NotOurs(storage.locate(key), remedy)

        def check(listed: ManifestFiles, finished_ns: int | None) -> Usage:
            checker = OwnershipChecker(storage, listed, team.activity, is_refreshed=True)
            on_foreign_draft = refuse if listed.reuses_draft_names else ignore
            drafts = checker.check_since(finished_ns, self._drafts(listed), on_foreign_draft)
            return drafts + checker.check_since(finished_ns, listed.files(self.share), refuse)

        if not earlier and self.is_shared:
            return Usage()
        self.refresh(folder for listed in earlier for folder in listed.folders())
        times = team.from_first(self.ranks, lambda: [finished_at(storage, listed) for listed in earlier])
        return team.run(lambda: sum(map(check, earlier, times), Usage()))

    def refresh(self, folders: Iterable[str]) -> None:
        """After another host has changed them. The cache is a host's, so one rank on each does it."""

        def refresh() -> None:
            for folder in folders:
                self._storage.refresh(folder)
                self._team.activity.advance()

        if self._claimant.place.leads_host:
            self._team.run(refresh)
        self._team.barrier()

    def first_foreign(self, earlier: Sequence[ManifestFiles]) -> str:
        """The path of a file of theirs that is not ours, or an empty string."""
        try:
            self.check(earlier, remedy="")
        except NotOurs as error:
            return self._group.combine(error.file or "", max)
        return self._group.combine("", max)

    def remove(self, earlier: Sequence[ManifestFiles], durable: bool, spares_foreign: bool = False) -> None:
        """After `check`. It fails on a file that has been replaced since, unless it `spares_foreign` files."""
        team, storage = self._team, self._storage

        def on_foreign(key: str) -> None:
            if not spares_foreign:
                raise changed_meanwhile(storage.locate(key))

        def mark() -> None:
            for listed in reversed(earlier):  # an increment before what it builds on
                if listed.is_finished:
                    self._store(listed, False, durable)

        def remove_files() -> None:
            for listed in earlier:
                checker = OwnershipChecker(storage, listed, team.activity, is_refreshed=True)
                checker.remove(listed.files(self.share), on_foreign)

        def remove_inner_folders() -> None:
            for listed in earlier:
                self._remove_folders(listed.inner_folders(self.share))

        team.barrier()  # every rank's check has passed
        self.remove_drafts(earlier)
        self.as_folder_owner(mark)
        self.refresh(folder for listed in earlier for folder in listed.folders())
        team.run(remove_files)
        team.barrier()
        team.run(remove_inner_folders)
        team.barrier()
        self.forget(earlier)

    def remove_drafts(self, earlier: Sequence[ManifestFiles]) -> None:
        """Temporary files and open uploads. Once their manifest is replaced, nothing could show whose they were."""

        def remove() -> None:
            for listed in earlier:
                checker = OwnershipChecker(self._storage, listed, self._team.activity)
                checker.remove(self._drafts(listed), on_foreign=ignore)
                abort_own_uploads(self._storage, listed)

        self.as_folder_owner(remove)

    def forget(self, emptied: Sequence[ManifestFiles]) -> None:
        """Remove the manifests of files that are gone, and their folders."""

        def remove() -> None:
            for listed in emptied:
                remove_manifest(self._storage, listed.manifest_key)
                self._remove_folders(() if listed.keeps_folders else listed.folders())

        self.as_folder_owner(remove)

    def announce(self, new: ManifestFiles, durable: bool, folders: Iterable[str] = ()) -> None:
        """Make those folders, and record the files as ours before they exist."""

        def step() -> None:
            for folder in folders:
                self._team.activity.file = self._storage.locate(folder)
                self._storage.make_folder(folder)
                self._team.activity.advance()
            self._store(new, False, durable)

        self.as_folder_owner(step)

    def commit(self, whole: ManifestFiles, durable: bool) -> None:
        """Once every rank has finished its files."""
        self.as_folder_owner(lambda: self._store(whole, True, durable))

    def as_folder_owner(self, step: Callable[[], object]) -> None:
        """Run a step once for each folder, while all ranks wait. None goes on unless the lease is still held."""
        if self.is_folder_owner:
            if self._lease:
                self._team.run(self._lease.confirm)
            self._team.run(step)
        self._team.barrier()

    def _store(self, listed: ManifestFiles, is_finished: bool, durable: bool) -> None:
        self._team.activity.file = self._storage.locate(listed.manifest_key)
        if foreign := foreign_manifests(self._storage, listed.manifest_key):
            message = "something else made this file during the run. Give each job a folder of its own."
            raise StorageError(message, self._storage.locate(foreign[0]))
        listed.store_manifest(self._storage, is_finished, durable)
        self._team.activity.advance()

    def _drafts(self, listed: ManifestFiles) -> list[ListedFile]:
        return list(listed.drafts(self._storage, self._team.activity)) if self.is_folder_owner else []

    def _remove_folders(self, folders: Iterable[str]) -> None:
        for folder in folders:
            self._storage.remove_folder(folder)
            self._team.activity.advance()

    def _take(self, mode: str, on_full: Callable[[], None]) -> None:
        """Rank 0 goes first. A host that does not see its lease has another folder, and takes a lease there."""
        claimant, group, storage = self._claimant, self._group, self._storage
        group.activity.enter(CHECKS)
        self._holder = claimant.holder()
        group.defer(self._release)
        owner: int | None = 0
        with refusing():
            has_lease = group.from_root(lambda: storage.traits.keeps_data and self._acquire(mode, on_full))
            claimant.dead_jobs |= group.broadcast(claimant.dead_jobs)
            if has_lease and not group.is_root and claimant.place.leads_host:
                first = Terms(self._scope, mode, claimant.run_id, 0)
                if group.run(lambda: storage.size(first.key) is None and self._acquire(mode, on_full)):
                    owner = None
            group.barrier()
            if owner is None:
                owner = group.run(self._settle_owner)
        self._share_out(owner)

    def _acquire(self, mode: str, on_full: Callable[[], None]) -> bool:
        """Returns whether this rank now holds a lease."""
        storage, lease = self._storage, self._new_lease(mode)
        if mode == "write":
            self.made_folder = storage.make_folder()
        elif not storage.is_folder():
            return False  # what follows says that there is nothing to read
        self._lease = lease
        try:
            lease.acquire()
        except StorageError as error:
            if mode == "read":
                self._lease = None
                return False
            if not isinstance(error, FullError):
                raise
            on_full()
            try:
                lease.acquire()
            except FullError:
                message = "there is no room even for the lease. Free some; dlio clean removes the benchmark's files."
                raise InputError(message, error.file) from None
        if is_full(storage):
            on_full()
        return True

    def _new_lease(self, mode: str) -> Lease:
        claimant, group = self._claimant, self._group
        terms = Terms(self._scope, mode, claimant.run_id, group.rank)
        claimant.leases.append(Lease(self._storage, terms, self._holder, group.activity, claimant.dead_jobs))
        return claimant.leases[-1]

    def _settle_owner(self) -> int:
        """Of the hosts that took a lease in one folder, the first keeps it."""
        assert self._lease
        own = self._lease.terms
        alike = [terms for terms in stored_leases(self._storage) if terms._replace(rank=own.rank) == own]
        owner = min(terms.rank for terms in (own, *alike))
        if owner != own.rank:
            self._lease.release()
            self._lease = None
        return owner

    def _share_out(self, owner: int) -> None:
        group, place = self._group, self._claimant.place
        others = group.reduce({group.rank: owner} if owner else {}, or_)  # hosts that do not see rank 0's folder
        self.is_shared: bool = group.broadcast(not others)
        self.ranks: Sequence[int] = range(group.size)  # that see this rank's folder
        if not self.is_shared:
            by_owner = defaultdict(list)
            owner_of = [others.get(place.cluster.leader_of(rank), 0) for rank in self.ranks] if group.is_root else []
            for rank, each in enumerate(owner_of):
                by_owner[each].append(rank)
            self.ranks = group.scatter(lambda rank: tuple(by_owner[owner_of[rank]]))
        self.share = slice(self.ranks.index(group.rank), None, len(self.ranks))  # of work that they divide
        self.is_folder_owner = self.ranks[0] == group.rank

    def _release(self) -> None:
        if self._fence:
            self._fence.stop()
        if self._lease:
            self._lease.release()
        if self.made_folder:
            self._storage.remove_folder()


def changed_meanwhile(path: str | None) -> StorageError:
    finding = "it is no longer as the benchmark wrote it, so it was not removed."
    return StorageError(f"{finding} Check the storage, and that nothing else writes here.", path)
