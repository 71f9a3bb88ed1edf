"""One rank's view of the job.

The main thread alone calls MPI, and it never touches storage: steps run on a worker thread while it keeps
watch. So a rank that is stuck in a system call can still say so, and any rank can be stopped at once.
"""

import contextlib
import math
import os
import pickle
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from operator import or_
from typing import Any, NoReturn, TypeVar

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import RunSettings
from dlio_benchmark.mpi.background import BackgroundBarrier
from dlio_benchmark.mpi.failure import Ending, Fault, Stop, fault_from, lost
from dlio_benchmark.mpi.launcher import SRUN, TORCHRUN, Launch, find_launch
from dlio_benchmark.mpi.messenger import Messenger
from dlio_benchmark.mpi.tree import DIRECT, Tree, children_of, find_neighbour
from dlio_benchmark.units import format_seconds

T = TypeVar("T")

_WATCH_SECONDS = 0.05
_RELAY_SECONDS = 0.005
_HEARTBEAT_SECONDS = 0.25
_SHORTEST_NAP_SECONDS = 50e-6
_LONGEST_NAP_SECONDS = 0.005
_SPIN_SECONDS = 0.007  # longer than a nap, after which the last rank arrives
_SUSPENDED_SECONDS = 2.0
_JUST_WOKEN_SECONDS = 3.0  # Open MPI sends SIGTERM a second after SIGCONT


class Group:
    def __init__(self, messenger: Messenger | None = None) -> None:
        """By default it joins the job that the launcher started."""
        self._signal: int | None = None
        launch = None if messenger else find_launch()
        self.launcher = launch.launcher if launch else None
        self._messenger = messenger or _messenger_for(launch)
        self._neighbour = find_neighbour(self._messenger) if self.launcher == SRUN else None
        self._tree = Tree(self._messenger)
        self.rank, self.size, self.mpi_library = self._messenger.rank, self._messenger.size, self._messenger.library
        self.host = socket.gethostname()
        self.activity = Activity()
        self.stall_timeout = RunSettings.stall_timeout
        self.on_progress: Callable[[int], None] | None = None
        self.on_watch: Callable[[], None] | None = None
        self._background: BackgroundBarrier | None = None
        self._cleanups: list[Callable[[], None]] = []
        self._last_acts: list[Callable[[], None]] = []
        self._steps: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._step_lock = threading.Lock()
        self._watched_at = time.monotonic()
        self._woke_at = -math.inf
        self._heartbeat_at = 0.0
        self._reported_work: tuple[str, str | None] | None = None
        self._last_progress = (0, self._watched_at)
        self._worker: threading.Thread | None = None

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def supervise(self, job: Callable[[], T], report: Callable[[Fault], None]) -> T:
        """Run the job on every rank. If it fails on any, one rank calls `report` and every process exits."""
        # SIGUSR1 would end the process unreported. `mpiexec -disable-auto-cleanup` sends it when a rank has died.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                signal.signal(number, lambda number, _: setattr(self, "_signal", number))
        try:
            result = job()
            self._neighbour = None  # it may exit as soon as it has passed the barrier
            self.barrier()
        except Stop as stop:
            self._fail(stop.fault, report)
        except Exception as error:
            self._fail(fault_from(error, self.rank, self.host, self.activity), report)
        self._messenger.finish()
        return result

    def allow_narrowing(self) -> None:
        """At start-up, on every rank."""
        self._messenger.allow_narrowing()

    @contextlib.contextmanager
    def narrowed(self, ranks: int) -> Iterator[None]:
        """Within it, the first so many ranks are a job of their own. Only they enter; all still share a failure."""
        everyone = self.size
        self._set_size(ranks)
        yield
        self._set_size(everyone)

    def _set_size(self, ranks: int) -> None:
        self.size, self._tree.working_children = ranks, children_of(self.rank, ranks)
        self._messenger.narrow(ranks)

    def open_background_barrier(self) -> BackgroundBarrier:
        """For a background thread that must keep in step with those of the other ranks. There is one at a time."""
        self._background = BackgroundBarrier(self._tree, self.activity)
        return self._background

    def defer(self, cleanup: Callable[[], None]) -> None:
        """Have `cleanup` called by `clean_up`, or else when the job fails."""
        self._cleanups.append(cleanup)

    def at_failure(self, last_act: Callable[[], None]) -> None:
        """Have it called if the job fails, at once and on a thread of its own."""
        self._last_acts.append(last_act)

    def clean_up(self) -> None:
        while self._cleanups:
            self.run(self._cleanups.pop())

    def compute(self, step: Callable[[], T]) -> T:
        """`run`, for a step that notes no progress, such as statistics. It is stuck only if it uses no CPU time."""
        return self.run(step, computes=True)

    def run(self, step: Callable[[], T], computes: bool = False) -> T:
        """Run a step of this rank's under the watchdog."""
        if not self._worker:
            self._worker = threading.Thread(target=self._work, daemon=True)
            self._worker.start()
        outcome: Future[T] = Future()
        finished = threading.Event()
        outcome.add_done_callback(lambda _: finished.set())
        self._steps.put((step, outcome))
        self.wait_for_own(finished.wait, self._worker if computes else None)
        result = outcome.result()
        if time.monotonic() > self._watched_at + _HEARTBEAT_SECONDS:  # many steps, each too short to be watched
            self.watch()
        return result

    def wait_for_own(self, ready: Callable[[float], bool], computing: threading.Thread | None = None) -> None:
        """Wait on this rank's own threads, which must keep moving. `ready` blocks for at most its argument.

        The CPU time of the `computing` thread counts as progress. That thread must outlive the call.
        """
        self._last_progress = self.activity.signs_of_life, time.monotonic()
        cpu_ns = 0
        while not ready(self._watch_seconds):
            self.watch()
            signs_of_life, since = self._last_progress
            earlier_cpu_ns, cpu_ns = cpu_ns, _cpu_ns(computing)
            if self.activity.signs_of_life != signs_of_life or cpu_ns != earlier_cpu_ns:
                self._last_progress = self.activity.signs_of_life, self._watched_at
            elif self._watched_at - since > self.stall_timeout:
                background = self._background
                self._stall(background.activity if background and background.activity.is_awaited else self.activity)

    def from_root(self, step: Callable[[], T], computes: bool = False) -> T:
        """Run a step on rank 0 alone, and give every rank its result."""
        result: T = self.broadcast(self.run(step, computes) if self.is_root else None)
        return result

    def from_first(self, ranks: Sequence[int], step: Callable[[], T], for_others: Callable[[T], T] | None = None) -> T:
        """`from_root` among those ranks, such as a host's. `for_others` gives the part that the others need."""
        if self.rank != ranks[0]:
            received: T = self.broadcast(None) if len(ranks) == self.size else self._receive(ranks[0], DIRECT)
            return received
        result = self.run(step)
        shared = for_others(result) if for_others else result
        if len(ranks) == self.size:
            self.broadcast(shared)
        else:
            for rank in ranks[1:]:
                self._send(rank, DIRECT, shared)
        return result

    def to_first(self, ranks: Sequence[int], value: T) -> list[T]:
        """The first of those ranks gets the value of each, and the others an empty list."""
        if self.rank == ranks[0]:
            return [value, *(self._receive(rank, DIRECT) for rank in ranks[1:])]
        self._send(ranks[0], DIRECT, value)
        return []

    def scatter(self, share_of: Callable[[int], T]) -> T:
        """Only rank 0's function is called. A rank gets its own share, and passes on those below it unread."""

        def packed(rank: int) -> bytes:
            return pickle.dumps((share_of(rank), [*map(packed, children_of(rank, self.size))]))

        tree = self._tree
        own: T
        if tree.parent is None:
            own, below = self.compute(lambda: (share_of(0), [*map(packed, tree.working_children)]))
        else:
            own, below = pickle.loads(self._receive(tree.parent, "down"))
        for child, shares in zip(tree.working_children, below, strict=True):
            tree.send(child, "down", shares)
        self._nap_until(self._messenger.all_sent)
        return own

    def look_up(self, keys: Sequence[int], table: Sequence[T] | Mapping[int, T]) -> dict[int, T]:
        """Each rank gets the entries that it asks for. Only rank 0's table is read."""
        asked = self.reduce({self.rank: keys}, or_)
        return self.scatter(lambda rank: {key: table[key] for key in asked[rank]})

    def reduce(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Merge values up the tree. Only rank 0's result covers every rank."""
        for child in self._tree.working_children:
            value = merge(value, self._receive(child, "up"))
        if self._tree.parent is not None:
            self._send(self._tree.parent, "up", value)
        return value

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        if self._tree.parent is not None:
            value = self._receive(self._tree.parent, "down")
        for child in self._tree.working_children:
            self._tree.send(child, "down", value)
        self._nap_until(self._messenger.all_sent)
        return value

    def combine(self, value: T, merge: Callable[[T, T], T]) -> T:
        merged: T = self.broadcast(self.reduce(value, merge))
        return merged

    def barrier(self) -> None:
        """Wait for every rank, asleep: a rank that waits must not take the CPU from one that works."""
        self.combine(None, lambda *_: None)

    def start_together(self, spin_seconds: float = _SPIN_SECONDS) -> None:
        """A barrier that ranks leave all but at once. It spins briefly, then naps for 1% of its wait."""
        passed, entered = self._messenger.start_barrier(), time.monotonic()
        while True:
            if (now := time.monotonic()) > self._watched_at + self._watch_seconds:
                self.watch()
            if passed():
                return
            if now < entered + spin_seconds:
                os.sched_yield()
            else:
                time.sleep(min(max((now - entered) / 100, _SHORTEST_NAP_SECONDS), _LONGEST_NAP_SECONDS))

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (remaining := end - time.monotonic()) > 0:
            time.sleep(min(remaining, self._watch_seconds))
            self.watch()

    def watch(self) -> None:
        """Take in messages, send a heartbeat, and stop if this rank or another has failed."""
        now = time.monotonic()
        was_suspended = now - self._watched_at > _SUSPENDED_SECONDS
        if was_suspended:
            self._woke_at = now
        self._tree.pump()
        self._stop_if_failed()
        if background := self._background:
            background.relay()
            if background.silent_seconds(was_suspended) > self.stall_timeout:
                self._stall(background.activity)
        if was_suspended:  # the whole job may have been, so nobody is blamed for that silence
            self._last_progress = self.activity.signs_of_life, now
            for peer in self._tree.peers.values():
                peer.heard_at = now
        self._watched_at = now
        if self.on_watch:
            self.on_watch()
        work = self.activity.phase, self.activity.file
        if now >= self._heartbeat_at + _HEARTBEAT_SECONDS or work != self._reported_work:
            self._heartbeat_at, self._reported_work = now, work
            self._send_heartbeat()
            self._stop_if_a_rank_is_silent(now)

    def _stop_if_failed(self) -> None:
        if self._neighbour and not self._tree.alarmed and self._neighbour.has_died():
            self._tree.announce_death(self._neighbour.rank)
            self._neighbour = None
        if self._signal is not None:
            self._stop("signal", f"ended by {signal.Signals(self._signal).name}. Run the job again for a result.")
        if self.activity.error:
            raise self.activity.error
        if self._tree.alarmed:
            raise Stop

    def _send_heartbeat(self) -> None:
        tree, activity = self._tree, self.activity
        done = activity.done + sum(tree.peers[child].done for child in tree.children)
        tree.beat(self.host, activity.phase, activity.file, done)
        if self.on_progress:
            self.on_progress(done)

    def _stop_if_a_rank_is_silent(self, now: float) -> None:
        for rank in self._tree.watched:
            if now - self._tree.peers[rank].heard_at > self.stall_timeout + 4 * _HEARTBEAT_SECONDS:
                raise Stop(lost(self._tree, rank))

    @property
    def _watch_seconds(self) -> float:
        """Short while a background barrier needs its messages relayed. Otherwise a timed step is left in peace."""
        background = self._background
        urgent = background and background.is_busy and (background.is_meeting or not self._step_lock.locked())
        return _RELAY_SECONDS if urgent else _WATCH_SECONDS

    def _stall(self, activity: Activity) -> NoReturn:
        message = (
            f"stuck, with no progress for {format_seconds(self.stall_timeout)}. Check the storage from "
            "that host, or raise run.stall_timeout if one call can really take that long."
        )
        raise Stop(Fault("stalled", message, self.rank, self.host, activity.phase, activity.slowest_file()))

    def _stop(self, kind: str, message: str) -> NoReturn:
        raise Stop(Fault(kind, message, self.rank, self.host, self.activity.phase, self.activity.slowest_file()))

    def _send(self, rank: int, kind: str, value: object) -> None:
        self._tree.send(rank, kind, value)
        self._nap_until(self._messenger.all_sent)

    def _receive(self, rank: int, kind: str) -> Any:
        self._nap_until(lambda: self._tree.has(rank, kind))
        return self._tree.take(rank, kind)

    def _nap_until(self, condition: Callable[[], bool]) -> None:
        nap = _SHORTEST_NAP_SECONDS
        self.watch()
        while not condition():
            time.sleep(nap)
            nap = min(1.5 * nap, _LONGEST_NAP_SECONDS)
            self.watch()

    def _work(self) -> None:
        while True:
            step, outcome = self._steps.get()
            with self._step_lock:
                try:
                    outcome.set_result(step())
                except BaseException as error:
                    outcome.set_exception(error)

    def _fail(self, fault: Fault | None, report: Callable[[Fault], None]) -> NoReturn:
        self.activity.cancelled = True

        def attempt(cleanup: Callable[[], None]) -> None:
            with contextlib.suppress(Exception):  # the first fault is the one to report
                cleanup()

        def tidy() -> None:
            with self._step_lock:  # the step in hand ends first
                for cleanup in self._cleanups[::-1]:
                    attempt(cleanup)

        urgent: list[Callable[[], None]] = [
            partial(attempt, cleanup) for cleanup in (*self.activity.on_cancel, *self._last_acts)
        ]
        tidiers = [threading.Thread(target=target, daemon=True) for target in (*urgent, tidy)]
        for tidier in tidiers:
            tidier.start()
        Ending(
            self._tree,
            was_suspended=time.monotonic() < self._woke_at + _JUST_WOKEN_SECONDS,
            is_signalled=lambda: self._signal is not None,
            is_tidy=lambda: not any(tidier.is_alive() for tidier in tidiers),
            has_open_uploads=lambda: bool(self.activity.on_cancel),
        ).end_job(fault, report)


def _messenger_for(launch: Launch | None) -> Messenger:
    if launch and launch.launcher == TORCHRUN:
        from dlio_benchmark.mpi.rendezvous.messenger import AgentMessenger

        return AgentMessenger(launch)
    return Messenger(launch)


def _cpu_ns(thread: threading.Thread | None) -> int:
    return time.clock_gettime_ns(time.pthread_getcpuclockid(thread.ident)) if thread and thread.ident else 0
