"""Runs requests on every rank, from the first check to the result or the one error message."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from operator import add

from dlio_benchmark.activity import START_UP
from dlio_benchmark.config.secrets import redact_settings
from dlio_benchmark.io.buffers import forget_earlier_runs
from dlio_benchmark.io.payload import new_seed
from dlio_benchmark.mpi.cluster import Place, survey
from dlio_benchmark.mpi.failure import Fault
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.mpi.launcher import needs_rendezvous
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.runtime.cold import require_flush_command
from dlio_benchmark.runtime.context import RunContext, warn_if_reducible
from dlio_benchmark.runtime.job_status import JobStatus
from dlio_benchmark.runtime.recorder import Recorder, require_free_result_folder
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.terminal import tell
from dlio_benchmark.workloads.base import Workload, workloads_for


def run_job(program: str, job: Callable[["Runner"], int]) -> int:
    """`job` runs on every rank, and gives that rank's exit status."""
    if needs_rendezvous():
        from dlio_benchmark.mpi.rendezvous import fork_rank

        fork_rank(program)
    runner = Runner(program, Group())
    exit_status = runner.group.supervise(lambda: job(runner), runner.report_fault)
    runner.status.close()
    return exit_status


class Runner:
    """One rank's way through the runs of one MPI job."""

    def __init__(self, program: str, group: Group) -> None:
        self.group, self.status = group, JobStatus(group, program)
        self._program = program
        self._places: dict[int, Place] = {}
        self._recorder: Recorder | None = None  # of the run in hand

    @property
    def place(self) -> Place:
        """Among the ranks that are at work. Its first use is a collective."""
        if self.group.size not in self._places:
            self._places[self.group.size] = survey(self.group)
        return self._places[self.group.size]

    def check(self, requests: list[Request]) -> None:
        if self.group.is_root and requests:
            self.status.expect(requests[0].settings)
            for request in requests:
                for workload in self.group.compute(partial(workloads_for, request)):
                    self.group.compute(partial(workload.check, self.group.size))

    def check_result_folder(self, request: Request) -> None:
        """A collective."""
        self.group.from_root(partial(require_free_result_folder, request, self._program))

    def run(self, request: Request) -> Json | None:
        """A collective. Rank 0 gets the summary."""
        context = self.new_context(request)
        forget_earlier_runs()
        self.check_result_folder(request)
        warn_if_reducible(context, context.recipe)
        require_flush_command(context)
        workloads = self.group.compute(partial(workloads_for, request))
        for workload in workloads:
            workload.prepare(context)
        context.warn_of(context.claimant.require_room())
        context.recorder.begin()
        with context.claimant.blaming_lost_leases():
            for workload in workloads:
                workload.run()
        return self._finish(context, workloads)

    def report_fault(self, fault: Fault) -> None:
        if self._recorder:
            self._recorder.progress.stop()
        tell(f"{self._program}: error: {fault}")
        if self._recorder and (path := self._recorder.record_failure(fault)):
            tell(f"What was timed so far is in {path}")
        if not self.group.is_root:
            self.status.report_lost_root()

    def new_context(self, request: Request) -> RunContext:
        """A collective. From here on, a failure is recorded in that request's result folder."""
        group = self.group
        group.activity.enter(START_UP)
        self.status.expect(request.settings)
        redact_settings(asdict(request.settings))  # any rank may report a fault, so each must know the secrets
        place = self.place
        run_id, started = group.broadcast((new_seed(), time.time()))
        self._recorder = Recorder(group, place, request, self.status, self._program, run_id, started)
        group.stall_timeout = request.settings.run.stall_timeout
        group.on_progress = self._recorder.show_progress if group.is_root else None
        return RunContext(request.settings, group, place, self._recorder, run_id)

    def _finish(self, context: RunContext, workloads: list[Workload]) -> Json | None:
        context.activity.enter("writing the results")
        self.group.clean_up()
        retries = self.group.combine(context.activity.retries, add)
        context.activity.retries, document = 0, None
        if context.is_root:
            outcome = self.group.compute(partial(context.recorder.new_outcome, retries))
            for workload in workloads:
                self.group.compute(partial(workload.report, outcome))
            if retries:
                finding = f"{retries:,} requests failed and were made again; the figures include that time."
                context.warn("retries", finding)
            if outcome.shares_file_system and outcome.summary.sections:
                remedy = f"Put the results on another file system, with {context.recorder.results_option}."
                context.warn_of(
                    [Notice("shared_file_system", "The results are on the file system under test.", remedy)]
                )
            document = context.recorder.publish(outcome)
        context.recorder.close()
        return document
