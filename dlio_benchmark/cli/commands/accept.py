"""Hold results against a spec, and say what is slow.

It exits 1 if a line is missed or was not measured, or a run failed. Otherwise it exits 3 if a figure is refuted.
"""

import argparse
from pathlib import Path

from dlio_benchmark.analysis.acceptance import Acceptance, accept
from dlio_benchmark.analysis.discover import Found
from dlio_benchmark.cli.commands._runs import add_baselines_flag, find_runs
from dlio_benchmark.cli.program import flag_type, print_json
from dlio_benchmark.config.load import closest
from dlio_benchmark.errors import EXIT_FAILED, EXIT_INCONCLUSIVE, EXIT_OK
from dlio_benchmark.notices import REMEDIES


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
    parser.add_argument("--strict", action="store_true", help="demand proof of every figure that moved bytes")
    parser.add_argument(
        "--allow",
        action="extend",
        default=[],
        type=flag_type(_warning_codes),
        metavar="CODE",
        help="let a figure pass in spite of this reason, such as cached_reads; it can be given several times",
    )


def acceptance_of(results: Found, arguments: argparse.Namespace) -> Acceptance:
    return accept(results, arguments.spec, arguments.strict, arguments.allow)


def run(arguments: argparse.Namespace) -> int:
    acceptance = acceptance_of(find_runs(arguments.folders, arguments.baselines, with_partial=True), arguments)
    if arguments.json:
        print_json(acceptance.as_json())
    else:
        print(acceptance.as_junit() if arguments.junit else acceptance.as_text())
    return {"pass": EXIT_OK, "fail": EXIT_FAILED, "inconclusive": EXIT_INCONCLUSIVE}[acceptance.verdict]


def _warning_codes(text: str) -> list[str]:
    codes = [code.strip() for code in text.split(",")]
    for code in codes:
        if code not in REMEDIES:
            meant = closest(code, REMEDIES)
            raise ValueError("expected the code of a warning" + (f", such as {meant}" if meant else ""))
    return codes
