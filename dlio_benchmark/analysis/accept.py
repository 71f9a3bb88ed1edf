"""Holds measured series against a spec's requirements."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from dlio_benchmark.analysis.spec import Requirement
from dlio_benchmark.analysis.text import number
from dlio_benchmark.results.run import Run
from dlio_benchmark.results.schema.phases import Trust
from dlio_benchmark.results.schema.probes import BandwidthPhase, BandwidthSection
from dlio_benchmark.results.schema.section import Series
from dlio_benchmark.results.trust import worst
from dlio_benchmark.units import GIB, MIB


@dataclass(frozen=True)
class Check:
    requirement: Requirement
    series: Series | None  # None if nothing measured it
    measured: float | None
    trust: Trust | None = None  # the worst among all the runs that measured it

    @property
    def margin_percent(self) -> float | None:
        """How far the measurement lies on the good side of the limit."""
        if self.measured is None:
            return None
        excess = 100 * (self.measured / self.requirement.limit - 1)
        return -excess if self.requirement.measure == "seconds" else excess

    @property
    def is_met(self) -> bool:
        return self.margin_percent is not None and self.margin_percent >= 0

    def objections(self, strict: bool, allowed: Collection[str]) -> list[str]:
        """The reasons for which its figure cannot pass, even if it meets the requirement."""
        if not self.series or not self.trust:
            return []
        needs_proof = strict and self.series.phase.moved_data
        if self.trust.level == "refuted" or (self.trust.level == "unproved" and needs_proof):
            return [reason for reason in self.trust.reasons if reason not in allowed]
        return []

    @property
    def shown(self) -> str:
        name, worth = self.requirement.unit
        per = f" per {self.requirement.words['per']}" if "per" in self.requirement.words else ""
        return "not measured" if self.measured is None else f"{number(self.measured / worth)} {name}{per}"


def is_large_transfer(series: Series) -> bool:
    """Checkpoints and training data count as large."""
    section = series.section
    return not isinstance(section, BandwidthSection) or (not section.random and section.transfer_bytes >= MIB)


def hold(requirements: list[Requirement], runs: list[Run]) -> list[Check]:
    """A check for each series that a requirement speaks of. Where several runs have it, the worst counts."""
    checks = []
    for requirement in requirements:
        found = [
            Check(requirement, series, value)
            for run in runs
            for series in run.series.values()
            if series.is_plain and _speaks_of(requirement, series)
            if (value := _measured(requirement, run, series)) is not None
        ]
        by_name: dict[str, list[Check]] = {}
        for check in _most_fitting(requirement, found):
            by_name.setdefault(check.series.name if check.series else "", []).append(check)
        checks += [_worst_of(by_name[name]) for name in sorted(by_name)] or [Check(requirement, None, None)]
    return checks


def _worst_of(checks: list[Check]) -> Check:
    trust = worst(check.series.trust for check in checks if check.series)
    return replace(min(checks, key=lambda check: check.margin_percent or 0), trust=trust)


def _most_fitting(requirement: Requirement, checks: list[Check]) -> list[Check]:
    """Unless the line says otherwise, a bandwidth is about large transfers, and IOPS about small ones."""
    if requirement.measure not in ("bytes", "calls") or {"probe", "order"} & requirement.words.keys():
        return checks
    wants_large = requirement.measure == "bytes"
    return [check for check in checks if check.series and is_large_transfer(check.series) == wants_large] or checks


def _speaks_of(requirement: Requirement, series: Series) -> bool:
    """A series' name has the form PROBE.OPERATION, or for metadata PROBE.KIND_OPERATION."""
    words = requirement.words
    probe, _, name = series.name.rpartition(".")
    kind, _, operation = name.rpartition("_")
    is_random = isinstance(series.section, BandwidthSection) and series.section.random
    facts = {"probe": probe, "operation": operation, "order": "random" if is_random else "sequential"}
    if any(words.get(role, fact) != fact for role, fact in facts.items()):
        return False
    if "kind" in words:
        return words["kind"] == kind
    means_data_calls = operation in ("read", "write") and "calls" in words  # "read IOPS" are not file reads
    return not kind or (kind == "file" and not means_data_calls)


def _measured(requirement: Requirement, run: Run, series: Series) -> float | None:
    if requirement.measure == "seconds":
        latency = series.phase.latency_seconds
        return latency.at(requirement.words["percentile"]) if latency else None
    if requirement.measure == "percent":
        return series.mean if series.unit == "%" else None
    total = _bytes_per_second(series) if requirement.measure == "bytes" else _calls_per_second(series)
    if total is None:
        return None
    return total / {"host": run.hosts, "rank": run.ranks}.get(requirement.words.get("per", ""), 1)


def _bytes_per_second(series: Series) -> float | None:
    return series.aggregate * GIB if series.unit == "GiB/s" else None


def _calls_per_second(series: Series) -> float | None:
    if series.unit in ("ops/s", "samples/s"):
        return series.aggregate
    return series.phase.iops if isinstance(series.phase, BandwidthPhase) else None
