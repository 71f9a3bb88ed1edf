"""Two sets of runs, metric by metric: are they alike, what changed, and what is the verdict?"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dlio_benchmark.analysis.verdict import Judgement, judge
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.run import Run
from dlio_benchmark.results.schema.phases import Trust
from dlio_benchmark.results.schema.section import Series
from dlio_benchmark.results.schema.training import WALL_SAMPLES
from dlio_benchmark.results.trust import worst

# Worst first. The verdict on the whole is the worst of the metrics' verdicts.
_VERDICTS = ("regressed", "inconclusive", "improved", "unchanged")

# These set how many samples are taken or where results go, or they repeat a setting.
_NOT_CHANGES = (
    "checkpoint.num_checkpoints_",
    "bandwidth.iterations",
    "metadata.iterations",
    "train.epochs",
    "output.folder",
    "output.log_file",
    "run.stall_timeout",
    "storage.location",
    "storage.io_mode",
)


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    judgement: Judgement
    base_trust: Trust
    new_trust: Trust


@dataclass(frozen=True)
class Change:
    kind: str  # setting or environment
    name: str
    base: str
    new: str


@dataclass(frozen=True)
class Comparison:
    verdict: str
    threshold_percent: float
    metrics: list[Metric]
    missing: list[str]  # measured in the base alone
    changes: list[Change]
    warnings: list[str]


def _by_name(runs: list[Run]) -> dict[str, list[tuple[Run, Series]]]:
    grouped: dict[str, list[tuple[Run, Series]]] = {}
    for run in runs:
        for name, series in run.series.items():
            grouped.setdefault(name, []).append((run, series))
    return grouped


def compare(base: list[Run], new: list[Run], threshold_percent: float) -> Comparison:
    before, after = _by_name(base), _by_name(new)
    shared = [name for name in before if name in after]
    if not shared:
        raise InputError(
            f"the workloads are unlike: one side measured {', '.join(before)}, and the other {', '.join(after)}. "
            "Compare runs of the same workload."
        )
    left_out = _flattered_by_checkpoints(base + new) if WALL_SAMPLES in shared else []
    shared, metrics = [name for name in shared if name not in left_out], []
    for name in shared:
        _require_alike(before[name] + after[name])
        earlier, later = ([series.samples for _, series in side[name]] for side in (before, after))
        judgement = judge(earlier, later, threshold_percent / 100, len(shared), not before[name][0][1].is_plain)
        base_trust, new_trust = (worst(series.trust for _, series in side[name]) for side in (before, after))
        metrics.append(Metric(name, before[name][0][1].unit, judgement, base_trust, new_trust))
    missing = [name for name in before if name not in after]
    verdicts = {metric.judgement.verdict for metric in metrics} | ({"inconclusive"} if missing else set())
    changes = _changes("setting", base, new, lambda run: run.settings)
    changes += _changes("environment", base, new, lambda run: run.environment)
    warnings = [f"{name} is in the base, but the new side did not measure it." for name in missing]
    warnings += _refutations(metrics)
    if left_out:
        warnings.append(
            f"{' and '.join(left_out)} are left out, as they stop the clock for checkpoints while the readers go on."
        )
    if len(changes) > 1:
        warnings.append(f"{len(changes)} things changed, so a difference cannot be put down to any one of them.")
    if any(metric.judgement.noise == "within runs" for metric in metrics):
        warnings.append("With one run a side, the noise between runs is not counted. Give each side three or more.")
    old_codes = {code for run in base for code, _ in run.warnings}
    fresh = {code: message for run in new for code, message in run.warnings if code not in old_codes}
    warnings += [f"Only the new side has the warning {code}: {message}" for code, message in fresh.items()]
    verdict = next(verdict for verdict in _VERDICTS if verdict in verdicts)
    return Comparison(verdict, threshold_percent, metrics, missing, changes, warnings)


def _flattered_by_checkpoints(runs: list[Run]) -> list[str]:
    """The metrics that look better when training takes checkpoints, though it then takes longer."""
    if any(run.summary.training and run.summary.checkpointing for run in runs):
        return ["training.samples", "training.au"]
    return []


def _refutations(metrics: list[Metric]) -> list[str]:
    return [
        f"The {side} side's {metric.name} is {trust}, so it is not the storage's figure."
        for metric in metrics
        for side, trust in (("base", metric.base_trust), ("new", metric.new_trust))
        if trust.level == "refuted"
    ]


def _require_alike(entries: list[tuple[Run, Series]]) -> None:
    first_run, first = entries[0]
    for run, series in entries[1:]:
        if unlike := [key for key in first.workload if series.workload.get(key) != first.workload[key]]:
            details = "; ".join(f"{key} is {first.workload[key]} against {series.workload.get(key)}" for key in unlike)
            raise InputError(
                f"the workloads of {first_run.path} and {run.path} are unlike in {first.name}: {details}. "
                "Compare runs of the same workload."
            )


def _changes(
    kind: str, base: list[Run], new: list[Run], facts_of: Callable[[Run], Mapping[str, object]]
) -> list[Change]:
    """Different tools record different facts, so between tools only those that both have count."""
    sides: list[dict[str, set[str]]] = [{}, {}]
    for values, runs in zip(sides, (base, new), strict=True):
        for run in runs:
            for name, value in facts_of(run).items():
                values.setdefault(name, set()).add(value if isinstance(value, str) else json.dumps(value))
    same_tool = len({run.tool for run in base + new}) == 1
    names = sides[0].keys() | sides[1].keys() if same_tool else sides[0].keys() & sides[1].keys()
    return [
        Change(kind, name, *(" or ".join(sorted(side.get(name, {"not set"}))) for side in sides))
        for name in sorted(names)
        if sides[0].get(name) != sides[1].get(name) and not name.startswith(_NOT_CHANGES)
    ]
