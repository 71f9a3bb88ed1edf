"""What `compare`, `ab` and `gate` share: the flags that put the question, and the answer."""

import argparse
import sys

from dlio_benchmark.analysis.compare import Comparison
from dlio_benchmark.analysis.compare_output import as_json, as_junit, as_markdown, as_table
from dlio_benchmark.analysis.metrics import Choice, Question
from dlio_benchmark.cli.program import flag_type, print_json
from dlio_benchmark.config import fields
from dlio_benchmark.errors import EXIT_FAILED, EXIT_INCONCLUSIVE, EXIT_OK, InputError
from dlio_benchmark.terminal import silence


def add_threshold_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        type=flag_type(percent),
        default=5.0,
        metavar="PERCENT",
        help="the least change that matters (5%%)",
    )


def add_verdict_flags(parser: argparse.ArgumentParser) -> None:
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


def question_of(arguments: argparse.Namespace) -> Question:
    return Question(arguments.threshold, arguments.metric)


def answer(comparison: Comparison, arguments: argparse.Namespace, **more_fields: object) -> int:
    """Print it, and return the exit status."""
    try:
        if arguments.format == "json":
            print_json(as_json(comparison) | more_fields)
        else:
            print({"markdown": as_markdown, "junit": as_junit}.get(arguments.format, as_table)(comparison), flush=True)
    except OSError as error:  # its status must not be taken for a verdict
        silence(sys.stdout)
        raise InputError(f"the verdict cannot be printed: {error.strerror}. Check where the output goes.") from None
    return {"regressed": EXIT_FAILED, "inconclusive": EXIT_INCONCLUSIVE}.get(comparison.verdict, EXIT_OK)


def percent(text: str) -> float:
    value = fields.real(0.01, 99)(text.removesuffix("%"))
    if value < 1 and not text.endswith("%"):
        raise ValueError(f"write {value:g}% or {100 * value:g}%, whichever is meant")
    return value


def _choice(text: str) -> Choice:
    name, has_threshold, threshold = text.partition("=")
    return Choice(name.strip(), percent(threshold.strip()) if has_threshold else None)
