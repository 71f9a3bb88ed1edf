"""`dlio score`, `compare`, `accept` and `report`, which read finished runs."""

import argparse
from pathlib import Path

from dlio_benchmark.analysis.acceptance import accept
from dlio_benchmark.analysis.compare import CompareOptions, compare
from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.analysis.score import score, score_csv, score_table
from dlio_benchmark.cli.commands._flags import (
    add_baselines_flag,
    add_policy_flags,
    add_threshold_flag,
    add_verdict_flags,
    compare_options,
    exit_status,
    find_runs,
    name_skipped,
    policy_of,
    print_comparison,
)
from dlio_benchmark.cli.program import output_path, print_json, reading_files
from dlio_benchmark.errors import EXIT_FAILED, EXIT_OK, InputError
from dlio_benchmark.extras import require
from dlio_benchmark.results.schema.diagnosis import find_diagnosis
from dlio_benchmark.results.schema.summary import to_json


def configure_score(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true")
    formats.add_argument("--csv", action="store_true", help="with mlpstorage's columns")


def run_score(arguments: argparse.Namespace) -> int:
    """MLPerf's figures for every checkpoint benchmark in a tree of results: ours, DLIO's or mlpstorage's."""
    found = discover(arguments.folders)
    if not found.runs and not found.skipped:
        raise InputError("no run is there. Give a folder that holds a summary.json, at any depth.")
    rows, unscored = score(found.runs + found.partial)
    name_skipped(found.unread + unscored)
    if arguments.json:
        print_json([to_json(row) for row in rows])
    elif arguments.csv:
        print(score_csv(rows), end="")
    else:
        print(score_table(rows) if rows else "Nothing could be scored.")
    return EXIT_OK if rows else EXIT_FAILED


def configure_compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE", help="a run, a folder of runs, or a baseline's name")
    parser.add_argument("new", metavar="NEW", help="likewise")
    add_verdict_flags(parser)
    add_baselines_flag(parser)


def run_compare(arguments: argparse.Namespace) -> int:
    """Did it get worse? Exits 1 if a metric regressed, and 3 if the samples cannot tell or a figure is not proved."""
    base, new = (find_runs([side], arguments.baselines) for side in (arguments.base, arguments.new))
    comparison = compare(base.runs, new.runs, compare_options(arguments))
    comparison.warnings.extend(f"Skipped {reason}" for reason in base.skipped + new.skipped)
    comparison.obstacles.extend(new.skipped)
    return print_comparison(comparison, arguments)


def configure_accept(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="DIR", help="a run, a folder of runs, IOR's or mdtest's output, or a baseline"
    )
    _add_spec_flags(parser, required=True)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true")
    formats.add_argument("--junit", action="store_true")
    add_baselines_flag(parser)


def run_accept(arguments: argparse.Namespace) -> int:
    """Hold results against a spec, and say what is slow.

    It exits 1 if a line is missed or was not measured, or a run failed. Otherwise it exits 3 if a figure is in doubt.
    """
    results = find_runs(arguments.folders, arguments.baselines, with_partial=True)
    acceptance = accept(results, arguments.spec, policy_of(arguments))
    if arguments.json:
        print_json(acceptance.as_json())
    else:
        print(acceptance.as_junit() if arguments.junit else acceptance.as_text())
    return exit_status(acceptance.verdict)


def _add_spec_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument("--spec", type=Path, required=required, metavar="FILE.yaml", help="the requirements")
    add_policy_flags(parser)


def configure_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run, a folder of runs, or a baseline's name")
    parser.add_argument("-o", "--output", type=output_path, default=Path("report.html"), metavar="FILE.html")
    parser.add_argument(
        "--baseline", metavar="BASE", help="judge the newest runs against this, and show it in the trend"
    )
    _add_spec_flags(parser, required=False)
    add_threshold_flag(parser)
    add_baselines_flag(parser)


def run_report(arguments: argparse.Namespace) -> int:
    """Write one self-contained HTML page: for a run, a history, a comparison of two DIRs, a sign-off or a diagnosis.

    With --spec, it exits as `dlio accept` does.
    """
    require("report", "a report", "matplotlib", "jinja2", "ruptures")
    from dlio_benchmark.analysis.report.page import write_diagnoses, write_report

    with reading_files():
        diagnoses = [found for side in arguments.folders if (found := find_diagnosis(Path(side).expanduser()))]
    if diagnoses:
        if len(diagnoses) < len(arguments.folders) or arguments.spec or arguments.baseline:
            raise InputError("a diagnosis has a page of its own. Leave out the runs, --spec and --baseline.")
        write_diagnoses(arguments.output, diagnoses)
        print(f"Wrote {arguments.output}")
        return EXIT_OK
    sides = [find_runs([side], arguments.baselines, with_partial=True) for side in arguments.folders]
    baseline = find_runs([arguments.baseline], arguments.baselines).runs if arguments.baseline else []
    options = CompareOptions(arguments.threshold, policy=policy_of(arguments))
    acceptance = write_report(arguments.output, sides, baseline, arguments.spec, options)
    print(f"Wrote {arguments.output}" + (f". {acceptance.headline}" if acceptance else ""))
    return exit_status(acceptance.verdict) if acceptance else EXIT_OK
