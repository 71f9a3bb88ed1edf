"""Write one self-contained HTML page: for a run, a history, a comparison of two DIRs, or a sign-off.

With --spec, it exits as `dlio accept` does.
"""

import argparse
import os
from pathlib import Path

from dlio_benchmark.analysis.compare import CompareOptions, compare
from dlio_benchmark.analysis.discover import Found
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.cli.commands._runs import add_baselines_flag, find_runs
from dlio_benchmark.cli.commands._verdicts import add_threshold_flag, exit_status, policy_of
from dlio_benchmark.cli.commands.accept import acceptance_of, add_spec_flags
from dlio_benchmark.cli.program import output_path
from dlio_benchmark.config.redact import redact_text
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.extras import require

_OUR_MARK = b'<meta name="generator" content="dlio_benchmark'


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
    from dlio_benchmark.analysis.report.page import render

    sides = [find_runs([side], arguments.baselines, with_partial=True) for side in arguments.folders]
    runs = sorted((run for side in sides for run in side.runs), key=lambda run: run.started)
    skipped = [reason for side in sides for reason in side.skipped]
    notes = [f"Skipped {reason}" for side in sides for reason in side.unread]
    acceptance = acceptance_of(Found(runs, skipped), arguments) if arguments.spec else None
    base: list[Run] = []
    new, comparison, failed = runs, None, []
    if arguments.baseline:
        base, new = find_runs([arguments.baseline], arguments.baselines).runs, _newest(runs)
    elif len(sides) == 2 and _metrics(sides[0].runs) & _metrics(sides[1].runs):
        base, new, failed = sides[0].runs, sides[1].runs, sides[1].skipped
    elif all(run.summary.pair for run in runs) and len(by_side := _by_side(runs)) == 2:
        base, new = by_side["a"], by_side["b"]
    try:
        comparison = (
            compare(base, new, CompareOptions(arguments.threshold, policy=policy_of(arguments))) if base else None
        )
    except InputError as error:
        notes.append(f"There is no verdict, as {error}")
    if comparison:
        comparison.obstacles.extend(failed)
    _write(arguments.output, render(runs, base, comparison, acceptance, arguments.threshold, notes))
    print(f"Wrote {arguments.output}" + (f". {acceptance.headline}" if acceptance else ""))
    return exit_status(acceptance.verdict) if acceptance else EXIT_OK


def _by_side(runs: list[Run]) -> dict[str, list[Run]]:
    sides = {side: [run for run in runs if run.summary.pair and run.summary.pair.side == side] for side in "ab"}
    return {side: own for side, own in sides.items() if own}


def _metrics(runs: list[Run]) -> set[str]:
    return {name for run in runs for name in run.series}


def _newest(runs: list[Run]) -> list[Run]:
    """The newest run of each metric: a history's verdict is about where it stands now."""
    by_metric = {name: run for run in runs for name in run.series}
    return list(dict.fromkeys(by_metric.values()))


def _write(path: Path, page: str) -> None:
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if _OUR_MARK not in file.read(1024):
                    raise InputError("exists, and is not a report. Choose another name with -o.", str(path))
        os.makedirs(path.parent, exist_ok=True)
        path.write_text(redact_text(page), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}. Choose another place with -o.", str(path)) from None
