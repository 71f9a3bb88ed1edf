"""The application: a workload as it is, against the same with the streaming writer's engine and transfer sizes."""

import itertools
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

from dlio_benchmark.analysis.plan import is_checkpoint_run, size_run
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.config.schema import BandwidthSettings, IncrementalSettings, Settings, TieringSettings, Workflow
from dlio_benchmark.config.training import Duration
from dlio_benchmark.errors import InputError
from dlio_benchmark.experiments.diagnose.case import Case, OutOfTime
from dlio_benchmark.experiments.experiment import Budget, single_sample
from dlio_benchmark.results.schema.diagnosis import Step
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.units import GIB, MIB, format_rate, format_size
from dlio_benchmark.workloads.checkpoint.plan import make_plan

T = TypeVar("T")

_WRITER_KEYS = ("run.engine", "run.engine_async", "streaming.chunk_size", "streaming.threads", "streaming.memory_limit")
_CHECKPOINT_KEYS = (*_WRITER_KEYS, "streaming.write_behind")
_READER_KEYS = ("reader.transfer_size", "reader.read_threads", "reader.odirect", "streaming.chunk_size")
_LARGE_TRANSFERS = {"transfer_size": MIB, "random": False, "file_per_process": True}

_SLOW_RATIO = 0.75
_PAIRS = 3
_FIRST_SIZE_SHARE = 1 / 64  # of what one host moves in an ordinary experiment, as the workload may be far slower
_GROWTH = 4
_LEAST_FILES_A_RANK = 4


def require_data_workload(request: Request) -> None:
    has_no_samples = request.workflow.train and not request.settings.dataset.format_entry.holds_samples
    if has_no_samples or (request.probes and not any(isinstance(each, BandwidthSettings) for each in request.probes)):
        raise InputError("this workload moves no data, and diagnose looks at bandwidth. Leave out workload=NAME.")


def examine_application(
    case: Case, request: Request, ranks: int, room_bytes: float, budget: Budget, run: Callable[[Request], Run]
) -> None:
    """Both sides have the same files at the same size, so a smaller size than the real one favours neither."""
    own = _shortened(request)
    if not (changes := _streaming_values(own)):
        case.notes.append("The workload uses the streaming engine and its transfer sizes already.")
        return
    trials = _Trials(case, budget, run)
    try:
        own, own_rates = _sized_to_last(case, trials, own, ranks, room_bytes)
        if own_rates:
            _compare(case, trials, own, own_rates, changes)
    except OutOfTime:
        case.leave_open("The budget ran out before the workload was tried in full. Raise --budget.")


class _Trials:
    def __init__(self, case: Case, budget: Budget, run: Callable[[Request], Run]) -> None:
        self._case, self._budget, self._run = case, budget, run
        self.timed_seconds = self._longest_seconds = 0.0

    def rates(self, purpose: str, request: Request, growth: float = 1) -> dict[str, float]:
        """By series. `growth` is its size over the largest so far."""
        if self._budget.left_seconds < growth * self._longest_seconds:
            raise OutOfTime
        began = time.monotonic()
        every = [series for series in self._run(request).series.values() if series.unit == "GiB/s"]
        self._longest_seconds = max(self._longest_seconds, time.monotonic() - began)
        self.timed_seconds = max(sum(series.durations_seconds) for series in every)
        rates = {series.name: series.aggregate * GIB for series in every}
        self._case.rig.say(f"{purpose}: " + ", ".join(f"{name} {format_rate(rate)}" for name, rate in rates.items()))
        self._case.steps.append(Step(purpose=purpose, gib_per_second=every[0].aggregate))
        return rates


def _sized_to_last(
    case: Case, trials: _Trials, request: Request, ranks: int, room_bytes: float
) -> tuple[Request, dict[str, float]]:
    """It grows until it takes half an ordinary experiment's time, or has its real size. No rates if it cannot fit."""
    size_bytes = _FIRST_SIZE_SHARE * max(case.best_rates("write").values()) * case.seconds
    sized, rates = request, dict[str, float]()
    for number in itertools.count():
        larger = _sized(request, size_bytes * _GROWTH**number, ranks)
        if (needed_bytes := _size_bytes(larger, ranks)) > room_bytes:
            if not rates:
                case.leave_open(
                    f"The workload needs {format_size(needed_bytes)} at least, and there is no room for that."
                )
            break
        if not rates or larger != sized:
            sized, rates = larger, trials.rates("the workload", larger, _GROWTH)
        if trials.timed_seconds >= case.seconds / 2 or needed_bytes >= _size_bytes(request, ranks):
            break
    return sized, rates


def _compare(case: Case, trials: _Trials, own: Request, own_rates: dict[str, float], changes: dict[str, Any]) -> None:
    """The workload's best must be clearly under the streaming side's worst."""
    streaming = _changed(own, changes)
    streaming_rates = trials.rates("with streaming settings", streaming)
    for pair in range(1, _PAIRS + 1):
        name = min(own_rates, key=lambda name: own_rates[name] / streaming_rates[name])
        own_rate, rate = own_rates[name], streaming_rates[name]
        figures = f"{name} reached {format_rate(own_rate)} with the workload's settings, and {format_rate(rate)} with"
        if own_rate >= _SLOW_RATIO * rate:
            case.notes.append(f"The workload is not to blame: {figures} the streaming ones.")
            return
        if pair == _PAIRS or (pair > 1 and own_rate < _SLOW_RATIO**3 * rate):
            break
        own_rates = {name: max(rate, own_rates[name]) for name, rate in trials.rates("the workload", own).items()}
        again = trials.rates("with streaming settings", streaming)
        streaming_rates = {name: min(rate, streaming_rates[name]) for name, rate in again.items()}
    keys = _keys_that_matter(trials, own, changes, name, (own_rate * rate) ** 0.5)
    settings = " ".join(f"workload.{key}={_as_override(changes[key])}" for key in keys)
    case.find(
        "application",
        keys,
        f"{figures} the streaming ones.",
        f"Try {settings}, and make that change in your own job.",
        own_rate / rate,
    )


def _keys_that_matter(
    trials: _Trials, own: Request, changes: dict[str, Any], name: str, least_rate: float
) -> list[str]:
    """Those that close half of the gap by themselves, or else all."""
    keys = []
    try:
        for key in changes if len(changes) > 1 else ():
            if trials.rates(f"with {key} changed", _changed(own, {key: changes[key]}))[name] >= least_rate:
                keys.append(key)
    except OutOfTime:
        keys = []
    return keys or list(changes)


def _shortened(request: Request) -> Request:
    """One sample of the plain I/O, with no compute time, which leaves no probe's files and no dataset behind."""
    settings = single_sample(request).settings
    settings = replace(settings, incremental=IncrementalSettings(), tiering=TieringSettings())
    if request.probes:
        probes = [probe for probe in single_sample(request).probes if isinstance(probe, BandwidthSettings)]
        own = (replace(probe, prepare=not probe.write, keep_files=False) for probe in probes)
        return replace(request, settings=settings, probes=list(own))
    if is_checkpoint_run(request):
        changes: dict[str, Any] = {
            "checkpoint.num_checkpoints_write": 1,
            "checkpoint.num_checkpoints_read": 1,
            "checkpoint.fsync": True,
        }
        return _changed(replace(request, settings=settings), changes)
    changes = {
        "workflow": Workflow(generate_data=True),
        "dataset.keep_files": False,
        "dataset.num_files_eval": 0,
        "dataset.num_subfolders_train": 0,
        "reader.batch_size": 1,
        "reader.data_loader": "pytorch",
        "train.computation_time": Duration(),
        "train.total_training_steps": None,
        "run.scale": 1.0,
    }
    return _changed(replace(request, settings=settings), changes)


def _streaming_values(request: Request) -> dict[str, Any]:
    """Of the keys in which the workload differs."""
    if probes := request.probes:
        values = {f"bandwidth.{key}": value for key, value in _LARGE_TRANSFERS.items()}
        return {key: value for key, value in values.items() if _changed(request, {key: value}).probes != probes}
    keys: Collection[str] = _CHECKPOINT_KEYS if is_checkpoint_run(request) else _READER_KEYS
    defaults = {key: reduce(getattr, key.split("."), Settings()) for key in keys}
    return {key: value for key, value in defaults.items() if _changed(request, {key: value}) != request}


def _sized(request: Request, size_bytes: float, ranks: int) -> Request:
    settings, share = request.settings, min(1, size_bytes / _size_bytes(request, ranks))
    if request.probes or is_checkpoint_run(request):
        return _changed(request, {"run.scale": settings.run.scale * share})
    files = settings.dataset.num_files_train
    return _changed(
        request, {"dataset.num_files_train": max(round(files * share), min(files, _LEAST_FILES_A_RANK * ranks))}
    )


def _size_bytes(request: Request, ranks: int) -> int:
    if is_checkpoint_run(request):
        return make_plan(request.settings, ranks)[0].size_bytes
    return size_run(request, ranks, 1, None).size_bytes


def _changed(request: Request, changes: dict[str, Any]) -> Request:
    for key, value in changes.items():
        section, _, name = key.partition(".")
        if section == "bandwidth":
            request = replace(request, probes=[_changed_probe(probe, name, value) for probe in request.probes])
        else:
            request = replace(request, settings=_with(request.settings, key, value))
    return request


def _changed_probe(probe: Any, name: str, value: Any) -> Any:
    if name != "transfer_size":
        return replace(probe, **{name: value})
    if probe.transfer_size >= value:
        return probe
    return replace(probe, transfer_size=value, block_size=-(-probe.block_size // value) * value)


def _with(section: T, key: str, value: Any) -> T:
    name, _, rest = key.partition(".")
    return replace(section, **{name: _with(getattr(section, name), rest, value) if rest else value})  # type: ignore[type-var]


def _as_override(value: object) -> str:
    if type(value) is int and value >= MIB:
        return format_size(value).replace(" ", "")
    return "null" if value is None else str(value).lower()
