"""A folder's lock file, which names the job that is writing there."""

import json
from typing import NamedTuple

from dlio_benchmark.errors import DeniedError, InputError
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.runtime.ownership.proof import NotOurs

LOCK_NAME = ".dlio-lock"

_LOCK_BYTES = 512  # one length for all, so that the last of several writers wins whole
_SPARE_NAMES = 3  # for a folder such as /tmp, where only its owner can remove a dead lock


class Holder(NamedTuple):
    run_id: str
    rank: int
    host: str


def holder_of(storage: Storage, key: str) -> Holder | None:
    return _parse(storage.get(key, _LOCK_BYTES + 1) or b"")


def is_lock(storage: Storage, key: str) -> bool:
    """A crash or a full disk can leave it empty, and another host may be removing it just now."""
    status = storage.status(key)
    if status and not status.is_file:
        return False
    content = storage.get(key, _LOCK_BYTES + 1)
    return not content or _parse(content) is not None


def _parse(content: bytes) -> Holder | None:
    try:
        holder = Holder(*json.loads(content))
    except (ValueError, TypeError, RecursionError):
        return None
    is_sound = list(map(type, holder)) == [str, int, str] and len(content) == _LOCK_BYTES
    return holder if is_sound else None


def in_use(storage: Storage, holder: Holder | None) -> InputError:
    where = f", on host {holder.host}," if holder else ""
    return InputError(
        f"another job{where} is using this folder. Wait for it, or choose another folder.", storage.locate()
    )


class FolderLock:
    """One host's part in taking the lock. No host may `take` until every host is through `clear_dead`."""

    def __init__(self, storage: Storage, name: str, own: Holder) -> None:
        self.key = name
        self._storage, self._own = storage, own
        self._names = [name, *(f"{name}.{number}" for number in range(1, _SPARE_NAMES + 1))]

    def clear_dead(self) -> None:
        """Refuse if a living job holds the lock. Otherwise remove what dead ones left, and choose a free name."""
        free = [name for name in self._names if self._vacate(name)]
        if not free:
            message = "dead jobs of other users left locks here. Have them removed, or choose another folder."
            raise InputError(message, self._storage.locate(self.key))
        self.key = free[0]

    def take(self) -> None:
        self._storage.lock(self.key, json.dumps(self._own).encode().ljust(_LOCK_BYTES))

    def holder(self) -> Holder | None:
        return holder_of(self._storage, self.key) if self._storage.traits.keeps_data else self._own._replace(rank=0)

    def release(self) -> None:
        """The file is closed first: NFS would otherwise leave a hidden copy behind for a while."""
        try:
            is_own = self.holder() == self._own
        finally:
            self._storage.unlock(self.key)
        if is_own:
            self._storage.remove(self.key)

    def _vacate(self, name: str) -> bool:
        """Returns whether this job can use the name."""
        storage = self._storage
        try:
            storage.refresh(name)
            if not storage.status(name):
                return True
            if not is_lock(storage, name):
                raise NotOurs(storage.locate(name), "Move it, or choose another folder.")
            holder = holder_of(storage, name)
            if holder and holder.run_id == self._own.run_id:  # another part of this job
                return True
            if storage.is_locked(name):
                raise in_use(storage, holder)
            storage.remove(name)
        except DeniedError:
            return False
        return True
