"""What the commands that run experiments share."""

import argparse
import shlex
import sys
from pathlib import Path

from dlio_benchmark.cli.program import flag_type, output_text
from dlio_benchmark.config import fields
from dlio_benchmark.config.secrets import redact_arguments
from dlio_benchmark.errors import InputError
from dlio_benchmark.experiments.experiment import results_folder


def add_experiment_flags(parser: argparse.ArgumentParser, default_minutes: int = 30) -> None:
    parser.add_argument(
        "--budget",
        type=flag_type(fields.seconds(0.1)),
        default=60.0 * default_minutes,
        metavar="TIME",
        help=f"start nothing that would end after this long ({default_minutes} min)",
    )
    parser.add_argument(
        "--results", type=output_text, metavar="FOLDER", help="where the results go (hydra_log/COMMAND/DATE-TIME)"
    )
    parser.add_argument("--config-dir", metavar="FOLDER", help="also look for workloads in FOLDER/workload/")


def command_line() -> str:
    return shlex.join(["dlio", *redact_arguments(sys.argv[1:])])


def folder_for(name: str, arguments: argparse.Namespace) -> Path:
    """As with `dlio_benchmark`, hydra.run.dir can name it."""
    named = [
        value for key, _, value in (word.partition("=") for word in arguments.overrides) if key.endswith("run.dir")
    ]
    if named and arguments.results:
        raise InputError("--results and hydra.run.dir both name the result folder. Give one of them.")
    return results_folder(named[-1] if named else arguments.results, name)
