"""Creating against a deadline. After it, every rank goes on until it has made as many items as the fastest."""

from collections.abc import Callable

from dlio_benchmark.measure.statscounter import Meter, Stopwatch
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.workloads.metadata.items import ItemRange


class Stonewall:
    def __init__(self, group: Group, create: Callable[[Meter, ItemRange], int], deadline: float) -> None:
        self.count = 0  # of every rank's items, once they have agreed
        self._group, self._create, self._deadline, self._made = group, create, deadline, 0

    def until_deadline(self, watch: Stopwatch) -> None:
        self._made = self._create(watch.meters[0], ItemRange(deadline=watch.started + self._deadline))

    def agree(self) -> None:
        """A collective."""
        self.count = self._group.combine(self._made, max)

    def catch_up(self, watch: Stopwatch) -> None:
        self._create(watch.meters[0], ItemRange(self._made, self.count))
