"""The record of one run: its log, its progress, and at the end its summary or its failure."""

import contextlib
import copy
import dataclasses
import math
import platform
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from dlio_benchmark import __version__, machine
from dlio_benchmark.activity import Activity
from dlio_benchmark.config.load import flatten
from dlio_benchmark.config.redact import redact, redact_text
from dlio_benchmark.config.schema import Settings
from dlio_benchmark.config.secrets import redact_settings
from dlio_benchmark.errors import EXIT_BAD_INPUT, BenchmarkError, Cancelled, InputError
from dlio_benchmark.io.storage.base import MountAbilities, Storage
from dlio_benchmark.io.storage.oserrors import explained
from dlio_benchmark.io.storage.posix import PosixStorage
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.spanlog import SOAK_SPANS, Reservoir
from dlio_benchmark.mpi.cluster import Cluster, Place
from dlio_benchmark.mpi.failure import Fault
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.mpi.launcher import launch_line, stderr_reaches_terminal
from dlio_benchmark.notices import DIAGNOSE, REMEDIES, Notice
from dlio_benchmark.ownership.lease import RESULTS, SoleLeases
from dlio_benchmark.results.folder import FAILURE, SUMMARY, ResultFolder
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.outcome import Outcome, local_stamp, utc_stamp
from dlio_benchmark.results.partial import Outline, PartialResult
from dlio_benchmark.results.schema.phases import Soak, Span
from dlio_benchmark.results.schema.summary import (
    SCHEMA_VERSION,
    Environment,
    HostFacts,
    ResultWarning,
    Summary,
    Tool,
    to_json,
)
from dlio_benchmark.results.schema.training import Epoch
from dlio_benchmark.runtime.job_status import JobStatus
from dlio_benchmark.runtime.next_steps import next_steps
from dlio_benchmark.runtime.progress import Progress
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.runtime.soak import RateHistory, collapses, soak_table
from dlio_benchmark.terminal import tell
from dlio_benchmark.trust.levels import worst
from dlio_benchmark.units import GIB

TOOL = Tool("dlio_benchmark", __version__)

# DLIO repeats these keys of the summary in 0_output.json.
HOST_KEYS = (
    "num_accelerators",
    "num_hosts",
    "hostname",
    "host_cpu_count",
    "host_memory_GB",
    "host_processor_name",
    "host_cpuinfo",
    "host_meminfo",
)

_SOAK_WRITE_SECONDS = 2.0
_SOAK_LINES = 100
_SOAK_LINE_SECONDS = 10
_SOAK_LOGGED_LINES = 1000


def new_summary(
    request: Request, cluster: Cluster, mpi_library: str, storage_facts: Mapping[str, object], started: float
) -> Summary:
    """Of a run that ends now."""
    ended = time.time()
    return Summary(
        start=local_stamp(started),
        end=local_stamp(ended),
        num_accelerators=len(cluster.host_index),
        num_hosts=len(cluster.hosts),
        hostname=cluster.hosts[0].name,
        host_cpu_count=[host.cpu_count for host in cluster.hosts],
        host_memory_GB=[host.memory_bytes / GIB for host in cluster.hosts],
        host_processor_name=platform.machine(),
        host_cpuinfo=machine.proc_table("/proc/cpuinfo"),
        host_meminfo=machine.proc_table("/proc/meminfo"),
        schema_version=SCHEMA_VERSION,
        tool=TOOL,
        command=request.command,
        started_utc=utc_stamp(started),
        ended_utc=utc_stamp(ended),
        warnings=[],
        environment=_environment(cluster, mpi_library, storage_facts),
        settings=recorded_settings(request.settings),
        suite_settings=_suite_settings(request),
        sweep=request.sweep,
        pair=request.pair,
    )


def recorded_settings(settings: Settings) -> dict[str, object]:
    """As summary.json will hold them."""
    return flatten(redact(redact_settings(dataclasses.asdict(settings))))


def _suite_settings(request: Request) -> dict[str, dict[str, object]] | None:
    own = request.settings.bandwidth, request.settings.metadata
    return {probe.name: dataclasses.asdict(probe) for probe in request.probes if probe not in own} or None


def _environment(cluster: Cluster, mpi_library: str, storage_facts: Mapping[str, object]) -> Environment:
    hosts = [
        HostFacts(
            name=host.name,
            ranks=len(host.ranks),
            usable_cpus=host.cpus,
            memory_bytes=host.memory_bytes,
            memory_limit_bytes=host.memory_limit_bytes,
        )
        for host in cluster.hosts
    ]
    return Environment(
        python=platform.python_version(),
        mpi=mpi_library,
        kernel=", ".join(sorted({host.kernel for host in cluster.hosts})),
        cpu_model=machine.proc_table("/proc/cpuinfo").get("model name", platform.machine()),
        hosts=hosts,
        storage=dict(storage_facts),
    )


class Notes:
    """What has been timed so far, and when it is due to go to disk."""

    def __init__(self, is_soak: bool) -> None:
        self.courses: dict[str, RateHistory] = {}  # by the name of the series
        self.head: Summary | None = None  # with no section
        self.outlines: dict[str, Outline] = {}
        self._is_soak = is_soak
        self._spans: dict[str, dict[str, Reservoir[Span | Epoch]]] = {}
        self._unwritten_spans, self._written_at = 0, -math.inf

    def add_span(self, section: str, phase: str, span: Span | Epoch) -> bool:
        """Returns whether the notes are due to be written.

        They are written whole, so a long list is written only when it has grown by a hundredth.
        """
        spans = self._spans.setdefault(section, {}).setdefault(phase, Reservoir(SOAK_SPANS if self._is_soak else None))
        spans.add(copy.copy(span))  # as it is now: a drain's thread may yet add to it
        self._unwritten_spans += 1
        is_overdue = self._is_soak and time.monotonic() > self._written_at + _SOAK_WRITE_SECONDS
        if is_due := is_overdue or 100 * self._unwritten_spans >= spans.count:
            self._unwritten_spans, self._written_at = 0, time.monotonic()
        return is_due

    def add_rate(self, series: str, unit: str, rate: float, seconds: float) -> None:
        if rate > 0:
            course = self.courses.get(series) or RateHistory(unit)
            course.add(rate, seconds, clock())
            self.courses[series] = course  # only now, as another thread reads them

    @property
    def soaks(self) -> dict[str, Soak] | None:
        return {name: course.as_soak() for name, course in self.courses.items()} if self._is_soak else None

    def partial_result(self, command: str, started_utc: str) -> PartialResult:
        summary = self.head and replace(self.head, soak=self.soaks or None)
        spans = {name: {phase: kept.items for phase, kept in phases.items()} for name, phases in self._spans.items()}
        return PartialResult(TOOL, command, started_utc, summary, self.outlines, spans)


def results_option(program: str) -> str:
    return "--results" if program == "dlio" else "hydra.run.dir"


def require_free_result_folder(request: Request, program: str) -> None:
    """It only looks, so that a refused run leaves everything as it was."""
    remedy = f"choose another folder with {results_option(program)}."
    try:
        obstacle = _folder_of(request).obstacle()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}. Check it, or {remedy}", request.result_folder) from None
    if obstacle:
        finding = "the results need this name, and the benchmark cannot show that it wrote this file."
        raise InputError(f"{finding} Move it away, or {remedy}", str(obstacle))


def _folder_of(request: Request) -> ResultFolder:
    log_name = request.settings.output.log_file
    return ResultFolder(request.result_folder, log_name, request.config_files, request.folder_is_default)


class Recorder:
    """Every rank has one. Rank 0's writes the files, but any rank's may report a failure."""

    def __init__(
        self,
        group: Group,
        place: Place,
        request: Request,
        status: JobStatus,
        program: str,
        run_id: str,
        started: float,
    ) -> None:
        self.notices = list(request.notices)
        self.progress = Progress(group.is_root and stderr_reaches_terminal())
        self.started_utc = utc_stamp(started)
        self._group, self._place, self._request = group, place, request
        self._status, self._started = status, started
        self.results_option = results_option(program)
        self._folder = _folder_of(request)
        self._lease = contextlib.ExitStack()  # on that folder
        self._run_id, self.dead_jobs = run_id, set[str]()  # the run waits for a dead job's leases only once
        self._storage_facts: Json = {}
        self._abilities: dict[str, MountAbilities] = {}  # by location
        self._notes = Notes(is_soak=bool(request.settings.run.duration))
        self._lines_said, self._shown_at, self._logged_at = 0, 0.0, 0.0
        self._has_begun = self._has_finished = False
        self._said: list[Notice] = []

    def note_storage(self, storage: Storage) -> None:
        if self._group.is_root and not self._storage_facts:
            self._storage_facts = redact(self._group.run(storage.describe))
            self._storage_facts["shares_results_file_system"] = self._group.run(
                lambda: machine.same_file_system(storage.locate(), str(self._folder.path))
            )

    def note_abilities(self, storage: Storage, abilities: MountAbilities) -> None:
        """What a mount was seen to do."""
        if storage.traits.is_file_system:
            self._abilities[redact(storage.locate())] = abilities

    def say(self, text: str) -> None:
        """After its first lines, a soak shows one now and then, and logs a bounded number."""
        if not self._group.is_root:
            return
        now, duration = clock(), self._request.settings.run.duration or 0
        self._lines_said += 1
        is_sparing = bool(duration) and self._lines_said > _SOAK_LINES
        if not self._request.is_quiet and (not is_sparing or now > self._shown_at + _SOAK_LINE_SECONDS):
            self._shown_at = now
            self.progress.say(text)
        if not is_sparing or now > self._logged_at + duration / _SOAK_LOGGED_LINES:
            self._logged_at = now
            self._write(lambda: self._folder.log(text))

    def show_progress(self, done: int) -> None:
        self.progress.update(done)
        self._status.show_progress(done)

    def outline(self, name: str, section: Outline) -> None:
        """A section without its phases, so that the spans kept under that name can be shown before the run ends."""
        self._notes.outlines[name] = section

    def note_rate(self, series: str, unit: str, rate: float, seconds: float) -> None:
        """Of one span, for the live figures and a soak's. Call it before `keep`."""
        self._notes.add_rate(series, unit, rate, seconds)

    def keep(self, section: str, phase: str, span: Span | Epoch) -> None:
        """Put a timed span on disk, so that it survives a failure."""
        if self._notes.add_span(section, phase, span):
            self._write(lambda: self._folder.note_progress(self._partial_result().as_json()))

    def begin(self) -> None:
        """A collective. Every check has passed; from here on the run leaves a result or a failure."""
        group = self._group
        group.barrier()
        self._status.begin_run(self._notes.courses)
        if group.is_root:
            self._notes.head = group.compute(self._head)
            self._open_folder()
            self._status.guard_results(self._folder.path, self._request.settings.output.log_file)
        self._folder.path = group.broadcast(self._folder.path)
        self._has_begun = True
        self._said = list(dict.fromkeys(self.notices))
        for notice in self._said:  # now, while a long run can still be stopped
            self.say(str(notice))

    def new_outcome(self, retries: int) -> Outcome:
        """For the workloads to fill in."""
        if abilities := self._abilities.get(self._storage_facts.get("location", "")):
            self._storage_facts["abilities"] = dataclasses.asdict(abilities)
        summary = new_summary(
            self._request, self._place.cluster, self._group.mpi_library, self._storage_facts, self._started
        )
        summary.retries, summary.launch = retries, launch_line(self._group.launcher, self._group.size)
        return Outcome(summary, bool(self._storage_facts.get("shares_results_file_system")))

    def publish(self, outcome: Outcome) -> Json:
        """On rank 0. It returns the summary, but a run that only generates data stores none."""
        document, text, logged = self._group.compute(lambda: self._complete(outcome))
        stored = document if outcome.summary.sections else None
        rank_output = {key: document[key] for key in HOST_KEYS} | outcome.rank_output
        self._write(lambda: self._folder.log(logged))
        self._write(lambda: self._folder.succeed(stored, outcome.epoch_stats, rank_output))
        self._has_finished = True
        if not self._request.is_quiet:
            tell(f"\n{text}", sys.stdout)
        return document

    def _complete(self, outcome: Outcome) -> tuple[Json, str, str]:
        """The summary, the text for the terminal, and that for the log."""
        summary = outcome.summary
        if soaks := self._notes.soaks:
            summary.soak = soaks
            outcome.tables.append(soak_table(soaks))
            outcome.notices += collapses(soaks)
        notices = [
            dataclasses.replace(notice, remedy=summary.diagnose_advice)
            if REMEDIES.get(notice.code) == DIAGNOSE
            else notice
            for notice in dict.fromkeys(self.notices + outcome.notices)
        ]
        summary.metric = outcome.metric
        trusts = [trust for section in summary.sections for trust in section.trusts(summary.settings)]
        summary.trust = worst(trusts) if trusts else None
        summary.warnings = list(map(ResultWarning.of, notices))
        shown, other_codes = next_steps(notices, summary.trust.reasons if summary.trust else (), self._said)
        path = self._folder.path / SUMMARY if summary.sections else self._folder.path
        where = f"Results: {path} (on {self._group.host})"
        rest = f"\nIt has more warnings: {', '.join(other_codes)}." if other_codes else ""
        text, logged = (
            redact_text("\n\n".join(filter(None, [*outcome.tables, "\n".join(map(str, warnings)), last])))
            for warnings, last in ((shown, where + rest), (notices, where))
        )
        return to_json(summary), text, logged

    def close(self) -> None:
        """A collective."""
        self._status.release_results()
        self._group.run(self._lease.close)
        self._group.barrier()
        self._has_finished = True

    def record_failure(self, fault: Fault) -> str | None:
        """Returns the file written. A refusal leaves none, as it must leave the result folder as it was."""
        if self._has_finished or (fault.exit_status == EXIT_BAD_INPUT and not self._has_begun):
            self._lease.close()
            return None
        try:
            if not self._has_begun and not self._folder.is_open:
                self._folder.open(self._take_lease)
            self._folder.fail(self._partial_result().as_failure_json(utc_stamp(time.time()), fault.as_json()))
            self._folder.log(f"error: {fault}")
            return str(self._folder.path / FAILURE)
        except (OSError, BenchmarkError, Cancelled):  # the last two if another job has the folder
            return None
        finally:
            self._lease.close()
            self._status.release_results()  # no sooner: this rank may be killed while it writes

    def _head(self) -> Summary:
        warnings = list(map(ResultWarning.of, dict.fromkeys(self.notices)))
        return replace(self.new_outcome(0).summary, warnings=warnings, host_cpuinfo=None, host_meminfo=None)

    def _take_lease(self, folder: Path) -> None:
        leases = SoleLeases(self._group.activity, RESULTS, "write", self._run_id, self.dead_jobs)
        self._lease.enter_context(leases.holding(PosixStorage(str(folder.absolute()), Activity())))

    def _open_folder(self) -> None:
        try:
            self._write(lambda: self._folder.open(self._take_lease))
            self._write(lambda: self._folder.note_progress(self._partial_result().as_json()))
        except BenchmarkError as error:
            raise InputError(f"{error.message} The results go where {self.results_option} says.", error.file) from None

    def _partial_result(self) -> PartialResult:
        return self._notes.partial_result(self._request.command, self.started_utc)

    def _write(self, step: Callable[[], None]) -> None:
        with explained("writing the results", str(self._folder.path)):
            self._group.compute(step)
