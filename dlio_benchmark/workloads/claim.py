"""Takes a folder for one job, and finds out on the way which hosts see the same folder.

One rank on each host tries to put its name in the lock file, and then reads it back. Hosts that share the
folder read the same name; that rank is the folder's keeper. In node-local folders each host has its own.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import add, or_

from dlio_benchmark.errors import InputError, StorageError
from dlio_benchmark.group.sideline import Team
from dlio_benchmark.storage.base import Storage
from dlio_benchmark.units import format_size
from dlio_benchmark.workloads.job import Job

LOCK_NAME = ".dlio-lock"
_LOCK_BYTES = 512  # one length for all, so that the last of several writers wins whole


@contextmanager
def refusing() -> Iterator[None]:
    """Before the run, a storage error means that the request cannot be met."""
    try:
        yield
    except StorageError as error:
        raise InputError(error.message, error.file) from None


class Claim:
    def __init__(self, job: Job, storage: Storage, lock_name: str = LOCK_NAME) -> None:
        self._job, self._storage, self._lock_name = job, storage, lock_name
        group, cluster = job.group, job.cluster
        leads = cluster.leads_host(group.rank)
        group.activity.enter("the checks before the run")
        self._made_folder = False
        if leads:
            group.defer(self._release)
            with refusing():
                group.run(self._take)
        group.barrier()
        seen = {cluster.host_index[group.rank]: group.run(self._keeper)} if leads else {}
        keeper_of_host = group.combine(seen, or_)
        self._keeper_of_rank = [keeper_of_host[host] for host in cluster.host_index]
        self.is_keeper = self._keeper_of_rank[group.rank] == group.rank
        self.is_shared = len(set(keeper_of_host.values())) == 1

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that see the same folder as this one."""
        own = self._keeper_of_rank[self._job.group.rank]
        return tuple(rank for rank, keeper in enumerate(self._keeper_of_rank) if keeper == own)

    def require_space(self, needed_bytes: int, replaced_bytes: int, remedy: str) -> None:
        """Each rank gives what it will write, and the size of the old files that it will remove first."""
        group, keeper = self._job.group, self._keeper_of_rank[self._job.group.rank]
        needed_bytes = group.combine(Counter({keeper: needed_bytes}), add)[keeper]
        replaced_bytes = group.combine(Counter({keeper: replaced_bytes}), add)[keeper]
        free_bytes = group.run(self._storage.free_bytes) if self.is_keeper else None
        if free_bytes is not None and needed_bytes > free_bytes + replaced_bytes:
            raise InputError(
                f"too little free space: the run needs {format_size(needed_bytes)}, and there is room for "
                f"{format_size(free_bytes + replaced_bytes)}. {remedy}",
                self._storage.locate(),
            )

    def as_keeper(self, step: Callable[[], object], team: Team | None = None) -> None:
        """Run a step once for each folder, while all ranks wait."""
        team = team or self._job.group
        if self.is_keeper:
            team.run(self._confirm)
            team.run(step)
        team.barrier()

    def _confirm(self) -> None:
        """Where the storage has no locks, a second job can still take the folder. Then this one must fail."""
        if self._holder()[0] != self._job.run_id:
            message = "another job took over this folder, or its lock was removed. Give each job a folder of its own."
            raise StorageError(message, self._storage.locate(self._lock_name))

    def _take(self) -> None:
        self._made_folder = self._storage.make_folder()
        holder = [self._job.run_id, self._job.group.rank, self._job.group.host]
        self._storage.lock(self._lock_name, json.dumps(holder).encode().ljust(_LOCK_BYTES))

    def _holder(self) -> tuple[str, int, str]:
        if not self._storage.traits.keeps_data:
            return self._job.run_id, 0, ""
        try:
            run_id, rank, host = json.loads(self._storage.get(self._lock_name, _LOCK_BYTES) or b"")
        except (ValueError, TypeError):
            return "", 0, "unknown"
        return run_id, rank, host

    def _keeper(self) -> int:
        run_id, rank, host = self._holder()
        if run_id != self._job.run_id:
            message = f"another job, on host {host}, is using this folder. Wait for it, or choose another folder."
            raise InputError(message, self._storage.locate())
        return rank

    def _release(self) -> None:
        try:
            if self._holder()[:2] == (self._job.run_id, self._job.group.rank):
                self._storage.remove(self._lock_name)
        finally:
            self._storage.unlock(self._lock_name)
            if self._made_folder:
                self._storage.remove_folder()
