"""What every workload needs around it: the ranks, the result folder, progress, and the timed span."""

import contextlib
import dataclasses
import os
import shlex
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import add
from typing import Any, Protocol

from dlio_benchmark import machine
from dlio_benchmark.activity import Activity
from dlio_benchmark.config.load import flatten
from dlio_benchmark.config.redact import redact, redact_text
from dlio_benchmark.config.schema import BandwidthSettings, MetadataSettings, Settings
from dlio_benchmark.errors import EXIT_BAD_INPUT, BenchmarkError, InputError
from dlio_benchmark.io.payload import Recipe, new_seed
from dlio_benchmark.io.storage import open_storage
from dlio_benchmark.io.storage.base import Abilities, Storage
from dlio_benchmark.io.storage.oserrors import explained
from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.measure.statscounter import Stopwatch, Tally, TimedStep
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.mpi.failure import Fault
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.mpi.launcher import HYDRA, stderr_reaches_terminal
from dlio_benchmark.notices import Notice
from dlio_benchmark.results import summary
from dlio_benchmark.results.folder import FAILURE, SUMMARY, ResultFolder
from dlio_benchmark.results.kill_reporter import KillReporter
from dlio_benchmark.results.summary import Outcome
from dlio_benchmark.runtime.progress import Progress
from dlio_benchmark.units import counted, format_size

PAUSE = "the pause between checkpoints"


@dataclass(frozen=True)
class Request:
    """One run, as rank 0 understood the command line. Its text is free of secrets."""

    settings: Settings
    command: str
    result_folder: str
    notices: list[Notice] = field(default_factory=list)
    config_files: dict[str, str] = field(default_factory=dict)
    probes: list[BandwidthSettings | MetadataSettings] = field(default_factory=list)
    sweep: dict[str, Any] | None = None
    folder_is_default: bool = False  # then a name that is taken gets a number


class Workload(Protocol):
    """Making one checks the request, and may refuse it. Nothing is written or removed until `run`."""

    def run(self) -> Outcome: ...


class Job:
    def __init__(self, group: Group, cluster: Cluster, request: Request, program: str) -> None:
        self.group, self.cluster, self.settings = group, cluster, request.settings
        self.notices = list(request.notices)
        self.results = ResultFolder(
            request.result_folder, self.settings.output.log_file, request.config_files, request.folder_is_default
        )
        self.progress = Progress(group.is_root and stderr_reaches_terminal())
        self.run_id: str = group.broadcast(new_seed())
        self.recipe = Recipe(self.run_id, self.settings.payload.compress_ratio, self.settings.payload.dedup_ratio)
        self._request, self._program = request, program
        self._started: float = group.broadcast(time.time())
        self.started_utc = summary.utc_stamp(self._started)
        self._storage_facts: dict[str, Any] = {}
        self._so_far: dict[str, Any] = {}
        self._unnoted = 0
        self._kill_reporter: KillReporter | None = None
        self._begun = self._finished = False
        self.note_payload(self.recipe)
        group.stall_timeout = self.settings.run.stall_timeout
        group.on_progress = self._on_progress if group.is_root else None

    def open_storage(self, folder: str, direct: bool = False, activity: Activity | None = None) -> Storage:
        settings = self.settings.storage
        if direct and settings.storage_type in ("local_fs", "parallel_fs"):
            settings = dataclasses.replace(settings, storage_type="direct_fs")
        self.group.activity.enter("the checks before the run")
        storage = self.group.run(
            lambda: open_storage(
                settings, folder, activity or self.group.activity, self.group.rank, self.settings.streaming.write_behind
            )
        )
        self.group.barrier()
        if self.group.is_root and not self._storage_facts:
            self._storage_facts = redact(self.group.run(storage.describe))
            self._storage_facts["shares_results_file_system"] = self.group.run(
                lambda: machine.same_file_system(storage.locate(), str(self.results.path))
            )
        if not storage.traits.keeps_data:
            self.warn("discard", "Nothing was stored: these figures are the client's own ceiling.")
        return storage

    @property
    def shares_file_system(self) -> bool:
        return bool(self._storage_facts.get("shares_results_file_system"))

    def note_abilities(self, storage: Storage, abilities: Abilities) -> None:
        """Record what the folder under test was seen to do."""
        if os.path.isabs(storage.locate()) and redact(storage.locate()) == self._storage_facts.get("location"):
            self._storage_facts["abilities"] = dataclasses.asdict(abilities)

    def require_buffer_memory(self, tuning: Tuning) -> None:
        host = self.cluster.host_of(self.group.rank)
        needed_bytes = len(host.ranks) * tuning.threads * tuning.thread_bytes
        if needed_bytes > host.memory_limit_bytes // 2:
            raise InputError(
                f"the buffers of {counted(len(host.ranks), 'rank')} would take {format_size(needed_bytes)}, over half "
                f"of the {format_size(host.memory_limit_bytes)} that this host or container allows. "
                "Use fewer ranks or threads, or smaller chunks."
            )

    def warn(self, code: str, finding: str) -> None:
        self.notices.append(Notice(code, finding))

    def note_payload(self, recipe: Recipe) -> None:
        """Call this for the data that is written or read, which an earlier job may have made."""
        if recipe.compress_ratio * recipe.dedup_ratio != 1:
            ratios = f"{recipe.compress_ratio:g}:1 by compression and {recipe.dedup_ratio:g}:1 by deduplication"
            self.warn("reducible_payload", f"The data can be reduced {ratios}.")

    def say(self, text: str) -> None:
        """Tell the user, from rank 0."""
        if self.group.is_root:
            self.progress.say(text := redact_text(text))
            self._write_results(lambda: self.results.log(text))

    def timed(
        self,
        phase: str,
        total: int,
        threads: int,
        *steps: TimedStep,
        show: Callable[[float], str] = format_size,
    ) -> tuple[Stopwatch, Tally]:
        """Time steps from a common start, with a barrier between each two.

        `total` is the bytes, or items, that all ranks will get through.
        """
        group = self.group

        def step_and_stop(step: TimedStep) -> None:
            step(watch)
            watch.stop()

        group.activity.enter(phase)
        self.start_progress(phase, total, show)
        group.start_together()
        watch = Stopwatch(threads)
        for number, step in enumerate(steps):
            if number:
                group.start_together()
            group.run(partial(step_and_stop, step))
        group.activity.file = None
        group.barrier()  # adding up would take CPU time from a rank that is still at work
        self.progress.stop()
        return watch, self.tally(watch)

    def tally(self, watch: Stopwatch) -> Tally:
        """A collective. Only rank 0's result covers every rank."""
        return self.group.reduce(watch.tally(self.group.rank, self.cluster.host_index[self.group.rank]), add)

    def pause(self, seconds: float) -> None:
        self.group.activity.enter(PAUSE)
        self.group.sleep(seconds)

    def start_progress(self, label: str, total: int, show: Callable[[float], str]) -> None:
        """A collective, which ranks leave once all have arrived."""
        self.progress.start(label, total, self.group.combine(self.group.activity.done, add), show)

    def keep(self, section: str, phase: str, figures: dict[str, Any]) -> None:
        """Put a timed span on record, so that it survives a failure.

        The whole record is written each time, so a long one is written only as it grows by a hundredth.
        """
        if self.group.is_root:
            (spans := self._so_far.setdefault(section, {}).setdefault(phase, [])).append(figures)
            self._unnoted += 1
            if 100 * self._unnoted >= len(spans):
                self._unnoted = 0
                self._write_results(lambda: self.results.note_progress(self._header() | self._so_far))

    def flush_caches(self) -> None:
        """Run the user's own flush command, once on each host and without a shell."""
        words = shlex.split(self.settings.run.flush_command)
        self.group.activity.enter("the flush command")
        if words and self.cluster.leads_host(self.group.rank):
            self.group.run(lambda: self._spawn(words))
        self.group.barrier()

    def begin(self) -> None:
        """Every check has passed; from here on the run leaves a result or a failure."""
        self.group.barrier()
        try:
            if self.group.is_root:
                self._write_results(self.results.open)
                self._write_results(lambda: self.results.note_progress(self._header()))
        except BenchmarkError as error:
            raise InputError(f"{error.message} The results go where hydra.run.dir says.", error.file) from None
        if self.group.is_root and self.group.size > 1 and self.group.launcher == HYDRA:
            self.group.run(self._start_kill_reporter)
        self.results.path = self.group.broadcast(self.results.path)
        self._begun = True
        for notice in dict.fromkeys(self.notices):  # now, while a long run can still be stopped
            self.say(f"warning [{notice.code}]: {notice.finding}")

    def finish(self, outcome: Outcome) -> None:
        self.group.activity.enter("writing the results")
        self.group.clean_up()
        retries = self.group.combine(self.group.activity.retries, add)
        self.group.activity.retries = 0
        if retries:
            self.warn("retries", f"{retries:,} requests failed and were made again; the figures include that time.")
        if self.group.is_root:
            self._publish(outcome, retries)
        self._dismiss_kill_reporter()
        self.results.close()
        self.group.barrier()
        self._finished = True

    def record_failure(self, fault: Fault) -> str | None:
        """Returns the file written. A refusal leaves none, as it must leave the result folder as it was."""
        if self._finished or (fault.exit_status == EXIT_BAD_INPUT and not self._begun):
            return None
        try:
            if not self._begun and not self.results.is_open:
                self.results.open()
            failure = {"failed_utc": summary.utc_stamp(time.time()), "error": fault.as_json()}
            self.results.fail(self._header() | self._so_far | failure)
            self.results.log(f"error: {fault}")
            return str(self.results.path / FAILURE)
        except OSError:
            return None
        finally:
            self._dismiss_kill_reporter()  # no sooner: this rank may be killed while it writes

    def _on_progress(self, done: int) -> None:
        self.progress.update(done)
        if self._kill_reporter:
            self._kill_reporter.note_phase(self.group.activity.phase)

    def _start_kill_reporter(self) -> None:
        with contextlib.suppress(OSError):  # the run does not depend on it
            self._kill_reporter = KillReporter(self._program, self.results.path, self.settings.output.log_file)

    def _dismiss_kill_reporter(self) -> None:
        if self._kill_reporter:
            self._kill_reporter.dismiss()
            self._kill_reporter = None

    def _header(self) -> dict[str, Any]:
        return summary.identity(self._request.command) | {"started_utc": self.started_utc}

    def _publish(self, outcome: Outcome, retries: int) -> None:
        if self.shares_file_system and outcome.sections:
            self.warn("shared_file_system", "The results are on the file system under test.")
        notices = list(dict.fromkeys(self.notices + outcome.notices))
        ended, hosts = time.time(), summary.host_facts(self.cluster)
        document = {
            "start": summary.local_stamp(self._started),
            "end": summary.local_stamp(ended),
            "metric": outcome.metric,
            **hosts,
            **self._header(),
            "ended_utc": summary.utc_stamp(ended),
            "retries": retries,
            "warnings": [notice.as_json() for notice in notices],
            "environment": summary.environment(self.cluster, self.group.mpi_library, self._storage_facts),
            "settings": flatten(redact(dataclasses.asdict(self.settings))),
            **({"sweep": self._request.sweep} if self._request.sweep else {}),
            **outcome.sections,
        }
        warnings = "\n".join(f"warning [{notice.code}]: {notice.message}" for notice in notices)
        where = (
            f"Results: {self.results.path / SUMMARY if outcome.sections else self.results.path} (on {self.group.host})"
        )
        text = redact_text("\n\n".join(filter(None, [*outcome.tables, warnings, where])))
        self._write_results(lambda: self.results.log(text))
        self._write_results(
            lambda: self.results.succeed(
                document if outcome.sections else None, outcome.epoch_stats, hosts | outcome.rank_output
            )
        )
        self._finished = True
        print(f"\n{text}", flush=True)

    def _write_results(self, step: Callable[[], None]) -> None:
        with explained("writing the results", str(self.results.path)):
            self.group.run(step)

    def _spawn(self, words: list[str]) -> None:
        """posix_spawn, as a fork is not safe once MPI has started. With no terminal, it cannot prompt."""
        redirections = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), (os.POSIX_SPAWN_DUP2, 2, 1)]
        try:
            pid = os.posix_spawnp(words[0], words, os.environ, file_actions=redirections, setsid=True)
        except OSError as error:
            raise BenchmarkError(f"run.flush_command cannot start: {error.strerror}. Correct it.", words[0]) from None
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            time.sleep(0.01)
            if self.group.activity.cancelled:
                os.killpg(pid, signal.SIGKILL)
        if status := os.waitstatus_to_exitcode(ended[1]):
            raise BenchmarkError(f"run.flush_command exited with status {status}. Correct it.", words[0])
