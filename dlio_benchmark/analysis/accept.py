"""Holds measured series against a spec's requirements."""

from dataclasses import dataclass

from dlio_benchmark.analysis.spec import Requirement
from dlio_benchmark.analysis.text import number
from dlio_benchmark.results.jsonfile import blaming
from dlio_benchmark.results.run import Run
from dlio_benchmark.results.series import Series
from dlio_benchmark.units import GIB, MIB


@dataclass(frozen=True)
class Check:
    requirement: Requirement
    series: Series | None  # None if nothing measured it
    measured: float | None

    @property
    def margin_percent(self) -> float | None:
        """How far the measurement lies on the good side of the limit."""
        if self.measured is None:
            return None
        excess = 100 * (self.measured / self.requirement.limit - 1)
        return -excess if self.requirement.measure == "seconds" else excess

    @property
    def passed(self) -> bool:
        return self.margin_percent is not None and self.margin_percent >= 0

    @property
    def shown(self) -> str:
        name, worth = self.requirement.unit
        per = f" per {self.requirement.words['per']}" if "per" in self.requirement.words else ""
        return "not measured" if self.measured is None else f"{number(self.measured / worth)} {name}{per}"


def is_large_transfer(series: Series) -> bool:
    return not series.workload.get("random") and series.workload.get("transfer_bytes", MIB) >= MIB


def hold(requirements: list[Requirement], runs: list[Run]) -> list[Check]:
    """A check for each series that a requirement speaks of. Where several runs have it, the worst counts."""
    checks = []
    for requirement in requirements:
        found = []
        for run in runs:
            with blaming(run.source):
                values = ((series, _measured(requirement, run, series)) for series in run.series.values())
                found += [Check(requirement, series, value) for series, value in values if value is not None]
        worst: dict[str, Check] = {}
        for check in sorted(_most_fitting(requirement, found), key=lambda check: check.margin_percent or 0):
            worst.setdefault(check.series.name if check.series else "", check)
        checks += [worst[name] for name in sorted(worst)] or [Check(requirement, None, None)]
    return checks


def _most_fitting(requirement: Requirement, checks: list[Check]) -> list[Check]:
    """Unless the line says otherwise, a bandwidth is about large transfers, and IOPS about small ones."""
    if requirement.measure not in ("bytes", "calls") or {"probe", "order"} & requirement.words.keys():
        return checks
    wants_large = requirement.measure == "bytes"
    return [check for check in checks if check.series and is_large_transfer(check.series) == wants_large] or checks


def _measured(requirement: Requirement, run: Run, series: Series) -> float | None:
    words = requirement.words
    probe, _, name = series.name.rpartition(".")
    kind, _, operation = name.rpartition("_")
    default_kind = "file" if kind and (operation not in ("read", "write") or "calls" not in words) else ""
    order = "random" if series.workload.get("random") else "sequential"
    facts = {"probe": probe, "operation": operation, "order": order}
    measures_storage = series.workload["stores_data"] and series.is_plain
    if not measures_storage or any(words.get(role, fact) != fact for role, fact in facts.items()):
        return None
    if words.get("kind", default_kind) != kind:
        return None
    if requirement.measure == "seconds":
        latency: float | None = series.figures.get("latency_seconds", {}).get(words["percentile"])
        return latency
    if requirement.measure == "percent":
        return series.mean if series.unit == "%" else None
    if requirement.measure == "bytes":
        total = series.aggregate * GIB if series.unit == "GiB/s" else None
    else:
        total = series.aggregate if series.unit in ("ops/s", "samples/s") else series.figures.get("iops")
    return total and total / {"host": run.hosts, "rank": run.ranks}.get(words.get("per", ""), 1)
