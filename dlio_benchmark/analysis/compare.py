"""Two sets of runs, metric by metric: are they alike, what changed in their settings, and what is the verdict?"""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, geometric_mean

from dlio_benchmark.analysis.changes import Change, changes_between
from dlio_benchmark.analysis.doubts import Doubts, Policy, allow_flags, combined, partial_time
from dlio_benchmark.analysis.estimates import (
    Side,
    Split,
    drifting_estimate,
    paired_estimate,
    split_paired_stalls,
    split_stalls,
)
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.verdict import Goal, Judgement, judge, judge_stalls
from dlio_benchmark.analysis.whereabouts import Where, where_of
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.schema.phases import Series, Trust
from dlio_benchmark.results.schema.training import WALL_SAMPLES
from dlio_benchmark.trust.levels import worst
from dlio_benchmark.units import counted

COSTS = ("time", "p50", "p99")  # each rate has these too, as NAME.time and so on; for them, lower is better
STALLS = ".stalls"  # ends the name of the metric that holds what a level leaves out

_SITTING_SECONDS = 3600  # runs that start within this time are one sitting


_OTHER_NAMES = {"checkpoint time": "checkpoint.write.time", "restore time": "checkpoint.read.time"}
_SYNONYMS = {"save": "write", "load": "read", "seconds": "time", "duration": "time"}
_FILLERS = ("latency", "rate")

# Worst first. The verdict on the whole is the worst of the metrics' verdicts.
_VERDICTS = ("regressed", "inconclusive", "improved", "unchanged")

Measured = Sequence[tuple[Run, Series]]  # one metric in several runs, oldest first


@dataclass(frozen=True)
class Choice:
    name: str
    threshold_percent: float | None = None


@dataclass(frozen=True)
class CompareOptions:
    """What a comparison is to answer."""

    threshold_percent: float = 5.0
    choices: Sequence[Choice] = ()
    policy: Policy = field(default_factory=Policy)

    def thresholds(self, rates: Collection[str]) -> dict[str, float]:
        """By the name of each metric to judge, given the names of the rates that there are."""
        if not self.choices:
            return dict.fromkeys(rates, self.threshold_percent)
        return {
            name: choice.threshold_percent or self.threshold_percent
            for choice in self.choices
            for name in _with_stalls_matching(choice.name, rates)
        }


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    goal: Goal
    judgement: Judgement
    base_trust: Trust
    new_trust: Trust
    pairs: list[tuple[float, float]]  # if the sides took turns
    doubts: Doubts  # of both sides
    can_stall: bool
    where: Where | None = None  # of a regression

    @property
    def is_held_back(self) -> bool:
        """Whether it would pass, if its figures were proved."""
        return bool(self.doubts.standing) and self.judgement.verdict in ("improved", "unchanged")

    @property
    def verdict(self) -> str:
        return "inconclusive" if self.is_held_back else self.judgement.verdict

    @property
    def reason(self) -> str:
        if self.is_held_back:
            return f"it looks {self.judgement.verdict}, but is in doubt: {', '.join(self.doubts.standing)}"
        return "; ".join(filter(None, [self.judgement.reason, str(self.where or "")]))


@dataclass(frozen=True)
class Comparison:
    threshold_percent: float
    metrics: list[Metric]
    missing: list[str]  # measured in the base alone
    changes: list[Change]
    warnings: list[str]
    obstacles: list[str]  # such as a failed run on the new side; with any, no gate passes
    diagnose_advice: str  # for the new side's storage

    @property
    def verdict(self) -> str:
        verdicts = {metric.verdict for metric in self.metrics}
        if self.missing or self.obstacles:
            verdicts.add("inconclusive")
        return next(verdict for verdict in _VERDICTS if verdict in verdicts)

    @property
    def doubts(self) -> Doubts:
        return combined([metric.doubts for metric in self.metrics])

    @property
    def pairs(self) -> int:
        return max(len(metric.pairs) for metric in self.metrics)


def compare(base: list[Run], new: list[Run], options: CompareOptions) -> Comparison:
    in_base, warnings = {run.identity for run in base}, []
    own = [run for run in new if run.identity not in in_base]
    obstacles = [] if own else ["Every run of the new side is in the base too, so there is nothing new to judge."]
    obstacles += [f"{run.path} is partial: {run.summary.partial}" for run in base + new if run.summary.partial]
    if 0 < len(own) < len(new):
        warnings.append(f"The new side leaves out {counted(len(new) - len(own), 'run')} that the base has too.")
        new = own
    if pairs := _pairs_of(base, new):
        if left_out := len(base) + len(new) - 2 * len(pairs):
            warnings.append(f"Only the newest job's whole pairs count, which leaves out {counted(left_out, 'run')}.")
        base, new = [a for a, _ in pairs], [b for _, b in pairs]
    before, after = by_name(base), by_name(new)
    thresholds = options.thresholds(_rates_to_judge(base, new, options, warnings))
    wanted = list(dict.fromkeys(name.removesuffix(STALLS) for name in thresholds))
    if not (shared := [name for name in wanted if name in before and name in after]):
        raise InputError(f"the two sides did not both record {', '.join(wanted)}. Choose another --metric.")
    level_count = max(1, sum(name in thresholds for name in shared))
    every = [
        _metrics(before[name], after[name], thresholds, level_count, bool(pairs), options.policy) for name in shared
    ]
    if not (metrics := [level for level, _ in every if level] + [stalls for _, stalls in every if stalls]):
        raise InputError("these runs have too few samples, or samples that differ by design, to show stalls.")
    missing = [name for name in wanted if name not in shared and (name in before or options.choices)]
    changes = changes_between(base, new)
    warnings += [f"{name} is in the base, but the new side did not measure it." for name in missing if name in before]
    warnings += _doubt_warnings(metrics, base)
    if len(changes) > 1:
        warnings.append(f"{len(changes)} things changed, so a difference cannot be put down to any one of them.")
    if not pairs and any(metric.judgement.verdict == "inconclusive" for metric in metrics):
        warnings.append(
            "Runs that are made back to back share their drift. Use dlio ab, which takes the two sides in turn, "
            "or make runs that are hours apart."
        )
    old_codes = {code for run in base for code in run.warning_codes}
    fresh = {notice.code: notice.message for run in new for notice in run.warnings if notice.code not in old_codes}
    warnings += [f"Only the new side has the warning {code}: {message}" for code, message in fresh.items()]
    advice = new[-1].summary.diagnose_advice
    return Comparison(options.threshold_percent, metrics, missing, changes, warnings + obstacles, obstacles, advice)


def matching(wanted: str, rates: Collection[str]) -> list[str]:
    """A full name, or some of its words: `read` is every read rate, and `p99` every such latency."""
    costs = [f"{rate}.{cost}" for rate in rates for cost in COSTS]
    if wanted in (*rates, *costs):
        return [wanted]
    words = _words(_OTHER_NAMES.get(" ".join(_words(wanted)), wanted))
    is_cost = bool(set(words) & set(COSTS))
    is_vague = not words or ("latency" in wanted and not is_cost)
    if not is_vague and (found := [name for name in (costs if is_cost else rates) if set(words) <= set(_words(name))]):
        return found
    raise InputError(
        f"--metric {wanted} is none of the metrics here. Choose from {', '.join(rates)}, "
        f"or add .time, .p50 or .p99 to one of those."
    )


def metrics_of(run: Run) -> dict[str, Series]:
    """Its rates, and the costs that it recorded."""
    found = dict(run.series)
    for name, series in run.series.items():
        samples = {"time": series.durations_seconds}
        if (latency := series.phase.latency_seconds) and latency.p50:
            samples |= {"p50": [latency.p50], "p99": [latency.p99 or latency.p50]}
        for cost, values in samples.items():
            if values:
                own = replace(series, name=f"{name}.{cost}", unit="s", samples=values, durations_seconds=[])
                found[own.name] = replace(own, higher_is_better=False)
    return found


def by_name(runs: list[Run]) -> dict[str, list[tuple[Run, Series]]]:
    grouped: dict[str, list[tuple[Run, Series]]] = {}
    for run in runs:
        for name, series in metrics_of(run).items():
            grouped.setdefault(name, []).append((run, series))
    return grouped


def sittings_of(runs: Iterable[Run]) -> list[list[Run]]:
    sittings: list[list[Run]] = []
    for run in runs:
        if not sittings or (run.started - sittings[-1][0].started).total_seconds() >= _SITTING_SECONDS:
            sittings.append([])
        sittings[-1].append(run)
    return sittings


def judge_levels(before: Measured, after: Measured, goal: Goal, metrics: int) -> Judgement:
    is_patterned = not before[0][1].is_storage_rate
    return judge(drifting_estimate(*level_sides(before, after), metrics, is_patterned), goal)


def judge_pairs(
    pairs: Sequence[tuple[float, float]], goal: Goal, metrics: int, can_stall: bool = True
) -> tuple[Judgement, tuple[Split, Split]]:
    """The level, from the pairs in which neither side stalled."""
    scores = [(goal.score(a), goal.score(b)) for a, b in pairs]
    steady, a, b = split_paired_stalls(scores) if can_stall else (scores, Split([], None), Split([], None))
    return judge(paired_estimate(steady, metrics), goal), (a, b)


def level_sides(before: Measured, after: Measured) -> tuple[Side, Side]:
    base, new = _split(before, after)
    return base.side, new.side


def level_of(measured: Measured) -> float:
    """Of a rate, without its stalls."""
    side, _ = level_sides(measured, measured)
    return math.exp(fmean(fmean(map(fmean, sitting)) for sitting in side))


def _words(name: str) -> list[str]:
    return [_SYNONYMS.get(word, word) for word in re.findall(r"[^\W_]+", name.lower()) if word not in _FILLERS]


def _pairs_of(base: list[Run], new: list[Run]) -> list[tuple[Run, Run]]:
    """Those of the newest `dlio ab` job, if each side is one of its two."""
    first, second = base[-1].summary.pair, new[-1].summary.pair
    if not (first and second and first.id == second.id and first.side != second.side):
        return []
    before, after = (
        {pair.number: run for run in runs if (pair := run.summary.pair) and (pair.id, pair.side) == (own.id, own.side)}
        for runs, own in ((base, first), (new, second))
    )
    return [(before[number], after[number]) for number in sorted(before.keys() & after.keys())]


def _can_stall(series: Series) -> bool:
    """Samples that differ by design cannot, nor a latency or a share."""
    return series.is_storage_rate and series.unit != "%" and series.operation not in ("p50", "p99")


def _split(before: Measured, after: Measured) -> tuple[Split, Split]:
    base, new = _sittings(before), _sittings(after)
    return split_stalls(base, new) if _can_stall(before[0][1]) else (Split(base, None), Split(new, None))


def _with_stalls_matching(wanted: str, rates: Collection[str]) -> list[str]:
    rest, count = re.subn(r"(?i)[\W_]*(?<![a-z])stalls?$", "", wanted)
    return [name + STALLS for name in (matching(rest, rates) if rest else rates)] if count else matching(wanted, rates)


def _sittings(measured: Measured) -> Side:
    series = iter(each for _, each in measured)
    score = Goal(0, measured[0][1].higher_is_better).score
    return [
        [list(map(score, next(series).samples)) for _ in sitting] for sitting in sittings_of(run for run, _ in measured)
    ]


def _rates_to_judge(base: list[Run], new: list[Run], options: CompareOptions, warnings: list[str]) -> list[str]:
    before, after = (list(dict.fromkeys(name for run in runs for name in run.series)) for runs in (base, new))
    if not set(before) & set(after):
        raise InputError(
            f"the workloads are unlike: one side measured {', '.join(before)}, and the other {', '.join(after)}. "
            "Compare runs of the same workload."
        )
    writes = [run.series["checkpoint.write"] for run in base + new if "checkpoint.write" in run.series]
    if not options.choices and len({series.is_storage_rate for series in writes}) > 1:
        warnings.append("The sides checkpoint in unlike ways. To judge the wait, add --metric checkpoint_time.")
    takes_checkpoints = any(run.summary.training and run.summary.checkpointing for run in base + new)
    if not (takes_checkpoints and WALL_SAMPLES in before and WALL_SAMPLES in after):
        return before
    flattered = ["training.samples", "training.au"]
    warnings.append(
        f"{' and '.join(flattered)} stop the clock for checkpoints while the readers go on, so they are no guide."
    )
    return before if options.choices else [name for name in before if name not in flattered]


def _metrics(
    before: Measured, after: Measured, thresholds: Mapping[str, float], levels: int, is_paired: bool, policy: Policy
) -> tuple[Metric | None, Metric | None]:
    """The level, if it was asked for. And the stalls, if there are any or they were asked for by name."""
    first, pairs, stalls_name = before[0][1], [], before[0][1].name + STALLS
    goal = Goal(thresholds.get(first.name) or thresholds[stalls_name], first.higher_is_better)
    can_stall = _can_stall(first) and _can_stall(after[0][1])
    if is_paired:  # the user chose what differs, so even the workload may
        pairs = [
            (geometric_mean(a.samples), geometric_mean(b.samples))
            for (_, a), (_, b) in zip(before, after, strict=False)
        ]
        judgement, sides = judge_pairs(pairs, goal, levels, can_stall)
    else:
        require_alike([*before, *after])
        judgement, sides = judge_levels(before, after, goal, levels), _split(before, after)
    base_trust, new_trust = (worst(series.trust for _, series in side) for side in (before, after))
    doubts = policy.doubts([*before, *after], _unlike_times(before, after) if first.operation == "time" else ())

    def metric(name: str, unit: str, goal: Goal, judgement: Judgement) -> Metric:
        series = ([series for _, series in side] for side in (before, after))
        where = where_of(next(series), next(series), name == stalls_name) if judgement.verdict == "regressed" else None
        return Metric(name, unit, goal, judgement, base_trust, new_trust, pairs, doubts, can_stall, where)

    level, (old, new) = metric(first.name, first.unit, goal, judgement), (side.stalls for side in sides)
    stalls = None
    if old and new and (old.lengths or new.lengths or stalls_name in thresholds):
        own = Goal(thresholds.get(stalls_name, goal.threshold_percent), higher_is_better=False)
        stalls = metric(stalls_name, "%", own, judge_stalls(old, new, own.threshold_percent, is_paired))
    return level if first.name in thresholds else None, stalls


def _unlike_times(before: Measured, after: Measured) -> set[str]:
    """Times of a part of the work can be compared if it is the same part. A deadline's never is."""
    old, new = (
        {each for run, series in side for each in partial_time(run, series).items()} for side in (before, after)
    )
    return {code for code, why in old | new if code == "deadline" or (code, why) not in old & new}


def _doubt_warnings(metrics: list[Metric], base: list[Run]) -> list[str]:
    """They are given for a regression too, as a cached base can make one up."""
    if not (standing := combined([metric.doubts for metric in metrics]).standing):
        return []
    # A warning that only the new side has is listed among those.
    in_base = {notice.code: notice.message for run in base for notice in run.warnings if notice.code in standing}
    names = ", ".join(metric.name for metric in metrics if metric.doubts.standing)
    return [
        f"In doubt, so it cannot pass: {names}. To judge it anyway, add {allow_flags(standing)}.",
        *(f"The base has the warning {code}: {message}" for code, message in in_base.items()),
    ]


def require_alike(entries: Measured) -> None:
    first_run, first = entries[0]
    for run, series in entries[1:]:
        if unlike := [key for key in first.workload if series.workload.get(key) != first.workload[key]]:
            details = "; ".join(f"{key} is {first.workload[key]} against {series.workload.get(key)}" for key in unlike)
            raise InputError(
                f"the workloads of {first_run.path} and {run.path} are unlike in {first.name}: {details}. "
                "Compare runs of the same workload."
            )
