"""Notices at once that another rank on this host has died.

srun gives the other ranks no warning of that. With --mpi=pmix it kills them a second later, which is too soon
for a missing heartbeat to show, and with --mpi=pmi2 it leaves them waiting.
"""

import os
from dataclasses import dataclass

from dlio_benchmark.mpi.messenger import Messenger


@dataclass(frozen=True)
class Neighbour:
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
