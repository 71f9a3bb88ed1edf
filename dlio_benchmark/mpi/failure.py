"""How a failing job agrees on one cause, reports it once, and ends on every rank.

An alarm floods the tree. Each rank stops its work and passes up the most telling fault that it knows; a
child that does not answer is itself a fault. Rank 0 reports, and then lets everyone go.
"""

import math
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NoReturn

from dlio_benchmark.activity import START_UP, Activity
from dlio_benchmark.config.redact import redact_text
from dlio_benchmark.errors import EXIT_BAD_INPUT, EXIT_FAILED, BenchmarkError, host_trouble
from dlio_benchmark.mpi.tree import Tree

# Most telling first. A launcher answers one rank's death by signalling the rest, so signals come last.
_KINDS = ("error", "stalled", "lost", "signal", "uploads")
_ANSWER_SECONDS = 3.0
# A launcher follows SIGTERM with SIGKILL: Open MPI 5 after a quarter of a second, and the others after one or more.
_SIGNALLED_ANSWER_SECONDS = 0.5
_HURRIED_ANSWER_SECONDS = 0.12
_UPLOAD_ANSWERS = 1.4  # in units of those two times; with no launcher, no SIGKILL is coming
_LONE_UPLOAD_ANSWERS = 6
_LAST_RESORT_SECONDS = 30


@dataclass(frozen=True)
class Fault:
    kind: str
    message: str
    rank: int
    host: str
    phase: str
    file: str | None
    exit_status: int = EXIT_FAILED
    silent_seconds: float = 0  # of a lost rank

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "silent_seconds"}

    def __str__(self) -> str:
        if self.exit_status == EXIT_BAD_INPUT and self.phase == START_UP:
            return f"{self.file}: {self.message}" if self.file else self.message
        file = f", file {self.file}" if self.file else ""
        return f"rank {self.rank} on host {self.host}, during {self.phase}{file}: {self.message}"


class Stop(Exception):
    """Unwinds the main thread. Carries no fault when the alarm came from another rank."""

    def __init__(self, fault: Fault | None = None) -> None:
        self.fault = fault


def fault_from(error: BaseException, rank: int, host: str, activity: Activity) -> Fault:
    if isinstance(error, BenchmarkError):
        message, file, status = error.message, error.file or activity.file, error.exit_status
    elif trouble := host_trouble(error):
        message, file, status = trouble, activity.file, EXIT_FAILED
    else:
        details = "".join(traceback.format_exception(error))
        message, file, status = f"internal error; please report it.\n{details}", activity.file, EXIT_FAILED
    return Fault("error", redact_text(message), rank, host, activity.phase, file and redact_text(file), status)


def lost(tree: Tree, rank: int) -> Fault:
    peer = tree.peers[rank]
    message = (
        "it stopped answering: it was killed or suspended, or its host or network is down. "
        "Look for an out-of-memory kill in that host's kernel log."
    )
    silent_seconds = time.monotonic() - peer.heard_at
    if peer.has_died and not peer.is_cut_off:
        message = "it was killed, or it crashed. Look for an out-of-memory kill in that host's kernel log."
        silent_seconds = math.inf
    return Fault("lost", message, rank, peer.host, peer.phase, peer.file, silent_seconds=silent_seconds)


@dataclass(frozen=True)
class Ending:
    """How one rank takes part in the end of a failed job. The callables give its state, which goes on changing."""

    tree: Tree
    was_suspended: bool
    is_signalled: Callable[[], bool]
    is_tidy: Callable[[], bool]
    has_open_uploads: Callable[[], bool]
    began: float = field(default_factory=time.monotonic)

    def end_job(self, own: Fault | None, report: Callable[[Fault], None]) -> NoReturn:
        """Spread the alarm, and pass the faults up the tree. One rank reports, and then releases the others."""
        tree = self.tree
        signal.alarm(_LAST_RESORT_SECONDS)
        self._spread_alarm(own)
        faults = self._collect(own)
        if tree.parent is not None and not tree.peers[tree.parent].has_died:
            tree.send(tree.parent, "faults", faults)
        if tree.messenger.rank == tree.deputy and self._root_is_lost():
            faults = _root_causes([*faults, lost(tree, 0)])
            if not tree.peers[0].has_died:
                tree.send(0, "reported")
        elif tree.parent is not None:
            self._leave_when_released(tree.parent)
        self._report_and_leave(faults, report)

    def _wait(self, condition: Callable[[], bool], answers: float) -> bool:
        """Until that many times the time for one answer have passed since the ending began, at the latest.

        The time for an answer is short if the launcher is about to kill every rank.
        """
        short_seconds = _HURRIED_ANSWER_SECONDS if "PRTE_LAUNCHED" in os.environ else _SIGNALLED_ANSWER_SECONDS
        while True:
            self.tree.pump()
            answer_seconds = short_seconds if self.is_signalled() or self.tree.hurried else _ANSWER_SECONDS
            if condition() or time.monotonic() > self.began + answers * answer_seconds:
                return condition()
            time.sleep(0.002)

    def _spread_alarm(self, own: Fault | None) -> None:
        # MPICH can crash in a send to a dead rank. A child that has gone silent is left to the abort that follows.
        silent = own.rank if own and own.kind == "lost" and own.rank in self.tree.children else None
        for rank, peer in self.tree.peers.items():
            if not peer.has_died and rank != silent:
                # A parent in a hurry would give up on a child that waits at leisure for the rank really at fault.
                self.tree.send(rank, "alarm", self.is_signalled() or self.tree.hurried)

    def _collect(self, own: Fault | None) -> list[Fault]:
        """The faults of this rank and all below it. Each level waits longer than the one below, so as to hear it."""
        tree = self.tree

        def is_accounted_for(child: int) -> bool:
            return tree.has(child, "faults") or tree.peers[child].has_died

        self._wait(self.is_tidy, 0.6)
        upload_answers = _UPLOAD_ANSWERS if tree.messenger.size > 1 else _LONE_UPLOAD_ANSWERS
        self._wait(lambda: not self.has_open_uploads(), upload_answers)
        self._wait(lambda: all(map(is_accounted_for, tree.children)), 0.8 + 0.2 * tree.height)
        # A child that has answered the alarm is alive, and may still be aborting uploads.
        self._wait(
            lambda: all(is_accounted_for(child) or not tree.has(child, "alarm") for child in tree.children),
            _UPLOAD_ANSWERS + 0.1 * tree.height,
        )
        faults = [own] if own else []
        if self.has_open_uploads():
            message = "Uploads may be left open: run dlio clean."
            faults.append(Fault("uploads", message, tree.messenger.rank, "", "", None))
        for child in tree.children:
            faults += tree.peek(child, "faults") if tree.has(child, "faults") else [lost(tree, child)]
        return _root_causes(faults)

    def _root_is_lost(self) -> bool:
        return self.tree.peers[0].has_died or not self._wait(lambda: self.tree.has(0, "alarm"), 1)

    def _leave_when_released(self, parent: int) -> NoReturn:
        if self._wait(lambda: self.tree.has(parent, "release"), 5):
            _leave(self.tree, *self.tree.take(parent, "release"))
        _leave(self.tree, EXIT_FAILED, "abort")

    def _report_and_leave(self, faults: list[Fault], report: Callable[[Fault], None]) -> NoReturn:
        fault, kinds = faults[0], {fault.kind for fault in faults}
        if "uploads" in kinds:
            fault = replace(fault, message=f"{fault.message} {faults[-1].message}")
        self.tree.pump()
        if not _other_has_reported(self.tree, self.was_suspended):
            report(fault)
        if "signal" in kinds:
            _leave(self.tree, fault.exit_status, "exit")
        must_abort = "lost" in kinds or self.tree.messenger.must_abort_to_fail
        _leave(self.tree, fault.exit_status, "abort" if must_abort else "finish")


def _other_has_reported(tree: Tree, was_suspended: bool) -> bool:
    """Of rank 0 and its deputy, whether the other one has given up on this one and spoken for the job.

    A launcher wakes a suspended rank before it kills it. That rank then finds the others gone, and their last
    messages may never arrive, as they were queued behind all that it did not take. It must not blame them.
    """
    if tree.messenger.size == 1:
        return False
    other = tree.deputy if tree.messenger.rank == 0 else 0
    is_silent = not tree.has(other, "faults" if other else "alarm")
    return tree.has(other, "reported") or (was_suspended and is_silent and not tree.peers[other].has_died)


def _root_causes(faults: list[Fault]) -> list[Fault]:
    """The first fault of each kind, so that the list stays short however many ranks fail.

    Of the lost ranks, the one that has been silent for longest comes first: the others may only be slow to answer.
    """
    ordered = sorted(faults, key=lambda fault: (_KINDS.index(fault.kind), -fault.silent_seconds, fault.rank))
    return [next(fault for fault in ordered if fault.kind == kind) for kind in dict.fromkeys(f.kind for f in ordered)]


def _leave(tree: Tree, status: int, manner: str) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    if manner == "abort":  # a silent rank would keep MPI_Finalize waiting for ever
        tree.messenger.abort(status)
    for child in tree.children:
        tree.send(child, "release", (status, manner))
    if manner == "finish":
        tree.messenger.finish()
    else:
        tree.messenger.all_sent()
    os._exit(status)  # a thread may be stuck in a system call
