"""Write one self-contained HTML page: for a run, a history, a comparison of two DIRs, or a sign-off.

With --spec, it exits as `dlio accept` does.
"""

import argparse
from pathlib import Path

from dlio_benchmark.analysis.compare import CompareOptions
from dlio_benchmark.cli.commands._runs import add_baselines_flag, find_runs
from dlio_benchmark.cli.commands._verdicts import add_threshold_flag, exit_status, policy_of
from dlio_benchmark.cli.commands.accept import add_spec_flags
from dlio_benchmark.cli.program import output_path
from dlio_benchmark.errors import EXIT_OK
from dlio_benchmark.extras import require


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run, a folder of runs, or a baseline's name")
    parser.add_argument("-o", "--output", type=output_path, default=Path("report.html"), metavar="FILE.html")
    parser.add_argument(
        "--baseline", metavar="BASE", help="judge the newest runs against this, and show it in the trend"
    )
    add_spec_flags(parser, required=False)
    add_threshold_flag(parser)
    add_baselines_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    require("report", "a report", "matplotlib", "jinja2", "ruptures")
    from dlio_benchmark.analysis.report.page import write_report

    sides = [find_runs([side], arguments.baselines, with_partial=True) for side in arguments.folders]
    baseline = find_runs([arguments.baseline], arguments.baselines).runs if arguments.baseline else []
    options = CompareOptions(arguments.threshold, policy=policy_of(arguments))
    acceptance = write_report(arguments.output, sides, baseline, arguments.spec, options)
    print(f"Wrote {arguments.output}" + (f". {acceptance.headline}" if acceptance else ""))
    return exit_status(acceptance.verdict) if acceptance else EXIT_OK
