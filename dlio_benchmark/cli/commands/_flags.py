"""The flags that several subcommands share, and what follows from them: the runs to read, and a verdict's output."""

import argparse
import sys
from pathlib import Path

from dlio_benchmark.analysis import baseline
from dlio_benchmark.analysis.compare import Choice, CompareOptions, Comparison
from dlio_benchmark.analysis.compare_output import as_json, as_junit, as_markdown, as_table
from dlio_benchmark.analysis.discover import Found
from dlio_benchmark.analysis.doubts import Policy
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.cli.program import flag_type, output_path, print_json
from dlio_benchmark.config import fields
from dlio_benchmark.config.load import closest
from dlio_benchmark.errors import EXIT_FAILED, EXIT_INCONCLUSIVE, EXIT_OK, InputError
from dlio_benchmark.notices import REMEDIES
from dlio_benchmark.terminal import silence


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


def add_policy_flags(parser: argparse.ArgumentParser, reads_results: bool = True) -> None:
    parser.add_argument(
        "--allow",
        action="extend",
        default=[],
        type=flag_type(_warning_codes),
        metavar="CODE",
        help="let a figure pass in spite of this reason, such as cached_reads; it can be given several times",
    )
    parser.set_defaults(strict=False)
    if reads_results:
        parser.add_argument(
            "--strict", action="store_true", help="also hold back other tools' results, which have no witness"
        )


def policy_of(arguments: argparse.Namespace) -> Policy:
    return Policy(arguments.allow, arguments.strict)


def exit_status(verdict: str) -> int:
    return {"fail": EXIT_FAILED, "regressed": EXIT_FAILED, "inconclusive": EXIT_INCONCLUSIVE}.get(verdict, EXIT_OK)


def add_threshold_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        type=flag_type(percent),
        default=5.0,
        metavar="PERCENT",
        help="the least change that matters (5%%)",
    )


def add_verdict_flags(parser: argparse.ArgumentParser, reads_results: bool = True) -> None:
    add_policy_flags(parser, reads_results)
    add_threshold_flag(parser)
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        type=flag_type(_choice),
        metavar="NAME[=THRESHOLD]",
        help="judge only this, such as write, checkpoint_time or read.p99=20%%; it can be given several times",
    )
    formats = parser.add_mutually_exclusive_group()
    for name in ("json", "markdown", "junit"):
        formats.add_argument(f"--{name}", dest="format", action="store_const", const=name)


def compare_options(arguments: argparse.Namespace) -> CompareOptions:
    return CompareOptions(arguments.threshold, arguments.metric, policy_of(arguments))


def print_comparison(comparison: Comparison, arguments: argparse.Namespace, **more_fields: object) -> int:
    """Returns the exit status."""
    try:
        if arguments.format == "json":
            print_json(as_json(comparison) | more_fields)
        else:
            print({"markdown": as_markdown, "junit": as_junit}.get(arguments.format, as_table)(comparison), flush=True)
    except OSError as error:  # its status must not be taken for a verdict
        silence(sys.stdout)
        raise InputError(f"the verdict cannot be printed: {error.strerror}. Check where the output goes.") from None
    return exit_status(comparison.verdict)


def percent(text: str) -> float:
    value = fields.real(0.01, 99)(text.removesuffix("%"))
    if value < 1 and not text.endswith("%"):
        raise ValueError(f"write {value:g}% or {100 * value:g}%, whichever is meant")
    return value


def _identity(run: Run) -> tuple[object, ...]:
    """The same for a run that two sides both lead to. One file of IOR's can hold several runs."""
    return run.source.resolve(), run.identity


def _warning_codes(text: str) -> list[str]:
    codes = [code.strip() for code in text.split(",")]
    for code in codes:
        if code not in REMEDIES:
            meant = closest(code, REMEDIES)
            raise ValueError("expected the code of a warning" + (f", such as {meant}" if meant else ""))
    return codes


def _choice(text: str) -> Choice:
    name, has_threshold, threshold = text.partition("=")
    return Choice(name.strip(), percent(threshold.strip()) if has_threshold else None)
