"""The verdict on a spec, as `dlio accept` prints it and as the sign-off page shows it."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from dlio_benchmark.analysis.checks import Check, hold
from dlio_benchmark.analysis.diagnosis import Finding, diagnose
from dlio_benchmark.analysis.discover import Found
from dlio_benchmark.analysis.junit import TestCase, junit
from dlio_benchmark.analysis.spec import Spec, read_spec
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.phases import Trust
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.trust.levels import worst
from dlio_benchmark.units import counted, format_table


@dataclass(frozen=True)
class Line:
    check: Check
    objections: list[str]  # the reasons for which its figure cannot pass

    @property
    def outcome(self) -> str:
        return ("DOUBT" if self.objections else "pass") if self.check.is_met else "FAIL"

    @property
    def cells(self) -> list[str]:
        check = self.check
        margin = "-" if check.margin_percent is None else f"{check.margin_percent:+.1f}%"
        metric = check.series.name if check.series else "-"
        cells = [self.outcome, check.requirement.text, metric, check.shown, margin, check.trust or "-", check.read_as]
        return list(map(printable, cells))


@dataclass(frozen=True)
class Acceptance:
    spec: Spec
    lines: list[Line]
    failed_runs: list[str]
    findings: list[Finding]
    warnings: dict[str, str]  # by code

    @property
    def verdict(self) -> str:
        outcomes = {line.outcome for line in self.lines}
        return "fail" if self.failed_runs or "FAIL" in outcomes else "inconclusive" if "DOUBT" in outcomes else "pass"

    @property
    def trust(self) -> Trust | None:
        """Of the figures that the spec uses."""
        trusts = [line.check.trust for line in self.lines if line.check.trust]
        return worst(trusts) if trusts else None

    @property
    def rows(self) -> list[list[str]]:
        return [
            ["", "requirement", "metric", "measured", "margin", "trust", "read as"],
            *(line.cells for line in self.lines),
        ]

    @property
    def headline(self) -> str:
        passed = sum(line.outcome == "pass" for line in self.lines)
        text = f"{self.verdict.upper()}: {passed} of {len(self.lines)} checks passed"
        if self.failed_runs:
            text += f", but {counted(len(self.failed_runs), 'run')} did not finish"
        if reasons := sorted({reason for line in self.lines if line.check.is_met for reason in line.objections}):
            flags = " ".join(f"--allow {printable(reason)}" for reason in reasons)
            text += (
                f". Some figures meet the spec, but are not shown to be the storage's. To pass them anyway, add {flags}"
            )
        return text

    def as_text(self) -> str:
        notes = [f"diagnosis [{found.code}]: {found.evidence} {found.advice}" for found in self.findings]
        notes += [f"warning [{code}]: {message}" for code, message in self.warnings.items()]
        notes += [f"FAIL {reason}" for reason in self.failed_runs]
        return "\n\n".join(filter(None, [format_table(self.rows), "\n".join(map(printable, notes)), self.headline]))

    def as_json(self) -> Json:
        return {
            "passed": self.verdict == "pass",
            "verdict": self.verdict,
            "failed_runs": self.failed_runs,
            "checks": list(map(_line_as_json, self.lines)),
            "diagnosis": [
                {"code": each.code, "evidence": each.evidence, "advice": each.advice} for each in self.findings
            ],
            "warnings": [{"code": code, "message": message} for code, message in self.warnings.items()],
        }

    def as_junit(self) -> str:
        problems = {"FAIL": "failure", "DOUBT": "error"}
        cases = [
            TestCase(
                "{1} ({2})".format(*line.cells), problems.get(line.outcome), "{3}, margin {4}, {5}".format(*line.cells)
            )
            for line in self.lines
        ]
        cases += [TestCase("every run finished", "failure", reason) for reason in self.failed_runs]
        return junit("dlio accept", cases, self.as_text())


def accept(results: Found, spec_path: Path, strict: bool, allowed: Collection[str]) -> Acceptance:
    runs = [run for run in results.runs if any(series.is_plain for series in run.series.values())]
    spec = read_spec(spec_path, {name.rpartition(".")[0] for run in results.runs for name in run.series})
    checks = hold(spec.requirements, runs)
    findings = diagnose(runs, checks)
    diagnosed = {finding.code for finding in findings}
    warnings = {code: message for run in runs for code, message in run.warnings if code not in diagnosed}
    if left_out := len(results.runs) - len(runs):
        warnings["not_plain"] = (
            f"Left out: {counted(left_out, 'run')} of incremental or tiered checkpoints, whose rates are not the "
            "storage's. Accept it on full checkpoints."
        )
    lines = [Line(check, check.objections(strict, allowed)) for check in checks]
    return Acceptance(spec, lines, results.skipped, findings, warnings)


def _line_as_json(line: Line) -> Json:
    check, requirement = line.check, line.check.requirement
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
        "passed": line.outcome == "pass",
    }
