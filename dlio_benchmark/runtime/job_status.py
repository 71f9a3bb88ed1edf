"""Shows whether the job is running, has ended or has failed: before its first run and between its runs too."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from dlio_benchmark.config.redact import redact
from dlio_benchmark.config.schema import Settings
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.mpi.launcher import HYDRA, SRUN

if TYPE_CHECKING:
    from dlio_benchmark.runtime.kill_reporter import KillReporter
    from dlio_benchmark.runtime.metrics_file import MetricsFile
    from dlio_benchmark.runtime.soak import RateHistory


class JobStatus:
    """Every rank has one, and no method is a collective. Rank 0's keeps the metrics file and the kill reporter."""

    def __init__(self, group: Group, program: str) -> None:
        self._group, self._program = group, program
        self._path: Path | None = None  # of the metrics file
        self._labels: dict[str, str] = {}
        self._has_begun = False  # whether this job has written to that path
        self._metrics_file: MetricsFile | None = None
        self._kill_reporter: KillReporter | None = None
        self._is_killed_at_once = group.size > 1 and (
            group.launcher == HYDRA or (group.launcher == SRUN and group.mpi_library.startswith("MPICH"))
        )
        if group.is_root:
            group.at_failure(self._fail)

    def expect(self, settings: Settings) -> None:
        """From now on a failure shows in that run's metrics file. Nothing is written yet, as it may be refused."""
        path = Path(settings.run.metrics_file).expanduser().absolute() if settings.run.metrics_file else None
        self._labels = redact({"workload": settings.model.name, "label": settings.run.label})
        if path != self._path:
            self._close_metrics_file()
            self._path, self._has_begun = path, False
            if path:  # now, as there may be no time for an import when the job fails
                from dlio_benchmark.runtime import metrics_file

                self._metrics = metrics_file
            if path and self._group.is_root:
                self._group.run(lambda: self._metrics.require_usable(path))
                self._start_kill_reporter()
            self._tell_reporter(metrics_path=str(path or ""), labels=self._labels, has_written_metrics=False)

    def begin_run(self, courses: Mapping[str, RateHistory]) -> None:
        self._has_begun = True
        if self._metrics_file:
            self._metrics_file.show(self._labels, courses)
        elif (path := self._path) and self._group.is_root:
            self._tell_reporter(has_written_metrics=True)
            self._metrics_file = self._group.run(lambda: self._metrics.MetricsFile(path, self._labels, courses))

    def guard_results(self, folder: Path, log_name: str) -> None:
        """On rank 0. Until `release_results`, that folder gets a failure.json even if no rank can write one."""
        if self._is_killed_at_once:
            self._start_kill_reporter()
            self._tell_reporter(result_folder=str(folder), log_name=log_name, phase=self._group.activity.phase)

    def release_results(self) -> None:
        self._tell_reporter(result_folder="")

    def show_progress(self, done: int) -> None:
        if self._metrics_file:
            self._metrics_file.progress = done
        if self._kill_reporter:
            self._kill_reporter.note_phase(self._group.activity.phase)

    def report_lost_root(self) -> None:
        """On the rank that reports in rank 0's place. The kill reporter may have gone down with that host."""
        if self._path and self._has_begun:
            self._metrics.mark_failed(self._path)

    def close(self) -> None:
        """The job has succeeded."""
        self._close_metrics_file()
        if self._kill_reporter:
            self._kill_reporter.dismiss()

    def _fail(self) -> None:
        """The kill reporter stays, in case this rank is killed before it is through."""
        if self._metrics_file:
            self._metrics_file.close(has_failed=True)
        elif self._path:
            self._metrics.mark_failed_to_start(self._path, self._labels)

    def _close_metrics_file(self) -> None:
        if self._metrics_file:
            self._metrics_file.close(has_failed=False)
            self._metrics_file = None

    def _start_kill_reporter(self) -> None:
        from dlio_benchmark.runtime.kill_reporter import KillReporter

        if not self._kill_reporter:
            with contextlib.suppress(OSError):  # the run does not depend on it
                self._kill_reporter = self._group.run(lambda: KillReporter(self._program))

    def _tell_reporter(self, **changes: object) -> None:
        if self._kill_reporter:
            self._kill_reporter.update(**changes)
