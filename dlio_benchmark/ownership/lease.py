"""A job's lease on a folder. It needs only that files can be made, listed and removed, and compares no two clocks.

The holder keeps one file, which says who it is. Every second it renews the lease, by replacing a second, empty file
whose name ends in a count. Another job watches the names: a change shows that the holder lives, and LEASE_SECONDS
without one, by the watcher's own clock, that it does not. Then the watcher removes the files.

Two jobs cannot both get a lease, as each makes its file before it lists the folder, and steps back if it sees another.
"""

import contextlib
import math
import os
import random
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple

import msgspec

from dlio_benchmark import machine
from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import BenchmarkError, DeniedError, FullError, InputError, StorageError
from dlio_benchmark.io.payload import new_seed
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.documents import MARK, Format
from dlio_benchmark.terminal import tell

RENEWAL_SECONDS = 1.0
LEASE_SECONDS = 20.0
EVERYTHING = "all"  # the scope that overlaps every other but that of results
RESULTS = "results"
PREFIX = ".dlio-lease-"

_NAME = re.compile(rf"{re.escape(PREFIX)}(\w+)-(read|write)-([0-9a-f]{{32}})-(\d+)(?:\.\d+)?", re.ASCII)
_POLLS_PER_RENEWAL = 5
_MISSED_RENEWALS = 3  # before a watcher says that it is waiting
_COUNTS = 100  # names come round again, so that a bucket with versions does not gain a key each second
_SAFE_SHARE = 0.9  # of the lease, for which its holder relies on it. Clocks run at slightly different speeds


@dataclass(frozen=True)
class Holder:
    """What a lease's file says."""

    user: str
    host: str
    pid: int
    started_utc: str
    pid_space: str = ""  # with `pids`, for a job whose ranks all have their process ids in one
    pids: tuple[int, ...] = ()

    def __str__(self) -> str:
        text = f"user {self.user:.60}, process {self.pid} on host {self.host:.99}, since {self.started_utc:.19} UTC"
        return "".join(filter(str.isprintable, text))

    @property
    def is_known_dead(self) -> bool:
        """A rerun on the same host need not wait."""
        return bool(self.pids) and self.pid_space == machine.pid_space() and not any(map(_is_running, self.pids))


_FORMAT = Format("dlio_benchmark lease", 1, Holder, lambda holder: holder)


class Terms(NamedTuple):
    """What a lease's name says."""

    scope: str  # which of the folder's files it is for
    mode: str  # read or write
    job: str
    rank: int

    @property
    def key(self) -> str:
        return f"{PREFIX}{self.scope}-{self.mode}-{self.job}-{self.rank}"

    @property
    def guards_changes(self) -> bool:
        """Not of results: a job that was suspended must still be able to report that."""
        return self.mode == "write" and self.scope != RESULTS

    def excludes(self, other: "Terms") -> bool:
        overlaps = self.scope == other.scope or (
            EVERYTHING in (scopes := (self.scope, other.scope)) and RESULTS not in scopes
        )
        return overlaps and self.job != other.job and "write" in (self.mode, other.mode)


class LeaseLost(BenchmarkError):
    """The job may change nothing more."""


def stored_leases(storage: Storage) -> dict[Terms, set[str]]:
    """The keys of each lease's files."""
    found: dict[Terms, set[str]] = {}
    for key in storage.list(prefix=PREFIX):
        if match := _NAME.fullmatch(key):
            found.setdefault(Terms(match[1], match[2], match[3], int(match[4])), set()).add(key)
    return found


class Lease:
    """`activity` is the job's. `dead_jobs` is shared by its leases, so that it waits for a dead job only once."""

    def __init__(self, storage: Storage, terms: Terms, holder: Holder, activity: Activity, dead_jobs: set[str]) -> None:
        self.terms = terms
        self._storage = storage.reporting_to(Activity())  # a renewal is no sign that the job is making progress
        self._holder, self._activity, self._dead_jobs = holder, activity, dead_jobs
        self._count = 0
        self._dead_keys: set[str] = set()  # which this user may be unable to remove
        self._fence: Fence | None = None

    def wait_until_free(self, most_seconds: float = math.inf) -> list[str]:
        """Refuse if a living job is in the way. Returns the others' files, which are dead if it waited in full."""
        first_seen: dict[Terms, tuple[set[str], float]] = {}
        has_told = False
        while True:
            listed_at, rivals, silences = _now(), self._rivals(), {}
            first_seen = {terms: first_seen.get(terms, (keys, _now())) for terms, keys in rivals.items()}
            for terms, keys in rivals.items():
                first_keys, since = first_seen[terms]
                if keys - first_keys:
                    raise self._in_use(terms)
                if listed_at - since >= LEASE_SECONDS or ((holder := self._holder_of(terms)) and holder.is_known_dead):
                    self._dead_jobs.add(terms.job)
                if terms.job not in self._dead_jobs:
                    silences[terms] = listed_at - since
            if min(silences.values(), default=math.inf) >= most_seconds:
                self._dead_keys = set().union(*rivals.values())
                return list(filter(self._is_lease_file, sorted(self._dead_keys)))
            silent = max(silences, key=silences.__getitem__)
            if not has_told and silences[silent] > _MISSED_RENEWALS * RENEWAL_SECONDS and most_seconds == math.inf:
                has_told = True
                wait = f"Waiting up to {LEASE_SECONDS:g} s for its lease to end."
                tell(f"{self._storage.locate()}: {self._describe(silent)} seems to have died. {wait}")
            time.sleep(RENEWAL_SECONDS / _POLLS_PER_RENEWAL)
            self._activity.advance()

    def acquire(self) -> None:
        """Raises InputError if a living job is in the way, and StorageError if the file cannot be made."""
        pause_seconds = RENEWAL_SECONDS / _POLLS_PER_RENEWAL
        while True:
            for key in self.wait_until_free():
                with contextlib.suppress(StorageError):  # another user's, or on read-only storage
                    self._storage.remove(key)
            began = _now()
            self._store()
            if not self._has_new_rival():
                break
            self._storage.remove(self.terms.key)
            time.sleep(random.uniform(0, pause_seconds := min(2 * pause_seconds, LEASE_SECONDS / 4)))
            self._activity.advance()
        self._fence = Fence(self._activity, self._storage.locate(), self.terms.guards_changes, began, self._renew)

    def confirm(self) -> None:
        """Raises LeaseLost unless it is still held."""
        if self._fence:
            self._fence.check()
            self._require_own_file()

    def release(self) -> None:
        """A lease that is left behind runs out, so a fault here does not cost the result."""
        if self._fence:
            self._fence.stop()
            self._fence = None
        with contextlib.suppress(BenchmarkError):
            for key in sorted(stored_leases(self._storage).get(self.terms, ()), reverse=True):
                self._storage.remove(key)

    def _store(self) -> None:
        try:
            self._storage.add(self.terms.key, _FORMAT.encode(msgspec.to_builtins(self._holder)))
        except FullError:  # an empty file takes no block, and its name says all that is needed
            self._storage.add(self.terms.key, b"")

    def _renew(self, valid_until: float) -> None:
        """The old count goes first, so that a storage that is full, or cannot remove, gains no files."""
        self._require_own_file()
        self._storage.remove(f"{self.terms.key}.{self._count}")
        self._count = (self._count + 1) % _COUNTS
        self._storage.add(f"{self.terms.key}.{self._count}", b"")
        if _now() > valid_until:  # the storage was slow, so another job may have judged this one dead
            if self._has_new_rival():
                raise self._taken()
            self._require_own_file()

    def _require_own_file(self) -> None:
        if self._storage.size(self.terms.key) is None:
            raise self._taken()

    def _rivals(self) -> dict[Terms, set[str]]:
        return {terms: keys for terms, keys in stored_leases(self._storage).items() if self.terms.excludes(terms)}

    def _has_new_rival(self) -> bool:
        return any(keys - self._dead_keys for keys in self._rivals().values())

    def _holder_of(self, terms: Terms) -> Holder | None:
        with contextlib.suppress(BenchmarkError):
            return _FORMAT.load(self._storage, terms.key)
        return None

    def _is_lease_file(self, key: str) -> bool:
        with contextlib.suppress(BenchmarkError):
            status = self._storage.status(key)
            if status and status.is_file:
                return not status.size_bytes or self._storage.get(key, len(MARK)) == MARK
        return False

    def _describe(self, terms: Terms) -> str:
        holder = self._holder_of(terms)
        return f"another job ({holder})" if holder else "another job"

    def _in_use(self, terms: Terms) -> InputError:
        doing = "writing" if terms.mode == "write" else "reading"
        message = f"{self._describe(terms)} is {doing} here. Wait for it, or choose another folder."
        return InputError(message, self._storage.locate())

    def _taken(self) -> LeaseLost:
        message = "another job took over this folder, or the lease was removed. Give each job a folder of its own."
        return LeaseLost(message, self._storage.locate(self.terms.key))


class SoleLeases:
    """For one process, such as `dlio clean`. It goes without a lease where it cannot store one."""

    def __init__(
        self,
        activity: Activity,
        scope: str = EVERYTHING,
        mode: str = "write",
        job: str = "",
        dead: set[str] | None = None,
    ) -> None:
        """A run gives its id as the `job`, and the jobs that it knows to be `dead`."""
        self._terms, self._activity = Terms(scope, mode, job or new_seed(), 0), activity
        self._dead_jobs = set() if dead is None else dead
        started_utc, pid = datetime.now(timezone.utc).isoformat(), os.getpid()
        self._holder = Holder(machine.user(), socket.gethostname(), pid, started_utc, machine.pid_space(), (pid,))

    def wait_until_free(self, storage: Storage, in_full: bool) -> list[str]:
        """As a lease's. A command that changes nothing need not find out for sure that a silent job is dead."""
        with contextlib.suppress(DeniedError):  # a folder that this user may not list
            return self._lease(storage).wait_until_free(math.inf if in_full else _MISSED_RENEWALS * RENEWAL_SECONDS)
        return []

    @contextlib.contextmanager
    def holding(self, storage: Storage) -> Iterator[None]:
        lease = self._lease(storage)
        try:
            with contextlib.suppress(StorageError):
                if storage.is_folder():
                    lease.acquire()
            yield
        finally:
            lease.release()

    def _lease(self, storage: Storage) -> Lease:
        return Lease(storage, self._terms, self._holder, self._activity, self._dead_jobs)


class Fence:
    """Keeps a rank from changing anything once the lease may have ended. On the holder, its thread also renews it.

    Every change to storage calls `check` first, so a rank that wakes from a long freeze cannot get ahead of the thread.
    """

    def __init__(
        self,
        activity: Activity,
        where: str,
        writes: bool,
        since: float | None = None,
        renew: Callable[[float], None] = lambda _: None,
    ) -> None:
        self._activity, self._where, self._writes, self._renew = activity, where, writes, renew
        self._valid_until = (since or _now()) + _SAFE_SHARE * LEASE_SECONDS
        self._error: BenchmarkError | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)
        self._thread.start()
        if writes:
            activity.fences.append(self.check)

    def check(self) -> None:
        """While the storage is only slow to take a renewal, it waits for the outcome."""
        while self._writes and _now() > self._valid_until and self._thread.is_alive():
            time.sleep(RENEWAL_SECONDS / _POLLS_PER_RENEWAL)
        if self._error:
            raise self._error

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        if self._writes and not self._error:
            self._activity.fences.remove(self.check)

    def _keep(self) -> None:
        try:
            while not self._stopping.is_set():
                slept_at = _now()
                self._stopping.wait(RENEWAL_SECONDS)
                if self._writes and (seconds := _now() - slept_at) > LEASE_SECONDS:
                    finding = f"it was suspended for {seconds:.0f} s, and its lease on the folder ended meanwhile."
                    raise LeaseLost(f"{finding} It has changed nothing more. Run the job again.", self._where)
                if not self._stopping.is_set():
                    self._try_renewal()
        except BenchmarkError as error:
            self._error = self._activity.error = error

    def _try_renewal(self) -> None:
        began = _now()
        try:
            self._renew(self._valid_until)
        except StorageError as error:
            if self._writes and _now() > self._valid_until:
                raise LeaseLost(f"the lease cannot be renewed: {error.message}", error.file) from None
        else:
            self._valid_until = began + _SAFE_SHARE * LEASE_SECONDS


def _now() -> float:
    """Unlike the monotonic clock, this one goes on while the host is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return not isinstance(error, ProcessLookupError)
    return True
