"""Did it get worse? Exits 1 if a metric regressed, and 3 if the samples cannot tell or a figure is not proved."""

import argparse

from dlio_benchmark.analysis.compare import compare
from dlio_benchmark.cli.commands._runs import add_baselines_flag, find_runs
from dlio_benchmark.cli.commands._verdicts import add_verdict_flags, answer, compare_options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE", help="a run, a folder of runs, or a baseline's name")
    parser.add_argument("new", metavar="NEW", help="likewise")
    add_verdict_flags(parser)
    add_baselines_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    base, new = (find_runs([side], arguments.baselines) for side in (arguments.base, arguments.new))
    comparison = compare(base.runs, new.runs, compare_options(arguments))
    comparison.warnings.extend(f"Skipped {reason}" for reason in base.skipped + new.skipped)
    comparison.obstacles.extend(new.skipped)
    return answer(comparison, arguments)
