"""Runs requests on every rank, from the first check to the result or the one error message."""

import sys
from collections.abc import Callable

from dlio_benchmark.activity import START_UP
from dlio_benchmark.config.schema import Settings
from dlio_benchmark.errors import InputError
from dlio_benchmark.group.cluster import survey
from dlio_benchmark.group.failure import Fault
from dlio_benchmark.group.group import Group
from dlio_benchmark.results.summary import Outcome
from dlio_benchmark.workloads.checkpointing import Checkpointing
from dlio_benchmark.workloads.job import Job, Request, Workload


def _workloads(settings: Settings) -> list[Callable[[Job], Workload]]:
    flow = settings.workflow
    if flow.train or flow.generate_data or not flow.checkpoint:
        raise InputError("only checkpointing can run. Set workflow.checkpoint=true and workflow.train=false.")
    return [Checkpointing]


def run_requests(program: str, read_requests: Callable[[], list[Request]]) -> None:
    """`read_requests` runs on rank 0 alone. On failure this does not return: every process exits."""
    group = Group()
    jobs: list[Job] = []

    def run_all() -> None:
        requests = group.from_root(read_requests)
        cluster = survey(group)
        for request in requests:
            group.activity.enter(START_UP)
            jobs[:] = [job := Job(group, cluster, request)]
            workloads = [make(job) for make in _workloads(request.settings)]
            job.begin()
            job.finish(sum((workload.run() for workload in workloads), Outcome()))

    def report(fault: Fault) -> None:
        for job in jobs:
            job.progress.stop()
        print(f"{program}: error: {fault}", file=sys.stderr, flush=True)
        for job in jobs:
            if path := job.record_failure(fault):
                print(f"What was timed so far is in {path}", file=sys.stderr)

    group.supervise(run_all, report)
