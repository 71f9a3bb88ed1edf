"""The verdict on a whole spec, as text, JSON and JUnit."""

from dataclasses import dataclass
from pathlib import Path

from dlio_benchmark.analysis.checks import Check, hold
from dlio_benchmark.analysis.discover import Found
from dlio_benchmark.analysis.doubts import Doubts, Policy, allow_flags, combined, with_waiver
from dlio_benchmark.analysis.findings import Finding, findings_in
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.spec import Spec, read_spec
from dlio_benchmark.analysis.text import TestCase, junit, printable
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.units import counted, format_table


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
