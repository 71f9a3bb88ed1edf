"""What the subcommands that read results share."""

import argparse
import sys
from pathlib import Path

from dlio_benchmark.analysis import baseline
from dlio_benchmark.analysis.discover import Found
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.cli.program import output_path
from dlio_benchmark.errors import InputError


def add_baselines_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baselines",
        type=output_path,
        default=Path("baselines"),
        metavar="FOLDER",
        help="where baselines are kept (./baselines)",
    )


def name_skipped(reasons: list[str]) -> None:
    for reason in reasons:
        print(f"skipped {printable(reason)}", file=sys.stderr)


def find_runs(sides: list[str], baselines: Path, with_partial: bool = False) -> Found:
    """Each side is a run, a folder of runs or a baseline, and must hold a finished run."""
    found = Found()
    for side in sides:
        more = baseline.resolve(side, baselines)
        name_skipped(more.unread if with_partial else more.skipped)
        if with_partial:
            more.runs += more.partial
        if not more.runs:
            raise InputError("no finished run is here. Give a folder that holds a summary.json.", side)
        found.runs += more.runs
        found.skipped += more.skipped
        found.partial += more.partial
    without_repeats = {_identity(run): run for run in found.runs}
    found.runs = sorted(without_repeats.values(), key=lambda run: run.started)
    return found


def _identity(run: Run) -> tuple[object, ...]:
    """The same for a run that two sides both lead to. One file of IOR's can hold several runs."""
    return run.source.resolve(), run.identity
