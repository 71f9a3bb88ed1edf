"""Stonewalling with wear-out: at the deadline, every rank goes on until it has done as much as the fastest."""

import math
from collections.abc import Callable
from dataclasses import replace

from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.workloads.bandwidth.transfers import RankTransfers

Transfer = Callable[[int, RankTransfers, float, Stopwatch], None]  # the assignment's place, and the time to stop at


class Stonewall:
    """One rank's assignments in one timed span. Without a deadline, `until_deadline` does them all."""

    def __init__(self, group: Group, assignments: list[RankTransfers], transfer: Transfer, deadline: float) -> None:
        self._group, self._assignments, self._transfer, self.deadline = group, assignments, transfer, deadline
        self._done: list[int] = []
        self._most = 0

    def until_deadline(self, watch: Stopwatch) -> None:
        with watch.part("transfer_seconds"):
            for place, transfers in enumerate(self._assignments):
                before_bytes = watch.settled_bytes() if self.deadline else 0
                self._transfer(place, transfers, watch.started + (self.deadline or math.inf), watch)
                if self.deadline:
                    self._done.append((watch.settled_bytes() - before_bytes) // transfers.pattern.transfer_bytes)

    def agree(self) -> None:
        """A collective."""
        self._most = self._group.combine(max(self._done, default=0), max)

    def catch_up(self, watch: Stopwatch) -> None:
        with watch.part("transfer_seconds"):
            for place, (transfers, done) in enumerate(zip(self._assignments, self._done, strict=True)):
                rest = replace(transfers, first=done, count=min(self._most, transfers.count))
                self._transfer(place, rest, math.inf, watch)
