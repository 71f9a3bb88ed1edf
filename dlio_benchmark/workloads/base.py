"""What a workload is, and which ones a request asks for. Only their code is loaded."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from dlio_benchmark import workloads
from dlio_benchmark.config.schema import Settings
from dlio_benchmark.errors import InputError
from dlio_benchmark.extras import load_named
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


def _only_generates(request: Request) -> bool:
    workflow, dataset = request.workflow, request.settings.dataset
    return workflow.generate_data and not workflow.train and bool(dataset.num_files_train or dataset.num_files_eval)


# In the order in which they run. Training makes its own data, and takes its own checkpoints.
WORKLOADS: dict[str, Callable[[Request], bool]] = {
    "training.generate:Generation": _only_generates,
    "training.workload:Training": lambda request: request.workflow.train,
    "checkpoint.workload:Checkpointing": lambda request: request.workflow.checkpoint and not request.workflow.train,
    "probes:Probes": lambda request: bool(request.probes),
}


def workloads_for(request: Request) -> list[Workload]:
    if not (names := [name for name, is_asked_for in WORKLOADS.items() if is_asked_for(request)]):
        raise InputError("nothing to do. Turn on workflow.generate_data, workflow.train or workflow.checkpoint.")
    return [load_named(workloads.__name__, name)(request) for name in names]
