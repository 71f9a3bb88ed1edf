"""Hold results against a spec, and say what is slow. Exits 1 if a line fails or was not measured, or a run failed."""

import argparse
from pathlib import Path

from dlio_benchmark.analysis.accept import Check, hold
from dlio_benchmark.analysis.diagnosis import diagnose
from dlio_benchmark.analysis.spec import read_spec
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.cli.commands._runs import add_baselines_flag, find_runs
from dlio_benchmark.cli.program import print_json
from dlio_benchmark.errors import EXIT_FAILED, EXIT_OK
from dlio_benchmark.units import counted, format_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="DIR", help="a run, a folder of runs, IOR's or mdtest's output, or a baseline"
    )
    parser.add_argument("--spec", type=Path, required=True, metavar="FILE.yaml")
    parser.add_argument("--json", action="store_true")
    add_baselines_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    results = find_runs(arguments.folders, arguments.baselines)
    runs = [run for run in results.runs if any(series.is_plain for series in run.series.values())]
    probes = {name.rpartition(".")[0] for run in results.runs for name in run.series}
    checks = hold(read_spec(arguments.spec, probes), runs)
    findings, passed = diagnose(runs, checks), all(check.passed for check in checks) and not results.skipped
    diagnosed = {finding.code for finding in findings}
    warnings = {code: message for run in runs for code, message in run.warnings if code not in diagnosed}
    if left_out := len(results.runs) - len(runs):
        warnings["not_plain"] = (
            f"Left out: {counted(left_out, 'run')} of incremental or tiered checkpoints, whose rates are not the "
            "storage's. Accept it on full checkpoints."
        )
    if arguments.json:
        diagnosis = [{"code": found.code, "evidence": found.evidence, "advice": found.advice} for found in findings]
        cautions = [{"code": code, "message": message} for code, message in warnings.items()]
        print_json(
            {
                "passed": passed,
                "failed_runs": results.skipped,
                "checks": list(map(_as_json, checks)),
                "diagnosis": diagnosis,
                "warnings": cautions,
            }
        )
    else:
        lines = [f"diagnosis [{found.code}]: {found.evidence} {found.advice}" for found in findings]
        lines += [f"warning [{code}]: {message}" for code, message in warnings.items()]
        lines += [f"FAIL {reason}" for reason in results.skipped]
        table = format_table([["", "requirement", "metric", "measured", "margin"], *map(_as_row, checks)])
        verdict = (
            f"{'PASS' if passed else 'FAIL'}: {sum(check.passed for check in checks)} of {len(checks)} checks passed"
        )
        print("\n\n".join(filter(None, [table, "\n".join(map(printable, lines)), verdict])))
    return EXIT_OK if passed else EXIT_FAILED


def _as_json(check: Check) -> dict[str, object]:
    return {
        "requirement": check.requirement.text,
        "metric": check.series and check.series.name,
        "unit": {"bytes": "bytes/s", "calls": "1/s"}.get(check.requirement.measure, check.requirement.measure),
        "limit": check.requirement.limit,
        "measured": check.measured,
        "margin_percent": check.margin_percent,
        "passed": check.passed,
    }


def _as_row(check: Check) -> list[str]:
    margin = "-" if check.margin_percent is None else f"{check.margin_percent:+.1f}%"
    cells = ["pass" if check.passed else "FAIL", check.requirement.text, check.series.name if check.series else "-"]
    return [*map(printable, cells), check.shown, margin]
