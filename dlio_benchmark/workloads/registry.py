"""Which workloads a request asks for. Only their code is loaded."""

from collections.abc import Callable

from dlio_benchmark import workloads
from dlio_benchmark.errors import InputError
from dlio_benchmark.extras import load_class
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.workloads.base import Workload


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
    return [load_class(workloads.__name__, name)(request) for name in names]
