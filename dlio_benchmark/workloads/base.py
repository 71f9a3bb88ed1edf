"""What a workload is."""

from abc import ABC, abstractmethod

from dlio_benchmark.config.schema import Settings
from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.request import Request


class Workload(ABC):
    """The runner calls these methods in this order. Making a workload does nothing else."""

    def __init__(self, request: Request) -> None:
        self.request, self.settings = request, request.settings

    @abstractmethod
    def check(self, ranks: int) -> None:
        """On rank 0, without storage: refuse what cannot work. Every run of a sweep passes this before one starts."""

    def rate_names(self) -> list[str]:
        """Those of the series that it may give, so that a mistyped --metric is refused before the run."""
        return []

    def for_fewer_ranks(self, ranks: int) -> Settings:
        """Settings under which any smaller job gives each rank the work that it has in a job of that many."""
        return self.settings

    @abstractmethod
    def prepare(self, context: RunContext) -> None:
        """A collective: open and claim the storage, and refuse what it cannot hold. Old data stays for now."""

    @abstractmethod
    def run(self) -> None:
        """A collective: do the work."""

    @abstractmethod
    def report(self, outcome: Outcome) -> None:
        """On rank 0, without storage: add a section to the summary, with its warnings and its table."""
