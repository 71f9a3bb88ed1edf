"""The diagnosis as an MPI job: the real hosts as a `Rig`, the budget, and what is cleared away afterwards."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dlio_benchmark.analysis.compare import CompareOptions
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.config.schema import PayloadSettings, RunSettings, Settings
from dlio_benchmark.experiments.diagnose.application import examine_application, require_data_workload
from dlio_benchmark.experiments.diagnose.case import Case, OutOfTime
from dlio_benchmark.experiments.diagnose.result import diagnosis_of
from dlio_benchmark.experiments.diagnose.search import search
from dlio_benchmark.experiments.experiment import Budget, Experiment, first_free_number
from dlio_benchmark.results.outcome import utc_stamp
from dlio_benchmark.results.schema.diagnosis import Diagnosis
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.units import counted, format_seconds
from dlio_benchmark.workloads.checkpoint.folder import stored_checkpoints
from dlio_benchmark.workloads.checkpoint.manifests import SCOPE
from dlio_benchmark.workloads.load.run import Loads
from dlio_benchmark.workloads.load.types import Idle, Load, Loaded

_EXPERIMENTS_IN_BUDGET = 48
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.2, 10  # of an ordinary experiment
_SYNC_TIMES = 20  # that it lasts at least, so that the cost of a file does not pass for the storage's rate
_LONG_WRITE_SHARE = 0.25  # these are of the budget
_STORAGE_SHARE = 0.85  # the rest is for removing the files
_STORAGE_SHARE_BESIDE_WORKLOAD = 0.6
_OVERRUN = 1.3  # a load lasts until its last file is done


class RealRig(Experiment):
    """Its public methods are a `Rig`'s, and rank 0's alone."""

    def diagnose(self, request: Request, has_workload: bool, budget: Budget, results: Path) -> Diagnosis:
        """The request's `run.folder` is the folder to diagnose."""
        started_utc = utc_stamp(time.time())
        request = replace(request, result_folder=str(results), folder_is_default=False, notices=[])
        if has_workload:
            require_data_workload(request)
            self.check(request, CompareOptions())
        self._budget = budget.part(_STORAGE_SHARE_BESIDE_WORKLOAD if has_workload else _STORAGE_SHARE)
        sync_seconds = self._on_every_rank("_open", replace(request, settings=_for_loads(request.settings)))
        loads, seconds = (
            self._loads,
            min(max(budget.seconds / _EXPERIMENTS_IN_BUDGET, _SHORTEST_SECONDS), _LONGEST_SECONDS),
        )
        self.hosts = [host.name for host in self._context.cluster.hosts]
        self.is_shared, self.usual_streams, self.most_streams = loads.is_shared, loads.usual_streams, loads.most_streams
        hosts = counted(len(self.hosts), "host")
        self.say(f"diagnosing {loads.location} from {hosts}, in {format_seconds(budget.seconds)} at most")
        case = Case(self, max(seconds, _SYNC_TIMES * sync_seconds), self.usual_streams)
        limits = search(case, max(_LONG_WRITE_SHARE * self._budget.seconds / _STORAGE_SHARE, case.seconds))
        self.say("removing the files")
        self._on_every_rank("_close")
        if has_workload and case.loads:
            inside = _inside(request, f"{request.settings.run.folder.rstrip('/')}/{loads.folder}")
            run = partial(self._run_workload, results / "workload")
            examine_application(case, inside, self.ranks, loads.room_bytes, budget, run)
            self._on_every_rank("_remove_workload", inside)
        return diagnosis_of(case, limits, loads.location, request.command, started_utc)

    def load(self, load: Load, label: str) -> Loaded:
        loaded: Loaded = self._within_budget(load.seconds, "run", load, label)
        return loaded

    def idle(self, seconds: float, label: str) -> dict[int, Idle]:
        idle: dict[int, Idle] = self._within_budget(seconds, "idle", seconds, label)
        return idle

    def host_to_host(self, receivers: Mapping[int, int], seconds: float, label: str) -> dict[int, float]:
        rates: dict[int, float] = self._within_budget(seconds, "host_to_host", receivers, seconds, label)
        return rates

    def _within_budget(self, seconds: float, method: str, *arguments: object) -> Any:
        if self._budget.left_seconds < _OVERRUN * seconds:
            raise OutOfTime
        return self._on_every_rank("_call_loads", method, *arguments)

    def _run_workload(self, folder: Path, request: Request) -> Run:
        return self.run(request, folder / str(first_free_number(folder)))

    # On every rank:

    def _open(self, request: Request) -> float:
        self._context = self._runner.new_context(request)
        self._loads = Loads(self._context)
        return self._loads.sync_seconds()

    def _call_loads(self, method: str, *arguments: object) -> object:
        with self._context.claimant.blaming_lost_leases():
            return getattr(self._loads, method)(*arguments)

    def _close(self) -> None:
        self._loads.close()
        self._group.clean_up()
        self._context.recorder.close()

    def _remove_workload(self, request: Request) -> None:
        """The folder is this job's alone. Probes and datasets have removed their own files."""
        context = self._runner.new_context(request)
        storage = context.open_storage(request.settings.run.folder)
        claim = context.claim_for_writing(storage, SCOPE, partial(stored_checkpoints, storage))
        stored = claim.read_once(lambda: [each for each in stored_checkpoints(storage) if each.manifest])
        claim.check(stored, remedy=None)
        claim.remove(stored, durable=False, spares_foreign=True)
        self._group.clean_up()
        for folder in ("train", "valid", "") if claim.is_folder_owner else ():
            context.run(partial(storage.remove_folder, folder))
        self._loads.remove_folder()
        context.recorder.close()


def _for_loads(settings: Settings) -> Settings:
    """A workload's own way of writing must not colour the experiments on the storage."""
    run = RunSettings(folder=settings.run.folder, stall_timeout=settings.run.stall_timeout)
    return Settings(storage=settings.storage, run=run, payload=PayloadSettings())


def _inside(request: Request, folder: str) -> Request:
    settings = request.settings
    return replace(
        request,
        settings=replace(
            settings,
            run=replace(settings.run, folder=folder),
            checkpoint=replace(settings.checkpoint, checkpoint_folder=folder),
            dataset=replace(settings.dataset, data_folder=folder),
        ),
    )
