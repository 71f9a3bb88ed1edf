"""The ranks as a tree. A rank talks only to its parent and children, so no rank hears from thousands."""

import time
from dataclasses import dataclass, field
from typing import Any

from dlio_benchmark.activity import START_UP
from dlio_benchmark.group.launcher import Link

FAN_OUT = 32
DEPUTY = 1  # watches rank 0, and speaks for the job if rank 0 cannot


def children_of(rank: int, size: int) -> range:
    return range(rank * FAN_OUT + 1, min((rank + 1) * FAN_OUT + 1, size))


@dataclass
class Peer:
    """What was last heard from a neighbour."""

    heard_at: float = field(default_factory=time.monotonic)
    host: str = "unknown"
    phase: str = START_UP
    file: str | None = None
    done: int = 0  # by it and all ranks below it
    mail: dict[str, list[Any]] = field(default_factory=dict)


class Tree:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.parent = (link.rank - 1) // FAN_OUT if link.rank else None
        self.children = children_of(link.rank, link.size)
        self.peers = {rank: Peer() for rank in (self.parent, *self.children) if rank is not None}
        self.watched = [*self.children, 0] if link.rank == DEPUTY else list(self.children)
        self.alarmed = False

    @property
    def height(self) -> int:
        """Levels below this rank."""
        levels, rank = 0, self.link.rank
        while below := children_of(rank, self.link.size):
            levels, rank = levels + 1, below[0]
        return levels

    def send(self, rank: int, kind: str, content: object = None) -> None:
        self.link.send(rank, (self.link.rank, kind, content))

    def beat(self, host: str, phase: str, file: str | None, done: int) -> None:
        if self.link.size > 1:
            self.send(DEPUTY if self.parent is None else self.parent, "beat", (host, phase, file, done))

    def pump(self) -> None:
        """Sort whatever has arrived."""
        self.link.all_sent()
        while message := self.link.receive():
            rank, kind, content = message
            peer = self.peers[rank]
            peer.heard_at = time.monotonic()
            if kind == "beat":
                peer.host, peer.phase, peer.file, peer.done = content
            else:
                self.alarmed |= kind == "alarm"
                peer.mail.setdefault(kind, []).append(content)

    def has(self, rank: int, kind: str) -> bool:
        return bool(self.peers[rank].mail.get(kind))

    def take(self, rank: int, kind: str) -> Any:
        return self.peers[rank].mail[kind].pop(0)
