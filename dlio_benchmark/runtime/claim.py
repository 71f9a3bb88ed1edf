"""Takes a folder for one job, and finds out on the way what it can do, and which hosts see the same folder.

One rank on each host tries to create the lock file with its own name in it, and then reads it back. Hosts that
share the folder read the same name; that rank is the folder's owner. In node-local folders each host has its own.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable
from operator import add, and_, or_

from dlio_benchmark.activity import CHECKS
from dlio_benchmark.errors import BenchmarkError, FullError, InputError, StorageError
from dlio_benchmark.io.storage.base import MountAbilities, Storage
from dlio_benchmark.mpi.background import Team
from dlio_benchmark.runtime.checks import refusing
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.ownership.lock import LOCK_NAME, FolderLock, Holder, in_use
from dlio_benchmark.runtime.ownership.proof import Coverage
from dlio_benchmark.runtime.ownership.room import is_full, make_room
from dlio_benchmark.units import format_size


def take_claim(
    context: RunContext, storage: Storage, earlier: Callable[[], Iterable[Coverage]], lock_name: str = LOCK_NAME
) -> "Claim":
    """A collective. `earlier` gives what earlier jobs of the same kind left here; it is asked if the disk is full."""
    claim = Claim(context, storage, earlier, lock_name)
    claim.take()
    return claim


class Claim:
    """It lasts until the run ends."""

    def __init__(
        self, context: RunContext, storage: Storage, earlier: Callable[[], Iterable[Coverage]], lock_name: str
    ) -> None:
        self._context, self._storage, self._earlier = context, storage, earlier
        self._lock = FolderLock(storage, lock_name, Holder(context.run_id, context.rank, context.group.host))
        self._made_folder = False
        self._is_put_off = False  # on a full disk, the lock waits until the old files are gone

    def take(self) -> None:
        """A collective."""
        context, group, host_index = self._context, self._context.group, self._context.cluster.host_index
        context.activity.enter(CHECKS)
        own_abilities, seen = MountAbilities(), {}
        with refusing():
            if context.leads_host:
                group.defer(self._release)
                own_abilities = context.run(self._prepare)
            self.abilities = group.combine(own_abilities, and_)
            self._storage.adapt(self.abilities)
            if context.leads_host:
                context.run(self._take_lock)
            group.barrier()
            if context.leads_host:
                seen[host_index[context.rank]] = context.run(self._find_owner), self._made_folder
        by_host = group.combine(seen, or_)
        self._owner_of_rank = [by_host[host][0] for host in host_index]
        own_owner = self._owner_of_rank[context.rank]
        self._made_folder = any(made and owner == own_owner for owner, made in by_host.values())
        self.is_folder_owner = own_owner == context.rank
        self.is_shared = len(set(self._owner_of_rank)) == 1
        context.recorder.note_abilities(self._storage, self.abilities)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that see the same folder as this one."""
        own = self._owner_of_rank[self._context.rank]
        return tuple(rank for rank, owner in enumerate(self._owner_of_rank) if owner == own)

    @property
    def share(self) -> slice:
        """This rank's part of numbered work that the ranks of one folder do between them."""
        ranks = self.ranks
        return slice(ranks.index(self._context.rank), None, len(ranks))

    def total(self, amount: int) -> int:
        """A collective: the sum over the ranks that see the same folder as this one."""
        owner = self._owner_of_rank[self._context.rank]
        return self._context.group.combine(Counter({owner: amount}), add)[owner]

    def require_space(self, needed_bytes: int, replaced_bytes: int, remedy: str, more_files: int = 0) -> None:
        """Each rank gives what it will write, the size of the old files that it will remove, and the files it adds."""
        needed_bytes, replaced_bytes, more_files = map(self.total, (needed_bytes, replaced_bytes, more_files))
        if not self.is_folder_owner:
            return
        free = self._context.run(self._storage.free_space)
        if free.size_bytes is not None and needed_bytes > free.size_bytes + replaced_bytes:
            need, room = format_size(needed_bytes), format_size(free.size_bytes + replaced_bytes)
        elif free.files is not None and more_files > free.files:
            need, room = f"{more_files:,} more files", f"{free.files:,}"
        else:
            return
        message = f"too little free space: the run needs {need}, and there is room for {room}. {remedy}"
        raise InputError(f"{message} dlio clean lists what earlier runs left.", self._storage.locate())

    def as_folder_owner(self, step: Callable[[], object], team: Team | None = None) -> None:
        """Run a step once for each folder, while all ranks wait."""
        team = team or self._context.group
        if self.is_folder_owner:
            team.run(self._confirm)
            team.run(step)
        team.barrier()

    def confirm(self) -> None:
        """A collective: fail if another job has taken the folder over."""
        self.as_folder_owner(lambda: None)

    def _prepare(self) -> MountAbilities:
        self._made_folder = self._storage.make_folder()
        self._lock.clear_dead()
        if is_full(self._storage):
            self._make_room()
        try:
            return self._storage.try_abilities()
        except FullError:
            return MountAbilities()

    def _take_lock(self) -> None:
        with contextlib.suppress(FullError):
            return self._lock.take()
        self._make_room()
        try:
            self._lock.take()
        except FullError as error:
            if len(self._context.cluster.hosts) > 1:
                message = "there is no room even for the lock. Free some; dlio clean removes the benchmark's own files."
                raise InputError(message, error.file) from None
            self._is_put_off = True  # one host needs no lock to know the folder's owner

    def _make_room(self) -> None:
        with contextlib.suppress(BenchmarkError):  # the checks that follow say what is wrong
            make_room(self._storage, self._earlier(), self._context.activity)

    def _find_owner(self) -> int:
        if self._is_put_off:
            return self._context.rank
        holder = self._lock.holder()
        if not holder or holder.run_id != self._context.run_id:
            raise in_use(self._storage, holder)
        return holder.rank

    def _confirm(self) -> None:
        """Where the storage has no locks, a second job can still take the folder. Then this one must fail."""
        if self._is_put_off:
            try:
                self._lock.take()
            except FullError:
                return
            self._is_put_off = False
        holder = self._lock.holder()
        if not holder or holder.run_id != self._context.run_id:
            message = "another job took over this folder, or its lock was removed. Give each job a folder of its own."
            raise StorageError(message, self._storage.locate(self._lock.key))

    def _release(self) -> None:
        """A lock that is left behind is a dead one, and in nobody's way, so a fault here does not cost the result."""
        with contextlib.suppress(BenchmarkError):
            self._lock.release()
        if self._made_folder:
            self._storage.remove_folder()
