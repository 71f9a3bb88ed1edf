"""The verdict on a spec: each requirement held against the measured series, and what is slow where one is missed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dlio_benchmark.analysis.discover import Found
from dlio_benchmark.analysis.doubts import Doubts, Policy, allow_flags, combined, partial_time, with_waiver
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.spec import PERCENTILES, Requirement, Spec, read_spec
from dlio_benchmark.analysis.text import TestCase, junit, number, printable
from dlio_benchmark.notices import REMEDIES, Notice
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.phases import Series, Trust
from dlio_benchmark.results.schema.probes import BandwidthPhase, BandwidthSection, MetadataSection
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.trust import symptoms
from dlio_benchmark.trust.levels import worst
from dlio_benchmark.units import GIB, MIB, counted, format_seconds, format_table

_ONLY_BY_NAME = ("random_writes", "reads_during_writes")
_METADATA_OPERATIONS = ("create", "stat", "remove")
_PERIOD_MARGIN = 0.02  # a soak is timed from its first span to its last

# The findings:
_MOST_CPU_FINDINGS = 3
_SHARED_RATIO = 3
_TAIL_RATIO = 20
_TAIL_LEAST_SECONDS = 0.02
_TAIL_LEAST_CALLS = 100

_ADVICE = {  # for any other finding, one run cannot tell the cause
    "client_cpu": REMEDIES["client_cpu"],
    "slow_metadata": "Try a directory for each rank, or more metadata servers; or pack small files into larger ones.",
    "shared_directory": "Give each rank its own directory, or stripe the directory over metadata servers.",
}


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


@dataclass(frozen=True)
class Finding:
    code: str
    evidence: str
    advice: str


@dataclass(frozen=True)
class Acceptance:
    spec: Spec
    runs: list[Run]  # that were held against it
    checks: list[Check]
    failed_runs: list[str]
    findings: list[Finding]
    notices: list[Notice]  # its own, beside those of the runs

    @property
    def warnings(self) -> list[Notice]:
        """One for each code."""
        diagnosed = {finding.code for finding in self.findings}
        of_runs = [notice for run in self.runs for notice in run.warnings if notice.code not in diagnosed]
        return list({notice.code: notice for notice in of_runs + self.notices}.values())

    @property
    def checks_by_line(self) -> list[list[Check]]:
        return [[check for check in self.checks if check.requirement is line] for line in self.spec.requirements]

    @property
    def verdict(self) -> str:
        outcomes = {check.outcome for check in self.checks}
        return "fail" if self.failed_runs or "FAIL" in outcomes else "inconclusive" if "DOUBT" in outcomes else "pass"

    @property
    def doubts(self) -> Doubts:
        """Of the lines that are met, since no waiver helps the others."""
        return combined([check.doubts for check in self.checks if check.is_met])

    @property
    def rows(self) -> list[list[str]]:
        return [
            ["", "requirement", "metric", "measured", "margin", "trust", "read as"],
            *map(_cells, self.checks),
        ]

    @property
    def headline(self) -> str:
        passed = sum(check.outcome == "pass" for check in self.checks)
        text = f"{self.verdict.upper()}: {passed} of {len(self.checks)} checks passed"
        if self.failed_runs:
            text += f", but {counted(len(self.failed_runs), 'run')} did not finish"
        text = with_waiver(text, self.doubts)
        if standing := self.doubts.standing:
            text += ". Some figures meet the spec, but are not proved, or are not of what the line asks"
            if not self.failed_runs:
                text += f". To pass them anyway, add {allow_flags(standing)}"
        return text

    def as_text(self) -> str:
        notes = [f"diagnosis [{found.code}]: {found.evidence} {found.advice}" for found in self.findings]
        notes += map(str, self.warnings)
        notes += [f"FAIL {reason}" for reason in self.failed_runs]
        return "\n\n".join(filter(None, [format_table(self.rows), "\n".join(map(printable, notes)), self.headline]))

    def as_json(self) -> Json:
        return {
            "passed": self.verdict == "pass",
            "verdict": self.verdict,
            "failed_runs": self.failed_runs,
            "waived": list(self.doubts.waived),
            "checks": list(map(_check_as_json, self.checks)),
            "diagnosis": [
                {"code": each.code, "evidence": each.evidence, "advice": each.advice} for each in self.findings
            ],
            "warnings": [notice.as_json() for notice in self.warnings],
        }

    def as_junit(self) -> str:
        problems = {"FAIL": "failure", "DOUBT": "error"}
        cases = [
            TestCase("{1} ({2})".format(*row), problems.get(row[0]), "{3}, margin {4}, {5}; {6}".format(*row))
            for row in self.rows[1:]
        ]
        cases += [TestCase("every run finished", "failure", reason) for reason in self.failed_runs]
        return junit("dlio accept", cases, self.as_text())


def accept(results: Found, spec_path: Path, policy: Policy) -> Acceptance:
    runs = [run for run in results.runs if any(series.is_storage_rate for series in run.series.values())]
    spec = read_spec(spec_path, {name.rpartition(".")[0] for run in results.runs for name in run.series})
    checks = hold(spec.requirements, runs, policy)
    notices = []
    if left_out := len(results.runs) - len(runs):
        finding = (
            f"Left out: {counted(left_out, 'run')} of incremental or tiered checkpoints, whose rates are not the "
            "storage's."
        )
        notices.append(Notice("not_plain", finding, "Accept it on full checkpoints."))
    if any("idle" in check.doubts.standing for check in checks):
        notices.append(Notice("idle", "A soak met its line only if the time between its spans is left out."))
    return Acceptance(spec, runs, checks, results.skipped, findings_in(runs, checks), notices)


def hold(requirements: list[Requirement], runs: list[Run], policy: Policy) -> list[Check]:
    """A check for each series that a requirement speaks of. Where several runs have it, the worst counts."""
    checks = []
    for requirement in requirements:
        if requirement.measure in ("hosts", "ranks"):
            counts = [run.hosts if requirement.measure == "hosts" else run.ranks for run in runs]
            checks.append(Check(requirement, None, min(counts, default=None)))
            continue
        found = [
            _with_doubts(Check(requirement, series, value, figures=((run, series),)), run, series, policy)
            for run in runs
            for series in run.series.values()
            if series.is_storage_rate and _speaks_of(requirement, series)
            if (value := _measured(requirement, run, series)) is not None or _is_too_brief(requirement, series)
        ]
        by_name: dict[str, list[Check]] = {}
        for check in _most_fitting(requirement, found):
            by_name.setdefault(check.series.name if check.series else "", []).append(check)
        for _, same in sorted(by_name.items()):
            checks.append(worst_of([check for check in same if check.measured is not None] or same))
        if not by_name:
            checks.append(Check(requirement, None, None))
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


def findings_in(runs: Sequence[Run], checks: Sequence[Check] = ()) -> list[Finding]:
    every = [(run, series) for run in runs for series in run.series.values()]
    seen = [
        (run, found)
        for check in checks
        for run, series in every
        if series is check.series
        for found in _under_spec(check)
    ]
    seen += [(run, found) for run, series in every for found in _in_figures(series)]
    seen += [(runs[0], found) for found in _shared_directory([series for _, series in every])]
    findings = [
        Finding(code, evidence, _ADVICE.get(code) or run.summary.diagnose_advice) for run, (code, evidence) in seen
    ]
    busy = [finding for finding in findings if finding.code == "client_cpu"]
    return list(dict.fromkeys(finding for finding in findings if finding not in busy[_MOST_CPU_FINDINGS:]))


def is_large_transfer(series: Series) -> bool:
    """Checkpoints and training data count as large."""
    section = series.section
    return not isinstance(section, BandwidthSection) or (not section.random and section.transfer_bytes >= MIB)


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


def _under_spec(check: Check) -> Iterator[tuple[str, str]]:
    series = check.series
    if check.is_met or check.measured is None or not series or check.requirement.measure not in ("bytes", "calls"):
        return
    evidence = f"{series.name} reached {check.shown}, {-(check.margin_percent or 0):.0f}% under the spec."
    if series.unit == "ops/s":
        yield ("slow_metadata", evidence)
    elif series.unit == "GiB/s":
        yield (f"slow_large_{series.operation}s" if is_large_transfer(series) else "slow_small_transfers", evidence)


def _in_figures(series: Series) -> Iterator[tuple[str, str]]:
    phase, latency = series.phase, series.phase.latency_seconds
    for symptom in (symptoms.rate_step, symptoms.slow_host, symptoms.client_cpu):
        yield from ((notice.code, notice.finding) for notice in symptom(series.name, phase))
    if not latency or (phase.io_calls or 0) < _TAIL_LEAST_CALLS:
        return
    if latency.p99 >= max(_TAIL_RATIO * latency.p50, _TAIL_LEAST_SECONDS):
        times = f"{format_seconds(latency.p99)} or more, against a median of {format_seconds(latency.p50)}"
        yield ("long_tail", f"One call in a hundred in {series.name} took {times}.")


def _shared_directory(every: list[Series]) -> Iterator[tuple[str, str]]:
    """Only between series that differ in nothing else."""
    metadata = [series for series in every if isinstance(series.section, MetadataSection)]

    def likeness(series: Series) -> str:
        return repr([series.operation, sorted((series.workload | {"directory_per_rank": None}).items())])

    apart = {likeness(series): series for series in metadata if series.workload["directory_per_rank"]}
    for shared in metadata:
        own = apart.get(likeness(shared))
        is_contended = shared.operation.endswith(("create", "remove")) and shared.workload["ranks"] != 1
        if own and is_contended and own.aggregate >= _SHARED_RATIO * shared.aggregate:
            rates = f"{number(shared.aggregate)} a second in a shared directory, and {number(own.aggregate)}"
            yield ("shared_directory", f"{shared.operation} ran at {rates} with one for each rank.")


def _cells(check: Check) -> list[str]:
    metric = check.series.name if check.series else "-"
    trust = with_waiver(str(check.trust or "-"), check.doubts)
    return list(
        map(printable, [check.outcome, check.requirement.text, metric, check.shown, check.margin, trust, check.read_as])
    )


def _check_as_json(check: Check) -> Json:
    requirement = check.requirement
    return {
        "requirement": requirement.text,
        "metric": check.series and check.series.name,
        "statistic": requirement.statistic,
        "read_as": check.read_as,
        "unit": {"bytes": "bytes/s", "calls": "1/s"}.get(requirement.measure, requirement.measure),
        "limit": requirement.limit,
        "measured": check.measured,
        "margin_percent": check.margin_percent,
        "trust": check.trust and to_json(check.trust),
        "met": check.is_met,
        "doubts": list(check.doubts.standing),
        "waived": list(check.doubts.waived),
        "passed": check.outcome == "pass",
    }
