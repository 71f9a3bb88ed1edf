"""Holds each requirement of a spec against the measured series that it speaks of."""

import math
from dataclasses import dataclass, field, replace

from dlio_benchmark.analysis.doubts import Doubts, Policy, combined, partial_time
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.spec import PERCENTILES, Requirement
from dlio_benchmark.analysis.text import number
from dlio_benchmark.results.schema.phases import Series, Trust
from dlio_benchmark.results.schema.probes import BandwidthPhase, BandwidthSection
from dlio_benchmark.trust.levels import worst
from dlio_benchmark.units import GIB, MIB

_ONLY_BY_NAME = ("random_writes", "reads_during_writes")
_METADATA_OPERATIONS = ("create", "stat", "remove")
_PERIOD_MARGIN = 0.02  # a soak is timed from its first span to its last


@dataclass(frozen=True)
class Check:
    requirement: Requirement
    series: Series | None  # None if nothing measured it
    measured: float | None
    trust: Trust | None = None  # the worst among all the runs that measured it
    doubts: Doubts = field(default_factory=Doubts)  # of all those runs
    caveats: tuple[str, ...] = ()  # how what they measured differs from what the line asks
    figures: tuple[tuple[Run, Series], ...] = ()  # from each of those runs, with that of `series` first

    @property
    def margin_percent(self) -> float | None:
        """How far the measurement lies on the good side of the limit."""
        if self.measured is None:
            return None
        excess = 100 * (self.measured / self.requirement.limit - 1)
        return -excess if self.requirement.is_upper_bound else excess

    @property
    def margin(self) -> str:
        return "-" if self.margin_percent is None else f"{self.margin_percent:+.1f}%"

    @property
    def samples(self) -> list[float]:
        """What a rate or a span's time was worked out from, in the line's own unit."""
        requirement, (run, series) = self.requirement, self.figures[0]
        if requirement.measure == "seconds":
            return [seconds / requirement.unit[1] for seconds in series.durations_seconds]
        return [(_as_asked(rate, requirement, run, series) or 0) / requirement.unit[1] for rate in series.samples]

    @property
    def is_met(self) -> bool:
        return self.margin_percent is not None and self.margin_percent >= 0

    @property
    def outcome(self) -> str:
        return ("DOUBT" if self.doubts.standing else "pass") if self.is_met else "FAIL"

    @property
    def shown(self) -> str:
        name, worth = self.requirement.unit
        if self.requirement.measure in ("hosts", "ranks") and self.measured == 1:
            name = name.removesuffix("s")
        is_rate = self.requirement.measure in ("bytes", "calls")
        per = f" per {self.requirement.words['per']}" if is_rate and "per" in self.requirement.words else ""
        return "not measured" if self.measured is None else f"{number(self.measured / worth)} {name}{per}"

    @property
    def read_as(self) -> str:
        requirement = self.requirement
        is_of_checkpoint = (
            self.series.name.startswith("checkpoint.")
            if self.series
            else requirement.words.get("probe") == "checkpoint"
        )
        text = requirement.read_as(
            self.series.sample_name if self.series else "checkpoint" if is_of_checkpoint else "iteration"
        )
        if self.caveats:
            return "; ".join([text, *self.caveats])
        if requirement.statistic == "max" and is_of_checkpoint:
            return f"{text}; for a whole checkpoint, write `checkpoint time`"
        if "restore" in requirement.words and not self.series:
            return f"{text}; it needs a run with run.restore={requirement.words['restore']}"
        if requirement.statistic == "sustained" and self.measured is None:
            return f"{text}; it needs a run with a long enough run.duration"
        return text


def hold(requirements: list[Requirement], runs: list[Run], policy: Policy) -> list[Check]:
    """A check for each series that a requirement speaks of. Where several runs have it, the worst counts."""
    checks = []
    for requirement in requirements:
        if requirement.measure in ("hosts", "ranks"):
            counts = [run.hosts if requirement.measure == "hosts" else run.ranks for run in runs]
            checks.append(Check(requirement, None, min(counts, default=None)))
            continue
        by_name: dict[str, list[Check]] = {}
        for check in _most_fitting(requirement, _checks_of(requirement, runs, policy)):
            by_name.setdefault(check.series.name if check.series else "", []).append(check)
        for _, same in sorted(by_name.items()):
            checks.append(worst_of([check for check in same if check.measured is not None] or same))
        if not by_name:
            checks.append(Check(requirement, None, None, caveats=_why_unmeasured(requirement, runs, policy)))
    return checks


def worst_of(checks: list[Check]) -> Check:
    """The lowest figure, with all that speaks against any of them."""
    checks = sorted(checks, key=lambda check: -math.inf if check.margin_percent is None else check.margin_percent)
    figures = tuple(figure for check in checks for figure in check.figures)
    return replace(
        checks[0],
        trust=worst(series.trust for _, series in figures) if figures else None,
        doubts=combined([check.doubts for check in checks]),
        caveats=next((check.caveats for check in checks if check.caveats), ()),
        figures=figures,
    )


def is_large_transfer(series: Series) -> bool:
    """Checkpoints and training data count as large."""
    section = series.section
    return not isinstance(section, BandwidthSection) or (not section.random and section.transfer_bytes >= MIB)


def _checks_of(requirement: Requirement, runs: list[Run], policy: Policy) -> list[Check]:
    return [
        _with_doubts(Check(requirement, series, value, figures=((run, series),)), run, series, policy)
        for run in runs
        for series in run.series.values()
        if series.is_storage_rate and _speaks_of(requirement, series)
        if (value := _measured(requirement, run, series)) is not None or _is_too_brief(requirement, series)
    ]


def _why_unmeasured(requirement: Requirement, runs: list[Run], policy: Policy) -> tuple[str, ...]:
    """For a plain line about reads, where the only reads were a restart's or a model's load."""
    for kind in ("restart", "serve") if "restore" not in requirement.words else ():
        if _checks_of(replace(requirement, words=requirement.words | {"restore": kind}), runs, policy):
            return ("it needs a run with run.restore=own, as ranks that read the same files may share a cache",)
    return ()


def _with_doubts(check: Check, run: Run, series: Series, policy: Policy) -> Check:
    """Even a proved figure does not answer a line that asks about something else."""
    requirement, reasons, caveats = check.requirement, list[str](), list[str]()
    if requirement.measure == "seconds" and requirement.statistic not in PERCENTILES:
        partial = partial_time(run, series)
        reasons, caveats = list(partial), [f"but {why}" for why in partial.values()]
    elif requirement.statistic == "sustained" and requirement.measure != "percent" and check.measured and series.soak:
        with_pauses = replace(check, measured=check.measured * series.soak.busy_share)
        if with_pauses.shown != check.shown:
            caveats.append(f"counting the pauses, it was {with_pauses.shown}")
        if check.is_met and not with_pauses.is_met:
            reasons.append("idle")
    return replace(check, doubts=policy.doubts([(run, series)], reasons), caveats=tuple(caveats))


def _is_too_brief(requirement: Requirement, series: Series) -> bool:
    """A soak that the line speaks of gets a row, even if it was too short to count."""
    is_of_rate = _unit_factor(requirement.measure, series) is not None
    return requirement.statistic == "sustained" and bool(series.soak) and is_of_rate


def _most_fitting(requirement: Requirement, checks: list[Check]) -> list[Check]:
    """Unless the line says otherwise, a bandwidth is about large transfers, and IOPS about small ones."""
    if requirement.measure not in ("bytes", "calls") or {"probe", "order"} & requirement.words.keys():
        return checks
    wants_large = requirement.measure == "bytes"
    return [check for check in checks if check.series and is_large_transfer(check.series) == wants_large] or checks


def _speaks_of(requirement: Requirement, series: Series) -> bool:
    """A series' name has the form PROBE.OPERATION, or for metadata PROBE.KIND_OPERATION."""
    if not requirement.fits_size_of(series):
        return False
    words = requirement.words
    probe, _, name = series.name.rpartition(".")
    kind, _, operation = name.rpartition("_")
    is_random = isinstance(series.section, BandwidthSection) and series.section.random
    facts = {"probe": probe, "operation": operation, "order": "random" if is_random else "sequential"}
    if any(words.get(role, fact) != fact for role, fact in facts.items()):
        return False
    if words.get("restore", "own") != series.workload.get("restore", "own"):  # replicas' reads may share a cache
        return False
    if (
        probe in _ONLY_BY_NAME
        and "probe" not in words
        and (words.get("order"), words.get("operation")) != ("random", "write")
    ):
        return False
    if "metadata" in words and "operation" not in words and requirement.measure == "calls":
        return kind == words.get("kind", "file") and operation in _METADATA_OPERATIONS
    if "kind" in words:
        return words["kind"] == kind
    means_data_calls = operation in ("read", "write") and "calls" in words  # "read IOPS" are not file reads
    return not kind or (kind == "file" and not means_data_calls)


def _measured(requirement: Requirement, run: Run, series: Series) -> float | None:
    statistic = requirement.statistic
    if statistic in PERCENTILES:
        return series.phase.latency_seconds.at(statistic) if series.phase.latency_seconds else None
    if requirement.measure == "seconds":
        return series.slowest_seconds if statistic == "slowest" else series.mean_seconds
    if statistic == "variation":
        return series.variation_percent
    return _as_asked(_rate(requirement, run, series), requirement, run, series)


def _as_asked(rate: float | None, requirement: Requirement, run: Run, series: Series) -> float | None:
    """From the whole job's rate in the series' unit, to the requirement's measure and scope."""
    factor = _unit_factor(requirement.measure, series)
    has_hosts = "hosts_unknown" not in run.warning_codes
    if rate is None or factor is None or (requirement.words.get("per") == "host" and not has_hosts):
        return None
    shares = {"host": run.hosts, "rank": run.ranks} if requirement.measure != "percent" else {}
    return rate * factor / shares.get(requirement.words.get("per", ""), 1)


def _rate(requirement: Requirement, run: Run, series: Series) -> float | None:
    """In the series' own unit."""
    if requirement.statistic != "sustained":
        return {"aggregate": series.aggregate, "mean": series.mean, "slowest": series.slowest}[requirement.statistic]
    if not (soak := series.soak):
        return None
    asked_seconds, period_seconds = run.settings.get("run.duration") or math.inf, requirement.period_seconds
    if series.name == "checkpoint.read" and "checkpoint.write" in run.series:  # only the writes were soaked
        period_seconds = period_seconds or asked_seconds
    # The soak's time may have run out in the untimed part of its last lap.
    with_last_lap = min(soak.duration_seconds * (1 + 1 / soak.count + _PERIOD_MARGIN), asked_seconds)
    longest_seconds = max(soak.duration_seconds * (1 + _PERIOD_MARGIN), with_last_lap)
    return soak.sustained if longest_seconds >= period_seconds else None


def _unit_factor(measure: str, series: Series) -> float | None:
    """What one of the series' units is worth in the requirement's measure. None if it has no such figure."""
    if measure == "percent":
        return 1 if series.unit == "%" else None
    if measure == "bytes":
        return GIB if series.unit == "GiB/s" else None
    if series.unit in ("ops/s", "samples/s"):
        return 1
    phase = series.phase
    return phase.iops / series.aggregate if isinstance(phase, BandwidthPhase) and phase.iops else None
