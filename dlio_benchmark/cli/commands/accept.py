"""Hold results against a spec, and say what is slow.

It exits 1 if a line is missed or was not measured, or a run failed. Otherwise it exits 3 if a figure is refuted.
"""

import argparse
from pathlib import Path

from dlio_benchmark.analysis.accept import Check, hold
from dlio_benchmark.analysis.diagnosis import diagnose
from dlio_benchmark.analysis.spec import read_spec
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.cli.commands._runs import add_baselines_flag, find_runs
from dlio_benchmark.cli.program import flag_type, print_json
from dlio_benchmark.config.load import closest
from dlio_benchmark.errors import EXIT_FAILED, EXIT_INCONCLUSIVE, EXIT_OK
from dlio_benchmark.notices import REMEDIES
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.units import counted, format_table

_VERDICTS = {EXIT_OK: "pass", EXIT_FAILED: "fail", EXIT_INCONCLUSIVE: "inconclusive"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="DIR", help="a run, a folder of runs, IOR's or mdtest's output, or a baseline"
    )
    parser.add_argument("--spec", type=Path, required=True, metavar="FILE.yaml")
    parser.add_argument("--strict", action="store_true", help="demand proof of every figure that moved bytes")
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        type=flag_type(_warning_codes),
        metavar="CODE",
        help="let a figure pass in spite of this reason, such as cached_reads; it can be given several times",
    )
    parser.add_argument("--json", action="store_true")
    add_baselines_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    results = find_runs(arguments.folders, arguments.baselines)
    runs = [run for run in results.runs if any(series.is_plain for series in run.series.values())]
    probes = {name.rpartition(".")[0] for run in results.runs for name in run.series}
    checks = hold(read_spec(arguments.spec, probes), runs)
    allowed = {code for codes in arguments.allow for code in codes}
    rows = [(check, check.objections(arguments.strict, allowed)) for check in checks]
    findings, status = diagnose(runs, checks), _status(rows, bool(results.skipped))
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
                "passed": status == EXIT_OK,
                "verdict": _VERDICTS[status],
                "failed_runs": results.skipped,
                "checks": [_as_json(*row) for row in rows],
                "diagnosis": diagnosis,
                "warnings": cautions,
            }
        )
    else:
        lines = [f"diagnosis [{found.code}]: {found.evidence} {found.advice}" for found in findings]
        lines += [f"warning [{code}]: {message}" for code, message in warnings.items()]
        lines += [f"FAIL {reason}" for reason in results.skipped]
        headings = ["", "requirement", "metric", "measured", "margin", "trust"]
        table = format_table([headings, *(_as_row(*row) for row in rows)])
        print("\n\n".join(filter(None, [table, "\n".join(map(printable, lines)), _verdict(rows, status)])))
    return status


def _warning_codes(text: str) -> list[str]:
    codes = [code.strip() for code in text.split(",")]
    for code in codes:
        if code not in REMEDIES:
            meant = closest(code, REMEDIES)
            raise ValueError("expected the code of a warning" + (f", such as {meant}" if meant else ""))
    return codes


def _status(rows: list[tuple[Check, list[str]]], has_failed_runs: bool) -> int:
    if has_failed_runs or not all(check.is_met for check, _ in rows):
        return EXIT_FAILED
    return EXIT_INCONCLUSIVE if any(objections for _, objections in rows) else EXIT_OK


def _verdict(rows: list[tuple[Check, list[str]]], status: int) -> str:
    passed = sum(check.is_met and not objections for check, objections in rows)
    line = f"{_VERDICTS[status].upper()}: {passed} of {len(rows)} checks passed"
    if reasons := sorted({reason for check, objections in rows if check.is_met for reason in objections}):
        flags = " ".join(f"--allow {printable(reason)}" for reason in reasons)
        line += f". Some figures meet the spec, but are not shown to be the storage's. To pass them anyway, add {flags}"
    return line


def _as_json(check: Check, objections: list[str]) -> dict[str, object]:
    return {
        "requirement": check.requirement.text,
        "metric": check.series and check.series.name,
        "unit": {"bytes": "bytes/s", "calls": "1/s"}.get(check.requirement.measure, check.requirement.measure),
        "limit": check.requirement.limit,
        "measured": check.measured,
        "margin_percent": check.margin_percent,
        "trust": check.trust and to_json(check.trust),
        "met": check.is_met,
        "passed": check.is_met and not objections,
    }


def _as_row(check: Check, objections: list[str]) -> list[str]:
    margin = "-" if check.margin_percent is None else f"{check.margin_percent:+.1f}%"
    outcome = ("DOUBT" if objections else "pass") if check.is_met else "FAIL"
    cells = [outcome, check.requirement.text, check.series.name if check.series else "-", check.shown, margin]
    return [printable(cell) for cell in (*cells, check.trust or "-")]
