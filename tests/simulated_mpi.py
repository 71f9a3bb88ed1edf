"""Ranks in one process: the real Group and its collectives, with mailboxes in place of MPI."""

import pickle
from collections import Counter, deque
from functools import reduce

from dlio_benchmark.measure.spanlog import SpanLog
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.mpi.cluster import Cluster, Host, merge_hosts
from dlio_benchmark.mpi.group import Group

GIB = 2**30


class Network:
    def __init__(self, size, kind=Group):
        self.size, self.mailboxes = size, [deque() for _ in range(size)]
        self.barriers_entered = [0] * size
        self.received_bytes, self.senders = Counter(), [set() for _ in range(size)]
        self.is_held_up = lambda rank: False
        self.on_send = lambda rank: None
        self.groups = [kind(_Messenger(self, rank)) for rank in range(size)]


class _Messenger:
    library = "simulated"
    must_abort_to_fail = False
    deputy, lost_ranks = 1, dict

    def __init__(self, network, rank):
        self._network, self.rank, self.size = network, rank, network.size

    def send(self, rank, message):
        content = pickle.dumps(message)
        self._network.received_bytes[rank] += len(content)
        self._network.senders[rank].add(self.rank)
        self._network.mailboxes[rank].append(content)
        self._network.on_send(rank)

    def all_sent(self):
        return True

    def receive(self):
        mailbox = self._network.mailboxes[self.rank]
        return pickle.loads(mailbox.popleft()) if mailbox and not self._network.is_held_up(self.rank) else None

    def start_barrier(self):
        entered = self._network.barriers_entered
        entered[self.rank] += 1
        return lambda: min(entered) >= entered[self.rank]


def tally_of(rank, host, seconds, started=0.0, size_bytes=GIB):
    watch = Stopwatch(1)
    watch.meters[0].record(watch.started, watch.started + seconds, size_bytes)
    watch.started, watch.ended = started, started + seconds
    return watch.tally(rank, host)


def log_of(*tallies):
    log = SpanLog(None)
    for tally in tallies:
        log.add(tally, None)
    return log


def host_of(rank, host):
    """As one rank reports it."""
    return {(f"h{host}", ""): Host(f"h{host}", (rank,), 8, GIB, frozenset({0}), 8, "")}


def cluster_of(host_of_rank):
    return Cluster(reduce(merge_hosts, (host_of(rank, host) for rank, host in enumerate(host_of_rank))))


def place_of(rank, host_of_rank):
    return cluster_of(host_of_rank).place_of(rank)
