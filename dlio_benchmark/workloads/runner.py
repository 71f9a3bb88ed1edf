"""Runs requests on every rank, from the first check to the result or the one error message."""

import sys
from collections.abc import Callable
from functools import partial

from dlio_benchmark.activity import START_UP
from dlio_benchmark.errors import InputError
from dlio_benchmark.mpi.cluster import survey
from dlio_benchmark.mpi.failure import Fault
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.results.summary import Outcome
from dlio_benchmark.runtime.job import Job, Request, Workload
from dlio_benchmark.workloads.checkpoint.plan import plan_benchmark
from dlio_benchmark.workloads.checkpoint.workload import Checkpointing
from dlio_benchmark.workloads.probes import Probes, check_probes
from dlio_benchmark.workloads.training.generate import Datagen, splits_of
from dlio_benchmark.workloads.training.run import Training, schedules_of


def _check(request: Request, ranks: int) -> None:
    """What can be refused without storage. Every run of a sweep passes this before the first one starts."""
    settings = request.settings
    if request.probes:
        check_probes(settings, request.probes, ranks)
        return
    flow = settings.workflow
    if flow.train:
        schedules_of(settings, ranks)
    elif flow.checkpoint:
        plan_benchmark(settings, ranks)
    elif not (flow.generate_data and splits_of(settings)):
        raise InputError("nothing to do. Turn on workflow.generate_data, workflow.train or workflow.checkpoint.")
    if (flow.train or flow.generate_data) and not flow.checkpoint and settings.run.scale != 1:
        raise InputError("run.scale does not apply to datasets. Lower dataset.num_files_train instead.")


def _workloads(job: Job, request: Request) -> list[Workload]:
    flow = request.settings.workflow
    if request.probes:
        return [Probes(job, request.probes)]
    generator = Datagen(job) if flow.generate_data else None
    measured = Training(job, generator) if flow.train else Checkpointing(job) if flow.checkpoint else None
    return [workload for workload in (generator, measured) if workload]


def run_requests(program: str, read_requests: Callable[[], list[Request]]) -> None:
    """`read_requests` runs on rank 0 alone. On failure this does not return: every process exits."""
    group = Group()
    jobs: list[Job] = []

    def run_all() -> None:
        requests = group.from_root(read_requests)
        for request in requests if group.is_root else ():
            group.run(partial(_check, request, group.size))
        cluster = survey(group)
        for request in requests:
            group.activity.enter(START_UP)
            jobs[:] = [job := Job(group, cluster, request, program)]
            workloads = _workloads(job, request)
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
