"""The ranks as a tree. A rank talks only to its parent and children, so no rank hears from thousands."""

import os
import time
from dataclasses import dataclass, field
from typing import Any

from dlio_benchmark.activity import START_UP
from dlio_benchmark.mpi.messenger import Messenger

FAN_OUT = 32
DIRECT = "direct"  # the kind of a message that may come from any rank


def parent_of(rank: int) -> int | None:
    return (rank - 1) // FAN_OUT if rank else None


def children_of(rank: int, size: int) -> range:
    return range(rank * FAN_OUT + 1, min((rank + 1) * FAN_OUT + 1, size))


@dataclass
class Peer:
    """What was last heard from a parent or a child."""

    heard_at: float = field(default_factory=time.monotonic)
    host: str = "unknown"
    phase: str = START_UP
    file: str | None = None
    done: int = 0  # by it and all ranks below it
    has_died: bool = False  # known for certain, from a rank on its host or from the launcher
    is_cut_off: bool = False  # then it is only as good as dead


class Tree:
    def __init__(self, messenger: Messenger) -> None:
        self.messenger = messenger
        self.parent = parent_of(messenger.rank)
        self.children = children_of(messenger.rank, messenger.size)
        self.working_children = self.children  # those that take part in collectives
        self.deputy = messenger.deputy
        self.watched = [*self.children, 0] if messenger.rank == self.deputy else list(self.children)
        watchers = [self._watcher_of(messenger.rank)] if messenger.size > 1 else []
        self.peers = {rank: Peer() for rank in (*watchers, *self.watched)}
        self._mail: dict[tuple[int, str], list[Any]] = {}  # by sender and kind
        self.alarmed = False
        self.hurried = False  # the launcher is about to kill every rank

    @property
    def height(self) -> int:
        """Levels below this rank."""
        levels, rank = 0, self.messenger.rank
        while below := children_of(rank, self.messenger.size):
            levels, rank = levels + 1, below[0]
        return levels

    def send(self, rank: int, kind: str, content: object = None) -> None:
        self.messenger.send(rank, (self.messenger.rank, kind, content))

    def beat(self, host: str, phase: str, file: str | None, done: int) -> None:
        if self.messenger.size > 1:
            self.send(self._watcher_of(self.messenger.rank), "beat", (host, phase, file, done))

    def announce_death(self, rank: int) -> None:
        """Tell that rank's watcher, wherever it is: an alarm along the tree could not get past the dead rank."""
        if self._watcher_of(rank) == self.messenger.rank:
            self._note_death(rank)
        else:
            self.send(self._watcher_of(rank), "died", rank)

    def pump(self) -> None:
        """Sort whatever has arrived."""
        for rank, is_cut_off in self.messenger.lost_ranks().items():
            self._note_death(rank, is_cut_off)
        self.messenger.all_sent()
        while message := self.messenger.receive():
            rank, kind, content = message
            if kind == "died":
                self._note_death(content)
                continue
            if kind != DIRECT:
                self.peers[rank].heard_at = time.monotonic()
            if kind == "beat":
                peer = self.peers[rank]
                peer.host, peer.phase, peer.file, peer.done = content
            else:
                if kind == "alarm":
                    self.alarmed = True
                    self.hurried |= content
                self._mail.setdefault((rank, kind), []).append(content)

    def has(self, rank: int, kind: str) -> bool:
        return bool(self._mail.get((rank, kind)))

    def peek(self, rank: int, kind: str) -> Any:
        return self._mail[rank, kind][0]

    def take(self, rank: int, kind: str) -> Any:
        return self._mail[rank, kind].pop(0)

    def _watcher_of(self, rank: int) -> int:
        """The rank that gets that one's heartbeats, and so knows what it was doing."""
        parent = parent_of(rank)
        return self.deputy if parent is None else parent

    def _note_death(self, rank: int, is_cut_off: bool = False) -> None:
        self.alarmed = self.hurried = True
        if peer := self.peers.get(rank):
            peer.has_died, peer.is_cut_off = True, is_cut_off


@dataclass(frozen=True)
class Neighbour:
    """Another rank on this host, whose death this one notices at once.

    srun gives the other ranks no warning of that. With --mpi=pmix it kills them a second later, which is too soon
    for a missing heartbeat to show, and with --mpi=pmi2 it leaves them waiting.
    """

    rank: int
    pid: int

    def has_died(self) -> bool:
        try:
            os.kill(self.pid, 0)  # sends nothing
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False


def find_neighbour(messenger: Messenger) -> Neighbour | None:
    """A collective. The ranks of a host form a ring, in which each watches the next."""
    own, own_namespace = Neighbour(messenger.rank, os.getpid()), _pid_namespace()
    on_host = messenger.gather_on_host((own, own_namespace))
    # A process id means nothing in another container.
    ring: list[Neighbour] = [process for process, namespace in on_host if namespace == own_namespace]
    if own_namespace is None or len(ring) == 1:
        return None
    return ring[(ring.index(own) + 1) % len(ring)]


def _pid_namespace() -> str | None:
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return None
