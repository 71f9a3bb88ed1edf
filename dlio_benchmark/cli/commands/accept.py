"""Hold results against a spec, and say what is slow.

It exits 1 if a line is missed or was not measured, or a run failed. Otherwise it exits 3 if a figure is in doubt.
"""

import argparse
from pathlib import Path

from dlio_benchmark.analysis.acceptance import accept
from dlio_benchmark.cli.commands._runs import add_baselines_flag, find_runs
from dlio_benchmark.cli.commands._verdicts import add_policy_flags, exit_status, policy_of
from dlio_benchmark.cli.program import print_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="DIR", help="a run, a folder of runs, IOR's or mdtest's output, or a baseline"
    )
    add_spec_flags(parser, required=True)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true")
    formats.add_argument("--junit", action="store_true")
    add_baselines_flag(parser)


def add_spec_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument("--spec", type=Path, required=required, metavar="FILE.yaml", help="the requirements")
    add_policy_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    results = find_runs(arguments.folders, arguments.baselines, with_partial=True)
    acceptance = accept(results, arguments.spec, policy_of(arguments))
    if arguments.json:
        print_json(acceptance.as_json())
    else:
        print(acceptance.as_junit() if arguments.junit else acceptance.as_text())
    return exit_status(acceptance.verdict)
