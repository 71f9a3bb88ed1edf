"""The best settings for a storage system, and the number of ranks at which it saturates.

The candidates of a grid race, the winner takes turns with the default, and the better one runs on fewer ranks too.
"""

import itertools
import math
import random
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean

from dlio_benchmark.analysis.compare import COSTS, Choice, CompareOptions, Comparison, matching, metrics_of
from dlio_benchmark.analysis.compare_output import amount
from dlio_benchmark.analysis.doubts import Policy
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.sweeps import RANKS, ScalingPoint, scaling_of
from dlio_benchmark.config.back_ends import DIRECT
from dlio_benchmark.config.schema import BandwidthSettings
from dlio_benchmark.config.secrets import redact_arguments, redact_settings
from dlio_benchmark.errors import BenchmarkError, InputError
from dlio_benchmark.experiments.ab import take_turns
from dlio_benchmark.experiments.experiment import Budget, Experiment, first_free_number, rate_names, single_sample
from dlio_benchmark.io.storage.abilities import try_mount
from dlio_benchmark.machine import nearest_existing
from dlio_benchmark.mpi.launcher import cpu_binding
from dlio_benchmark.notices import REMEDIES, Notice
from dlio_benchmark.results.schema.phases import Series, Trust
from dlio_benchmark.results.schema.summary import Sweep
from dlio_benchmark.results.schema.training import WALL_SAMPLES
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.workloads.base import workloads_for

# The default grids:
_THREADS = ["1", "2", "4", "8"]
_QUEUE_DEPTHS = ["8", "32", "128"]
_CALL_SIZES = ["256KiB", "1MiB", "4MiB", "16MiB"]
_PART_SIZES = ["8MiB", "16MiB", "32MiB"]

# The race:
_MOST_ROUNDS = 5
_CLEAR_LOSS = 0.7  # of the best, in the first round; the gap that counts as clear shrinks as the samples add up
_KEPT_SHARE = 1 / 3
_FINALISTS = 3

_MOST_CANDIDATES = 1000
_SEARCH_SHARE, _CONFIRMATION_SHARE = 0.55, 0.5  # each of the time that is left
_MOST_PAIRS = 30
_SCALING_ROUNDS = 3
_WHY_BOUND = "each rank is bound to one core, on which its threads can only take turns"

RequestFor = Callable[[list[str]], Request]  # from more overrides


@dataclass
class Candidate:
    values: dict[str, str]  # by key, with no `workload.`
    request: Request
    allowed: Collection[str] = ()  # the reasons that --allow waives
    measured: list[Series] = field(default_factory=list)

    @property
    def overrides(self) -> list[str]:
        return [f"workload.{key}={value}" for key, value in self.values.items()]

    @property
    def level(self) -> float:
        return geometric_mean(geometric_mean(series.samples) for series in self.measured)

    @property
    def score(self) -> float:
        return self.level if self.measured[0].higher_is_better else 1 / self.level

    @property
    def is_refuted(self) -> bool:
        return any(_is_refuted(series.trust, self.allowed) for series in self.measured)


@dataclass(frozen=True)
class Tuned:
    metric: str
    candidates: list[Candidate]
    winner: Candidate | None  # None if every figure is refuted
    confirmation: Comparison | None  # of the winner against the default
    best: list[str]  # overrides; empty if the default stands
    scaling_unit: str
    scaling: list[ScalingPoint]
    folder: Path
    warnings: list[Notice]


def tune(
    experiment: Experiment,
    request_for: RequestFor,
    grid: dict[str, list[str]],
    wanted: str | None,
    policy: Policy,
    budget: Budget,
    folder: Callable[[], Path],
) -> Tuned:
    """With an empty `grid` it chooses its own. `folder` is called once nothing more can be refused."""
    is_bound, warnings = cpu_binding() == "core", []
    if is_bound and (keys := _thread_keys(grid)):
        raise InputError(f"{keys[0]} cannot be tuned: {_WHY_BOUND}. {REMEDIES['bound_to_core']}")
    experiment.check(request_for([]), CompareOptions())
    metric = _chosen_metric(request_for([]), wanted)
    default = _shortened(request_for([]), metric)
    candidates = _candidates(experiment, request_for, grid, metric, policy)
    top = folder()
    experiment.say(f"warming up, to tune {metric}")
    first_run = experiment.run(default, top / "warm-up" / str(first_free_number(top / "warm-up")))
    if not grid:
        grid = _default_grid(default, first_run)
        for key in _thread_keys(grid) if is_bound else ():
            del grid[key]
            warnings.append(Notice("bound_to_core", f"{key} was not tuned: {_WHY_BOUND}."))
        candidates = _candidates(experiment, request_for, grid, metric, policy)
    winner = race(experiment, candidates, metric, budget.part(_SEARCH_SHARE), top / "search")
    confirmation, best = None, []
    if winner and (winner.request.settings, winner.request.probes) != (default.settings, default.probes):
        sides, options = {"a": default, "b": winner.request}, CompareOptions(choices=[Choice(metric)], policy=policy)
        part = budget.part(_CONFIRMATION_SHARE)
        confirmation = take_turns(
            experiment, sides, options, part, top / "confirmation", {}, _MOST_PAIRS, warms_up=False
        )
        best = winner.overrides if _is_better(confirmation, policy) else []
    rate = metric.rpartition(".")[0] if metric.endswith(tuple(f".{cost}" for cost in COSTS)) else metric
    unit, scaling = _measure_scaling(experiment, _shortened(request_for(best), metric), rate, budget, top / "scaling")
    return Tuned(metric, candidates, winner, confirmation, best, unit, scaling, top, warnings)


def race(
    experiment: Experiment, candidates: list[Candidate], metric: str, budget: Budget, folder: Path
) -> Candidate | None:
    """None if every figure is refuted. The order is random in each round, so that drift favours none."""
    sweep_id, remaining = secrets.token_hex(8), list(candidates)
    for round_number in range(1, _MOST_ROUNDS + 1):
        for candidate in random.sample(remaining, len(remaining)):
            sweep = Sweep(sweep_id, candidates.index(candidate), redact_settings(candidate.values))
            run = experiment.run(replace(candidate.request, sweep=sweep), folder / str(first_free_number(folder)))
            if series := metrics_of(run).get(metric):
                candidate.measured.append(series)
                figure = amount(geometric_mean(series.samples), series.unit)
                experiment.say(
                    f"round {round_number}: {figure}, {series.trust.level}: "
                    + " ".join(redact_arguments(candidate.overrides))
                )
            if not budget.allows_another():
                return next(iter(_ranked(remaining)), None)
        remaining = _survivors(_ranked(remaining), round_number)
        if len(remaining) <= 1:
            break
    return next(iter(remaining), None)


def _default_grid(request: Request, first_run: Run) -> dict[str, list[str]]:
    """The values of each key. A probe keeps its transfer size, since that is what it is about."""
    settings, back_end = request.settings, request.settings.storage.back_end
    can_be_direct = back_end.is_buffered and _takes_direct_io(str(first_run.environment.get("storage.location")))
    if request.probes:
        if not (depths := [probe.queue_depth for probe in request.probes if isinstance(probe, BandwidthSettings)]):
            return {}
        if min(depths) > 1:  # one thread serves a queue
            return {"bandwidth.queue_depth": _QUEUE_DEPTHS}
        return {"streaming.threads": _THREADS} | ({"bandwidth.direct": ["false", "true"]} if can_be_direct else {})
    if request.workflow.train:
        grid = {"reader.read_threads": ["2", "4", "8", "16"], "reader.transfer_size": _CALL_SIZES[:3]}
        return grid | ({"reader.odirect": ["false", "true"]} if can_be_direct else {})
    if settings.run.by_library:  # a library chooses its own calls
        return {}
    sizes = _PART_SIZES if back_end.is_object_store else _CALL_SIZES
    grid = {"streaming.threads": _THREADS, "streaming.chunk_size": sizes}
    return grid | ({"storage.storage_type": [settings.storage.storage_type, DIRECT]} if can_be_direct else {})


def _thread_keys(grid: dict[str, list[str]]) -> list[str]:
    """The keys in which it compares counts of threads."""
    return [key for key, values in grid.items() if key.endswith("threads") and len(values) > 1]


def _fits_in_memory(request: Request) -> bool:
    streaming = request.settings.streaming
    threads = streaming.threads or 1
    buffers = [
        (probe.queue_depth if probe.queue_depth > 1 else threads, probe.transfer_size)
        for probe in request.probes
        if isinstance(probe, BandwidthSettings)
    ] or [(threads, streaming.chunk_size or 0)]
    return all(count == 1 or count * size_bytes <= streaming.memory_limit for count, size_bytes in buffers)


def _takes_direct_io(folder: str) -> bool:
    try:
        return try_mount(nearest_existing(folder), direct=True).random_writes
    except (BenchmarkError, OSError):
        return False


def _is_refuted(trust: Trust, allowed: Collection[str]) -> bool:
    return trust.level == "refuted" and not set(trust.reasons) <= set(allowed)


def _ranked(remaining: list[Candidate]) -> list[Candidate]:
    sound = [candidate for candidate in remaining if candidate.measured and not candidate.is_refuted]
    return sorted(sound, key=lambda candidate: -candidate.score)


def _survivors(ranked: list[Candidate], rounds: int) -> list[Candidate]:
    if not ranked:
        return []
    least_score = ranked[0].score * _CLEAR_LOSS ** (1 / rounds)
    most = max(_FINALISTS, math.ceil(_KEPT_SHARE * len(ranked)))
    return [candidate for candidate in ranked[:most] if candidate.score >= least_score]


def _chosen_metric(request: Request, wanted: str | None) -> str:
    rates = rate_names(request)
    if wanted:
        if len(found := matching(wanted, rates)) > 1:
            raise InputError(f"--metric {wanted} could be {' or '.join(found[:4])}. Name one.")
        return found[0]
    if request.workflow.train:
        return WALL_SAMPLES
    return next((name for name in rates if name.endswith(".write")), rates[0])


def _shortened(request: Request, metric: str) -> Request:
    """One sample, and no phase or probe that the metric does not need."""
    request = single_sample(request)
    settings, probes = request.settings, [probe for probe in request.probes if metric.startswith(f"{probe.name}.")]
    if metric.startswith(("checkpoint.write", "checkpoint.effective")):
        settings = replace(settings, checkpoint=replace(settings.checkpoint, num_checkpoints_read=0))
    return replace(request, settings=settings, probes=probes)


def _candidates(
    experiment: Experiment, request_for: RequestFor, grid: dict[str, list[str]], metric: str, policy: Policy
) -> list[Candidate]:
    combinations = list(itertools.islice(itertools.product(*grid.values()), _MOST_CANDIDATES + 1))
    if len(combinations) > _MOST_CANDIDATES:
        raise InputError(f"--over makes more than {_MOST_CANDIDATES:,} candidates. Give fewer values.")
    candidates = []
    for combination in combinations:
        values = dict(zip(grid, combination, strict=True))
        request = _shortened(request_for([f"workload.{key}={value}" for key, value in values.items()]), metric)
        if _fits_in_memory(request):
            experiment.check(request, CompareOptions())
            candidates.append(Candidate(values, request, policy.allowed))
    if not candidates:
        raise InputError("no candidate's buffers fit in streaming.memory_limit. Raise it, or give smaller values.")
    return candidates


def _is_better(confirmation: Comparison, policy: Policy) -> bool:
    """Without a verdict, the side that looks better by the threshold is the better guess."""
    metric = confirmation.metrics[0]  # the level
    if _is_refuted(metric.new_trust, policy.allowed):
        return False
    if _is_refuted(metric.base_trust, policy.allowed):
        return True
    return (
        confirmation.verdict != "regressed"
        and metric.goal.sign * metric.judgement.change_percent >= metric.goal.threshold_percent
    )


def _measure_scaling(
    experiment: Experiment, request: Request, rate: str, budget: Budget, folder: Path
) -> tuple[str, list[ScalingPoint]]:
    """Every count runs at least once. After that they take turns for as long as the budget allows."""
    counts = [*(2**power for power in range((experiment.ranks - 1).bit_length())), experiment.ranks]
    for workload in workloads_for(request):
        request = replace(request, settings=workload.for_fewer_ranks(experiment.ranks))
    sweep_id, measured = secrets.token_hex(8), []
    budget.allows_another()
    for _ in range(_SCALING_ROUNDS):
        for ranks in random.sample(counts, len(counts)):
            own = replace(request, sweep=Sweep(sweep_id, counts.index(ranks), {RANKS: ranks}))
            run = experiment.run(own, folder / str(first_free_number(folder)), ranks)
            if series := run.series.get(rate):
                measured.append((run, series))
                experiment.say(f"{ranks} of {experiment.ranks} ranks: {series.aggregate:,.4g} {series.unit}")
        if not budget.allows_another():
            break
    return measured[0][1].unit if measured else "", scaling_of(measured)
