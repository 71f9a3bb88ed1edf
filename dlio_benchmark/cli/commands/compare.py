"""Did it get worse? Exits 1 if a metric regressed, and 3 if the samples cannot tell."""

import argparse
from dataclasses import replace

from dlio_benchmark.analysis.compare import compare
from dlio_benchmark.analysis.compare_output import FORMATS
from dlio_benchmark.cli.commands._runs import add_baselines_flag, add_threshold_flag, find_runs
from dlio_benchmark.errors import EXIT_FAILED, EXIT_INCONCLUSIVE, EXIT_OK


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE", help="a run, a folder of runs, or a baseline's name")
    parser.add_argument("new", metavar="NEW", help="likewise")
    add_threshold_flag(parser)
    add_baselines_flag(parser)
    formats = parser.add_mutually_exclusive_group()
    for name in ("json", "markdown", "junit"):
        formats.add_argument(f"--{name}", dest="format", action="store_const", const=name)


def run(arguments: argparse.Namespace) -> int:
    base, new = (find_runs([side], arguments.baselines) for side in (arguments.base, arguments.new))
    comparison = compare(base.runs, new.runs, arguments.threshold)
    comparison.warnings.extend(f"Skipped {reason}" for reason in base.skipped + new.skipped)
    if new.skipped and comparison.verdict != "regressed":  # a failed run must not pass a gate
        comparison = replace(comparison, verdict="inconclusive")
    print(FORMATS[arguments.format or "table"](comparison))
    return {"regressed": EXIT_FAILED, "inconclusive": EXIT_INCONCLUSIVE}.get(comparison.verdict, EXIT_OK)
